"""Weighing each check's evidence on the training photos, and setting the threshold on those kept aside."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor

from patchcanary.attacks.rendering import PRINT_LIKE, SHARP, wear
from patchcanary.core.scenes import Scene, Victim
from patchcanary.core.training import Progress
from patchcanary.evaluation.protocol import is_hidden, is_on
from patchcanary.guard.calibration import DEFAULT_SCALES, MAX_RATE, Calibration, Scale
from patchcanary.guard.evidence import CANARY, CHECKS, Evidence
from patchcanary.guard.examiner import Examiner

Cues = tuple[float, ...]


def weigh(
    examiner: Examiner,
    scenes: Sequence[Scene],
    attacks: Sequence[tuple[Victim, Tensor]],
    seed: int,
    progress: Progress,
) -> dict[str, Scale]:
    """Put the checks on one scale, so that a check with little to say takes few of the allowed false alarms."""
    rng = np.random.default_rng(seed)
    clean: list[Evidence] = []
    attacked: list[Evidence] = []
    total = len(scenes) + len(attacks)
    for index, scene in enumerate(scenes):
        progress("Weighing the checks", index / total)
        clean += examiner.examine(scene, examiner.available, rng).evidence
    for index, (victim, patch) in enumerate(attacks):
        progress("Weighing the checks", (len(scenes) + index + 1) / total)
        pixels, _ = wear(victim.scene.pixels, patch, victim.box[None], rng, rendering=(SHARP, PRINT_LIKE)[index % 2])
        scene = examiner.detector.look(pixels)
        if is_hidden(victim, scene.detections):
            evidence = examiner.examine(scene, examiner.available, rng).evidence
        else:
            # Nothing can appear here, but a canary can still die.
            evidence = examiner.examine(scene, {CANARY} & set(examiner.available), rng, victim.box[None]).evidence
        best = {it.check: it for it in sorted(evidence, key=Calibration().odds) if is_on(victim, it.box)}
        attacked += best.values()
    return {
        check: fit_scale(*([it.cues for it in side if it.check == check] for side in (clean, attacked)), prior)
        for check, prior in DEFAULT_SCALES.items()
    }


def fit_scale(clean: Sequence[Cues], attacked: Sequence[Cues], prior: Scale) -> Scale:
    """Logistic regression that stays near `prior` where examples are few, and never turns a cue against itself."""
    start = np.array([*prior.weights, prior.bias])
    leeway = np.array([*(0.5 * weight for weight in prior.weights), 2.5])
    rows = np.array([(*cues, 1.0) for cues in (*clean, *attacked)]).reshape(-1, len(start))
    signs = np.repeat([1, -1], [len(clean), len(attacked)])

    def cost(values: NDArray[np.float64]) -> float:
        return float(np.logaddexp(0, signs * (rows @ values)).sum() + 0.5 * (((values - start) / leeway) ** 2).sum())

    bounds = [*((0.2 * weight, None) for weight in prior.weights), (None, None)]
    *weights, bias = optimize.minimize(cost, start, bounds=bounds).x.tolist()
    return Scale(weights=tuple(weights), bias=bias)


def calibrate(
    examiner: Examiner,
    scales: dict[str, Scale],
    scenes: Sequence[Scene],
    *,
    false_alarms: float,
    draws: int,
    seed: int,
    progress: Progress,
) -> Calibration:
    """Check each clean photo as it is and as a poor JPEG, and keep the highest scores of every set of checks."""
    weighed = Calibration(scales=scales)
    rng = np.random.default_rng(seed)
    views: list[Sequence[Evidence]] = []
    for index, scene in enumerate(scenes):
        for view in (scene, examiner.detector.look(PRINT_LIKE.finish(scene.pixels))):
            views += [examiner.examine(view, examiner.available, rng).evidence for _ in range(draws)]
        progress("Calibrating", (index + 1) / len(scenes))
    clean = {}
    for count in range(1, len(CHECKS) + 1):
        for checks in itertools.combinations(examiner.available, count):
            scores = [[weighed.odds(it) for it in view if it.counts_for(checks)] for view in views]
            highest = sorted((round(max(view), 4) for view in scores if view), reverse=True)
            clean[",".join(checks)] = highest[: math.ceil(MAX_RATE * len(views))]
    return Calibration(scales=scales, false_alarms=false_alarms, photos=len(scenes), views=2 * draws, clean=clean)
