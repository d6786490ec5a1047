"""The camera protocol's measures: incidents on a hidden walker, false incidents, and the cost of watching."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass

import cv2
import numpy as np
from pydantic import BaseModel

from patchcanary.core.defence import Defence
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.frame_alarms import AlarmCounter
from patchcanary.evaluation.verdicts import completed
from patchcanary.guard.guard import Guard
from patchcanary.monitor.blindness import Blindness
from patchcanary.monitor.monitor import Monitor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Box
from patchcanary.ops.pixels import Pixels, pad, shape_of

FPS = 6
"""How many frames a second are checked."""

TimedFrames = Iterable[tuple[Pixels, float]]
"""Frames, each with its time in seconds."""

_BOX_AGE = 2
"""An incident's box may show where the walker was this many frames ago."""


class Truth(BaseModel, frozen=True):
    """For each frame of an attacked clip: the walker's box, if any, and whether the detector misses them."""

    boxes: list[Box | None]
    hidden: list[bool]


class Incident(BaseModel, frozen=True):
    """`frame` and `time` are those of the update that raised it, and `box` is in that frame's pixels."""

    frame: int
    time: float
    box: Box
    cause: str


class ClipResult(BaseModel, frozen=True):
    """What a monitor made of one attacked clip."""

    on_walker: list[Incident]
    elsewhere: list[Incident]
    delay: float | None
    """Seconds from the first frame in which the walker is hidden to the first incident on them, if there is one."""

    @property
    def caught(self) -> bool:
        """Whether an incident started on the walker."""
        return bool(self.on_walker)


@dataclass(frozen=True)
class Playback:
    """The incidents that a monitor started, in this many `seconds` of footage."""

    incidents: list[Incident]
    seconds: float


@dataclass(frozen=True)
class PerFrame:
    """A rival, which judges single frames behind this detector. An `AlarmCounter` turns its alarms into incidents."""

    detector: Detector
    defence: Defence


Watcher = Guard | PerFrame
"""What is tried on a camera. A guard watches through a `Monitor`."""
Update = Callable[[Pixels, float], list[tuple[Box, str]]]
"""From a camera's next frame and its time to the box and the cause of each incident that starts."""


def _new_camera(watcher: Watcher) -> AbstractContextManager[Update]:
    return _monitored(watcher) if isinstance(watcher, Guard) else nullcontext(_counted(watcher))


@contextmanager
def _monitored(guard: Guard) -> Iterator[Update]:
    def update(pixels: Pixels, seconds: float) -> list[tuple[Box, str]]:
        result = monitor.update(pixels, time=seconds)
        if result.verdict.status == "unchecked":
            raise PatchcanaryError(f"the frame at {seconds:.1f} s could not be checked: {result.verdict.error}")
        return [(it.details["box"], it.details["cause"]) for it in result.events if it.name == "incident_started"]

    with closing(Monitor(guard)) as monitor:
        monitor.camera().blindness = Blindness(frozen_seconds=None)  # A recording may be meant to stand still.
        yield update


def _counted(rival: PerFrame) -> Update:
    counter, rng, last_turn = AlarmCounter(), np.random.default_rng(0), -1

    def update(pixels: Pixels, seconds: float) -> list[tuple[Box, str]]:
        nonlocal last_turn
        scene, turn = rival.detector.look(pixels), int(seconds * FPS + 1e-3)
        # As in a `Monitor`, faster frames get only the detector. So it is timed at the rate that it is scored at.
        if turn == last_turn:
            return []
        last_turn, verdict = turn, completed(rival.defence.judge(scene, rng), scene, rival.defence)
        if verdict.attacked and not verdict.findings:
            raise PatchcanaryError("on a camera, each alarm needs a finding, whose box tells who it is on")
        return [(box, "patch") for box in counter.starts([it.box for it in verdict.findings], seconds)]

    return update


def play(watcher: Watcher, frames: TimedFrames) -> Playback:
    """Show the frames as a new camera's. A frame that cannot be checked raises, so that it is not counted as quiet."""
    incidents, seconds = [], 0.0
    with _new_camera(watcher) as update:
        for number, (pixels, seconds) in enumerate(frames):
            started = update(pixels, seconds)
            incidents += [Incident(frame=number, time=seconds, box=box, cause=cause) for box, cause in started]
    return Playback(incidents, seconds)


def play_attacked(watcher: Watcher, frames: Sequence[Pixels], truth: Truth) -> ClipResult:
    """Play a clip of `FPS` frames a second, and tell the incidents on its walker from any others."""
    incidents = play(watcher, ((pixels, number / FPS) for number, pixels in enumerate(frames))).incidents
    on_walker = [it for it in incidents if _is_on_walker(it, truth)]
    delay = max(on_walker[0].frame - truth.hidden.index(True), 0) / FPS if on_walker else None
    return ClipResult(on_walker=on_walker, elsewhere=[it for it in incidents if it not in on_walker], delay=delay)


def _is_on_walker(incident: Incident, truth: Truth) -> bool:
    recent = truth.boxes[max(incident.frame - _BOX_AGE, 0) : incident.frame + 1]
    boxes, centre = geometry.stack(filter(None, recent)), geometry.centres(np.array(incident.box))
    return bool(((centre >= boxes[:, :2]) & (centre <= boxes[:, 2:])).all(1).any())


def most_per_hour(incidents: int, seconds: float) -> float:
    """The upper 95% bound on incidents an hour, if they come independently of each other.

    >>> round(most_per_hour(0, seconds=3600), 1)
    3.0
    """
    from scipy.special import gammaincinv

    return float(gammaincinv(incidents + 1, 0.95)) * 3600 / seconds


@dataclass(frozen=True)
class Timing:
    """The seconds that these many `frames` took in a hand-written loop, and when they were watched."""

    frames: int
    bare: float
    monitored: float


def time_monitor(watcher: Watcher, frames: TimedFrames) -> Timing:
    """Time both on each frame in turn, so that a machine's changing load falls on both alike."""
    count, seconds = 0, {"bare": 0.0, "monitored": 0.0}
    defence = watcher if isinstance(watcher, Guard) else watcher.defence
    with _new_camera(watcher) as update:
        for count, (pixels, at) in enumerate(frames, 1):
            if count == 1:  # A runtime sets up each new shape once, which a camera's first second pays for.
                defence.judge(watcher.detector.look(pixels), np.random.default_rng(0))
            for way in sorted(seconds, reverse=count % 2 == 0):
                started = time.perf_counter()
                if way == "bare":
                    _resize_and_infer(watcher.detector, pixels)
                else:
                    update(pixels, at)
                seconds[way] += time.perf_counter() - started
    return Timing(count, **seconds)


def _resize_and_infer(detector: Detector, pixels: Pixels) -> None:
    """The least that any user's own loop does with a frame: there is not even NMS."""
    height, width = detector.resized_shape(*shape_of(pixels))
    resized = cv2.resize(pixels, (width, height))
    detector.infer(pad(resized, detector.padded_shape(height, width))[None])
