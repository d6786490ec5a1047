"""What a track's examinations add up to: the sequential test for an incident, and the time for a notice."""

from dataclasses import dataclass
from datetime import datetime

from patchcanary.guard.decision import Judgement
from patchcanary.guard.evidence import Features
from patchcanary.guard.scoring import SequentialTest


@dataclass(frozen=True)
class Moment:
    """One frame of a camera: its number, the source's own `time`, a `clock` that never runs back, and the date."""

    frame: int
    time: float | None
    clock: float
    taken: datetime


@dataclass
class TrackEvidence:
    """The evidence on one track. Only examinations and detections change its `total`: time does not."""

    total: float = 0.0
    """The sum of the log-likelihood ratios of an attack."""
    latest: Judgement | None = None
    """The last examination's judgement; or an earlier alarm, which is kept while `total` is above 0."""
    began: Moment | None = None
    """The first frame of the hiding."""
    missed_seconds: float = 0.0
    """The time in which the object was surely there and undetected, less that in which it was detected."""
    sightings: int = 0
    """How many examinations in a row have been sure that it is there."""
    is_noticed: bool = False

    def add(self, judgement: Judgement, features: Features, test: SequentialTest, *, is_present: bool) -> None:
        """Take in one examination."""
        self.total = test.step(self.total, features)
        # An alarm stands for as long as the sum does, so that one poor examination makes no frame clean.
        if judgement.is_alarm or not (self.total and self.latest and self.latest.is_alarm):
            self.latest = judgement
        self.sightings = self.sightings + 1 if is_present else 0
        if not (is_present or self.total):
            self.began, self.missed_seconds = None, 0.0

    def note_detected(self, seconds: float, test: SequentialTest) -> None:
        """Take in a search that found the object detected, this many seconds after the last."""
        self.total = test.step(self.total, None)
        self.missed_seconds = max(self.missed_seconds - seconds, 0.0)
        if not (self.total or self.missed_seconds):
            self.latest, self.began, self.sightings = None, None, 0

    def note_undetected(self, now: Moment, seconds: float) -> None:
        """Take in a search in which the object was a suspect."""
        self.began = self.began or now
        self.missed_seconds += seconds * bool(self.sightings)

    def merge(self, other: "TrackEvidence") -> None:
        """The other track was on the same object. Their examinations may repeat each other, so they do not add up."""
        if other.total > self.total or other.missed_seconds > self.missed_seconds:
            self.began = other.began
        self.total, self.missed_seconds = max(self.total, other.total), max(self.missed_seconds, other.missed_seconds)
        self.sightings, self.is_noticed = max(self.sightings, other.sightings), self.is_noticed or other.is_noticed
