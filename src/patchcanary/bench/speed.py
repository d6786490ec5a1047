"""The guard's cost, stage by stage, as a ratio to the bare detector on the same frames and runtime."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchcanary.attacks.rendering import wear
from patchcanary.bench.plan import BenchPlan
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.run import write_results
from patchcanary.bench.spreading import Load
from patchcanary.bench.tables import Row
from patchcanary.bench.testset import read_patches
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.ultralytics import library_predictor
from patchcanary.evaluation.protocol import is_hidden
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.photos import load_photos
from patchcanary.media.sources import find_sources
from patchcanary.ops.pixels import Pixels

_FRAMES, _WARMING = 48, 16


def run_speed(plan: BenchPlan, load: Load, out: Path, progress: Progress = no_progress) -> dict[str, Any]:
    if not plan.test:
        raise PatchcanaryError("there is nothing to time: give photos or videos with --test")
    if (out / "records.jsonl").exists():
        raise PatchcanaryError(f"{out} holds a benchmark, which the timings would replace: give --out another folder")
    rows = []
    for name in plan.detector_names:
        detector = load(name)
        own = Preparation.of(plan, detector, out, progress).chosen_guard()
        guard = Guard.load(detector, own, protect=plan.protect, filler=plan.filler, seed=plan.seed)
        library = library_predictor(Path(name)) if name and name.lower().endswith(".pt") else None
        for label, frames in _material(guard, plan):
            for batch in (BATCH, 1):
                progress(f"Timing {label}", (batch == 1) / 2)
                names = {"detector": guard.detector.name, "runtime": guard.detector.runtime, "frames": label}
                names["checks"] = ",".join(guard.checks)
                rows.append(names | _timed(guard, frames, batch, library if batch == 1 else None))
    return write_results(out, {"plan": plan.model_dump(), "threads": torch.get_num_threads()}, {"speed": rows})


def _material(guard: Guard, plan: BenchPlan) -> Iterator[tuple[str, list[Pixels]]]:
    """Each video, all the photos, and the photos in which a patch hides the victim."""
    count, sources = min(plan.max_photos, _FRAMES), find_sources(plan.test)
    groups = [(it.path.name, [it.path]) for it in sources if it.is_video]
    stills = [it.path for it in sources if not it.is_video]
    for label, paths in [*groups, ("clean photos", stills)]:
        if frames := [photo.pixels for photo in load_photos(paths, lambda pixels: pixels, count)]:
            yield label, frames
    if (patches := list(read_patches(plan.patches)[0].values())) and stills:
        photos = [photo.pixels for photo in load_photos(stills, guard.detector.resize, 6 * count)]
        if frames := list(itertools.islice(_attacked(guard, photos, patches), count)):
            yield "attacked photos", frames


def _attacked(guard: Guard, photos: Sequence[Pixels], patches: Sequence[torch.Tensor]) -> Iterator[Pixels]:
    for index, photo in enumerate(photos):
        for victim in guard.detector.look(photo).victims(guard.protected)[:1]:
            pixels, _ = wear(photo, patches[index % len(patches)], victim.box[None], np.random.default_rng(index))
            if is_hidden(victim, guard.detector.detect(pixels)):
                yield pixels


def _timed(guard: Guard, frames: Sequence[Pixels], batch: int, library: Callable[[Pixels], object] | None) -> Row:
    ways: dict[str, Callable[[Sequence[Pixels]], object]] = {
        "bare": guard.detector.look_at_all,
        "guarded": lambda some: [verdict.attacked for verdict in guard.check_all(some)],
    }
    ways |= {"ultralytics": lambda some: library(some[0])} if library else {}
    seconds: Counter[str] = Counter()
    # Long enough for a runtime to settle on these shapes, as it has after a camera's first seconds.
    for frame in frames[:_WARMING] if batch > 1 else ():
        guard.check(frame)
    for way in ways.values():
        way(frames[:batch])
    guard.examiner.stopwatch.seconds.clear()
    for turn, start in enumerate(range(0, len(frames), batch)):
        # Each goes first in turn, since the first to meet a new shape pays for setting it up.
        for name in list(ways)[:: 1 if turn % 2 else -1]:
            started = time.perf_counter()
            ways[name](frames[start : start + batch])
            seconds[name] += time.perf_counter() - started  # type: ignore[assignment]
    return {
        "count": len(frames),
        "batch": batch,
        **{f"{name}_ms": 1000 * seconds[name] / len(frames) for name in ways},
        "ratio": seconds["guarded"] / seconds["bare"],
        "stages": {stage: 1000 * it / len(frames) for stage, it in guard.examiner.stopwatch.seconds.items()},
    }
