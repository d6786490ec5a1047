"""One camera's state, and the events that a change in it gives."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from patchcanary.core.verdict import ALARM_COLOUR, Verdict
from patchcanary.monitor.blindness import FROZEN_SECONDS, Blindness, BlindReason
from patchcanary.ops.boxes import Floats, as_box
from patchcanary.ops.drawing import Mark
from patchcanary.ops.pixels import Pixels
from patchcanary.watch.baseline import Baseline
from patchcanary.watch.events import Event
from patchcanary.watch.incidents import Place, Places
from patchcanary.watch.readers import Frame, Reader
from patchcanary.watch.tracks import Tracker

_BEHIND_AFTER = 2.0
_CAUGHT_UP_AFTER = 5.0
_SLOWEST_GAP, _CHECKS_TO_JUDGE_BY = 0.5, 10


class CameraState:
    """Turns one camera's verdicts, and its reader's state, into events.

    `protected` holds class ids, and `keep_evidence` saves an incident's picture and gives its path.
    """

    def __init__(
        self,
        name: str,
        reader: Reader,
        baseline: Baseline,
        protected: Sequence[int],
        keep_evidence: Callable[[str, Pixels], str | None],
        fps: float | None = None,
        frozen_seconds: float = FROZEN_SECONDS,
    ) -> None:
        self.name, self.reader, self.baseline = name, reader, baseline
        self.counts: Counter[str] = Counter()
        """Frames by status, and events by name."""
        self.last_frame_time = 0.0
        self._protected, self._keep_evidence = protected, keep_evidence
        self._tracker, self._places = Tracker(), Places()
        self._vanished = self._places.boxes
        self._blindness = Blindness(frozen_seconds=frozen_seconds if reader.is_live else None)
        self._blind_reason: BlindReason | None = None
        self._budget_gap = 1 / fps if fps else 0.0
        self._longest_gap = _BEHIND_AFTER + 2 * self._budget_gap
        self._indices: deque[int] = deque(maxlen=20)
        self._checked_at: deque[float] = deque(maxlen=20)
        self._frame: Frame | None = None
        self._shape: tuple[int, int] | None = None
        self._offline = self._failing = self._ended = self._has_seen = False
        self._frames_before_break = 0
        self._late_at: float | None = None

    @property
    def status(self) -> str:
        """Worked out when asked, so that a hung detector cannot leave a stale "clean" behind."""
        if self.reader.error:
            return "offline"
        if self._ended:
            return "ended"
        if self._failing:
            return "unchecked"
        if not self._checked_at:
            return "connecting"
        if self._blind_reason:
            return "blind"
        if self._places.incidents:
            return "attacked"
        return "behind" if self._is_behind else "clean"

    @property
    def is_healthy(self) -> bool:
        """Whether it sees, and its frames are checked in time."""
        return self.status in ("clean", "attacked") and not self._is_behind

    @property
    def was_checked_whole(self) -> bool:
        """Whether a file was read to its end, with no part of it unchecked or blind."""
        faults = self.counts["unchecked"] + self.counts["camera_blind"]
        return self._ended and not self.reader.error and not faults

    @property
    def incidents(self) -> list[Place]:
        """Those that are open."""
        return self._places.incidents

    @property
    def rate(self) -> float:
        """Frames checked a second, lately."""
        times = list(self._checked_at)
        return (len(times) - 1) / (time.monotonic() - times[0]) if len(times) > 1 else 0.0

    def suspects_for(self, frame: Frame) -> Floats | None:
        """(N, 4) boxes in the frame's pixels where earlier frames gave evidence, or lost an object."""
        if frame.pixels is None or frame.pixels.shape[:2] != self._shape:
            return None
        return np.concatenate([self._places.boxes, self._vanished])

    def take_in(self, frame: Frame, verdict: Verdict) -> Iterator[Event]:
        """The events that a frame and its verdict give."""
        if frame.index < self._frames_before_break:
            return  # The camera went offline during the check, and this frame must not bring it back.
        yield from self._note_arrival(frame)
        if verdict.status == "unchecked" or verdict.image is None:
            self.counts["unchecked"] += 1
            yield from self.fail(verdict.error)
            return
        if self._failing:
            self._failing = False
            yield self._event("check_recovered")
        blindness = self._blindness
        yield from self._set_blind(blindness.update(verdict.image, frame.clock, shows_object=verdict.attacked))
        self._has_seen |= not blindness.blank
        self.counts["blind" if blindness.reason else verdict.status] += 1
        # A frame that shows nothing, or nothing new, must not end an incident as if the attack were over.
        is_stale = blindness.repeated and not verdict.attacked
        if not (blindness.reason or blindness.blank or is_stale):
            yield from self._add_evidence(verdict, verdict.image.shape[:2], frame.clock)

    def fail(self, reason: str | None) -> Iterator[Event]:
        """Its frames cannot be checked, until one is again."""
        if not self._failing and not self._ended:
            self._failing = True
            yield self._event("check_failed", reason=reason)

    def poll(self) -> Iterator[Event]:
        """The events that no frame brings."""
        if (error := self.reader.error) and not self._offline:
            self._offline, self._late_at, self._frames_before_break = True, None, self.reader.received
            yield self._event("camera_offline", reason=error)
            yield from self.end_incidents("camera_offline")
        if self.reader.finished and not self._ended:
            if not self._has_seen:  # A blank file is blind however short it is.
                yield from self._set_blind(self._blindness.blank)
            self._ended = True
            yield from self.end_incidents("source_ended")
            checked = self.counts["clean"] + self.counts["attacked"]
            yield self._event("source_ended", frames=self.reader.received, checked=checked)
        if not self._offline and self._is_late(now := time.monotonic()):
            yield from self._fall_behind(now)

    def end_incidents(self, reason: str) -> Iterator[Event]:
        """Close every open incident, and forget the tracks."""
        self._forget_tracks()
        for place in self._places.clear():
            yield self._event("incident_ended", place, reason=reason)

    def annotated(self, verdict: Verdict) -> Pixels:
        """The verdict's (H, W, 3) RGB frame, with its detections and the open incidents drawn on it."""
        marks = [Mark(as_box(place.box), "incident", ALARM_COLOUR) for place in self._places.incidents]
        return replace(verdict, findings=()).plot(*marks)

    def _note_arrival(self, frame: Frame) -> Iterator[Event]:
        now = time.monotonic()
        if self._offline or (self.reader.is_live and not self._checked_at):
            self._offline = False
            self._checked_at.clear()
            yield self._event("camera_online")
        # A frame that took long to check is as stale as one that never came.
        took_long = self.reader.is_live and now - frame.clock > _BEHIND_AFTER
        if took_long or self._is_late(now) or self._is_slow(now, frame):
            yield from self._fall_behind(now)
        elif self._late_at is not None and now - self._late_at > _CAUGHT_UP_AFTER:
            self._late_at = None
            yield self._event("caught_up")
        self._checked_at.append(now)
        self._indices.append(frame.index)
        previous_index = self._frame.index if self._frame else -1
        self.counts["dropped"] += frame.index - previous_index - 1
        self._frame, self.last_frame_time = frame, time.time()

    def _set_blind(self, reason: BlindReason | None) -> Iterator[Event]:
        was_blind, self._blind_reason = self._blind_reason, reason
        if reason and not was_blind:
            yield self._event("camera_blind", reason=reason)
            yield from self.end_incidents("camera_blind")
        elif was_blind and not reason:
            yield self._event("view_restored")

    def _add_evidence(self, verdict: Verdict, shape: tuple[int, int], clock: float) -> Iterator[Event]:
        if self._shape not in (None, shape):
            self._forget_tracks()
            self._places.rescale(np.divide(shape, self._shape)[::-1])
        self._shape = shape
        seen = verdict.detections.where(~verdict.detections.restored).only(self._protected)
        self._vanished = self._tracker.vanished(seen.boxes, clock, shape)
        for started, place in self._places.update(self.baseline.discount(verdict.candidates, shape), clock):
            if started and place.incident:
                evidence = self._keep_evidence(place.incident, self.annotated(verdict))
                yield self._event("incident_started", place, evidence=evidence)
            else:
                yield self._event("incident_ended", place, reason="quiet")

    def _forget_tracks(self) -> None:
        self._tracker, self._vanished = Tracker(), self._vanished[:0]

    @property
    def _is_behind(self) -> bool:
        return self._late_at is not None or self._is_late(time.monotonic())

    def _is_late(self, now: float) -> bool:
        times = list(self._checked_at)
        return self.reader.is_live and bool(times) and now - times[-1] > self._longest_gap

    def _is_slow(self, now: float, frame: Frame) -> bool:
        """Checked under twice a second, and half as often as the camera and the budget allow."""
        if not self.reader.is_live or (count := len(self._checked_at)) < _CHECKS_TO_JUDGE_BY:
            return False
        seconds = now - self._checked_at[0]
        camera_gap = seconds / max(frame.index - self._indices[-count], 1)
        return seconds / count > max(_SLOWEST_GAP, 2 * max(camera_gap, self._budget_gap))

    def _fall_behind(self, now: float) -> Iterator[Event]:
        if self._late_at is None:
            yield self._event("falling_behind", limit_seconds=round(self._longest_gap, 2))
        self._late_at = now

    def _event(self, name: str, place: Place | None = None, **details: object) -> Event:
        self.counts[name] += 1
        if place and self._frame:
            video_time = self._frame.video_time
            details = {
                "incident": place.incident,
                "frame": self._frame.index,
                "video_time": None if video_time is None else round(video_time, 3),
                "seconds": round(max(place.seen_at - place.started_at, 0), 3),
                "box": [round(value, 1) for value in place.box.tolist()],
                "checks": list(place.checks),
                "score": round(1 / (1 + math.exp(-place.peak)), 4),
                **details,
            }
        return Event(name, self.name, details)
