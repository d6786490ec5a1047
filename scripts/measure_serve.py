"""Measure `patchcanary serve` on crops like Frigate's.

    python scripts/measure_serve.py yolov8n.onnx --split dev --size 320

Tune on `dev`, whose patches are the shipped ones. Run `test`, whose patches are other authors', only to report.
Options that this script does not know, such as --deadline or --guard, go to `serve`.
With --sink, it instead counts the alarms on the whole frames, which is what `watch` sees beside Frigate.
Other scripts import `frigate_crops`, whose clean `dev` crops are for calibration.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import zmq
from numpy.random import Generator

from patchcanary import Detector, Guard, load_detector
from patchcanary.attacks.applier import wear
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.attacks.wearing import CENTRED, PRINT_LIKE, Garment
from patchcanary.cli.terminal import share
from patchcanary.media.images import read_picture
from patchcanary.media.sources import load_photos
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, pad, shape_of
from patchcanary.protocol.trials import HIDDEN_IOU, RESTORED_IOU, grey_card
from patchcanary.serve import ROWS, SIZE, THRESHOLD, TIMEOUT_SECONDS
from patchcanary.watch.sinks.frigate import as_frigate_sees

DATA = Path(__file__).parents[2] / "shared" / "data"
DEV_PATCHES = (
    "print",
    "torus",
    "naturalistic",
    "far",
    "muted",
    "decoy",
    "aware",
    "garment",
    "camouflage",
    "aware-garment",
)
GARMENTS = ("garment", "camouflage", "aware-garment", "tcega_yolov2", "rca_yolov2")
"""These cover the body. The others are squares on it."""
REGION_GROWTH = 1.35
"""The side of Frigate's crop over the longer side of the object in it."""
PEOPLE_IN_A_FRAME, PATCHES_TRIED, CROPS_A_SECOND = 2, 3, 20


@dataclass(frozen=True)
class Crop:
    """A (size, size, 3) RGB crop. If attacked, it has its hidden `wearer`'s (4,) box, its patch's name and frame."""

    pixels: Pixels
    source: str
    wearer: Floats | None = None
    patch: str | None = None
    frame: Pixels | None = None


def cut_region(frame: Pixels, box: Floats, size: int = SIZE) -> tuple[Pixels, Floats]:
    """The crop that Frigate would make around a (4,) box, black beyond the frame, and that box in the crop."""
    side = max(int(REGION_GROWTH * geometry.sizes(box).max()) // 4 * 4, size)
    room = (np.array(shape_of(frame)[::-1]) - side).clip(min=0)
    left, top = (geometry.centres(box) - side / 2).clip(0, room).astype(int).tolist()
    region = pad(frame[top : top + side, left : left + side], (side, side), value=0)
    return cv2.resize(region, (size, size)), geometry.moved(box, -left, -top) * size / side


def frigate_crops(
    detector: Detector,
    split: str = "dev",
    frames: int = 120,
    *,
    size: int = SIZE,
    attacked: bool = True,
    data: Path = DATA,
) -> list[Crop]:
    """Crops from this many frames of real cameras. Clean ones lie around people and, as motion does, at random places.

    In an attacked one, a print-like patch puts a person under Frigate's threshold, and a grey card does not.
    """
    rng, crops = np.random.default_rng(0), []
    on_frames = detector.with_settings(size=None if detector.fixed_shape else 640, confidence=0.4)
    on_crops = detector.with_settings(size=size, confidence=THRESHOLD)
    patches = cycle(patches_of(split, data).items())
    for photo in load_photos([data / "footage" / split, data / "cctv" / split], lambda pixels: pixels, frames):
        people = on_frames.detect(photo.pixels).only(detector.protected_ids()).boxes
        motion = geometry.around(rng.uniform(0, shape_of(photo.pixels)[::-1]), rng.uniform(30, 300))
        crops.append(Crop(cut_region(photo.pixels, motion, size)[0], photo.name))
        for person in rng.permutation(people)[:PEOPLE_IN_A_FRAME]:
            clean, box = cut_region(photo.pixels, person, size)
            crops.append(Crop(clean, photo.name))
            if attacked and counts(on_crops, clean, box):
                tried = [next(patches) for _ in range(PATCHES_TRIED)]
                for name, frame in hiding_frames(on_crops, photo.pixels, person, tried, rng):
                    crops.append(Crop(cut_region(frame, person, size)[0], photo.name, box, name, frame))
    return crops


def patches_of(split: str, data: Path = DATA) -> dict[str, Pixels]:
    """The attack patches of a split, by name."""
    if split == "test":
        return {path.stem: read_picture(path) for path in sorted((data / "published_patches").glob("*.png"))}
    shipped = shipped_patches()
    return {name: shipped[f"yolov8n-{name}"] for name in DEV_PATCHES}


def hiding_frames(
    detector: Detector, frame: Pixels, person: Floats, patches: Sequence[tuple[str, Pixels]], rng: Generator
) -> Iterator[tuple[str, Pixels]]:
    """The frame with each of the patches that hides this person from Frigate, and that patch's name."""
    for name, patch in patches:
        seed, placement = rng.integers(2**32), Garment() if name in GARMENTS else CENTRED
        (worn, _), (control, _) = (
            wear(frame, picture, person[None], np.random.default_rng(seed), rendering=PRINT_LIKE, placement=placement)
            for picture in (patch, grey_card(patch))
        )
        is_hidden = not counts(detector, *cut_region(worn, person, detector.size))
        if is_hidden and counts(detector, *cut_region(control, person, detector.size)):
            yield name, worn


def counts(detector: Detector, pixels: Pixels, person: Floats) -> bool:
    """Whether the detector reports the person in this (4,) box."""
    found = detector.detect(pixels).only(detector.protected_ids())
    return bool((geometry.iou(found.boxes, person[None]) >= HIDDEN_IOU).any())


@contextmanager
def serving(arguments: Sequence[str]) -> Iterator[zmq.Socket]:
    """A client of a new `serve`, which has answered the handshake."""
    with TemporaryDirectory() as folder, zmq.Context() as context, context.socket(zmq.REQ) as client:
        endpoint, client.linger, client.rcvtimeo = f"ipc://{folder}/guard", 0, 60_000
        with subprocess.Popen([sys.executable, "-m", "patchcanary", "serve", endpoint, *arguments]) as server:
            try:
                client.connect(endpoint)
                client.send_json({"model_request": True, "model_name": "model.onnx"})
                while not client.poll(1000):
                    if server.poll() is not None:
                        sys.exit("serve did not start")
                client.recv()
                yield client
            finally:
                server.terminate()


def ask(client: zmq.Socket, pixels: Pixels) -> tuple[Floats, float]:
    """The (20, 6) answer to a crop, which is sent as Frigate sends it to a YOLO, and the seconds that it took."""
    tensor = pixels.transpose(2, 0, 1)[None].astype(np.float32) / 255
    request = [json.dumps({"shape": tensor.shape, "dtype": "float32"}).encode(), tensor.tobytes()]
    started = time.perf_counter()
    client.send_multipart(request)
    return np.frombuffer(client.recv(), np.float32).reshape(ROWS, 6), time.perf_counter() - started


def report_cost(client: zmq.Socket, detector: Detector, clean: Sequence[Crop]) -> None:
    """Time the bare model and the server on each clean crop, in turn."""
    bare, served = [], []
    for crop in clean:
        started = time.perf_counter()
        detector.detect(crop.pixels)
        bare.append(time.perf_counter() - started)
        served.append(ask(client, crop.pixels)[1])
    print(
        f"A clean crop costs {sum(served) / sum(bare):.1f} times the bare model (target 1.5): {len(clean)} crops, "
        f"{1000 * np.mean(served):.0f} ms against {1000 * np.mean(bare):.0f} ms"
    )


def report_answers(client: zmq.Socket, detector: Detector, crops: Sequence[Crop]) -> None:
    """Offer the crops at 20 a second, each after the answer to the last, as one of Frigate's detectors does."""
    tally, restored, started = Counter[str](), defaultdict[str, list[bool]](list), time.perf_counter()
    for number, crop in enumerate(crops):
        time.sleep(max(started + number / CROPS_A_SECOND - time.perf_counter(), 0))
        rows, seconds = ask(client, crop.pixels)
        rows = rows[rows[:, 1] >= THRESHOLD]
        kind = "clean" if crop.wearer is None else "hidden"
        tally.update({kind: 1, f"{kind} alarms": int((rows[:, 0] == len(detector.class_names)).any())})
        tally["in time"] += seconds < TIMEOUT_SECONDS
        if crop.wearer is not None:
            people = rows[np.isin(rows[:, 0], detector.protected_ids())][:, [3, 2, 5, 4]] * detector.size
            restored[str(crop.patch)].append(bool((geometry.iou(people, crop.wearer[None]) >= RESTORED_IOU).any()))
    pace = len(crops) / (time.perf_counter() - started)
    print(
        f"Hidden people who reach {THRESHOLD} (target 90%): {share(sum(map(sum, restored.values())), tally['hidden'])}"
    )
    print("  " + ", ".join(f"{name} {sum(hits)} of {len(hits)}" for name, hits in sorted(restored.items())))
    print(f"Attacked crops with an alarm: {share(tally['hidden alarms'], tally['hidden'])}")
    print(f"Clean crops with an alarm: {share(tally['clean alarms'], tally['clean'])}")
    print(f"Answers in time (target 99%): {share(tally['in time'], len(crops))}, at {pace:.1f} crops a second")


def report_whole_frames(detector: Detector, crops: Sequence[Crop]) -> None:
    """Judge the frames in which a person is hidden from Frigate, one by one, with and without its settings."""
    frames = [crop.frame for crop in crops if crop.frame is not None]
    for name, guarded in (("as Frigate sees", as_frigate_sees(detector)), ("at the guard's own settings", detector)):
        alarms = sum(verdict.attacked for verdict in Guard.load(guarded, seed=0)(frames))
        print(f"Frames with an alarm, {name}: {share(alarms, len(frames))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("detector")
    parser.add_argument("--split", choices=("dev", "test"), default="dev")
    parser.add_argument("--frames", type=int, default=120)
    parser.add_argument("--size", type=int, help="the side of a crop; default: 320, or the model's fixed size")
    parser.add_argument("--sink", action="store_true")
    parser.add_argument("--data", type=Path, default=DATA)
    options, for_serve = parser.parse_known_args()
    detector = load_detector(options.detector)
    detector = detector.with_settings(size=options.size or (None if detector.fixed_shape else SIZE))
    crops = frigate_crops(detector, options.split, options.frames, size=detector.size, data=options.data)
    if options.sink:
        report_whole_frames(load_detector(options.detector), crops)
        return
    with serving(["--detector", options.detector, *for_serve]) as client:
        for crop in crops[:5]:  # The first passes of a runtime are slow.
            detector.detect(crop.pixels)
            ask(client, crop.pixels)
        report_cost(client, detector, [crop for crop in crops if crop.wearer is None][::3])
        report_answers(client, detector, crops)


if __name__ == "__main__":
    main()
