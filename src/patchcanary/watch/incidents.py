"""Gathering each place's evidence over time, until it is an incident and until it is over."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.following import pair_up
from patchcanary.core.verdict import Lead

# A cumulative sum of log-odds. One frame's share is limited, so that it takes three at least.
_MOST_GAINED, _MOST_LOST, _INCIDENT_AT = 2.0, 1.0, 5.0
_QUIET_SECONDS, _QUIET_FRAMES = 3.0, 3


@dataclass(eq=False)
class Place:
    box: Tensor
    seen_at: float
    """When it last had an alarm."""
    charge: float = 0.0
    quiet_frames: int = 0
    peak: float = 0.0
    checks: dict[str, None] = field(default_factory=dict)
    incident: str | None = None
    started_at: float = 0.0


class Places:
    def __init__(self) -> None:
        self._places: list[Place] = []

    @property
    def incidents(self) -> list[Place]:
        return [place for place in self._places if place.incident]

    @property
    def boxes(self) -> Tensor:
        """Where the guard should look again, whether or not the frame has a suspect there."""
        return geometry.stack(place.box for place in self._places if place.quiet_frames < _QUIET_FRAMES)

    def update(self, leads: Sequence[Lead], clock: float) -> Iterator[tuple[bool, Place]]:
        """Take in one frame. Gives True with a place whose incident starts, and False with one whose incident ends."""
        leads = _one_for_each_object(leads)
        led: dict[Place, Lead] = {}
        # Alarms choose first, or a faint lead where the attacker just was would take the place from them.
        for group in ([it for it in leads if it.odds > 0], [it for it in leads if it.odds <= 0]):
            free, boxes = [it for it in self._places if it not in led], geometry.stack(lead.box for lead in group)
            pairs = pair_up([place.box for place in free], boxes, [clock - place.seen_at for place in free])
            for index, lead in enumerate(group):
                if index in pairs:
                    led[free[pairs[index]]] = lead
                elif lead.odds > 0:
                    self._places.append(Place(boxes[index], clock))
                    led[self._places[-1]] = lead
        for place in list(self._places):
            _add(place, led.get(place), clock)
            if not place.incident and place.charge >= _INCIDENT_AT:
                place.incident, place.started_at = uuid.uuid4().hex[:12], clock
                yield True, place
            elif not place.incident and place.charge <= 0:
                self._places.remove(place)
            elif place.quiet_frames >= _QUIET_FRAMES and clock - place.seen_at >= _QUIET_SECONDS:
                self._places.remove(place)
                if place.incident:
                    yield False, place

    def rescale(self, factors: Tensor) -> None:
        """The camera has changed its width and height by these."""
        for place in self._places:
            place.box = place.box * factors.repeat(2)

    def clear(self) -> list[Place]:
        """Forget everything. Gives the incidents that were open."""
        incidents, self._places = self.incidents, []
        return incidents


def _add(place: Place, lead: Lead | None, clock: float) -> None:
    place.charge += max(min(lead.odds, _MOST_GAINED), -_MOST_LOST) if lead else -_MOST_LOST
    place.quiet_frames += 1
    if lead and lead.odds > -_MOST_LOST:
        place.box = torch.tensor(lead.box)
    if lead and lead.odds > 0:
        place.seen_at, place.quiet_frames, place.peak = clock, 0, max(place.peak, lead.odds)
        place.checks |= dict.fromkeys(lead.checks)


def _one_for_each_object(leads: Sequence[Lead]) -> list[Lead]:
    kept: list[Lead] = []
    for lead in sorted(leads, key=lambda lead: -lead.odds):
        box, others = geometry.stack([lead.box]), geometry.stack(it.box for it in kept)
        if not (geometry.ioa(box, others).maximum(geometry.ioa(others, box).T) >= 0.4).any():
            kept.append(lead)
    return kept
