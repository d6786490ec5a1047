"""Following people from frame to frame. The monitor's own tracker is under test, so it cannot give the truth."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from patchcanary.core.detections import Detections
from patchcanary.detectors.base import Detector
from patchcanary.media.clips import timed_frames
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, shape_of
from patchcanary.protocol.victims import VICTIM_CONFIDENCE, VICTIM_HEIGHT

_SAME_PERSON = 0.3
"""The IoU that links a person's box to where they are expected."""
_LONGEST_GAP, _SPEED_SECONDS, _STEADYING = 2.0, 0.5, 0.15
"""In seconds: how long a wearer may be lost, how far back their speed is measured, and the reach of a box's mean."""
_SIDEWAYS_SPEED = 0.6
"""In their own heights a second. Boxes are widened by this before they are linked, since a person is narrow."""
_FOLLOWED_FROM = 0.1
"""A box that is too faint for a detection still tells where its wearer is."""
_ROUNDING = 1e-6
"""Of a frame's time, in seconds."""


@dataclass(eq=False)
class Track:
    """One object's (4,) box at each of the `times` at which it was detected."""

    number: int
    class_id: int
    times: deque[float] = field(default_factory=deque)
    boxes: deque[Floats] = field(default_factory=deque)
    best_score: float = 0

    def expected_at(self, time: float) -> Floats:
        """Where it will be if it keeps its latest speed."""
        since = max(self.times[-1] - _SPEED_SECONDS, self.times[0])
        move = geometry.centres(self.boxes[-1]) - geometry.centres(self.box_at(since))
        speed = move / max(self.times[-1] - since, _SPEED_SECONDS)
        return geometry.moved(self.boxes[-1], *(speed * (time - self.times[-1])).tolist())

    def box_at(self, time: float, reach: float = 0) -> Floats:
        """Its box on the line between its detections, as a mean over `reach` seconds to either side."""
        reach = min(reach, time - self.times[0], self.times[-1] - time)
        moments = time + np.linspace(-reach, reach, 9)
        return np.array([np.interp(moments, self.times, side).mean() for side in np.array(self.boxes).T], np.float32)


@dataclass
class Linker:
    """Links each frame's detections to tracks. One ends when it has been lost for over `longest_gap` seconds."""

    longest_gap: float
    tracks: list[Track] = field(default_factory=list)
    """Those that have not ended."""
    _latest: float = 0
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def add(self, found: Detections, time: float) -> list[Track]:
        """The track of each of the next frame's detections."""
        # Someone who was lost may have stopped, or gone on.
        last_seen = geometry.stack(track.boxes[-1] for track in self.tracks)
        expected = geometry.stack(track.expected_at(time) for track in self.tracks)
        margin = _SIDEWAYS_SPEED * min(time - self._latest, _SPEED_SECONDS)
        detected = _widened(found.boxes, margin)
        overlaps = np.max([geometry.iou(_widened(boxes, margin), detected) for boxes in (last_seen, expected)], axis=0)
        # A lost track must not take a box from one that is being followed, or one person would have both.
        is_current = np.array([it.times[-1] == self._latest for it in self.tracks], bool)
        preference = (overlaps + is_current[:, None]) * (overlaps >= _SAME_PERSON)
        pairs = zip(*linear_sum_assignment(preference, maximize=True), strict=True)
        continued = {int(index): self.tracks[row] for row, index in pairs if overlaps[row, index] >= _SAME_PERSON}
        linked = []
        for index, (box, score, class_id) in enumerate(zip(found.boxes, found.scores, found.class_ids, strict=True)):
            if (track := continued.get(index)) is None:
                self.tracks.append(track := Track(next(self._numbers), int(class_id)))
            track.times.append(time)
            track.boxes.append(box)
            track.best_score = max(track.best_score, float(score))
            linked.append(track)
        self.tracks = [it for it in self.tracks if time - it.times[-1] <= self.longest_gap]
        self._latest = time
        return linked


def _widened(boxes: Floats, margin: float) -> Floats:
    """(N, 4) boxes with this share of their height added to the left and to the right."""
    return boxes + margin * geometry.sizes(boxes)[:, 1:] * [-1, 0, 1, 0]


@dataclass(frozen=True)
class Wearer:
    """The steadied (4,) box of the track of this `number` in one frame. `score` is the detector's there, or 0."""

    number: int
    class_id: int
    box: Floats
    score: float


def followed_frames(
    path: Path, detector: Detector, class_ids: Sequence[int], span: tuple[float, float], *, largest: bool = False
) -> Iterator[tuple[Pixels, float, list[Wearer]]]:
    """Every frame of a video, its seconds since the first, and within the `span` of seconds its followed objects.

    With `largest`, only the benchmark's victim is given, for as long as they are followed, and then the next.
    """
    (start, end), chosen = span, None

    def detected() -> Iterator[tuple[Detections, float]]:
        for pixels, time in timed_frames(path):
            is_needed = start - _LONGEST_GAP <= time <= end + _LONGEST_GAP
            yield detect_faintly(detector, pixels, class_ids) if is_needed else Detections.none(), time

    # The video is read twice, once ahead for the boxes, so that no frame has to be held.
    for (pixels, time), wearers in zip(timed_frames(path), follow(detected()), strict=True):
        wearers = wearers if start <= time + _ROUNDING < end else []
        if largest:
            wearers = [it for it in wearers if it.number == chosen] or _largest(wearers, max(shape_of(pixels)))
            chosen = wearers[0].number if wearers else None
        yield pixels, time, wearers


def detect_faintly(detector: Detector, pixels: Pixels, class_ids: Sequence[int]) -> Detections:
    """Detections and faint boxes, except those that lie on a surer one, such as a box on a person's upper half."""
    found = detector.with_settings(confidence=min(_FOLLOWED_FROM, detector.confidence)).detect(pixels).only(class_ids)
    repeats = geometry.duplicates(found.boxes, found.boxes, overlap=0.5, inside=0.8)
    is_repeat = (repeats & (found.scores[:, None] < found.scores)).any(1)
    return found.where(~is_repeat | (found.scores >= VICTIM_CONFIDENCE))


def _largest(wearers: Sequence[Wearer], longer_side: int) -> list[Wearer]:
    tall = (it for it in wearers if geometry.sizes(it.box)[1] >= VICTIM_HEIGHT * longer_side)
    return heapq.nlargest(1, tall, key=lambda it: geometry.areas(it.box))


def follow(frames: Iterable[tuple[Detections, float]]) -> Iterator[list[Wearer]]:
    """For each frame's detections and time in seconds, the objects that are surely detected at some moment.

    It reads two seconds ahead, to fill the gaps in a track, and keeps no more than those and the two before.

    >>> def person(left): return Detections.of([[left, 0, left + 40, 100]], [0.9], [0], ["person"])
    >>> [it[0].box[0].item() for it in follow([(person(0), 0), (Detections.none(), 0.5), (person(10), 1)])]
    [0.0, 5.0, 10.0]
    """
    linker, waiting = Linker(_LONGEST_GAP), deque[tuple[float, dict[Track, float]]]()
    for found, time in frames:
        scores = dict(zip(linker.add(found, time), found.scores.tolist(), strict=True))
        waiting.append((time, {track: scores.get(track, 0) for track in linker.tracks}))
        while time - waiting[0][0] > _LONGEST_GAP + _STEADYING:
            yield _wearers_at(*waiting.popleft())
    yield from (_wearers_at(*it) for it in waiting)


def _wearers_at(time: float, scores: dict[Track, float]) -> list[Wearer]:
    """It also makes the tracks forget what no later frame needs."""
    for track in scores:
        while len(track.times) > 1 and track.times[1] < min(time, track.times[-1]) - _SPEED_SECONDS:
            track.times.popleft()
            track.boxes.popleft()
    present = (it for it in scores if it.best_score >= VICTIM_CONFIDENCE and time <= it.times[-1])
    return [Wearer(it.number, it.class_id, it.box_at(time, _STEADYING), scores[it]) for it in present]
