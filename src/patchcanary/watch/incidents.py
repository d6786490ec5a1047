"""Gathering each place's evidence over time, until it is an incident and until it is over."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from patchcanary.core.verdict import Candidate
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.watch.following import pair_up

# A cumulative sum of log-odds. One frame's share is limited, so that it takes three at least.
_MOST_GAINED, _MOST_LOST, _INCIDENT_AT = 2.0, 1.0, 5.0
_QUIET_SECONDS, _QUIET_FRAMES = 3.0, 3


@dataclass(eq=False)
class Place:
    """Where evidence is gathering. `box` is (4,) in the frame's pixels, times are in seconds, evidence in log-odds."""

    box: Floats
    seen_at: float
    """When it last had an alarm."""
    accumulated_evidence: float = 0.0
    quiet_frames: int = 0
    peak: float = 0.0
    checks: dict[str, None] = field(default_factory=dict)
    incident: str | None = None
    started_at: float = 0.0


class Places:
    """One camera's places."""

    def __init__(self) -> None:
        self._places: list[Place] = []

    @property
    def incidents(self) -> list[Place]:
        """The places whose incident is open."""
        return [place for place in self._places if place.incident]

    @property
    def boxes(self) -> Floats:
        """Where the guard should look again, whether or not the frame has a suspect there."""
        return geometry.stack(place.box for place in self._places if place.quiet_frames < _QUIET_FRAMES)

    def update(self, candidates: Sequence[Candidate], clock: float) -> Iterator[tuple[bool, Place]]:
        """Take in one frame. Gives True with a place whose incident starts, and False with one whose incident ends."""
        candidates = _one_for_each_object(candidates)
        matched: dict[Place, Candidate] = {}
        # Alarms choose first, or a faint candidate where the attacker just was would take the place from them.
        for group in ([it for it in candidates if it.odds > 0], [it for it in candidates if it.odds <= 0]):
            free = [it for it in self._places if it not in matched]
            boxes = geometry.stack(candidate.box for candidate in group)
            pairs = pair_up([place.box for place in free], boxes, [clock - place.seen_at for place in free])
            for index, candidate in enumerate(group):
                if index in pairs:
                    matched[free[pairs[index]]] = candidate
                elif candidate.odds > 0:
                    self._places.append(Place(boxes[index], clock))
                    matched[self._places[-1]] = candidate
        for place in list(self._places):
            _add(place, matched.get(place), clock)
            if not place.incident and place.accumulated_evidence >= _INCIDENT_AT:
                place.incident, place.started_at = uuid.uuid4().hex[:12], clock
                yield True, place
            elif not place.incident and place.accumulated_evidence <= 0:
                self._places.remove(place)
            elif place.quiet_frames >= _QUIET_FRAMES and clock - place.seen_at >= _QUIET_SECONDS:
                self._places.remove(place)
                if place.incident:
                    yield False, place

    def rescale(self, factors: Floats) -> None:
        """The camera has changed its width and height by these."""
        for place in self._places:
            place.box = place.box * np.tile(factors, 2)

    def clear(self) -> list[Place]:
        """Forget everything. Gives the incidents that were open."""
        incidents, self._places = self.incidents, []
        return incidents


def _add(place: Place, candidate: Candidate | None, clock: float) -> None:
    odds = candidate.odds if candidate else -_MOST_LOST
    place.accumulated_evidence += max(min(odds, _MOST_GAINED), -_MOST_LOST)
    place.quiet_frames += 1
    if candidate and candidate.odds > -_MOST_LOST:
        place.box = np.array(candidate.box, np.float32)
    if candidate and candidate.odds > 0:
        place.seen_at, place.quiet_frames, place.peak = clock, 0, max(place.peak, candidate.odds)
        place.checks |= dict.fromkeys(candidate.checks)


def _one_for_each_object(candidates: Sequence[Candidate]) -> list[Candidate]:
    kept: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.odds):
        box, others = geometry.stack([candidate.box]), geometry.stack(it.box for it in kept)
        if not (np.maximum(geometry.ioa(box, others), geometry.ioa(others, box).T) >= 0.4).any():
            kept.append(candidate)
    return kept
