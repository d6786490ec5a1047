"""What a new guard does on the photos that were kept aside."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from patchcanary.core.progress import Progress
from patchcanary.evaluation.protocol import CARD, RESTORED_IOU, is_on, trials
from patchcanary.guard.calibration import photos_needed, photos_to_give, upper_bound
from patchcanary.guard.guard import Guard
from patchcanary.training.victims import Victim


class FitReport(BaseModel):
    training_photos: int
    clean_photos: int
    clean_views: int
    false_alarms: int
    false_alarm_bound: float | None
    """At 90% confidence. None for video, whose frames are not independent."""
    attacks: int = 0
    hidden: int = 0
    caught: int = 0
    restored: int = 0
    notes: list[str] = []


def measure(
    guard: Guard, victims: Sequence[Victim], patch: Tensor, training_photos: int, seed: int, progress: Progress
) -> FitReport:
    calibration = guard.calibration
    alarms = sum(score > guard.rule.threshold for score in calibration.clean[",".join(guard.checks)])
    report = FitReport(
        training_photos=training_photos,
        clean_photos=calibration.photos,
        clean_views=calibration.photos * calibration.views,
        false_alarms=alarms,
        false_alarm_bound=upper_bound(alarms / calibration.views, calibration.photos),
    )
    rng = np.random.default_rng(seed)
    for index, victim in enumerate(victims):
        rendering = ("sharp", "print-like")[index % 2]
        for trial in trials(guard.detector, victim, {"patch": patch}, index, renderings=[rendering]):
            report.attacks += trial.patch != CARD
            if trial.outcome == "hidden":
                verdict = guard.judge(trial.scene, rng)
                report.hidden += 1
                report.caught += any(is_on(victim, finding.box) for finding in verdict.findings)
                report.restored += victim.confidence_in(verdict.detections, RESTORED_IOU) > 0
        progress("Measuring", (index + 1) / len(victims))
    if calibration.photos < (needed := photos_needed(calibration.false_alarms)):
        report.notes.append(
            f"{calibration.photos} clean photos are too few to support {calibration.false_alarms:.1%} false alarms, "
            f"which takes {needed} kept aside. The threshold lies above every one of them; "
            f"fit on {photos_to_give(calibration.false_alarms)} or more."
        )
    if not report.hidden:
        advice = " Try more --minutes." if training_photos else ""
        report.notes.append(f"The fit's own attack hid nothing, so recall is unmeasured.{advice}")
    return report
