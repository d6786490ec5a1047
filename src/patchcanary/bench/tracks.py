"""PercepGuard on box tracks, under their own class and under a wrong one."""

from pathlib import Path

from patchcanary.baselines.percepguard import LENGTH, train_classifier
from patchcanary.bench.plan import BenchPlan
from patchcanary.bench.results import Measurement
from patchcanary.bench.statistics import rate_columns
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress
from patchcanary.gradients.loop import Budget, Run
from patchcanary.media.labels import CLASSES, read_tracks


def measure_tracks(folder: Path, plan: BenchPlan, progress: Progress) -> Measurement:
    """Every third video is kept for the test, and each of its tracks is judged once, at its middle."""
    tracks = [track for track in read_tracks(folder) if len(track.boxes) >= LENGTH]
    aside = sorted({track.video for track in tracks})[1::3]
    if not aside:
        raise PatchcanaryError(f"{folder} must have tracks of {LENGTH} frames from two videos: one trains, one tests")
    run = Run("Training PercepGuard", Budget(steps=400 if plan.quick else 2000), plan.seed, progress=progress)
    classifier = train_classifier([track for track in tracks if track.video not in aside], run)
    rows = []
    for label in CLASSES:
        own = (track.boxes for track in tracks if track.video in aside and track.label == label)
        pieces = list(enumerate(boxes[: (len(boxes) + LENGTH) // 2] for boxes in own))
        wrong = [
            (number, classifier.doubt(boxes, other) > 0.5)
            for number, boxes in pieces
            for other in CLASSES
            if other != label
        ]
        right = [(number, classifier.doubt(boxes, label) > 0.5) for number, boxes in pieces]
        if pieces:
            rows.append({"defence": "percepguard", "class": label} | rate_columns(recall=wrong, false_alarms=right))
    return Measurement({"tracks": rows})
