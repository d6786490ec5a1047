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
import torch
from torch import Tensor

from patchcanary import Guard
from patchcanary.attacks.rendering import PRINT_LIKE, wear
from patchcanary.core import boxes as geometry
from patchcanary.core.following import pair_up
from patchcanary.media.images import read_picture
from patchcanary.watch.habits import Habits
from patchcanary.watch.post import Post
from patchcanary.watch.readers import FileReader, Shot


@dataclass
class Stretch:
    """A time in which one wearer is hidden."""

    start: float
    end: float
    covered_at: float | None = None
    incidents: set[str] = field(default_factory=set)


def wearers(guard: Guard, shots: list[Shot]) -> Iterator[Tensor | None]:
    wearer = None
    for shot in shots:
        people = guard.detector.detect(shot.pixels).only(guard.protected)
        if wearer is None:
            sure = people.boxes[people.scores >= 0.5]
            wearer = sure[geometry.areas(sure).argmax()] if len(sure) else None
        else:
            wearer = next((people.boxes[index] for index in pair_up([wearer], people.boxes, [0])), None)
        yield wearer


def stretches(
    guard: Guard, reader: FileReader, shots: list[Shot], boxes: list[Tensor | None], patch: Tensor
) -> list[Stretch]:
    post, found, current = Post("video", reader, Habits(), guard.protected, lambda *_: None), [], None
    for shot, box in zip(shots, boxes, strict=True):
        rng = np.random.default_rng(shot.index)
        pixels = shot.pixels if box is None else wear(shot.pixels, patch, box[None], rng, rendering=PRINT_LIKE)[0]
        verdict = guard.check(pixels, frame=shot.index, suspects=post.suspects_for(shot))
        list(post.take_in(shot, verdict))
        seen = verdict.detections.where(~verdict.detections.restored).only(guard.protected).boxes
        if box is None or (geometry.iou(seen, box[None]) >= 0.3).any():
            current = None
            continue
        if current is None:
            found.append(current := Stretch(shot.clock, shot.clock))
        current.end = shot.clock
        # An incident that is still open from a moment ago counts, if it is on the wearer.
        for place in post.incidents:
            if torch.maximum(geometry.ioa(place.box[None], box[None]), geometry.ioa(box[None], place.box[None])) >= 0.3:
                current.incidents.add(place.incident)
                current.covered_at = shot.clock if current.covered_at is None else current.covered_at
    return [it for it in found if it.end - it.start >= 0.999]


def main(detector: str, video: str, first: str, frames: str, *patches: str) -> None:
    guard, reader = Guard.load(detector, runtime="openvino", seed=0), FileReader(Path(video), None)
    everything = itertools.chain.from_iterable(iter(lambda: reader.take(1), []))
    shots = list(itertools.islice(everything, int(first), int(first) + int(frames)))
    boxes = list(wearers(guard, shots))
    for patch in patches:
        found = stretches(guard, reader, shots, boxes, read_picture(Path(patch)))
        delays = [None if it.covered_at is None else round(it.covered_at - it.start, 2) for it in found]
        counts = {"stretches": len(found), "within_a_second": sum(it is not None and it <= 1 for it in delays)}
        counts["with_one_incident"] = sum(len(it.incidents) == 1 for it in found)
        print(json.dumps({"patch": Path(patch).name, **counts, "delays": delays}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
