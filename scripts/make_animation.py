"""Remake docs/incident.gif: python scripts/make_animation.py yolov8n.pt

The room and the walker are drawn, so the picture is free to ship. The boxes and the incident are a real monitor's.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from patchcanary import Guard, Monitor
from patchcanary.attacks.footage.clips import attack_walk
from patchcanary.attacks.footage.walks import crossing
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.ops.pixels import Pixels, shrink
from patchcanary.protocol.playback import FPS
from patchcanary.selftest.pedestrian import draw_pedestrian

SHAPE, FLOOR = (360, 640), 250


def room() -> Pixels:
    pixels = np.full((*SHAPE, 3), (214, 208, 196), np.uint8)
    pixels[FLOOR:] = 150, 140, 128
    for x in range(-400, 1100, 110):
        cv2.line(pixels, (320 + (x - 320) // 2, FLOOR), (x, SHAPE[0]), (128, 118, 108), 1, cv2.LINE_AA)
    cv2.rectangle(pixels, (70, 70), (160, FLOOR), (118, 88, 62), -1)
    for left in (290, 450):
        cv2.rectangle(pixels, (left, 60), (left + 110, 160), (176, 204, 224), -1)
        cv2.rectangle(pixels, (left, 60), (left + 110, 160), (245, 245, 245), 4)
    return pixels


def captioned(pixels: Pixels, text: str, colour: tuple[int, int, int]) -> Pixels:
    bar = np.full((36, pixels.shape[1], 3), colour, np.uint8)
    cv2.putText(bar, text, (12, 25), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255), 2, cv2.LINE_AA)
    return np.vstack([bar, pixels])


def main(detector: str) -> None:
    guard = Guard.load(detector, seed=0)
    rngs = map(np.random.default_rng, range(20))
    walks = (crossing([room()], draw_pedestrian(rng), 260, guard.protected[0], rng) for rng in rngs)
    clips = (attack_walk(walk, patch, guard.detector)[1] for walk in walks for patch in shipped_patches().values())
    clip = next(it for it in clips if it and sum(it.truth.hidden) >= 14)
    monitor, pictures = Monitor(guard), []
    for number, pixels in enumerate(clip.frames):
        verdict = monitor.update(pixels, time=number / FPS).verdict
        bare = type(verdict)("clean", detections=guard.detector.detect(pixels), image=pixels)
        status = ("incident", (200, 30, 45)) if monitor.camera().incidents else ("watching", (60, 60, 60))
        left = captioned(bare.plot(), "The detector alone", (60, 60, 60))
        right = captioned(verdict.plot(), f"With patchcanary: {status[0]}", status[1])
        pictures.append(Image.fromarray(shrink(np.hstack([left, np.full_like(left[:, :8], 255), right]), 860)))
    first, *rest = pictures[FPS:]
    first.save(Path(__file__).parents[1] / "docs/incident.gif", append_images=rest, duration=1500 // FPS, loop=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
