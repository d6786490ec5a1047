"""How a defence that judges single frames raises incidents on a camera: by several alarms at one place."""

import math
from dataclasses import dataclass, field

import numpy as np

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Box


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
    """The most quiet frames between two alarms that add up. In seconds, slow footage could never raise an incident."""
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
