"""Weighing each check's evidence on the training photos, and setting the threshold on those kept aside."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor

from patchcanary.attacks.rendering import PRINT_LIKE, SHARP, wear
from patchcanary.core.chance import pick
from patchcanary.core.scenes import Scene, Victim
from patchcanary.core.training import Progress
from patchcanary.evaluation.protocol import is_hidden, is_on
from patchcanary.guard.calibration import MAX_RATE, PRIOR, Calibration, Scale
from patchcanary.guard.evidence import CUES, Examination
from patchcanary.guard.examiner import Examiner

Cues = tuple[float, ...]
_CLEAN_WEIGHT = 4.0
_MASK = CUES.index("mask")


def weigh(
    examiner: Examiner,
    scenes: Sequence[Scene],
    attacks: Sequence[tuple[Victim, Tensor]],
    seed: int,
    progress: Progress,
) -> dict[str, Scale]:
    """A scale for each set of checks, so that a check with little to say takes few of the allowed false alarms."""
    rng, total = np.random.default_rng(seed), len(scenes) + len(attacks)
    clean, attacked = [], []
    for index, scene in enumerate(scenes):
        progress("Weighing the checks", index / total)
        clean.append(examiner.examine(scene, rng))
    for index, (victim, patch) in enumerate(attacks):
        progress("Weighing the checks", (len(scenes) + index + 1) / total)
        pixels, _ = wear(victim.scene.pixels, patch, victim.box[None], rng, rendering=pick((SHARP, PRINT_LIKE), rng))
        if is_hidden(victim, (scene := examiner.detector.look(pixels)).detections):
            attacked.append((victim, examiner.examine(scene, rng)))
    scales = {}
    for checks in _sets_of(examiner.available):
        on_victims = (
            [it for it in PRIOR.weigh(found.under(checks)) if is_on(victim, it[1].suspect.patch.box)]
            for victim, found in attacked
        )
        positives = [weighed[0][1].cues for weighed in on_victims if weighed]
        # An attacker can train against the segmenter, so the other cues must be able to stand without it.
        positives += [(*cues[:_MASK], 0.0, *cues[_MASK + 1 :]) for cues in positives[::4]]
        negatives = [it.cues for found in clean for it in found.under(checks) if it.positive]
        scales[",".join(checks)] = fit_scale(negatives, positives, PRIOR)
    return scales


def fit_scale(clean: Sequence[Cues], attacked: Sequence[Cues], prior: Scale) -> Scale:
    """Logistic regression that stays near `prior` where examples are few, and never turns a cue against itself."""
    start = np.array([*prior.weights, prior.bias])
    leeway = np.array([*(0.25 * weight for weight in prior.weights), 3.0])
    rows = np.array([(*cues, 1.0) for cues in (*clean, *attacked)]).reshape(-1, len(start))
    signs, costs = (np.repeat(values, [len(clean), len(attacked)]) for values in ([1, -1], [_CLEAN_WEIGHT, 1]))

    def cost(values: NDArray[np.float64]) -> float:
        return float(costs @ np.logaddexp(0, signs * (rows @ values)) + 0.5 * (((values - start) / leeway) ** 2).sum())

    bounds = [*((0.1 * weight, None) for weight in prior.weights), (None, None)]
    *weights, bias = optimize.minimize(cost, start, bounds=bounds).x.tolist()
    return Scale.model_validate({"weights": weights, "bias": bias})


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
    rng = np.random.default_rng(seed)
    views: list[Examination] = []
    for index, scene in enumerate(scenes):
        for view in (scene, examiner.detector.look(PRINT_LIKE.finish(scene.pixels))):
            views += [examiner.examine(view, rng) for _ in range(draws)]
        progress("Calibrating", (index + 1) / len(scenes))
    clean = {}
    for checks in _sets_of(examiner.available):
        name = ",".join(checks)
        strongest = (odds for view in views for odds, _ in scales[name].weigh(view.under(checks))[:1])
        clean[name] = sorted((round(odds, 4) for odds in strongest), reverse=True)[: math.ceil(MAX_RATE * len(views))]
    return Calibration(scales=scales, false_alarms=false_alarms, photos=len(scenes), views=2 * draws, clean=clean)


def _sets_of(checks: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (chosen for count in range(len(checks)) for chosen in itertools.combinations(checks, count + 1))
