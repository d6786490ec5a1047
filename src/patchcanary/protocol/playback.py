"""The camera protocol's measures: incidents on a hidden walker, false incidents, and the cost of watching."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import compress

import cv2
import numpy as np
from pydantic import BaseModel

from patchcanary.core.defence import Defence
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Verdict
from patchcanary.detectors.base import Detector
from patchcanary.guard.guard import Guard
from patchcanary.monitor.blindness import Blindness
from patchcanary.monitor.monitor import BEHIND, Monitor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Box, Floats
from patchcanary.ops.pixels import Pixels, pad, shape_of
from patchcanary.protocol.frame_alarms import AlarmCounter
from patchcanary.protocol.trials import completed

FPS = 6
"""How many frames a second are checked."""

TimedFrames = Iterable[tuple[Pixels, float]]
"""Frames, each with its time in seconds."""

_BOX_AGE = 2
"""An event's box may show where the walker was this many frames ago."""
GIVEN_BACK_IOU = 0.4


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
    noticed: bool
    """Whether an `object_missed` event was on the walker."""
    given_back: list[bool]
    """For each frame in which the walker is hidden, whether the verdict has their box, restored or `missed`."""

    @property
    def caught(self) -> bool:
        """Whether an incident started on the walker."""
        return bool(self.on_walker)


@dataclass(frozen=True)
class Answer:
    """What one frame brought: the box and cause of each new incident, each notice's box, and the boxes given back."""

    incidents: Sequence[tuple[Box, str]] = ()
    notices: Sequence[Box] = ()
    given_back: Sequence[Floats] = ()


@dataclass(frozen=True)
class Playback:
    """The answer to each frame and the incidents among them, in this many `seconds` of footage."""

    answers: list[Answer]
    incidents: list[Incident]
    seconds: float


@dataclass(frozen=True)
class PerFrame:
    """A rival, which judges single frames behind this detector. An `AlarmCounter` turns its alarms into incidents."""

    detector: Detector
    defence: Defence


Watcher = Guard | PerFrame
"""What is tried on a camera. A guard watches through a `Monitor`."""
Update = Callable[[Pixels, float], Answer]
"""Shows a camera its next frame, at a time in seconds."""


def _new_camera(watcher: Watcher) -> AbstractContextManager[Update]:
    return _monitored(watcher) if isinstance(watcher, Guard) else nullcontext(_counted(watcher))


@contextmanager
def _monitored(guard: Guard) -> Iterator[Update]:
    def update(pixels: Pixels, seconds: float) -> Answer:
        result = monitor.update(pixels, time=seconds)
        if result.verdict.status == "unchecked" and result.verdict.error != BEHIND:
            raise PatchcanaryError(f"the frame at {seconds:.1f} s could not be checked: {result.verdict.error}")
        started = (event.details for event in result.events if event.name == "incident_started")
        notices = [event.details["box"] for event in result.events if event.name == "object_missed"]
        return Answer([(details["box"], details["cause"]) for details in started], notices, _given_back(result.verdict))

    with closing(Monitor(guard)) as monitor:
        monitor.camera().blindness = Blindness(frozen_seconds=None)  # A recording may be meant to stand still.
        yield update


def _counted(rival: PerFrame) -> Update:
    counter, rng, last_turn = AlarmCounter(), np.random.default_rng(0), -1

    def update(pixels: Pixels, seconds: float) -> Answer:
        nonlocal last_turn
        scene, turn = rival.detector.look(pixels), int(seconds * FPS + 1e-3)
        # As in a `Monitor`, faster frames get only the detector. So it is timed at the rate that it is scored at.
        if turn == last_turn:
            return Answer()
        last_turn, verdict = turn, completed(rival.defence.judge(scene, rng), scene, rival.defence)
        if verdict.attacked and not verdict.findings:
            raise PatchcanaryError("on a camera, each alarm needs a finding, whose box tells who it is on")
        started = counter.starts([finding.box for finding in verdict.findings], seconds)
        return Answer([(box, "patch") for box in started], given_back=_given_back(verdict))

    return update


def _given_back(verdict: Verdict) -> list[Floats]:
    return [*verdict.detections.boxes[verdict.detections.restored], *verdict.missed.boxes]


def play(watcher: Watcher, frames: TimedFrames) -> Playback:
    """Show the frames as a new camera's. A frame that cannot be checked raises, so that it is not counted as quiet."""
    answers, incidents, seconds = [], [], 0.0
    with _new_camera(watcher) as update:
        for number, (pixels, seconds) in enumerate(frames):
            answers.append(answer := update(pixels, seconds))
            incidents += [Incident(frame=number, time=seconds, box=box, cause=cause) for box, cause in answer.incidents]
    return Playback(answers, incidents, seconds)


def play_attacked(watcher: Watcher, frames: Sequence[Pixels], truth: Truth) -> ClipResult:
    """Play a clip of `FPS` frames a second, and tell what happened on its walker from anything else."""
    playback = play(watcher, ((pixels, number / FPS) for number, pixels in enumerate(frames)))
    on_walker = [incident for incident in playback.incidents if _is_on_walker(incident.box, incident.frame, truth)]
    notices = ((box, number) for number, answer in enumerate(playback.answers) for box in answer.notices)
    while_hidden = compress(zip(playback.answers, truth.boxes, strict=True), truth.hidden)
    overlaps = (geometry.iou(geometry.stack(answer.given_back), np.array([box])) for answer, box in while_hidden)
    return ClipResult(
        on_walker=on_walker,
        elsewhere=[incident for incident in playback.incidents if incident not in on_walker],
        delay=max(on_walker[0].frame - truth.hidden.index(True), 0) / FPS if on_walker else None,
        noticed=any(_is_on_walker(box, number, truth) for box, number in notices),
        given_back=[bool((overlap >= GIVEN_BACK_IOU).any()) for overlap in overlaps],
    )


def _is_on_walker(box: Box, frame: int, truth: Truth) -> bool:
    recent = truth.boxes[max(frame - _BOX_AGE, 0) : frame + 1]
    boxes, centre = geometry.stack(filter(None, recent)), geometry.centres(np.array(box))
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
