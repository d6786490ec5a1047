"""What `scan` or a `Monitor` costs, as a ratio to the bare detector on the same frames and runtime."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from patchcanary.attacks.wearing.photos import trials
from patchcanary.bench.camera.run import watchers_of
from patchcanary.bench.material import read_patches, video_files
from patchcanary.bench.plan import BenchPlan, Load
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.results import Row, require_own_folder, write_results
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.ultralytics import library_predictor
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.clips import timed_frames
from patchcanary.media.photos import load_photos
from patchcanary.media.sources import find_sources
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.playback import time_monitor
from patchcanary.protocol.victims import victims_in

_FRAMES, _WARMING_FRAMES = 48, 16
_PHOTOS_PER_ATTACK = 6
"""So many are tried for each attacked photo that is wanted."""


def run_speed(plan: BenchPlan, load: Load, out: Path, progress: Progress = no_progress) -> dict[str, Any]:
    """Write the table `speed`."""
    if not plan.test:
        raise PatchcanaryError("there is nothing to time: give photos or videos with --test")
    require_own_folder(out, "speed")
    rows = []
    for name in plan.detector_names:
        prepare = Preparation.of(plan, load(name), name, out, progress)
        guard = prepare.chosen_guard()
        own = {"detector": guard.detector.name, "runtime": guard.detector.runtime, "checks": ",".join(guard.checks)}
        timed = _monitor_rows(guard, prepare) if plan.camera else _scan_rows(guard, name, plan, progress)
        rows += [own | {"defence": "guard"} | row for row in timed]
    return write_results(out, "speed", {"plan": plan.model_dump(), "threads": torch.get_num_threads()}, {"speed": rows})


def _monitor_rows(guard: Guard, prepare: Preparation) -> Iterator[Row]:
    """Each defence against a hand-written loop, on every frame of each `test` video or folder of them."""
    runs = list(itertools.product(prepare.plan.test, watchers_of(guard, prepare).items()))
    for number, (footage, (defence, watcher)) in enumerate(runs):
        prepare.progress("Timing", number / len(runs))
        timings = [time_monitor(watcher, timed_frames(video)) for video in video_files([footage])]
        seconds = {"bare": sum(it.bare for it in timings), "guarded": sum(it.monitored for it in timings)}
        yield {"defence": defence, "frames": footage} | _costs(seconds, sum(it.frames for it in timings), batch=1)


def _scan_rows(guard: Guard, detector: str | None, plan: BenchPlan, progress: Progress) -> Iterator[Row]:
    """For each kind of frame, stage by stage: a row for batches and one for single frames."""
    library = None
    if detector and detector.lower().endswith(".pt"):
        library = library_predictor(Path(detector), nms_free=guard.detector.nms_iou is None)
    for label, frames in _frames_to_time(guard, plan):
        progress(f"Timing {label}", 0)
        # Long enough for a runtime to settle on these shapes, as it has after a scan's first seconds.
        for frame in frames[:_WARMING_FRAMES]:
            guard(frame)
        yield {"frames": label} | _timed(guard, frames, BATCH, None)
        yield {"frames": label} | _timed(guard, frames, 1, library)


def _frames_to_time(guard: Guard, plan: BenchPlan) -> Iterator[tuple[str, list[Pixels]]]:
    """Each video, all the photos, and the photos in which a patch hides the victim."""
    count, sources = min(plan.max_photos, _FRAMES), find_sources(plan.test)
    videos = [(it.path.name, [it.path]) for it in sources if it.is_video]
    stills = [it.path for it in sources if not it.is_video]
    for label, paths in [*videos, ("clean photos", stills)]:
        if frames := [photo.pixels for photo in load_photos(paths, lambda pixels: pixels, count)]:
            yield label, frames
    if (patches := list(read_patches(plan.patches)[0].values())) and stills:
        photos = [photo.pixels for photo in load_photos(stills, guard.detector.resize, _PHOTOS_PER_ATTACK * count)]
        if frames := list(itertools.islice(_attacked(guard, photos, patches), count)):
            yield "attacked photos", frames


def _attacked(guard: Guard, photos: Sequence[Pixels], patches: Sequence[Pixels]) -> Iterator[Pixels]:
    for index, photo in enumerate(photos):
        for victim in victims_in(guard.detector.look(photo), guard.protected)[:1]:
            trial = trials(guard.detector, [victim], index).of(patches[index % len(patches)])
            if trial.outcome(victim) == "hidden":
                yield trial.pixels


def _timed(guard: Guard, frames: Sequence[Pixels], batch: int, library: Callable[[Pixels], object] | None) -> Row:
    ways: dict[str, Callable[[Sequence[Pixels]], object]] = {
        "bare": guard.detector.look_at_all,
        "guarded": lambda some: [verdict.attacked for verdict in guard.check_all(some)],
    }
    if library:
        ways["ultralytics"] = lambda some: library(some[0])
    for way in ways.values():
        way(frames[:batch])
    seconds, stages = dict.fromkeys(ways, 0.0), guard.examiner.stopwatch.seconds
    stages.clear()
    for turn, start in enumerate(range(0, len(frames), batch)):
        # Each goes first in turn, since the first to meet a new shape pays for setting it up.
        for name in list(ways)[:: 1 if turn % 2 else -1]:
            started = time.perf_counter()
            ways[name](frames[start : start + batch])
            seconds[name] += time.perf_counter() - started
    each_stage = {stage: 1000 * spent / len(frames) for stage, spent in stages.items()}
    return _costs(seconds, len(frames), batch) | {"stages": each_stage}


def _costs(seconds: dict[str, float], count: int, batch: int) -> Row:
    """From the `seconds` that each way took for `count` frames."""
    each_way = {f"{name}_ms": 1000 * spent / count for name, spent in seconds.items()}
    return {"count": count, "batch": batch} | each_way | {"ratio": seconds["guarded"] / seconds["bare"]}
