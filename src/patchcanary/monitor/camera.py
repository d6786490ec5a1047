"""One camera: its tracker, scheduler, sequential test and memory, and the events that a frame of it gives."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from patchcanary.core.detections import Scene, log_odds, probability
from patchcanary.guard.decision import Judgement
from patchcanary.guard.evidence import Features, level
from patchcanary.guard.scoring import SequentialTest
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.monitor.blindness import Blindness, BlindReason
from patchcanary.monitor.events import Event
from patchcanary.monitor.identities import Identities
from patchcanary.monitor.incidents import LEAST_ALARM, Cause, Incident
from patchcanary.monitor.memory import Memory
from patchcanary.monitor.motion import Motion
from patchcanary.monitor.pacing import Pacing
from patchcanary.monitor.scheduler import Scheduler
from patchcanary.monitor.sequential import TrackEvidence
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracker import PART, SAME_OBJECT, Track, Tracker
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats

_FOUND = 0.5
"""From this presence on, an examination's outline replaces the track's own."""
_MOTION_ODDS = 1.2
"""Full motion adds at least these log-odds to a suspect's presence, and twice that once its track has travelled."""
_NO_SIGN = -10.0
"""The log-odds of an examination in which no check saw anything."""
_MISSES_TO_DROP_ALARM = 2
"""After this many failed examinations in a row, an open incident no longer makes its frames attacked."""


class Camera:
    """One camera's state, from `Monitor.camera`. Times are in seconds, and boxes in the scene's pixels by default."""

    def __init__(self, name: str, settings: MonitorSettings, test: SequentialTest, rng: Generator) -> None:
        self.name, self.settings, self.test, self.rng = name, settings, test, rng
        self.pacing, self.motion = Pacing(settings, rng), Motion(settings.background_seconds)
        self.tracker, self.scheduler = Tracker(settings), Scheduler(settings, rng)
        self.memory, self.blindness = Memory(settings.most_discount), Blindness()
        self.identities = Identities(settings)
        self.incident_on_missed = False
        """Whether a notice starts an incident."""
        self.blind: BlindReason | None = None
        """Why it shows nothing, or None while it sees."""
        self.counts: Counter[str] = Counter()
        """`unchanged` frames, `examined` suspects, and examinations whose odds got a discount (`suppressed`)."""
        self.scene: Scene | None = None
        """The detector's latest pass."""
        self.recorder: Callable[[Track, Features | None], None] = lambda track, features: None
        """A hook that gets each input of the sequential test: a track's features, or None for a detection."""
        self._evidence: dict[Track, TrackEvidence] = defaultdict(TrackEvidence)
        self._open: list[Incident] = []

    @property
    def incidents(self) -> list[Incident]:
        """The open incidents."""
        return [incident for incident in self._open if not incident.dismissal]

    @property
    def is_behind(self) -> bool:
        """Whether the budget has left a likely or an overdue suspect unexamined."""
        return self.scheduler.is_behind

    def box_of(self, incident: Incident) -> Floats:
        """Where an incident's wearer was last hidden, as a (4,) box in the source's pixels."""
        assert self.scene is not None
        return self.scene.to_source(geometry.clip(incident.judgement.box, *self.scene.shape))

    def incident_progress(self) -> list[dict[str, Any]]:
        """For each open incident, the keys that its `incident_ended` would have now, but for the reason."""
        return [incident.ending(self.pacing.now, self.box_of(incident)) for incident in self.incidents]

    def take_scene(self, scene: Scene) -> None:
        """Keep the detector's pass. A camera may come back at another size."""
        if self.scene and self.scene.shape != scene.shape:
            factors = np.divide(scene.shape, self.scene.shape, dtype=np.float32)[::-1]
            self.tracker.rescale(factors)
            for incident in self._open:
                incident.judgement = incident.judgement.moved_to(incident.judgement.box * np.tile(factors, 2))
        self.scene = scene

    def follow(self, frame: Frame, suspects: Sequence[Suspect] | None, seconds: float) -> list[Track]:
        """Update the tracks with this frame's suspects, `seconds` after the last update. Return those to examine.

        An unchanged picture has None for its suspects, since they are what they were.
        """
        now = self.pacing.now
        if suspects is None:
            self.tracker.hold(self.pacing.changed_at, now.clock)
        else:
            self.tracker.update(frame, suspects, now.clock)
        self._evidence = defaultdict(TrackEvidence, {track: self._evidence[track] for track in self.tracker.tracks})
        for track, evidence in self._evidence.items():
            if track.suspect and self.memory.is_ignored(track.box, frame.scene.shape):
                track.suspect = None
            if track.is_detected:
                evidence.note_detected(seconds, self.test)
                self.recorder(track, None)
            elif track.suspect:
                evidence.note_undetected(now, seconds)
                # Most frames get no map from the segmenter, and a guessed patch may miss the one that was found.
                if evidence.latest and evidence.latest.is_alarm and not track.suspect.has_mask:
                    track.suspect = replace(track.suspect, patch=evidence.latest.moved_to(track.suspect.box).patch)
        return self.scheduler.choose(self.tracker.tracks, now.clock, is_full_check=self.pacing.is_full_check)

    def is_settled(self, track: Track, presence: float, odds: float) -> bool:
        """Whether this much of an examination shows that an open incident's wearer is still hiding."""
        if not (incident := self._incident_of(track)) or presence < _FOUND:
            return False
        return incident.cause == "missed" or odds > self.settings.still_hidden_odds

    def observe(self, track: Track, judgement: Judgement, found: Features, frame: Frame, pixels_shown: int) -> None:
        """Add an examination to its track. `found` has the guard's features after the last round."""
        scene, evidence = frame.scene, self._evidence[track]
        discount = self.memory.discount(scene.source, scene.to_source(judgement.box))
        self.counts.update(examined=1, suppressed=int(discount > 0))
        moving = self.motion.share_moving(judgement.patch.box, scene.shape)
        novelty = self.motion.novelty(judgement.patch.box, scene.shape)
        # Few things but a real object move as a whole, so that makes up for a faint sighting, above all under a cover.
        from_motion = (_MOTION_ODDS + max(found["cover"] - level(0.3), 0)) * moving * novelty * (1 + track.has_moved)
        odds_of_presence = log_odds(np.float64(judgement.presence)) + from_motion
        judgement = replace(judgement, odds=judgement.odds - discount, presence=probability(odds_of_presence))
        if judgement.presence >= _FOUND:
            self._confirm(track, judgement, scene)
        elif not (evidence.total or self._incident_of(track)):
            self.tracker.release(track)
        features = found | {
            "odds": judgement.odds if judgement.signs else _NO_SIGN,
            "discount": discount,
            "smallness": max(-found["size"], 0.0),
            "sighted_size": max(found["size"], 0.0) * found["found"],
            # The copy gives middling scores to anything covered, so only the part over one half is evidence. Balloons
            # can pass for a head, but they keep the background's colours when they sway.
            "sure_cover": max(found["cover"] - level(0.5), 0.0) * novelty**2,
            # The place that someone has left is a silhouette too, but one that stays where it is.
            "silhouette_gain": found["silhouette_gain"] * track.has_moved,
            "moving": moving,
            "novelty": novelty,
        }
        self.recorder(track, features)
        ratio = self.test.ratio(features)
        # The guard's threshold is set for one look at a scene. A camera looks again and again, so its test must agree.
        judgement = replace(judgement, odds=min(judgement.odds, ratio)) if ratio <= 0 else judgement
        is_present = judgement.presence > frame.settings.looks.missed_presence
        evidence.add(judgement, features, self.test, is_present=is_present)
        # A newcomer whose ratio is only a little under 0 is followed up too, as its next view may tell more.
        is_close = ratio > self.test.limits[0] / 2 and novelty > 0.5
        gap = self.settings.search_gap[0] if evidence.total or is_close else None
        if incident := self._incident_of(track):
            if self.is_settled(track, judgement.presence, judgement.odds) or ratio > 0:
                incident.note(judgement)
            else:
                incident.misses += 1
            if evidence.total >= self.test.threshold:
                incident.cause = "patch"
            gap = self.settings.incident_gap / (1 + (incident.misses == 1))
        elif evidence.sightings == 1 and track.has_moved and not gap:
            gap = self.settings.incident_gap
        self.scheduler.done(track, pixels_shown, gap)

    def review(self, seconds: float) -> list[Event]:
        """The events of a searched frame: blindness, then the incidents that end, then new incidents and notices."""
        assert self.scene is not None
        now, hiding = self.pacing.now, [incident for incident in self._open if self._is_hiding(incident)]
        events = self.set_blind(self.blindness.update(self.scene.source, now.clock, shows_object=bool(hiding)))
        if self.blind:
            return events
        # A frame that shows nothing, or nothing new, must not end an incident as if the attack were over.
        is_telling = not (self.blindness.blank or (self.blindness.repeated and self.pacing.is_live) or self.is_behind)
        for incident in list(self._open):
            if incident in hiding:
                incident.hidden, incident.quiet_seconds = now, 0.0
                incident.judgement = incident.judgement.moved_to(incident.track.box)
            else:
                incident.quiet_seconds += seconds * is_telling
            events += self._end_if_over(incident)
        for track, evidence in self._evidence.items():
            if track.suspect and evidence.latest and not self._incident_of(track):
                events += self._start_if_due(track, evidence, evidence.latest)
        return events

    def judgements(self) -> list[Judgement]:
        """The latest judgement on each undetected object, moved to where that is now. An incident's is an alarm."""
        current = []
        for track, evidence in self._evidence.items():
            judgement, incident = evidence.latest, self._incident_of(track)
            if incident and incident.misses < _MISSES_TO_DROP_ALARM:
                signs = tuple(incident.checks) or ("repair",)
                judgement = replace(incident.judgement, odds=max(incident.judgement.odds, LEAST_ALARM), signs=signs)
            if judgement and track.suspect and not (incident and incident.dismissal):
                assert self.scene is not None
                box = geometry.clip(track.expected(self.pacing.now.clock), *self.scene.shape)
                current.append(judgement.moved_to(box))
        return current

    def set_blind(self, reason: BlindReason | None) -> list[Event]:
        """The events of a change in `blind`."""
        was_blind, self.blind = self.blind, reason
        if reason and not was_blind:
            return [Event("camera_blind", self.name, {"reason": reason}), *self.end_incidents("camera_blind")]
        return [Event("view_restored", self.name)] if was_blind and not reason else []

    def end_incidents(self, reason: str) -> list[Event]:
        """End every open incident, and forget the tracks."""
        events = [self._ended(incident, reason) for incident in self.incidents]
        self.tracker, self._evidence, self._open = Tracker(self.settings), defaultdict(TrackEvidence), []
        self.pacing.note_failure()
        return events

    def _incident_of(self, track: Track) -> Incident | None:
        return next((incident for incident in self._open if incident.track is track), None)

    def _is_hiding(self, incident: Incident) -> bool:
        """Whether its wearer was found in this frame, undetected, and their last examination had them hiding."""
        track, scene = incident.track, self.scene
        if not (scene and track.suspect and track.found_at == self.pacing.now.clock) or incident.misses:
            return False
        # A dismissed thing that looks as it always did must not keep open the incident of someone who has passed it.
        return bool(incident.dismissal) or not self.memory.dismissal_of(scene.source, scene.to_source(track.box))

    def _confirm(self, track: Track, judgement: Judgement, scene: Scene) -> None:
        """Move a track to where its object was found, and fold the other tracks on that object into it."""
        clock = self.pacing.now.clock
        self.tracker.confirm(track, judgement.box, judgement.presence, scene.pixels, clock)
        others_wearers = [incident.track for incident in self._open] if self._incident_of(track) else []
        for other in self.tracker.absorb_duplicates(track, clock, keep=others_wearers):
            self._evidence[track].merge(self._evidence.pop(other))
            other.suspect = None
            if (incident := self._incident_of(other)) and not self._incident_of(track):
                incident.track = track

    def _start_if_due(self, track: Track, evidence: TrackEvidence, judgement: Judgement) -> list[Event]:
        """The event of an incident or a notice that a track's evidence now calls for, if any."""
        is_missed = (
            evidence.missed_seconds >= self.settings.missed_seconds and evidence.sightings >= 2 and track.has_moved
        )
        is_attack = evidence.total >= self.test.threshold
        # A notice says that there is no sign of an attack, so it waits while the sum is well on its way.
        if not (is_attack or (is_missed and not evidence.is_noticed and evidence.total < self.test.threshold / 4)):
            return []
        assert self.scene is not None
        now = self.pacing.now
        cause: Cause = "patch" if is_attack else "missed"
        new = Incident(cause, track, evidence.began or now, now, judgement.moved_to(track.box))
        new.dismissal = self.memory.dismissal_of(self.scene.source, self.box_of(new))
        if not new.dismissal and self._joins_open_incident(new):
            return []
        details = new.details(now, self.box_of(new))
        if cause == "missed" and not self.incident_on_missed:
            evidence.is_noticed = True
            notice = {key: value for key, value in details.items() if key not in ("checks", "score")}
            return [] if new.dismissal else [Event("object_missed", self.name, notice)]
        self._open.append(new)
        if new.dismissal:
            return [Event("alarm_suppressed", self.name, details | {"dismissal": new.dismissal})]
        return [Event("incident_started", self.name, {"incident": new.id} | details | {"evidence": None})]

    def _joins_open_incident(self, new: Incident) -> bool:
        """Whether this is a part of an open incident's wearer, or that wearer on a new track, which it then follows."""
        assert self.scene is not None
        box = new.track.box
        for incident in self.incidents:
            if self._is_hiding(incident):
                pair = np.stack([box, incident.track.box])
                if geometry.duplicates(pair, pair, overlap=SAME_OBJECT, inside=PART).sum() > 2:
                    return True
            elif incident.could_continue_at(box, new.began, self.scene.shape, self.settings.lost_seconds):
                incident.track = new.track
                incident.note(new.judgement)
                return True
        return False

    def _end_if_over(self, incident: Incident) -> list[Event]:
        """The `incident_ended` event, if the incident is quiet or dismissed. A suppressed one ends with no event."""
        assert self.scene is not None
        is_quiet = incident.quiet_seconds >= self.settings.quiet_seconds
        if incident.dismissal:
            is_over = is_quiet or not self.memory.dismissal_of(self.scene.source, self.box_of(incident))
        else:
            is_over = is_quiet or any(dismissal.incident == incident.id for dismissal in self.memory.dismissals)
        if not is_over:
            return []
        self._open.remove(incident)
        if incident.track in self._evidence and (is_quiet or incident.dismissal):
            self._evidence[incident.track] = TrackEvidence()
        return [] if incident.dismissal else [self._ended(incident, "quiet" if is_quiet else "dismissed")]

    def _ended(self, incident: Incident, reason: str) -> Event:
        return Event(
            "incident_ended", self.name, incident.ending(self.pacing.now, self.box_of(incident)) | {"reason": reason}
        )
