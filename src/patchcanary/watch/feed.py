"""One camera of `watch`: whether its frames come and are checked in time, around what the monitor knows of it."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace

from patchcanary.core.verdict import ALARM_COLOUR, Verdict
from patchcanary.monitor.camera import Camera
from patchcanary.monitor.events import Event
from patchcanary.monitor.incidents import Incident
from patchcanary.monitor.monitor import BEHIND, Update
from patchcanary.ops.boxes import as_box
from patchcanary.ops.drawing import Mark
from patchcanary.ops.pixels import Pixels, shrink
from patchcanary.watch.readers import Frame, Reader

_PICTURE_SIDE = 960
_BEHIND_AFTER = 2.0
_CAUGHT_UP_AFTER = 5.0
_SLOWEST_GAP, _CHECKS_TO_JUDGE_BY = 0.5, 10


class Feed:
    """Turns a reader's state, and the monitor's updates on its frames, into events."""

    def __init__(self, view: Camera, reader: Reader, fps: float | None = None) -> None:
        self.name, self.view, self.reader = view.name, view, reader
        self.counts: Counter[str] = Counter()
        """Frames by status, and events by name."""
        self.last_frame_time = 0.0
        self.share_learned = 1.0
        """How much of its clean footage has been read."""
        self.is_being_checked = False
        """Whether the monitor has a frame of it on another thread, so that `view` must be left alone."""
        self.latest: Verdict | None = None
        """That of the latest frame which had a picture."""
        self._latest_marks: list[Mark] = []
        self._failure: str | None = None
        self._budget_gap = 1 / fps if fps else 0.0
        self._longest_gap = _BEHIND_AFTER + 2 * self._budget_gap
        self._indices: deque[int] = deque(maxlen=20)
        self._checked_at: deque[float] = deque(maxlen=20)
        self._frame: Frame | None = None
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
            return "learning" if self.is_learning else "connecting"
        if self.view.blind:
            return "blind"
        if self.incidents:
            return "attacked"
        return "behind" if self._is_behind else "clean"

    @property
    def is_learning(self) -> bool:
        """Whether its clean footage is still being read. Until then its own frames wait."""
        return self.share_learned < 1

    @property
    def problem(self) -> str | None:
        """Why it is offline, unchecked or blind."""
        blind = self.view.blind and f"its picture is {self.view.blind}"
        return self.reader.error or (self._failure if self._failing else blind)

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
    def incidents(self) -> list[Incident]:
        """The open ones."""
        return self.view.incidents

    @property
    def rate(self) -> float:
        """Frames checked a second, lately."""
        times = list(self._checked_at)
        return (len(times) - 1) / (time.monotonic() - times[0]) if len(times) > 1 else 0.0

    def take_in(self, frame: Frame, update: Update) -> Iterator[Event]:
        """The events that a frame and the monitor's update on it give."""
        verdict, view = update.verdict, self.view
        # A camera that went offline during the check must not be brought back by this frame.
        if frame.index >= self._frames_before_break:
            yield from self._note_arrival(frame)
        # A blind or an overloaded camera has events of its own, so neither counts as a check that failed.
        is_blind = view.blind and frame.pixels is not None
        if verdict.status == "unchecked" and not is_blind and verdict.error != BEHIND:
            self.counts["unchecked"] += 1
            yield from self.fail(verdict.error)
        else:
            self.counts["blind" if view.blind else verdict.status] += 1
            self._has_seen |= not view.blindness.blank
            if self._failing:
                self._failing = False
                yield self._event("check_recovered")
        if verdict.image is not None:
            self.latest, self._latest_marks = verdict, self._marks()
        yield from self._counted(update.events)

    def fail(self, reason: str | None) -> Iterator[Event]:
        """Its frames cannot be checked, until one is again."""
        if not self._failing and not self._ended:
            self._failing, self._failure = True, reason
            yield self._event("check_failed", reason=reason)

    def poll(self) -> Iterator[Event]:
        """The events that no frame brings."""
        if (error := self.reader.error) and not self._offline:
            self._offline, self._late_at, self._frames_before_break = True, None, self.reader.received
            yield self._event("camera_offline", reason=error)
        if self._offline and self.incidents and not self.is_being_checked:
            yield from self.end_incidents("camera_offline")
        if self.reader.finished and not self._ended:
            if not self._has_seen:  # A blank file is blind however short it is.
                yield from self._counted(self.view.set_blind(self.view.blindness.blank))
            self._ended = True
            yield from self.end_incidents("source_ended")
            checked = self.counts["clean"] + self.counts["attacked"]
            yield self._event("source_ended", frames=self.reader.received, checked=checked)
        if not self._offline and self._is_late(now := time.monotonic()):
            yield from self._fall_behind(now)

    def end_incidents(self, reason: str) -> Iterator[Event]:
        """Close every open incident, and forget the tracks."""
        yield from self._counted(self.view.end_incidents(reason))

    def annotated(self, verdict: Verdict) -> Pixels:
        """The verdict's (H, W, 3) RGB frame, with its detections and the open incidents drawn on it."""
        return replace(verdict, findings=()).plot(*self._marks())

    def latest_picture(self) -> Pixels | None:
        """The latest frame, annotated and at most 960 pixels a side. Any thread may ask for it."""
        if (verdict := self.latest) is None:
            return None
        picture = replace(verdict, findings=()).plot(*self._latest_marks)
        return shrink(picture, min(_PICTURE_SIDE, max(picture.shape[:2])))

    def _marks(self) -> list[Mark]:
        return [Mark(as_box(self.view.box_of(incident)), "incident", ALARM_COLOUR) for incident in self.incidents]

    def _note_arrival(self, frame: Frame) -> Iterator[Event]:
        now = time.monotonic()
        if self._offline or (self.reader.is_live and not self._checked_at):
            self._offline = False
            self._checked_at.clear()
            yield self._event("camera_online")
        # A frame that took long to check is as stale as one that never came.
        took_long = self.reader.is_live and now - frame.clock > _BEHIND_AFTER
        if took_long or self.view.is_behind or self._is_late(now) or self._is_slow(now, frame):
            yield from self._fall_behind(now)
        elif self._late_at is not None and now - self._late_at > _CAUGHT_UP_AFTER:
            self._late_at = None
            yield self._event("caught_up")
        self._checked_at.append(now)
        self._indices.append(frame.index)
        previous_index = self._frame.index if self._frame else -1
        self.counts["dropped"] += frame.index - previous_index - 1
        self._frame, self.last_frame_time = frame, time.time()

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

    def _counted(self, events: list[Event]) -> list[Event]:
        self.counts.update(event.name for event in events)
        return events

    def _event(self, name: str, **details: object) -> Event:
        self.counts[name] += 1
        return Event(name, self.name, details)
