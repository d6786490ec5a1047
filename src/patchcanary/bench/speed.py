"""`bench --speed`: what `scan` or a camera's defence costs, as a ratio to the bare detector on the same frames."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from patchcanary.attacks.applier import trials
from patchcanary.bench.defences.registry import named_defences
from patchcanary.bench.plan import BenchPlan, read_patches, video_files
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.report.tables import Row
from patchcanary.bench.results import Measurement
from patchcanary.core.verdict import Defence
from patchcanary.detectors.base import Detector
from patchcanary.detectors.ultralytics import library_predictor
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.sources import find_sources, load_photos, timed_frames
from patchcanary.ops.pixels import Pixels, pad, shape_of
from patchcanary.protocol.playback import new_camera
from patchcanary.protocol.trials import victims_in

_FRAMES, _WARMING_FRAMES = 48, 16
_PHOTOS_PER_ATTACK = 6
"""The number of photos that are tried for each attacked photo that is wanted."""


class _Race:
    """Times several ways of doing the same work. They take turns, so that a changing load falls on all alike."""

    def __init__(self) -> None:
        self.seconds, self.frames, self._turns = defaultdict[str, float](float), 0, itertools.cycle([1, -1])

    def run(self, ways: Mapping[str, Callable[..., object]], frames: int, *arguments: object) -> None:
        """Call each way once. Each goes first in turn, since the first to meet a new shape pays for setting it up."""
        self.frames += frames
        for name in list(ways)[:: next(self._turns)]:
            started = time.perf_counter()
            ways[name](*arguments)
            self.seconds[name] += time.perf_counter() - started

    def row(self, batch: int) -> Row:
        """The milliseconds that each way took for a frame, and the ratios of `guarded` to `bare` and `loop`."""
        times = {f"{name}_ms": 1000 * spent / self.frames for name, spent in self.seconds.items()}
        ratios = {
            column: self.seconds["guarded"] / self.seconds[way]
            for column, way in (("ratio", "bare"), ("loop_ratio", "loop"))
            if way in self.seconds
        }
        return {"count": self.frames, "batch": batch} | times | ratios


def measure_speed(prepare: Preparation, detector_name: str | None) -> Measurement:
    """Time a scan, or with `camera` each defence on the videos, for the table `speed`."""
    guard, plan, rows = prepare.chosen_guard(), prepare.plan, []
    if plan.camera:
        defences = named_defences(plan.defences or ["guard"], guard, replace(prepare, detector=guard.detector))
        for footage, named in itertools.product(plan.test, defences):
            prepare.progress(f"Timing {named.label} on {footage}", 0)
            timed = time_on_camera(named.defence, guard.detector, video_files([footage]), plan.max_frames)
            rows.append({"defence": named.label, "frames": footage} | timed)
    else:
        path, nms_free = Path(str(detector_name)), guard.detector.nms_iou is None
        library = library_predictor(path, nms_free=nms_free) if path.name.lower().endswith(".pt") else None
        for label, frames in _frames_to_time(guard, plan):
            prepare.progress(f"Timing {label}", 0)
            for frame in frames[:_WARMING_FRAMES]:  # A runtime settles on its shapes in a scan's first seconds.
                guard(frame)
            timings = _time_scan(guard, frames, BATCH, None), _time_scan(guard, frames, 1, library)
            rows += [{"defence": "guard", "frames": label} | timed for timed in timings]
    setup = {"runtime": guard.detector.runtime, "checks": ",".join(guard.checks)}
    return Measurement({"speed": [setup | row for row in rows]})


def time_on_camera(defence: Defence, detector: Detector, videos: Iterable[Path], max_frames: int | None = None) -> Row:
    """Time the defence on every frame of the videos, against a hand-written loop."""
    ways: dict[str, Callable[..., object]] = {"bare": lambda number, pixels, seconds: _hand_written(detector, pixels)}
    race = _Race()
    for video in videos:
        ways["guarded"] = new_camera(defence, detector)
        for number, (pixels, seconds) in enumerate(itertools.islice(timed_frames(video), max_frames)):
            if not number:  # A runtime sets up each new shape once, which a camera's first second pays for.
                defence.judge(detector.look(pixels), np.random.default_rng(0))
            race.run(ways, 1, number, pixels, seconds)
    return race.row(batch=1)


def _hand_written(detector: Detector, pixels: Pixels) -> None:
    """The least that a user's own loop does with a frame: resize and inference, with no NMS."""
    height, width = detector.resized_shape(*shape_of(pixels))
    detector.infer(pad(cv2.resize(pixels, (width, height)), detector.padded_shape(height, width))[None])


def _frames_to_time(guard: Guard, plan: BenchPlan) -> Iterator[tuple[str, list[Pixels]]]:
    """Each video, all the photos, and the photos in which a patch hides the victim."""
    count, sources, detector = min(plan.max_photos, _FRAMES), find_sources(plan.test), guard.detector
    videos = [(source.path.name, [source.path]) for source in sources if source.is_video]
    stills = [source.path for source in sources if not source.is_video]
    for label, paths in [*videos, ("clean photos", stills)]:
        if frames := [photo.pixels for photo in load_photos(paths, lambda pixels: pixels, count)]:
            yield label, frames
    patches = list(read_patches(plan.patches)[0].values())
    photos = load_photos(stills if patches else [], detector.resize, _PHOTOS_PER_ATTACK * count)
    attacked = (
        trial.pixels
        for index, photo in enumerate(photos)
        for victim in victims_in(detector.look(photo.pixels), guard.protected)[:1]
        if (trial := trials(detector, [victim], index).of(patches[index % len(patches)])).outcome(victim) == "hidden"
    )
    if frames := list(itertools.islice(attacked, count)):
        yield "attacked photos", frames


def _time_scan(guard: Guard, frames: Sequence[Pixels], batch: int, library: Callable[[Pixels], object] | None) -> Row:
    ways: dict[str, Callable[[Any], object]] = {
        "bare": guard.detector.look_at_all,
        "guarded": lambda some: [verdict.attacked for verdict in guard.check_all(some)],
        **({"loop": lambda some: _hand_written(guard.detector, some[0])} if batch == 1 else {}),
        **({"ultralytics": lambda some: library(some[0])} if library else {}),
    }
    _Race().run(ways, batch, frames[:batch])
    race, stages = _Race(), guard.examiner.stopwatch.seconds
    stages.clear()
    for some in (frames[start : start + batch] for start in range(0, len(frames), batch)):
        race.run(ways, len(some), some)
    return race.row(batch) | {"stages": {stage: 1000 * spent / len(frames) for stage, spent in stages.items()}}
