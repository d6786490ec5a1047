"""How soon `watch` reports a person who walks through a video in a patch.

python scripts/measure_watch.py DETECTOR VIDEO FIRST_FRAME FRAMES PATCH.png...

The wearer is the largest sure person, followed until lost. Frames go to the same code as a camera's.
"""

import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from patchcanary import Guard
from patchcanary.attacks.rendering import PRINT_LIKE, wear
from patchcanary.media.images import read_picture
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.watch.baseline import Baseline
from patchcanary.watch.camera import CameraState
from patchcanary.watch.following import pair_up
from patchcanary.watch.readers import FileReader, Frame


@dataclass
class Stretch:
    """A time in which one wearer is hidden."""

    start: float
    end: float
    covered_at: float | None = None
    incidents: set[str] = field(default_factory=set)


def wearers(guard: Guard, frames: list[Frame]) -> Iterator[Floats | None]:
    wearer = None
    for frame in frames:
        people = guard.detector.detect(frame.pixels).only(guard.protected)
        if wearer is None:
            sure = people.boxes[people.scores >= 0.5]
            wearer = sure[geometry.areas(sure).argmax()] if len(sure) else None
        else:
            wearer = next((people.boxes[index] for index in pair_up([wearer], people.boxes, [0])), None)
        yield wearer


def stretches(
    guard: Guard, reader: FileReader, frames: list[Frame], boxes: list[Floats | None], patch: Pixels
) -> list[Stretch]:
    camera, found, current = CameraState("video", reader, Baseline(), guard.protected, lambda *_: None), [], None
    for frame, box in zip(frames, boxes, strict=True):
        rng = np.random.default_rng(frame.index)
        pixels = frame.pixels if box is None else wear(frame.pixels, patch, box[None], rng, rendering=PRINT_LIKE)[0]
        [verdict] = guard.check_all([pixels], [frame.index], [camera.suspects_for(frame)])
        list(camera.take_in(frame, verdict))
        seen = verdict.detections.where(~verdict.detections.restored).only(guard.protected).boxes
        if box is None or (geometry.iou(seen, box[None]) >= 0.3).any():
            current = None
            continue
        if current is None:
            found.append(current := Stretch(frame.clock, frame.clock))
        current.end = frame.clock
        # An incident that is still open from a moment ago counts, if it is on the wearer.
        for place in camera.incidents:
            if np.maximum(geometry.ioa(place.box[None], box[None]), geometry.ioa(box[None], place.box[None])) >= 0.3:
                current.incidents.add(place.incident)
                current.covered_at = frame.clock if current.covered_at is None else current.covered_at
    return [it for it in found if it.end - it.start >= 0.999]


def main(detector: str, video: str, first: str, count: str, *patches: str) -> None:
    guard, reader = Guard.load(detector, runtime="openvino", seed=0), FileReader(Path(video), None)
    everything = itertools.chain.from_iterable(iter(lambda: reader.take(1), []))
    frames = list(itertools.islice(everything, int(first), int(first) + int(count)))
    boxes = list(wearers(guard, frames))
    for patch in patches:
        found = stretches(guard, reader, frames, boxes, read_picture(Path(patch)))
        delays = [None if it.covered_at is None else round(it.covered_at - it.start, 2) for it in found]
        counts = {"stretches": len(found), "within_a_second": sum(it is not None and it <= 1 for it in delays)}
        counts["with_one_incident"] = sum(len(it.incidents) == 1 for it in found)
        print(json.dumps({"patch": Path(patch).name, **counts, "delays": delays}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
