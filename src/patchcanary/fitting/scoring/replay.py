"""Recording what a monitor observes along each track, so that a sequential test can be fitted and tried in seconds."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchcanary.fitting.scoring.regression import AGAINST, FOR, Bounds, logistic_regression
from patchcanary.guard.evidence import Features
from patchcanary.guard.guard import Guard
from patchcanary.guard.scoring import Linear, SequentialTest
from patchcanary.monitor.blindness import Blindness
from patchcanary.monitor.monitor import Monitor
from patchcanary.monitor.tracker import Track
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.playback import GIVEN_BACK_IOU, TimedFrames, Truth

_EAGER = SequentialTest(
    ratios=[
        Linear(weights={"odds": 1}, bias=2.5),
        Linear(weights={"cover": 1, "silhouette_gain": 2, "moving": 2}, bias=-5),
    ],
    limits=(-3, 1),
    threshold=1e6,
)
"""While recording, whatever any fitted test might follow up is followed up, and no incident cuts that short."""
_CLEAN_PEAK = {True: 0.4, False: 0.6}
"""The highest sum of a clean track, as a share of the threshold, by whether the guard has a hardened copy."""
_THRESHOLD, _LIMITS = 6.0, (-3.0, 4.0)
"""Two strong examinations make an incident. The fit scales the ratio to suit these."""
_ODDS_WEIGHTS = {"odds": (1, 1.5), "plain": (-0.5,), "novelty": (3, 6), "smallness": (0, -2, -4), "at_border": (0, -2)}
"""The weights to try for the ratio that reads the guard's odds on a newcomer. None is so large as to be a veto."""
_MOVER: Bounds = dict.fromkeys(("sure_cover", "repaint_gain", "silhouette_gain", "moving", "uncovered"), FOR)
_MOVER |= dict.fromkeys(("own", "control", "plain", "smallness", "crowded", "at_border"), AGAINST)
"""The features of the third ratio. No garment has a say in those that count for an attack."""
_WITHOUT_COPY: Bounds = dict.fromkeys(("best_look", "patch_likeness", "sighted_size"), FOR)
"""With no copy that ratio reads these too, since a garment that was made for such a guard passes it anyway."""
_SCALES = (0.75, 1, 1.5)
_BIASES = np.arange(0, -40, -0.25).tolist()
"""The biases to try, from the boldest. None is over 0, so an examination that shows nothing adds no evidence."""


@dataclass(frozen=True)
class Observation:
    """One examination of a track, or with no features one detection of it."""

    time: float
    features: Features | None
    is_on_wearer: bool


@dataclass(frozen=True)
class Recording:
    """The observations of each track in one clip, and the time at which its wearer hides, if it has one."""

    name: str
    tracks: list[list[Observation]]
    hidden_from: float | None


def record(guard: Guard, frames: TimedFrames, name: str, truth: Truth | None = None) -> Recording:
    """Play a clip to a monitor, and keep all that its sequential test is told."""
    monitor, tracks = Monitor(guard), defaultdict[Track, list[Observation]](list)
    camera, times = monitor.camera(), list[float]()

    def note(track: Track, features: Features | None) -> None:
        assert camera.scene is not None
        wearer = geometry.stack(box for box in (truth.boxes[len(times) - 1 : len(times)] if truth else ()) if box)
        overlap = geometry.iou(camera.scene.to_source(track.box)[None], wearer).max(initial=0)
        tracks[track].append(Observation(times[-1], features, bool(overlap >= GIVEN_BACK_IOU / 2)))

    camera.test, camera.recorder, camera.blindness = _EAGER, note, Blindness(frozen_seconds=None)
    for pixels, time in frames:
        times.append(time)
        monitor.update(pixels, time=time)
    examined = [track for track in tracks.values() if any(observation.features for observation in track)]
    return Recording(name, examined, times[truth.hidden.index(True)] if truth else None)


def sums(test: SequentialTest, track: Sequence[Observation]) -> list[float]:
    """The test's sum after each of a track's observations."""
    return list(itertools.accumulate((observation.features for observation in track), test.step, initial=0.0))[1:]


def delay(test: SequentialTest, recording: Recording) -> float | None:
    """The seconds until an incident would start on the clip's wearer, or None if none would."""
    starts = [
        observation.time
        for track in recording.tracks
        for observation, total in zip(track, sums(test, track), strict=True)
        if observation.is_on_wearer and total >= test.threshold
    ]
    return min(starts) - recording.hidden_from if starts and recording.hidden_from is not None else None


def peak(test: SequentialTest, recording: Recording) -> float:
    """The highest sum of any of a clip's tracks, as a share of the threshold."""
    return max((max(sums(test, track)) for track in recording.tracks), default=0.0) / test.threshold


def fit_sequential_test(recordings: Sequence[Recording], *, has_copy: bool = True) -> SequentialTest:
    """Of the tests that keep every clean track well under the threshold, the one that catches most clips soonest."""
    attacked = [recording for recording in recordings if recording.hidden_from is not None]
    clean = [recording for recording in recordings if recording.hidden_from is None]

    def merit(test: SequentialTest) -> float:
        delays = (delay(test, recording) for recording in attacked)
        return sum(1 - 0.1 * min(seconds, 4) for seconds in delays if seconds is not None)

    def boldest(earlier: list[Linear], weights: dict[str, float]) -> SequentialTest:
        """The test with one more ratio, of these weights and the highest bias that the clean tracks allow."""

        def with_bias(bias: float) -> SequentialTest:
            ratio = Linear(weights={name: weight for name, weight in weights.items() if weight}, bias=bias)
            return SequentialTest(ratios=[*earlier, ratio], limits=_LIMITS, threshold=_THRESHOLD)

        def is_quiet(bias: float) -> bool:
            return all(peak(with_bias(bias), recording) <= _CLEAN_PEAK[has_copy] for recording in clean)

        return with_bias(_BIASES[bisect_left(_BIASES, True, hi=len(_BIASES) - 1, key=is_quiet)])

    grid = (dict(zip(_ODDS_WEIGHTS, weights, strict=True)) for weights in itertools.product(*_ODDS_WEIGHTS.values()))
    # The first ratio needs no motion, so it holds for someone who stands still from the first frame.
    still = boldest([], {"odds": 1.5, "plain": -0.5})
    novel = max((boldest(still.ratios, weights) for weights in grid), key=merit)
    uncaught = [recording for recording in recordings if delay(novel, recording) is None]
    fitted = _mover_weights(uncaught, _MOVER if has_copy else _MOVER | _WITHOUT_COPY) | {"discount": -1}
    scaled = ({name: round(scale * weight, 3) for name, weight in fitted.items()} for scale in _SCALES)
    mover = max((boldest(novel.ratios, weights) for weights in scaled), key=merit)
    # The last ratio holds for a sure patch on someone who is still and hard to recognise, as when they lie.
    return boldest(mover.ratios, {"odds": 1, "patch_likeness": 12, "discount": -1})


def _mover_weights(recordings: Sequence[Recording], bounds: Bounds) -> dict[str, float]:
    """The weights of a regression that tells the examinations of these wearers from those of clean footage."""
    examples = [
        (observation.features, observation.is_on_wearer)
        for recording in recordings
        for observation in itertools.chain(*recording.tracks)
        if observation.features and (observation.is_on_wearer or recording.hidden_from is None)
    ]
    return logistic_regression([row for row, _ in examples], [label for _, label in examples], bounds).weights
