"""PercepGuard on box tracks, under their own class and under a wrong one."""

from pathlib import Path

from patchcanary.baselines.percepguard import LENGTH, train_classifier
from patchcanary.bench.plan import BenchPlan
from patchcanary.bench.results import Row, rate_columns
from patchcanary.bench.statistics import rate_by_photo
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress
from patchcanary.gradients.loop import Budget, Run
from patchcanary.media.kitti import CLASSES, read_tracks


def track_rows(folder: Path, plan: BenchPlan, progress: Progress) -> list[Row]:
    """Every third video is kept for the test, and each of its tracks is judged once, at its middle."""
    tracks = [track for track in read_tracks(folder) if len(track.boxes) >= LENGTH]
    aside = sorted({track.video for track in tracks})[1::3]
    if not aside:
        raise PatchcanaryError(f"{folder} must have tracks of {LENGTH} frames from two videos: one trains, one tests")
    run = Run("Training PercepGuard", Budget(steps=400 if plan.quick else 2000), plan.seed, progress=progress)
    classifier = train_classifier([track for track in tracks if track.video not in aside], run)
    rows = []
    for label in CLASSES:
        pieces = [it.boxes[: (len(it.boxes) + LENGTH) // 2] for it in tracks if it.video in aside and it.label == label]
        alarms = [
            (number, given, classifier.doubt(boxes, given) > 0.5)
            for number, boxes in enumerate(pieces)
            for given in CLASSES
        ]
        rates = {
            "recall": rate_by_photo((number, alarm) for number, given, alarm in alarms if given != label),
            "false_alarms": rate_by_photo((number, alarm) for number, given, alarm in alarms if given == label),
        }
        rows += [{"defence": "percepguard", "class": label} | rate_columns(rates)] if pieces else []
    return rows
