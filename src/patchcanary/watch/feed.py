"""Follows each source of frames: whether they arrive and are checked in time, and what the detector finds in them."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from patchcanary.core.detections import Detections
from patchcanary.core.verdict import ALARM_COLOUR
from patchcanary.core.wording import counted
from patchcanary.guard.guard import Guard
from patchcanary.monitor.events import Event
from patchcanary.monitor.incidents import Incident
from patchcanary.monitor.monitor import BEHIND, Monitor, Update
from patchcanary.ops.boxes import as_box
from patchcanary.ops.pixels import Mark, Pixels
from patchcanary.watch.readers import FeedFrame, FileReader, LiveReader

_RARE_SHARE, _ENOUGH_SIGHTINGS = 0.1, 120
"""A class is hardly seen if it is detected in under this share of the frames, and in fewer frames than this."""
_FRAMES_BEFORE_WARNING = 3600
"""This many frames are ten minutes at six checks a second."""
_BEHIND_AFTER_SECONDS, _CAUGHT_UP_AFTER_SECONDS = 2.0, 5.0
_SLOW_GAP_SECONDS, _CHECKS_TO_JUDGE_BY = 0.5, 10

log = logging.getLogger(__name__)


class Visibility:
    """Counts the frames of one camera in which the detector itself finds each protected class.

    If the detector hardly sees a class there, a quiet run means nothing.
    """

    def __init__(self, guard: Guard, camera: str = "") -> None:
        self._camera, self._frames, self._has_logged = camera, 0, False
        self._sightings = Counter({guard.detector.class_names[class_id]: 0 for class_id in guard.protected})

    def add(self, detections: Detections) -> None:
        """Count one checked frame. A named camera logs its warnings after about ten minutes, without waiting to end."""
        self._frames += 1
        self._sightings.update({found.label for found in detections if not found.restored} & self._sightings.keys())
        if self._camera and self._frames == _FRAMES_BEFORE_WARNING:
            self.log_warnings()

    def warnings(self) -> list[str]:
        """A sentence for each protected class that the detector has hardly seen so far."""
        return [
            f"The detector found {counted(1, label, article=True)} in {f'only {count}' if count else 'none'} of "
            f"{counted(self._frames, 'frame')}. If one was in view more often, the detector hardly sees that class "
            "here, and the guard cannot protect it."
            for label, count in self._sightings.items()
            if count < min(_RARE_SHARE * self._frames, _ENOUGH_SIGHTINGS)
        ]

    def log_warnings(self) -> None:
        """Log the warnings under the camera's name, once in a run."""
        for warning in () if self._has_logged else self.warnings():
            log.warning("%s: %s", self._camera, warning)
        self._has_logged = True


class CheckedPicture(NamedTuple):
    """A checked (H, W, 3) RGB frame, and a function that draws its detections and open incidents on a copy."""

    raw: Pixels
    annotated: Callable[[], Pixels]


class Feed:
    """Turns the state of a reader, and the monitor's state of the same `camera`, into a status and events."""

    def __init__(self, name: str, monitor: Monitor, reader: FileReader | LiveReader, fps: float | None = None) -> None:
        self.name, self.reader, self._monitor = name, reader, monitor
        self.recording = reader if isinstance(reader, FileReader) else None
        """The same object as `reader` if that reads files, and None for a live camera."""
        self.camera, self.visibility = monitor.camera(name), Visibility(monitor.guard, name)
        self.counts = self.camera.counts
        """The camera's own counter, to which the feed adds its frames by status and its events by name."""
        self.last_frame_time = 0.0
        self.learning: Iterator[float] | None = None
        """The remaining steps of learning its clean footage. No frame is checked until they are done."""
        self.latest: CheckedPicture | None = None
        """The latest frame that had a picture. Any thread may draw it."""
        self._failure: str | None = None
        self._target_gap = 1 / fps if fps else 0.0
        self._longest_gap = _BEHIND_AFTER_SECONDS + 2 * self._target_gap
        self._checks: deque[tuple[float, int]] = deque(maxlen=20)
        """The monotonic time and the frame's index of each recent check."""
        self._is_offline = self._has_shown_scene = False
        self._frames_before_outage, self._last_index = 0, -1
        self._video_time: float | None = None
        self._late_at: float | None = None

    @property
    def status(self) -> str:
        """The status in one word. It is worked out on demand, so that a hung detector leaves no stale "clean"."""
        if self.reader.error:
            return "offline"
        if self.reader.finished:
            return "ended"
        if self._failure:
            return "unchecked"
        if not self._checks:
            return "learning" if self.learning else "waiting" if self.recording else "connecting"
        if self.camera.blind:
            return "blind"
        return "attacked" if self.incidents else "behind" if self._is_behind else "clean"

    @property
    def problem(self) -> str | None:
        """Why the feed is offline, unchecked or blind."""
        return self.reader.error or self._failure or (self.camera.blind and f"its picture is {self.camera.blind}")

    @property
    def is_active(self) -> bool:
        """Whether it is a live camera, or a recording that is being read now."""
        return not (self.reader.finished or self.status == "waiting")

    @property
    def is_healthy(self) -> bool:
        """Whether the camera shows its scene, and its frames are checked in time."""
        return self.status in ("clean", "attacked") and not self._is_behind

    @property
    def was_checked_whole(self) -> bool:
        """Whether a recording was read to its end, with no part of it unreadable, unchecked or blind."""
        gaps = self.counts["file_unreadable"] + self.counts["unchecked"] + self.counts["camera_blind"]
        return self.status == "ended" and not gaps

    @property
    def incidents(self) -> list[Incident]:
        """The open incidents."""
        return self.camera.incidents

    @property
    def rate(self) -> float:
        """The recent number of checks a second."""
        checks = list(self._checks)
        return (len(checks) - 1) / (time.monotonic() - checks[0][0]) if len(checks) > 1 else 0.0

    def take_in(self, frame: FeedFrame, update: Update) -> Iterator[Event]:
        """Count a checked frame. Yields the feed's own events about it, and then the monitor's."""
        verdict, self._video_time = update.verdict, frame.video_time
        # A camera that went offline during the check must not be brought back online by this frame.
        if frame.index >= self._frames_before_outage:
            yield from self._note_arrival(frame)
        # A blind or an overloaded camera has events of its own, so neither counts as a check that failed.
        is_blind = self.camera.blind and frame.pixels is not None
        if verdict.status == "unchecked" and not is_blind and verdict.error != BEHIND:
            self.counts["unchecked"] += 1
            yield from self.fail(verdict.error)
        else:
            self.counts["blind" if self.camera.blind else verdict.status] += 1
            self._has_shown_scene |= not self.camera.blindness.blank
            if self._failure:
                self._failure = None
                yield Event("check_recovered", self.name)
        if verdict.status != "unchecked":
            self.visibility.add(verdict.detections)
        if verdict.image is not None:
            boxes = (as_box(self.camera.box_of(incident)) for incident in self.incidents)
            marks = (Mark(box, "incident", ALARM_COLOUR) for box in boxes)
            self.latest = CheckedPicture(verdict.image, partial(replace(verdict, findings=()).plot, *marks))
        yield from update.events

    def fail(self, reason: str | None) -> Iterator[Event]:
        """Mark the feed as unchecked until a frame is checked again. Only the first failure yields an event."""
        if not self._failure and not self.reader.finished:
            self._failure = reason or "the check failed"
            yield Event("check_failed", self.name, {"reason": self._failure})

    def poll(self, *, is_being_checked: bool = False) -> Iterator[Event]:
        """Yield the events that no frame brings: an outage, a file's end, or a check that is overdue."""
        if (error := self.reader.error) and not self._is_offline:
            self._is_offline, self._late_at, self._frames_before_outage = True, None, self.reader.received
            yield Event("camera_offline", self.name, {"reason": error})
        if self._is_offline and self.incidents and not is_being_checked:  # The guard's thread is using `camera`.
            yield from self.camera.end_incidents("camera_offline")
        if self.recording and len(self.recording.files) > 1:
            for file, reason in self.recording.unreadable[self.counts["file_unreadable"] :]:
                yield Event("file_unreadable", self.name, {"file": file, "reason": reason})
        if self.reader.finished:
            if not self._has_shown_scene:  # A blank recording is blind, however short it is.
                yield from self.camera.set_blind(self.camera.blindness.blank)
            self.latest = None
            yield from self.camera.end_incidents("source_ended")
            checked = self.counts["clean"] + self.counts["attacked"]
            yield Event("source_ended", self.name, {"frames": self.reader.received, "checked": checked})
            self._monitor.forget(self.name)  # The frames that a camera keeps would add up over hundreds of files.
            self.camera = self._monitor.camera(self.name)
        if not self._is_offline and self._is_overdue(now := time.monotonic()):
            yield from self._fall_behind(now)

    def locate(self, details: dict[str, object]) -> dict[str, object]:
        """An event's `details`, with the `file` and `position` of its `video_time`, or else of the latest frame."""
        video_time = details.get("video_time", self._video_time)
        if self.recording and isinstance(video_time, float) and "file" not in details:
            return details | self.recording.locate(video_time)
        return details

    def _note_arrival(self, frame: FeedFrame) -> Iterator[Event]:
        now = time.monotonic()
        if not self.recording and (self._is_offline or not self._checks):
            self._is_offline = False
            self._checks.clear()
            yield Event("camera_online", self.name)
        if self.camera.is_behind or self._is_overdue(now) or self._is_slow(now, frame):
            yield from self._fall_behind(now)
        elif self._late_at is not None and now - self._late_at > _CAUGHT_UP_AFTER_SECONDS:
            self._late_at = None
            yield Event("caught_up", self.name)
        self._checks.append((now, frame.index))
        self.counts["dropped"] += frame.index - self._last_index - 1
        self._last_index, self.last_frame_time = frame.index, time.time()

    @property
    def _is_behind(self) -> bool:
        return self._late_at is not None or self._is_overdue(time.monotonic())

    def _is_overdue(self, now: float) -> bool:
        checks = list(self._checks)  # The page's thread asks too, and a copy cannot change under it.
        return not self.recording and bool(checks) and now - checks[-1][0] > self._longest_gap

    def _is_slow(self, now: float, frame: FeedFrame) -> bool:
        """Whether a live frame is stale, or checks are rarer than two a second and than half the possible rate."""
        is_stale = not self.recording and now - frame.clock > _BEHIND_AFTER_SECONDS
        if self.recording or is_stale or len(self._checks) < _CHECKS_TO_JUDGE_BY:
            return is_stale
        first_time, first_index = self._checks[0]
        camera_gap = (now - first_time) / max(frame.index - first_index, 1)
        check_gap = (now - first_time) / len(self._checks)
        return check_gap > max(_SLOW_GAP_SECONDS, 2 * camera_gap, 2 * self._target_gap)

    def _fall_behind(self, now: float) -> Iterator[Event]:
        if self._late_at is None:
            yield Event("falling_behind", self.name, {"limit_seconds": round(self._longest_gap, 2)})
        self._late_at = now
