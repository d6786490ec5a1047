"""Setting the thresholds, on the photos that were kept aside."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from patchcanary.core.progress import Progress
from patchcanary.guard.calibration import MAX_RATE, Calibration, CleanScores
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.scoring import Rule, shipped_scoring
from patchcanary.guard.settings import sets_of
from patchcanary.guard.suspects import Frame
from patchcanary.ops.pixels import Pixels, through_jpeg

_POOR_JPEG = 60


def calibrate(
    examiner: Examiner,
    photos: Sequence[Pixels],
    *,
    false_alarms: float,
    sizes: Sequence[int] = (),
    confidences: Sequence[float] = (),
    draws: int = 1,
    seed: int,
    progress: Progress,
) -> Calibration:
    """Check each clean photo as it is and as a poor JPEG, and keep the highest scores of every set of checks.

    That is done at the detector's own size and confidence, and at every pair with these further ones.
    """
    detector, rng = examiner.detector, np.random.default_rng(seed)
    shipped = shipped_scoring(has_copy=bool(examiner.copy))
    rules = [Rule(checks, shipped.scorings[",".join(checks)]) for checks in sets_of(examiner.available)]
    sizes, confidences = sorted({detector.size, *sizes}), sorted({detector.confidence, *confidences})
    scores: dict[tuple[int, float], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for index, photo in enumerate(photos):
        for size in sizes:
            sized = replace(examiner, detector=detector.with_settings(size=size, confidence=confidences[0]))
            for pixels in [photo, through_jpeg(photo, _POOR_JPEG)] * draws:
                for confidence, frame in zip(confidences, frames_at(sized, pixels, confidences, rng), strict=True):
                    for name, odds in _highest_odds(sized, frame, rules):
                        scores[size, confidence][name].append(round(odds, 3))
        progress("Calibrating", (index + 1) / len(photos))
    kept = math.ceil(MAX_RATE * len(photos) * 2 * draws) + 1
    clean = [
        CleanScores(
            size=size,
            confidence=confidence,
            highest={name: sorted(odds, reverse=True)[:kept] for name, odds in scores[size, confidence].items()},
        )
        for size in sizes
        for confidence in confidences
    ]
    fitted = shipped.model_copy(update={"scorings": {",".join(rule.checks): rule.scoring for rule in rules}})
    return Calibration(fitted=fitted, false_alarms=false_alarms, photos=len(photos), views=2 * draws, clean=clean)


def frames_at(examiner: Examiner, pixels: Pixels, confidences: Sequence[float], rng: Generator) -> list[Frame]:
    """A picture as it is at each of these confidences, none under the detector's. They share the whole-frame passes."""
    [frame] = examiner.searched(examiner.frames([examiner.detector.look(pixels)], [rng]), examiner.available)
    found = frame.scene.detections
    scenes = (replace(frame.scene, detections=found.where(found.scores > confidence)) for confidence in confidences)
    return [replace(frame, scene=scene) for scene in scenes]


def _highest_odds(examiner: Examiner, frame: Frame, rules: Sequence[Rule]) -> Iterator[tuple[str, float]]:
    """The frame's score for each set of checks that saw a sign. One examination with every check serves them all."""
    [evidence] = examiner.examine(
        [frame],
        [examiner.find_suspects(frame)],
        examiner.available,
        lambda examined: any(rule.scoring.is_still_suspect(examined.history) for rule in rules),
    )
    for rule in rules:
        if odds := [rule.odds(examined) for examined in evidence if rule.signs(examined)]:
            yield ",".join(rule.checks), max(odds)
