"""Running a plan: on photos, on a camera or on box tracks, for protection or for speed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from patchcanary.baselines.consistency import LENGTH, train_classifier
from patchcanary.bench.camera.run import measure_camera
from patchcanary.bench.defences.registry import check_name
from patchcanary.bench.photos.run import measure_photos
from patchcanary.bench.plan import BenchPlan
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.results import Measurement, require_own_folder, write_results
from patchcanary.bench.speed import measure_speed
from patchcanary.bench.statistics import rate_columns
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Budget, Run
from patchcanary.media.labels import CLASSES, read_tracks
from patchcanary.media.sources import files_in

_ONLY_ON_A_CAMERA = "cutouts", "clips"
_ONLY_ON_PHOTOS = "attacks", "paired", "labels", "canaries", "woodpeckers", "tracks", "areas", "pieces", "shapes"


def run_bench(
    plan: BenchPlan,
    load: Callable[[str | None], Detector],
    out: Path,
    progress: Progress = no_progress,
    *,
    speed: bool = False,
    ray: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Write every output into `out`, and return what `results.json` holds. `load(None)` is the default detector."""
    _check(plan, speed=speed, is_shared=bool(ray or workers))
    mode = "speed" if speed else "camera" if plan.camera else "photos"
    require_own_folder(out, mode)
    measurements = [(dict[str, Any](), measure_tracks(Path(plan.tracks), plan, progress))] if plan.tracks else []
    names: list[str | None] = [*plan.detectors] or [None]
    for name in names if plan.test or plan.clean or plan.clips else []:
        prepare = Preparation.of(plan, load(name), name, out, progress)
        on_photos = partial(measure_photos, load=partial(load, name), ray=ray, workers=workers)
        measured = measure_speed(prepare, name) if speed else (measure_camera if plan.camera else on_photos)(prepare)
        is_ambiguous = [Path(other).name for other in plan.detectors].count(prepare.detector.name) > 1
        measurements.append(({"detector": name if is_ambiguous else prepare.detector.name}, measured))
    return write_results(out, mode, {"plan": plan.model_dump(), "threads": torch.get_num_threads()}, measurements)


def _check(plan: BenchPlan, *, speed: bool, is_shared: bool) -> None:
    """Raise on a mistake that can be seen before any time goes into loading or training."""
    if ignored := [key for key in (_ONLY_ON_PHOTOS if plan.camera else _ONLY_ON_A_CAMERA) if getattr(plan, key)]:
        raise PatchcanaryError(f"{ignored[0]} would do nothing {'with' if plan.camera else 'without'} --camera")
    if plan.camera and is_shared:
        raise PatchcanaryError("--camera runs in one process: leave out --ray and --workers")
    if not plan.test and (speed or not (plan.clean or plan.clips or plan.tracks)):
        raise PatchcanaryError("there is nothing to test on: give photos or videos with --test")
    if plan.cutouts and not plan.patches:
        raise PatchcanaryError("the cut-outs have nothing to wear: give --patch, such as --patch shipped")
    training = {file.resolve() for file in files_in(plan.train)}
    if both := [file for file in files_in([*plan.test, *plan.clean]) if file.resolve() in training]:
        raise PatchcanaryError(f"{both[0]}: it is in both --train and --test: keep them apart")
    for name in plan.defences:
        check_name(name)


def measure_tracks(folder: Path, plan: BenchPlan, progress: Progress) -> Measurement:
    """PercepGuard's table. Every third video is kept for the test, and its tracks are judged once, at their middle."""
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
