"""Real people in footage who can be dressed in an attack."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from patchcanary.attacks.footage.clips import stretches
from patchcanary.attacks.footage.following import Follower, Trajectory, detect_faintly
from patchcanary.attacks.footage.silhouettes import can_be_dressed, median_picture, silhouette
from patchcanary.attacks.footage.walks import Walk
from patchcanary.detectors.base import Detector
from patchcanary.media.sources import timed_frames
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, shape_of
from patchcanary.protocol.playback import FPS
from patchcanary.protocol.victims import VICTIM_CONFIDENCE
from patchcanary.repair.regions import Mask

_LEAST_FRAMES, _MOST_FRAMES, _LEAD_FRAMES = round(2.5 * FPS), 5 * FPS, FPS
_STRETCH_SECONDS = 25  # This much of a video is held in memory at a time, and shares one median picture.
_LONGEST_GAP_SECONDS = 0.5
_LEAST_HEIGHT = 50  # In pixels at the detector's size.
_LEAST_TRAVEL = 0.15  # A person counts as moving if a side of their box travels this share of their height.


@dataclass(frozen=True, eq=False)
class Passage:
    """Up to five seconds of one person's track: frame numbers at `FPS` frames a second, and their (N, 4) boxes."""

    frames: range
    boxes: Floats
    class_id: int

    def walk_in(self, footage: Iterable[Pixels]) -> Walk:
        """The passage as a walk, with up to a second before and after it. `footage` must start at frame 0."""
        first = max(self.frames.start - _LEAD_FRAMES, 0)
        frames = list(islice(footage, first, self.frames.stop + _LEAD_FRAMES))
        boxes = dict(enumerate(self.boxes, self.frames.start - first))
        return Walk(frames, [boxes.get(number) for number in range(len(frames))], self.class_id)


@dataclass(frozen=True, eq=False)
class TrackedWearer(Passage):
    """Someone who moves through a `video`. The record holds no pixels, so it is small enough to keep or pickle.

    Boxes are in the video's pixels, and the (N, 96, 48) `silhouettes` span them.
    """

    video: Path
    silhouettes: Mask

    def walk(self) -> Walk:
        """Read the wearer's clean frames from the video."""
        walk = self.walk_in(pixels for pixels, _ in timed_frames(self.video, FPS))
        worn = (number for number, box in enumerate(walk.boxes) if box is not None)
        return replace(walk, silhouettes=dict(zip(worn, self.silhouettes, strict=True)))


def find_wearers(video: Path, detector: Detector, class_ids: Sequence[int]) -> Iterator[TrackedWearer]:
    """The people who move through a video and are large enough to dress. It is read lazily, 25 seconds at a time."""
    for part, frames in enumerate(stretches(video, _STRETCH_SECONDS)):
        start, background = part * _STRETCH_SECONDS * FPS, median_picture(frames)
        least_height = _LEAST_HEIGHT * len(background) / detector.resized_shape(*shape_of(background))[0]
        for passage in passages_in(frames, detector, class_ids):
            numbers, boxes = passage.frames, passage.boxes
            height = np.median(geometry.sizes(boxes)[:, 1])
            if height < least_height or np.ptp(boxes, axis=0).max() < _LEAST_TRAVEL * height:
                continue
            worn = zip(numbers, boxes, strict=True)
            silhouettes = np.array([silhouette(frames[number], background, box) for number, box in worn])
            if can_be_dressed(silhouettes):
                in_video = range(start + numbers.start, start + numbers.stop)
                yield TrackedWearer(in_video, boxes, passage.class_id, video, silhouettes)


def passages_in(
    frames: Sequence[Pixels], detector: Detector, class_ids: Sequence[int], *, every: int = 2
) -> Iterator[Passage]:
    """The people whom the detector follows for 2.5 seconds or more, when it sees one frame in `every`.

    A long track gives several passages, but each person's first comes before anyone's second.
    """
    follower, scores = Follower(_LONGEST_GAP_SECONDS), defaultdict[Trajectory, dict[int, float]](dict)
    for number in range(0, len(frames), every):
        found = detect_faintly(detector, frames[number], class_ids)
        for trajectory, score in follower.add(frames[number], found, number / FPS).items():
            if score:
                scores[trajectory][number] = score
    pieces = [
        (turn, numbers, trajectory)
        for trajectory, own_scores in scores.items()
        for turn, numbers in enumerate(_sure_pieces(own_scores))
    ]
    for _, numbers, trajectory in sorted(pieces, key=lambda piece: (piece[0], -len(piece[1]))):
        boxes = geometry.stack(trajectory.box_at(number / FPS) for number in numbers)
        yield Passage(numbers, geometry.clip(boxes, *shape_of(frames[0])), trajectory.class_id)


def _sure_pieces(scores: dict[int, float]) -> Iterator[range]:
    """The runs of 2.5 to 5 seconds in which a person's scores, given by frame number, are mostly confident."""
    end = max(scores) + 1
    for first in range(min(scores), end - _LEAST_FRAMES + 1, _MOST_FRAMES):
        numbers = range(first, min(first + _MOST_FRAMES, end))
        if np.median([scores[number] for number in numbers if number in scores] or 0) >= VICTIM_CONFIDENCE:
            yield numbers
