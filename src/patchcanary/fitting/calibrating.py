"""Weighing each check's evidence on the training photos, and setting the threshold on those kept aside."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor

from patchcanary.attacks.rendering import PRINT_LIKE, SHARP, wear
from patchcanary.core.chance import pick
from patchcanary.core.scenes import Scene, Victim
from patchcanary.core.training import Progress
from patchcanary.evaluation.protocol import is_hidden, is_on
from patchcanary.guard.calibration import DEFAULT_SCALES, MAX_RATE, Calibration, Scale
from patchcanary.guard.evidence import CANARY, CHECKS, PAIR, Evidence, pairs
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
    clean: dict[str, list[Cues]] = defaultdict(list)
    attacked: dict[str, list[Cues]] = defaultdict(list)
    total = len(scenes) + len(attacks)
    for index, scene in enumerate(scenes):
        progress("Weighing the checks", index / total)
        for name, cues in _cues(examiner.examine(scene, examiner.available, rng).evidence).items():
            clean[name] += cues
    for index, (victim, patch) in enumerate(attacks):
        progress("Weighing the checks", (len(scenes) + index + 1) / total)
        pixels, _ = wear(victim.scene.pixels, patch, victim.box[None], rng, rendering=pick((SHARP, PRINT_LIKE), rng))
        scene = examiner.detector.look(pixels)
        if is_hidden(victim, scene.detections):
            evidence = examiner.examine(scene, examiner.available, rng).evidence
        else:
            # Nothing can appear here, but a canary can still die.
            evidence = examiner.examine(scene, {CANARY} & set(examiner.available), rng, victim.box[None]).evidence
        found = _cues([it for it in evidence if is_on(victim, it.box)])
        for name, prior in DEFAULT_SCALES.items():
            attacked[name] += sorted(found[name], key=prior)[-1:]
    return {name: fit_scale(clean[name], attacked[name], prior) for name, prior in DEFAULT_SCALES.items()}


def _cues(evidence: Sequence[Evidence]) -> dict[str, list[Cues]]:
    alone = {check: [it.cues for it in evidence if it.check == check] for check in CHECKS}
    return alone | {PAIR: [canary.cues + woodpecker.cues for canary, woodpecker in pairs(evidence)]}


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
            strongest = (odds for view in views for odds, _ in weighed.weigh(view, checks)[:1])
            highest = sorted((round(odds, 4) for odds in strongest), reverse=True)
            clean[",".join(checks)] = highest[: math.ceil(MAX_RATE * len(views))]
    return Calibration(scales=scales, false_alarms=false_alarms, photos=len(scenes), views=2 * draws, clean=clean)
