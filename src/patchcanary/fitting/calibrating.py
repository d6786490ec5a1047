"""Setting the thresholds, on the photos that were kept aside."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from patchcanary.attacks.rendering import PRINT_LIKE
from patchcanary.core.progress import Progress
from patchcanary.core.scene import Scene
from patchcanary.guard.calibration import MAX_RATE, Calibration
from patchcanary.guard.evidence import Examination
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.rule import Rule, scale_for


def calibrate(
    examiner: Examiner,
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
            views += examiner.examine_all([view] * draws, [rng] * draws, [torch.zeros(0, 4)] * draws)
        progress("Calibrating", (index + 1) / len(scenes))
    clean, scales = {}, {",".join(checks): scale_for(checks) for checks in _sets_of(examiner.available)}
    for checks in _sets_of(examiner.available):
        name = ",".join(checks)
        strongest = (odds for view in views for odds, _ in Rule(checks, scales[name]).weigh(view)[:1])
        clean[name] = sorted((round(odds, 4) for odds in strongest), reverse=True)[: math.ceil(MAX_RATE * len(views))]
    return Calibration(scales=scales, false_alarms=false_alarms, photos=len(scenes), views=2 * draws, clean=clean)


def _sets_of(checks: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (chosen for count in range(len(checks)) for chosen in itertools.combinations(checks, count + 1))
