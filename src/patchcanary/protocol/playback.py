"""The camera protocol: playing frames to a defence, and scoring its incidents against a hidden walker."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from pydantic import BaseModel

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Defence, Verdict
from patchcanary.detectors.base import Detector
from patchcanary.guard.evidence import Features
from patchcanary.guard.guard import Guard
from patchcanary.guard.scoring import SequentialTest
from patchcanary.monitor.blindness import Blindness
from patchcanary.monitor.monitor import BEHIND, Monitor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Box
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import completed

FPS = 6
"""How many frames a second are checked."""
GIVEN_BACK_IOU = 0.4
_BOX_AGE = 2
"""An event's box may show where the walker was this many frames ago."""

TimedFrames = Iterable[tuple[Pixels, float]]
"""Frames, each with its time in seconds."""


class Truth(BaseModel, frozen=True):
    """For each frame of an attacked clip: the walker's box, if any, and whether the detector misses them."""

    boxes: list[Box | None]
    hidden: list[bool]

    def is_on_walker(self, box: Box, frame: int) -> bool:
        """Whether the centre of an event's box lies on the walker, in this frame or just before it."""
        recent = geometry.stack(filter(None, self.boxes[max(frame - _BOX_AGE, 0) : frame + 1]))
        centre = geometry.centres(np.array(box))
        return bool(((centre >= recent[:, :2]) & (centre <= recent[:, 2:])).all(1).any())


class IncidentStart(BaseModel, frozen=True):
    """The number and time of the frame that raised an incident, with its box in that frame's pixels."""

    frame: int
    time: float
    box: Box
    cause: str


class ClipResult(BaseModel, frozen=True):
    """What a defence made of one attacked clip."""

    on_walker: list[IncidentStart]
    elsewhere: list[IncidentStart]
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
class Response:
    """A defence's response to the frame at this `time`: its verdict, new incidents, and the box of each notice."""

    time: float
    verdict: Verdict
    incidents: Sequence[IncidentStart] = ()
    notices: Sequence[Box] = ()
    highest_evidence: float | None = None
    """A guard's highest sum on any track so far, as a share of the sum that starts an incident."""


class _WatchedTest(SequentialTest, frozen=False):  # type: ignore[misc]
    """The guard's own test, which also remembers the highest sum that it has given."""

    highest: float = 0.0

    def step(self, total: float, features: Features | None) -> float:
        total = super().step(total, features)
        self.highest = max(self.highest, total)
        return total


Respond = Callable[[int, Pixels, float], Response]
"""Takes a camera's next frame: its number, its pixels and its time in seconds."""


def new_camera(defence: Defence, detector: Detector) -> Respond:
    """A guard watches through a `Monitor`. Any other defence judges single frames, for an `AlarmCounter`."""
    return _monitored(defence) if isinstance(defence, Guard) else _counted(defence, detector)


def play(defence: Defence, detector: Detector, frames: TimedFrames) -> Iterator[Response]:
    """Show the frames as a new camera's. A frame that cannot be checked raises, so that it is not counted as quiet."""
    respond = new_camera(defence, detector)
    return (respond(number, pixels, time) for number, (pixels, time) in enumerate(frames))


def play_attacked(defence: Defence, detector: Detector, frames: Sequence[Pixels], truth: Truth) -> ClipResult:
    """Play a clip of `FPS` frames a second, and separate the events on its walker from those elsewhere."""
    responses = list(play(defence, detector, ((pixels, number / FPS) for number, pixels in enumerate(frames))))
    incidents = [incident for response in responses for incident in response.incidents]
    on_walker = [incident for incident in incidents if truth.is_on_walker(incident.box, incident.frame)]
    notices = ((box, number) for number, response in enumerate(responses) for box in response.notices)
    given_back = []
    for response, box in compress(zip(responses, truth.boxes, strict=True), truth.hidden):
        found, missed = response.verdict.detections, response.verdict.missed
        overlaps = geometry.iou(geometry.stack([*found.boxes[found.restored], *missed.boxes]), np.array([box]))
        given_back.append(bool((overlaps >= GIVEN_BACK_IOU).any()))
    return ClipResult(
        on_walker=on_walker,
        elsewhere=[incident for incident in incidents if incident not in on_walker],
        delay=max(on_walker[0].frame - truth.hidden.index(True), 0) / FPS if on_walker else None,
        noticed=any(truth.is_on_walker(box, number) for box, number in notices),
        given_back=given_back,
    )


def _monitored(guard: Guard) -> Respond:
    monitor, test = Monitor(guard), _WatchedTest(**dict(guard.calibration.fitted.sequential_test))
    monitor.camera().test = test
    monitor.camera().blindness = Blindness(frozen_seconds=None)  # A recording may be meant to stand still.

    def respond(number: int, pixels: Pixels, time: float) -> Response:
        update = monitor.update(pixels, time=time)
        if update.verdict.status == "unchecked" and update.verdict.error != BEHIND:
            raise PatchcanaryError(f"the frame at {time:.1f} s could not be checked: {update.verdict.error}")
        started = (event.details for event in update.events if event.name == "incident_started")
        incidents = [IncidentStart(frame=number, time=time, box=new["box"], cause=new["cause"]) for new in started]
        notices = [event.details["box"] for event in update.events if event.name == "object_missed"]
        return Response(time, update.verdict, incidents, notices, test.highest / test.threshold)

    return respond


def _counted(defence: Defence, detector: Detector) -> Respond:
    counter, rng, last_turn = AlarmCounter(), np.random.default_rng(0), -1

    def respond(number: int, pixels: Pixels, time: float) -> Response:
        nonlocal last_turn
        scene, turn = detector.look(pixels), int(time * FPS + 1e-3)
        # As in a `Monitor`, faster frames get only the detector, so timing and scoring are at the same rate.
        if turn == last_turn:
            return Response(time, Verdict("clean"))
        last_turn, verdict = turn, completed(defence.judge(scene, rng), scene, defence)
        if verdict.attacked and not verdict.findings:
            raise PatchcanaryError("on a camera, each alarm needs a finding, whose box tells who it is on")
        boxes = counter.starts([finding.box for finding in verdict.findings], time)
        return Response(
            time, verdict, [IncidentStart(frame=number, time=time, box=box, cause="patch") for box in boxes]
        )

    return respond


@dataclass
class _Place:
    box: Box
    alarmed_at: float = -math.inf
    alarms: int = 0
    quiet_frames: int = 0

    def distance(self, box: Box) -> float:
        """The distance between this place's centre and a box's, as a share of the place's longer side."""
        own = np.array(self.box)
        offset = geometry.centres(np.array(box)) - geometry.centres(own)
        return float(np.linalg.norm(offset) / max(geometry.sizes(own).max(), 1))


@dataclass
class AlarmCounter:
    """An incident starts once a place has had the `needed` alarms. The defaults were chosen on development clips.

    >>> counter = AlarmCounter(needed=2)
    >>> [counter.starts([(x, 0, x + 40, 100)], time) for x, time in ((0, 0.0), (20, 0.2), (40, 0.4))]
    [[], [(20, 0, 60, 100)], []]
    """

    needed: int = 3
    gap: int = 1
    """The most quiet frames between two alarms that add up. It is in frames so that slow footage can alarm too."""
    reach: float = 1.0
    """The furthest that a place moves between two alarms, as a share of its box's longer side."""
    quiet: float = 3.0
    """The seconds with no alarm that end an incident."""
    _places: list[_Place] = field(default_factory=list)

    def starts(self, alarms: list[Box], time: float) -> list[Box]:
        """Take the boxes of the next judged frame's alarms, if any, and give those at which an incident starts."""
        self._places = [place for place in self._places if self._is_open(place, time)]
        for place in self._places:
            place.quiet_frames += 1
        started = []
        for box in alarms:
            place = self._place_of(box)
            place.quiet_frames = 0
            if place.alarmed_at < time:  # Two boxes on one object in one frame are one alarm.
                place.box, place.alarmed_at, place.alarms = box, time, place.alarms + 1
                started += [box] * (place.alarms == self.needed)
        return started

    def _is_open(self, place: _Place, time: float) -> bool:
        is_incident = place.alarms >= self.needed
        return place.quiet_frames <= self.gap or (is_incident and time - place.alarmed_at <= self.quiet)

    def _place_of(self, box: Box) -> _Place:
        nearest = min(self._places, key=lambda place: place.distance(box), default=None)
        if nearest is None or nearest.distance(box) > self.reach:
            self._places.append(nearest := _Place(box))
        return nearest
