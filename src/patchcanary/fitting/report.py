"""What a new guard does on the photos that were kept aside."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from patchcanary.attacks.applier import trials
from patchcanary.attacks.wearing import PRINT_LIKE, SHARP
from patchcanary.core.progress import Progress
from patchcanary.guard.calibration import photos_needed, photos_to_give, upper_bound
from patchcanary.guard.guard import Guard
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import RESTORED_IOU, Victim, is_on

ENOUGH_ATTACKS = 30
"""With fewer successful attacks, a guard that catches every one may still miss one in ten."""


class FitReport(BaseModel):
    """Counts on the photos kept aside. Of the `attacks`, `hidden` succeeded; the next two count among those."""

    training_photos: int = 0
    clean_photos: int
    clean_views: int
    false_alarms: int
    false_alarm_bound: float | None
    """The rate's upper bound at 90% confidence. It is None for video, whose frames are not independent."""
    attacks: int = 0
    hidden: int = 0
    caught: int = 0
    restored: int = 0
    notes: list[str] = []


def measure(guard: Guard, victims: Sequence[Victim], patch: Pixels, seed: int, progress: Progress) -> FitReport:
    """Put the patch on each victim, by turns sharp and print-like, and count what the guard does."""
    calibration, rng = guard.calibration, np.random.default_rng(seed)
    setting = guard.detector.size, guard.detector.confidence
    [clean] = (scores for scores in calibration.clean if (scores.size, scores.confidence) == setting)
    alarms = sum(score > guard.rule.threshold for score in clean.highest.get(",".join(guard.checks), []))
    report = FitReport(
        clean_photos=calibration.photos,
        clean_views=calibration.photos * calibration.views,
        false_alarms=alarms,
        false_alarm_bound=upper_bound(alarms / calibration.views, calibration.photos),
        attacks=len(victims),
    )
    for index, victim in enumerate(victims):
        trial = trials(guard.detector, [victim], index, rendering=(SHARP, PRINT_LIKE)[index % 2]).of(patch)
        if trial.outcome(victim) == "hidden":
            verdict = guard.judge(trial.scene, rng)
            report.hidden += 1
            report.caught += any(is_on(victim, finding.box) for finding in verdict.findings)
            report.restored += victim.confidence_in(verdict.detections, RESTORED_IOU) > 0
        progress("Measuring", (index + 1) / len(victims))
    report.notes = _caveats(report, calibration.false_alarms)
    return report


def _caveats(report: FitReport, rate: float) -> list[str]:
    notes = []
    if report.clean_photos < (needed := photos_needed(rate)):
        notes.append(
            f"{report.clean_photos} clean photos are too few to support {rate:.1%} false alarms, "
            f"which takes {needed} kept aside. The threshold lies above every one of them; "
            f"fit on {photos_to_give(rate)} or more."
        )
    if report.hidden < ENOUGH_ATTACKS:
        notes.append(
            f"{report.hidden} successful attacks are too few to tell how much this guard catches, which takes "
            f"{ENOUGH_ATTACKS}. Give more photos, --trials or --minutes, or measure it with `patchcanary bench`."
        )
    return notes
