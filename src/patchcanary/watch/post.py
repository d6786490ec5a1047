"""One camera's state, and the events that a change in it gives."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from scipy.special import expit
from torch import Tensor

from patchcanary.core.detections import as_box
from patchcanary.core.drawing import Mark, draw_marks
from patchcanary.core.pixels import Pixels
from patchcanary.core.scenes import Scene
from patchcanary.core.verdict import ALARM_COLOUR, Verdict
from patchcanary.watch.events import Event
from patchcanary.watch.habits import Habits
from patchcanary.watch.incidents import Place, Places
from patchcanary.watch.readers import Reader, Shot
from patchcanary.watch.tracks import Tracker

_BEHIND_AFTER = 2.0
_CAUGHT_UP_AFTER = 5.0
_SLOWEST_GAP, _CHECKS_TO_JUDGE_BY = 0.5, 10


class Post:
    def __init__(
        self,
        name: str,
        reader: Reader,
        habits: Habits,
        protected: Sequence[int],
        keep: Callable[[str, Pixels], str | None],
        fps: float | None = None,
    ) -> None:
        self.name, self.reader, self.habits = name, reader, habits
        self.counts: Counter[str] = Counter()
        """Frames by status, and events by name."""
        self.last_frame_time = 0.0
        self._protected, self._keep = protected, keep
        self._tracker, self._places = Tracker(), Places()
        self._budget_gap = 1 / fps if fps else 0.0
        self._longest_gap = _BEHIND_AFTER + 2 * self._budget_gap
        self._indices: deque[int] = deque(maxlen=20)
        self._checked_at: deque[float] = deque(maxlen=20)
        self._shot: Shot | None = None
        self._shape: tuple[int, int] | None = None
        self._offline = self._failing = self._ended = False
        self._late_at: float | None = None

    @property
    def status(self) -> str:
        """Worked out when asked, so that a hung detector cannot leave a stale "clean" behind."""
        if self.reader.error:
            return "offline"
        if self._ended or not self._checked_at:
            return "ended" if self._ended else "connecting"
        if self._failing:
            return "unchecked"
        if self._places.incidents:
            return "attacked"
        return "behind" if self._late_at is not None or self._is_late(time.monotonic()) else "clean"

    @property
    def is_healthy(self) -> bool:
        return self.status in ("clean", "attacked") and self._late_at is None and not self._is_late(time.monotonic())

    @property
    def incidents(self) -> list[Place]:
        return self._places.incidents

    @property
    def rate(self) -> float:
        """Frames checked a second, lately."""
        times = list(self._checked_at)
        return (len(times) - 1) / (time.monotonic() - times[0]) if len(times) > 1 else 0.0

    def suspects_for(self, shot: Shot) -> Callable[[Scene], Tensor]:
        return partial(self._suspects, shot.clock)

    def take_in(self, shot: Shot, verdict: Verdict) -> Iterator[Event]:
        now = time.monotonic()
        if self._offline or (self.reader.is_live and not self._checked_at):
            self._offline = False
            self._checked_at.clear()
            yield self._event("camera_online")
        # A frame that took long to check is as stale as one that never came.
        if self._is_late(now) or self._is_slow(now, shot) or (self.reader.is_live and now - shot.clock > _BEHIND_AFTER):
            yield from self._fall_behind(now)
        elif self._late_at is not None and now - self._late_at > _CAUGHT_UP_AFTER:
            self._late_at = None
            yield self._event("caught_up")
        self._checked_at.append(now)
        self._indices.append(shot.index)
        self.counts["dropped"] += shot.index - (self._shot.index if self._shot else -1) - 1
        self._shot, self.last_frame_time = shot, time.time()
        self.counts[verdict.status] += 1
        if self._failing != (verdict.status == "unchecked"):
            self._failing = not self._failing
            yield self._event("check_failed", reason=verdict.error) if self._failing else self._event("check_recovered")
        if verdict.image is None or self._failing:
            return
        for started, place in self._places.update(self.habits.discount(verdict.leads, verdict.image.shape), shot.clock):
            if started and place.incident:
                evidence = self._keep(place.incident, self.annotated(verdict))
                yield self._event("incident_started", place, evidence=evidence)
            else:
                yield self._event("incident_ended", place, reason="quiet")

    def look_after(self) -> Iterator[Event]:
        """The events that no frame brings."""
        if self.reader.error and not self._offline:
            self._offline, self._late_at = True, None
            yield self._event("camera_offline", reason=self.reader.error)
            yield from self.end_incidents("camera_offline")
        if self.reader.finished and not self._ended:
            self._ended = True
            yield from self.end_incidents("source_ended")
            checked = self.counts["clean"] + self.counts["attacked"]
            yield self._event("source_ended", frames=self.reader.received, checked=checked)
        if not self._offline and self._is_late(now := time.monotonic()):
            yield from self._fall_behind(now)

    def end_incidents(self, reason: str) -> Iterator[Event]:
        self._tracker = Tracker()
        for place in self._places.clear():
            yield self._event("incident_ended", place, reason=reason)

    def annotated(self, verdict: Verdict) -> Pixels:
        marks = [Mark(as_box(place.box), "incident", ALARM_COLOUR) for place in self._places.incidents]
        return draw_marks(replace(verdict, findings=()).plot(), marks)

    def _suspects(self, clock: float, scene: Scene) -> Tensor:
        if self._shape not in (None, scene.source_shape):
            self._tracker = Tracker()
            self._places.rescale(torch.tensor(scene.source_shape[::-1]) / torch.tensor(self._shape or ()).flip(0))
        self._shape = scene.source_shape
        seen = scene.to_source(scene.detections.only(self._protected).boxes)
        return torch.cat([self._places.boxes, self._tracker.vanished(seen, clock, scene.source_shape)])

    def _is_late(self, now: float) -> bool:
        times = list(self._checked_at)
        return self.reader.is_live and bool(times) and now - times[-1] > self._longest_gap

    def _is_slow(self, now: float, shot: Shot) -> bool:
        """Checked under twice a second, and half as often as the camera and the budget allow."""
        if not self.reader.is_live or (count := len(self._checked_at)) < _CHECKS_TO_JUDGE_BY:
            return False
        seconds = now - self._checked_at[0]
        allowed = max(seconds / max(shot.index - self._indices[-count], 1), self._budget_gap)
        return seconds / count > max(_SLOWEST_GAP, 2 * allowed)

    def _fall_behind(self, now: float) -> Iterator[Event]:
        if self._late_at is None:
            yield self._event("falling_behind", limit_seconds=round(self._longest_gap, 2))
        self._late_at = now

    def _event(self, name: str, place: Place | None = None, **details: object) -> Event:
        self.counts[name] += 1
        if place and self._shot:
            stamp = self._shot.video_time
            details = {
                "incident": place.incident,
                "frame": self._shot.index,
                "video_time": None if stamp is None else round(stamp, 3),
                "seconds": round(max(place.seen_at - place.started_at, 0), 3),
                "box": [round(value, 1) for value in place.box.tolist()],
                "checks": list(place.checks),
                "score": round(float(expit(place.peak)), 4),
                **details,
            }
        return Event(name, self.name, details)
