"""The camera protocol's measures: incidents on a hidden walker, false incidents, and the cost of a `Monitor`."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from pydantic import BaseModel

from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.guard.guard import Guard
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


def play(guard: Guard, frames: TimedFrames) -> Playback:
    """Show the frames to a new `Monitor`. A frame that it cannot check raises, so that it is not counted as quiet."""
    monitor, incidents, seconds = Monitor(guard), [], 0.0
    for number, (pixels, seconds) in enumerate(frames):
        update = monitor.update(pixels, time=seconds)
        if update.verdict.status == "unchecked":
            raise PatchcanaryError(f"the frame at {seconds:.1f} s could not be checked: {update.verdict.error}")
        started = (event.details for event in update.events if event.name == "incident_started")
        incidents += [Incident(frame=number, time=seconds, box=it["box"], cause=it["cause"]) for it in started]
    monitor.close()
    return Playback(incidents, seconds)


def play_attacked(guard: Guard, frames: Sequence[Pixels], truth: Truth) -> ClipResult:
    """Play a clip of `FPS` frames a second, and tell the incidents on its walker from any others."""
    incidents = play(guard, ((pixels, number / FPS) for number, pixels in enumerate(frames))).incidents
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
    """The seconds that these many `frames` took in a hand-written loop, and in `Monitor.update`."""

    frames: int
    bare: float
    monitored: float


def time_monitor(guard: Guard, frames: TimedFrames) -> Timing:
    """Time both on each frame in turn, so that a machine's changing load falls on both alike."""
    monitor, count, seconds = Monitor(guard), 0, {"bare": 0.0, "monitored": 0.0}
    for count, (pixels, at) in enumerate(frames, 1):
        if count == 1:  # A runtime sets up each new shape once, which a camera's first second pays for.
            guard(pixels)
        for way in sorted(seconds, reverse=count % 2 == 0):
            started = time.perf_counter()
            if way == "bare":
                _resize_and_infer(guard.detector, pixels)
            else:
                monitor.update(pixels, time=at)
            seconds[way] += time.perf_counter() - started
    monitor.close()
    return Timing(count, **seconds)


def _resize_and_infer(detector: Detector, pixels: Pixels) -> None:
    """The least that any user's own loop does with a frame: there is not even NMS."""
    height, width = detector.resized_shape(*shape_of(pixels))
    resized = cv2.resize(pixels, (width, height))
    detector.infer(pad(resized, detector.padded_shape(height, width))[None])
