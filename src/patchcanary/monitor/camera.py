"""All that is remembered of one camera, and the events that a frame of it gives."""

import math
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from numpy.random import Generator

from patchcanary.core.detections import probability
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.scene import Scene
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.monitor import schedule
from patchcanary.monitor.baseline import Baseline
from patchcanary.monitor.blindness import Blindness, BlindReason
from patchcanary.monitor.events import Event, as_text
from patchcanary.monitor.incidents import Case, Moment
from patchcanary.monitor.motion import Motion, has_changed
from patchcanary.monitor.observation import Observation
from patchcanary.monitor.search import Scenery
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracks import Track, Tracker
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels

_UNTIMED_GAP = 1 / 25
"""Taken as the time between two frames when the source's own time stands still or runs back."""


class Camera:
    """One camera's background, tracks and evidence. `Monitor.camera` gives it. Times are in seconds."""

    def __init__(self, name: str, settings: MonitorSettings, rng: Generator) -> None:
        self.name, self.settings, self.rng = name, settings, rng
        self.baseline, self.motion, self.tracker = Baseline(settings), Motion(settings), Tracker(settings)
        self._scenery = Scenery(self.motion, settings)
        self.blindness = Blindness()
        self.blind: BlindReason | None = None
        """Why it shows nothing, or None while it sees."""
        self.counts: Counter[str] = Counter()
        """`unchanged` frames, `examined` suspects, and examinations that were `suppressed` as known to be harmless."""
        self.now = Moment(-1, None, 0.0, datetime.now(UTC))
        self.scene: Scene | None = None
        """The detector's latest pass."""
        self.waiting = 0
        """Suspects that are due and have not had their turn."""
        self.is_unchanged = self.is_searched = self.is_thorough = False
        """Of the latest frame. A thorough search also runs the segmenter and the low-resolution pass."""
        self._stamp: float | None = None
        self._checked: Pixels | None = None
        self._searched_at = self._search_gap = self._changed_at = 0.0
        self._next_search = self._next_thorough = self._next_full_check = -math.inf

    @property
    def incidents(self) -> list[Track]:
        """The tracks that have an open incident."""
        return [track for track in self.tracker.tracks if track.case.incident and not track.case.dismissal]

    @property
    def is_behind(self) -> bool:
        """Whether some suspect has waited for over a second."""
        return schedule.is_behind(self.tracker.tracks, self._searched_at, self.settings)

    def box_of(self, track: Track) -> Floats:
        """Where a track is now, as a (4,) box in the source's pixels."""
        assert self.scene is not None
        box = track.expected(self.now.clock, self.settings.lost_seconds)
        return self.scene.to_source(geometry.clip(box, *self.scene.shape))

    def advance(self, number: int | None, source_time: float | None, stamp: float | None) -> None:
        """A frame has come. `stamp` is on any clock, by default the source's own or else this machine's."""
        stamp = float(next(it for it in (stamp, source_time, time.monotonic()) if it is not None))
        if not math.isfinite(stamp):
            raise PatchcanaryError(f"a frame's time must be a number of seconds, not {stamp}")
        source_time = None if source_time is None else float(source_time)
        step = 0.0 if self._stamp is None else stamp - self._stamp if stamp > self._stamp else _UNTIMED_GAP
        self._stamp = stamp
        number = self.now.frame + 1 if number is None else int(number)
        self.now = Moment(number, source_time, self.now.clock + step, datetime.now(UTC))
        for track in self.tracker.tracks:
            track.case.fade(step, self.settings)

    def plan(self, thumbnail: Pixels) -> None:
        """Decide how much work the frame gets. The times are random, so that nobody can show a patch between them."""
        clock, settings, rng = self.now.clock, self.settings, self.rng
        is_overdue = clock >= self._next_full_check
        changed = self._checked is None or has_changed(self._checked, thumbnail, settings.change_level)
        self.is_unchanged = not (changed or is_overdue)
        self.is_searched = is_overdue or clock >= self._next_search
        self.is_thorough = is_overdue or (changed and self.is_searched and clock >= self._next_thorough)
        self.counts["unchanged"] += self.is_unchanged
        if not self.is_searched:
            # The detector's pass will be of this frame, so an earlier picture that comes back must not keep it.
            self._checked = None if changed else self._checked
            return
        self._search_gap = max(clock - self._searched_at, settings.search_gap[0])
        self._searched_at, self._next_search = clock, clock + rng.uniform(*settings.search_gap)
        if not self.is_unchanged:
            self._checked, self._changed_at = thumbnail, clock
            self.motion.update(thumbnail, clock)
        if self.is_thorough:
            self._next_thorough = clock + rng.uniform(0, 2 * settings.segmenter_seconds)
            self._next_full_check = clock + rng.uniform(*settings.full_check)

    def forget_picture(self) -> None:
        """The frame could not be checked, so the next must not pass as unchanged, nor its suspects as cleared."""
        self._next_full_check = -math.inf
        for track in self.tracker.tracks:
            if track.examined_at == self.now.clock:  # Its turn was lost.
                track.cleared, track.due_at = 0, self.now.clock

    def take_scene(self, scene: Scene) -> None:
        """Keep the detector's pass. A camera may come back at another size."""
        if self.scene and self.scene.shape != scene.shape:
            self.tracker.rescale(np.divide(scene.shape, self.scene.shape, dtype=np.float32)[::-1])
        self.scene = scene

    def follow(self, frame: Frame, suspects: Sequence[Suspect]) -> None:
        """Move the tracks on to a new pass of the detector and its suspects."""
        shape = frame.scene.shape
        self.baseline.note(frame.scene.detections.only(frame.protected), shape)
        suspects = self._scenery.without(suspects, shape, self.now.clock)
        watched = [it for it in suspects if not self.baseline.is_ignored(it.box, shape)]
        self.tracker.update(frame, watched, self.now.clock)
        for track in self.tracker.tracks:
            track.case.note(self.now, self._search_gap, self.settings, is_detected=track.is_detected)

    def hold(self) -> None:
        """The picture has not changed, so everything is where it was, and whoever was hidden still is."""
        for track in self.tracker.tracks:
            if track.found_at >= self._changed_at:
                track.move_to(track.box, self.now.clock)
            if track.suspect and track.is_decided(self._changed_at):
                track.due_at = max(track.due_at or 0.0, self.now.clock)
                track.case.hidden = self.now if track.case.is_hidden else track.case.hidden

    def due(self) -> list[Track]:
        """The tracks whose turn it is. In an unchanged picture, only those that are still undecided."""
        assert self.scene is not None
        tracks = [it for it in self.tracker.tracks if not (self.is_unchanged and it.is_decided(self._changed_at))]
        chosen, self.waiting = schedule.choose(
            tracks, self.now.clock, self._search_gap, self.scene.shape, self.settings
        )
        for track in chosen:
            schedule.reschedule(track, self.now.clock, self.settings, self.rng)
        self.counts["examined"] += len(chosen)
        return chosen

    def take_observation(self, track: Track, seen: Observation) -> list[Event]:
        """Add an examination to its track. The event is that of an incident which starts."""
        assert self.scene is not None
        if track.suspect and seen.is_empty:
            if not track.case.is_suspicious:  # It was not hiding where it was lost, so it has gone.
                track.template, track.detections = None, 0
            until = self.now.clock + self.rng.uniform(*self.settings.scenery_retry)
            self._scenery.add(track.suspect, self.scene.shape, until)
        if seen.presence >= self.settings.sure_presence:
            self.tracker.outline(track, seen.sighting.boxes[0], self.scene.pixels, self.now.clock)
        if self.baseline.is_ignored(track.box, self.scene.shape):
            return []
        self.counts["suppressed"] += seen.is_suppressed
        is_enough = track.case.add(seen, self.now, self.settings)
        if track.case.is_hidden:
            track.hidden_box = seen.sighting.boxes[0] if len(seen.sighting) else track.box
        if track.case.incident or not (track.case.is_rising or track.case.is_suspicious):
            return []
        # The open incidents are examined along with it, which shows whether it is one of their wearers.
        for undecided in (track, *self.incidents):
            undecided.due_at, undecided.cleared = self.now.clock, 0
        return self._start_or_continue(track) if is_enough and not self.blind else []

    def review(self, pixels: Pixels) -> list[Event]:
        """The events of a camera that goes blind or sees again, and of incidents that have gone quiet."""
        assert self.scene is not None
        is_hiding = any(it.case.is_hidden and it.suspect for it in self.incidents)
        events = self.set_blind(self.blindness.update(pixels, self.now.clock, shows_object=is_hiding))
        events += self._apply_dismissals(pixels)
        # A frame that shows nothing, or nothing new, must not end an incident as if the attack were over.
        if not (self.blindness.blank or self.blindness.repeated):
            over = [it for it in self.incidents if it.case.is_over(self.now.clock, self.settings)]
            events += [self._end(track, "quiet") for track in over]
        return events

    def set_blind(self, reason: BlindReason | None) -> list[Event]:
        """The events of a change in `blind`."""
        was_blind, self.blind = self.blind, reason
        if reason and not was_blind:
            return [Event("camera_blind", self.name, {"reason": reason}), *self.end_incidents("camera_blind")]
        return [Event("view_restored", self.name)] if was_blind and not reason else []

    def end_incidents(self, reason: str) -> list[Event]:
        """End every open incident, and forget the tracks."""
        events = [self._end(track, reason) for track in self.incidents]
        self.tracker = Tracker(self.settings)
        self.forget_picture()
        return events

    def _start_or_continue(self, track: Track) -> list[Event]:
        """A wearer whose track broke goes on in an incident at their place, or a near one that has lost its own."""
        assert self.scene is not None
        # A dismissed thing must not take over a real incident, which would then end as dismissed.
        track.case.dismissal = self.baseline.dismissal_of(self.scene.source, self.box_of(track))
        for other in () if track.case.dismissal else self.incidents:
            if other.case.hidden is None or other.hidden_box is None:
                continue
            distance = np.linalg.norm(geometry.centres(other.hidden_box) - geometry.centres(track.box))
            walked = self.settings.top_speed * max(self.scene.shape) * (self.now.clock - other.case.hidden.clock)
            reach = walked + self.settings.reach * np.sqrt(geometry.areas(track.box))
            is_same = geometry.iou(other.hidden_box[None], track.box[None]) >= self.settings.same_object
            if is_same or (other.case.hidden.clock < track.case.suspicious_since and distance <= reach):
                other.case.take_over(track.case)
                self.tracker.merge(other, track)
                return []
        return [self._start(track)]

    def _start(self, track: Track) -> Event:
        track.case.incident = uuid.uuid4().hex[:12]
        if not track.case.dismissal:
            return self._incident_event("incident_started", track, evidence=None)
        return self._suppression(track)

    def _suppression(self, track: Track) -> Event:
        event = self._incident_event("alarm_suppressed", track, dismissal=track.case.dismissal)
        del event.details["incident"]
        return event

    def _apply_dismissals(self, pixels: Pixels) -> list[Event]:
        """End the incidents that are dismissed, and judge afresh what no longer matches its dismissal."""
        events = []
        for track in (it for it in self.tracker.tracks if it.case.incident):
            case, dismissal = track.case, self.baseline.dismissal_of(pixels, self.box_of(track))
            if case.dismissal and (not dismissal or case.is_over(self.now.clock, self.settings)):
                track.case, track.cleared, track.due_at = Case(), 0, self.now.clock
            elif not case.dismissal and (
                dismissal or any(it.incident == case.incident for it in self.baseline.dismissals)
            ):
                events.append(self._end(track, "dismissed"))
                if dismissal:
                    track.case = replace(case, dismissal=dismissal)
                    events.append(self._suppression(track))
        return events

    def _end(self, track: Track, reason: str) -> Event:
        event = self._incident_event("incident_ended", track, reason=reason)
        assert track.case.hidden is not None
        times = {"video_time": _rounded(track.case.hidden.time), "ended": as_text(track.case.hidden.taken)}
        track.case = Case()
        return replace(event, details=event.details | times)

    def _incident_event(self, name: str, track: Track, **more: object) -> Event:
        case = track.case
        assert case.began is not None and case.hidden is not None
        details = {
            "incident": case.incident,
            "cause": case.cause,
            "label": case.label,
            "frame": self.now.frame,
            "video_time": _rounded(case.began.time),
            "began": as_text(case.began.taken),
            "seconds": round(case.hidden.clock - case.began.clock, 3),
            "box": [round(value, 1) for value in self.box_of(track).tolist()],
            "checks": list(case.checks),
            "score": round(probability(case.peak), 4),
        }
        return Event(name, self.name, details | more)


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)
