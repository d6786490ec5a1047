"""Remake the demo's clip and the README's animation: python scripts/make_demo.py MODELS [clip] [animation]

MODELS holds yolov8n.pt and yolo11n.pt. The room and the walker are drawn, so both files are free to ship. One patch is
trained against the three detectors that have a starter. It knows nothing of the guard.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from PIL import Image

from patchcanary import Guard, Monitor, Verdict
from patchcanary.attacks.objectives import visibility
from patchcanary.attacks.reusable.sources import FreePixels, total_variation
from patchcanary.core.files import ASSETS
from patchcanary.detectors import load_detector
from patchcanary.detectors.base import Detector
from patchcanary.gradients import forward, tensors
from patchcanary.gradients.loop import Budget, Run, optimise
from patchcanary.gradients.tensors import to_pixels, to_tensor
from patchcanary.media.images import read_picture
from patchcanary.media.sources import timed_frames
from patchcanary.media.video import encode_h264
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, paste, resize
from patchcanary.selftest.pedestrian import draw_pedestrian

CLIP, ANIMATION = ASSETS / "demo.mp4", Path(__file__).parents[1] / "docs" / "incident.gif"
FPS, STEPS = 6, 150
# The picture is low, because DETR's time grows with its area.
SHAPE, FLOOR = (256, 640), 178
WALKER_HEIGHT, WALKER_ROW, PATCH_SIDE = 204, 140, 72
# The walker's column in each frame, first as they are and then behind the patch.
PLAIN_COLUMNS, PATCHED_COLUMNS = range(128, 256, 16), range(256, 560, 16)
WALKER = draw_pedestrian(np.random.default_rng(0))


def room() -> Pixels:
    pixels = np.full((*SHAPE, 3), (214, 208, 196), np.uint8)
    pixels[FLOOR:] = 150, 140, 128
    for x in range(-400, 1100, 110):
        cv2.line(pixels, (320 + (x - 320) // 2, FLOOR), (x, SHAPE[0]), (128, 118, 108), 1, cv2.LINE_AA)
    cv2.rectangle(pixels, (60, 24), (132, FLOOR), (118, 88, 62), -1)
    for left in (290, 450):
        cv2.rectangle(pixels, (left, 30), (left + 100, 110), (176, 204, 224), -1)
        cv2.rectangle(pixels, (left, 30), (left + 100, 110), (245, 245, 245), 4)
    return pixels


def walker_box(column: int) -> Floats:
    return geometry.around(np.float32([column, WALKER_ROW]), WALKER.size_at(WALKER_HEIGHT)).astype(np.float32)


def patch_box(column: int) -> Floats:
    return geometry.around(np.float32([column, WALKER_ROW - 26]), np.float32([PATCH_SIDE] * 2))


def frame_at(column: int, patch: Pixels | None = None) -> Pixels:
    pixels = paste(room(), WALKER.picture, walker_box(column))
    return pixels if patch is None else paste(pixels, patch, patch_box(column))


def train_patch(detectors: list[Detector], start: Pixels, steps: int) -> Pixels:
    source = FreePixels(to_tensor(resize(start, PATCH_SIDE // 2, PATCH_SIDE // 2)))

    def loss_at(rng: Generator, spent: float) -> torch.Tensor:
        column, picture = rng.choice(PATCHED_COLUMNS), source.picture()
        image = tensors.paste(to_tensor(frame_at(column)), picture, torch.tensor(patch_box(column)))
        # The blur and the noise stand in for the video's compression.
        image = tensors.blur(image, rng.uniform(0, 0.6)) + 0.01 * torch.tensor(rng.normal(size=image.shape)).float()
        victim, loss = torch.tensor(walker_box(column))[None], 0.5 * total_variation(picture)
        for detector in detectors:
            predictions = forward.predict(detector, image[None])
            loss = loss + visibility(predictions, victim, detector.class_ids(["person"]), detector.confidence / 4)
        return loss

    run = Run("Training the patch", Budget(steps=steps))
    optimise(source, loss_at, run, rate=source.rate, after_step=source.project)
    return to_pixels(source.picture().detach())


def write_clip(patch: Pixels) -> None:
    plain, patched = map(frame_at, PLAIN_COLUMNS), (frame_at(column, patch) for column in PATCHED_COLUMNS)
    CLIP.write_bytes(encode_h264([*[room()] * FPS, *plain, *patched], FPS))


def captioned(pixels: Pixels, text: str, colour: tuple[int, int, int]) -> Pixels:
    bar = np.full((32, pixels.shape[1], 3), colour, np.uint8)
    cv2.putText(bar, text, (12, 23), cv2.FONT_HERSHEY_SIMPLEX, 0.65, (255, 255, 255), 2, cv2.LINE_AA)
    return np.vstack([bar, pixels])


def write_animation(guard: Guard) -> None:
    """The clip as the detector sees it, beside what a real monitor makes of it."""
    monitor, pictures = Monitor(guard), []
    for pixels, seconds in timed_frames(CLIP):
        verdict = monitor.update(pixels, time=seconds).verdict
        bare = Verdict("clean", detections=guard.detector.detect(pixels), image=pixels)
        status, colour = ("incident", (200, 30, 45)) if monitor.camera().incidents else ("watching", (60, 60, 60))
        left = captioned(bare.plot(), "The detector alone", (60, 60, 60))
        right = captioned(verdict.plot(), f"With patchcanary: {status}", colour)
        pictures.append(Image.fromarray(np.hstack([left, np.full_like(left[:, :8], 255), right])))
    first, *rest = pictures[FPS:]
    first.save(ANIMATION, append_images=rest, duration=1500 // FPS, loop=0)


def main(models: str, *parts: str) -> None:
    yolov8n, yolo11n = (load_detector(Path(models, name)) for name in ("yolov8n.pt", "yolo11n.pt"))
    if "clip" in parts or not parts:
        start = read_picture(ASSETS / "patches" / "yolov8n-lure.png")
        write_clip(train_patch([load_detector(), yolov8n, yolo11n], start, STEPS))
    if "animation" in parts or not parts:
        write_animation(Guard.load(yolov8n, seed=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
