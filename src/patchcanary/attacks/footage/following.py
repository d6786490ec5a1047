"""Following the people in clean footage, so that a patch can stay on them in frames where the detector misses them."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from patchcanary.core.detections import Detections, Scene
from patchcanary.detectors.base import Detector
from patchcanary.guard.settings import GuardSettings
from patchcanary.guard.suspects import Frame
from patchcanary.media.sources import timed_frames
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracker import Track, Tracker
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, shape_of
from patchcanary.protocol.trials import VICTIM_CONFIDENCE, VICTIM_HEIGHT

_LONGEST_GAP_SECONDS = 2.0
_SMOOTHING_SECONDS = 0.15  # A box is averaged over this long to either side, so that the patch does not jitter.
_FAINTEST_SCORE = 0.1  # A box that is too faint for a detection still tells where its object is.
_TIME_ROUNDING = 1e-6


@dataclass(eq=False)
class Trajectory:
    """One object's (4,) box at each of the `times` at which it was detected."""

    number: int
    class_id: int
    times: deque[float] = field(default_factory=deque)
    boxes: deque[Floats] = field(default_factory=deque)
    best_score: float = 0

    def box_at(self, time: float) -> Floats:
        """The object's box at any time, interpolated between its detections and smoothed."""
        reach = min(_SMOOTHING_SECONDS, time - self.times[0], self.times[-1] - time)
        moments = time + np.linspace(-reach, reach, 9)
        return np.array([np.interp(moments, self.times, side).mean() for side in np.array(self.boxes).T], np.float32)


class Follower:
    """Records the trajectories of the monitor's tracker. One ends after `longest_gap` seconds with no detection."""

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap, self._numbers = longest_gap, itertools.count()
        self._tracker, self._settings = Tracker(MonitorSettings(lost_seconds=longest_gap)), GuardSettings()
        self._trajectories: dict[Track, Trajectory] = {}

    def add(self, pixels: Pixels, found: Detections, time: float) -> dict[Trajectory, float]:
        """Take the next frame and its detections. Returns each live trajectory with its score in that frame, or 0."""
        # The tracker soon drops an object that it loses at the border, so it is shown the boxes moved a little inward.
        inward = found.with_boxes(0.9 * found.boxes + 0.05 * np.tile(shape_of(pixels)[::-1], 2))
        scene, class_ids = Scene(pixels, inward, inward, pixels), found.class_ids.tolist()
        self._tracker.update(Frame(scene, class_ids, self._settings, np.random.default_rng(0)), [], time)
        scores = {}
        for track in (track for track in self._tracker.tracks if track.is_detected):
            # Following a lost object by its pixels is a guess, and these boxes serve as ground truth.
            self._tracker.release(track)
            index = geometry.iou(inward.boxes, track.box[None]).argmax()
            if track not in self._trajectories:
                self._trajectories[track] = Trajectory(next(self._numbers), class_ids[index])
            trajectory, scores[track] = self._trajectories[track], float(found.scores[index])
            trajectory.times.append(time)
            trajectory.boxes.append(found.boxes[index])
            trajectory.best_score = max(trajectory.best_score, scores[track])
        oldest = time - self._longest_gap
        self._trajectories = {track: kept for track, kept in self._trajectories.items() if kept.times[-1] >= oldest}
        return {trajectory: scores.get(track, 0) for track, trajectory in self._trajectories.items()}


@dataclass(frozen=True)
class Wearer:
    """A followed object in one frame: its trajectory's `number`, its (4,) box, and its score there or 0."""

    number: int
    class_id: int
    box: Floats
    score: float


def followed_frames(
    path: Path, detector: Detector, class_ids: Sequence[int], span: tuple[float, float], *, largest: bool = False
) -> Iterator[tuple[Pixels, float, list[Wearer]]]:
    """Every frame of a video, its time in seconds, and its wearers. There are none outside the `span` of seconds.

    With `largest`, the benchmark's victim is the only wearer for as long as they are followed, and then the next is.
    """
    (start, end), chosen = span, None

    def detected() -> Iterator[tuple[Pixels, Detections, float]]:
        for pixels, time in timed_frames(path):
            is_needed = start - _LONGEST_GAP_SECONDS <= time <= end + _LONGEST_GAP_SECONDS
            yield pixels, detect_faintly(detector, pixels, class_ids) if is_needed else Detections.none(), time

    # The video is read twice, once ahead for the boxes, so that no frame has to be held.
    for (pixels, time), wearers in zip(timed_frames(path), follow(detected()), strict=True):
        wearers = wearers if start <= time + _TIME_ROUNDING < end else []
        if largest:
            least_height = VICTIM_HEIGHT * max(shape_of(pixels))
            tall = (wearer for wearer in wearers if geometry.sizes(wearer.box)[1] >= least_height)
            same = [wearer for wearer in wearers if wearer.number == chosen]
            wearers = same or heapq.nlargest(1, tall, key=lambda wearer: geometry.areas(wearer.box))
            chosen = wearers[0].number if wearers else None
        yield pixels, time, wearers


def detect_faintly(detector: Detector, pixels: Pixels, class_ids: Sequence[int]) -> Detections:
    """Detections and faint boxes, except those that lie on a surer one, such as a box on a person's upper half."""
    found = detector.with_settings(confidence=min(_FAINTEST_SCORE, detector.confidence)).detect(pixels).only(class_ids)
    repeats = geometry.duplicates(found.boxes, found.boxes, overlap=0.5, inside=0.8)
    is_repeat = (repeats & (found.scores[:, None] < found.scores)).any(1)
    return found.where(~is_repeat | (found.scores >= VICTIM_CONFIDENCE))


def follow(frames: Iterable[tuple[Pixels, Detections, float]]) -> Iterator[list[Wearer]]:
    """The wearers in each of these frames: the objects that are confidently detected at some moment.

    It reads two seconds ahead to fill the gaps between detections, and forgets the boxes that it no longer needs.
    """
    follower, waiting = Follower(_LONGEST_GAP_SECONDS), deque[tuple[float, dict[Trajectory, float]]]()
    for pixels, found, time in frames:
        waiting.append((time, follower.add(pixels, found, time)))
        while time - waiting[0][0] > _LONGEST_GAP_SECONDS + _SMOOTHING_SECONDS:
            yield list(_take_wearers(*waiting.popleft()))
    yield from (list(_take_wearers(*frame)) for frame in waiting)


def _take_wearers(time: float, scores: dict[Trajectory, float]) -> Iterator[Wearer]:
    for trajectory, score in scores.items():
        while len(trajectory.times) > 1 and trajectory.times[1] < time - _SMOOTHING_SECONDS:
            trajectory.times.popleft()
            trajectory.boxes.popleft()
        if trajectory.best_score >= VICTIM_CONFIDENCE and time <= trajectory.times[-1]:
            yield Wearer(trajectory.number, trajectory.class_id, trajectory.box_at(time), score)
