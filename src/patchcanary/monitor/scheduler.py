"""Which suspects are examined now: one queue of deadlines, within a fixed budget of work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from numpy.random import Generator

from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracker import SAME_OBJECT, Track
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats

_FULL_SIZE = 160
"""A suspect that is smaller than this many pixels is less likely, since detectors honestly miss what is small."""
_USUAL_COST = 40_000
"""The pixels that are set aside for an examination, until it is known how many it took."""
_DOUBLINGS_ON_THE_MOVE, _SAVED_SECONDS = 2, 2.0
_SURELY_DETECTED = 0.6


@dataclass
class _Turn:
    """A track's place in the queue."""

    since: float
    """When it was last examined, or first became a suspect."""
    due: float | None = None
    """When its turn came, if it has."""
    gap: float | None = None
    """The wait that its evidence asks for. With none, the wait follows from its likelihood."""
    cleared: int = 0
    """How many examinations in a row have left nothing to follow up."""
    examined_box: Floats | None = None
    """Its box at its last examination, or None if it has had none."""
    jitter: float = 1.0


class Scheduler:
    """One camera's queue. Some of its budget can be saved, or borrowed for a likely or overdue suspect."""

    def __init__(self, settings: MonitorSettings, rng: Generator) -> None:
        self.waiting = 0
        """How many suspects are due and did not get their turn in the latest search."""
        self.is_behind = False
        """Whether one of those is likely, or overdue."""
        self._settings, self._rng = settings, rng
        self._turns: dict[Track, _Turn] = {}
        self._balance, self._clock = _SAVED_SECONDS * settings.pixels_a_second, 0.0

    def choose(self, tracks: Sequence[Track], clock: float, *, is_full_check: bool = False) -> list[Track]:
        """The tracks to examine now, earliest deadline first. Each stays in the queue until it is `done`."""
        rate, reserve = self._settings.pixels_a_second, _SAVED_SECONDS * self._settings.pixels_a_second
        self._balance, self._clock = min(self._balance + rate * (clock - self._clock), reserve), clock
        # Whoever is surely detected starts afresh, so that no clearing outlasts the putting on of a patch.
        kept = [track for track in tracks if track.suspect or (track in self._turns and not _is_surely_detected(track))]
        self._turns = {track: self._turns.get(track) or _Turn(clock) for track in kept}
        deadlines = {track: self._deadline(track, turn, is_full_check) for track, turn in self._turns.items()}
        queue = sorted((track for track in kept if deadlines[track] < math.inf), key=deadlines.__getitem__)
        chosen: list[Track] = []
        for track in queue:
            if self._balance - _USUAL_COST * len(chosen) <= (-reserve if deadlines[track] <= clock else 0):
                break
            chosen.append(track)
        self.waiting = len(queue) - len(chosen)
        self.is_behind = any(deadlines[track] <= clock for track in queue[len(chosen) :])
        return chosen

    def done(self, track: Track, pixels: int, gap: float | None) -> None:
        """An examination took this many pixels. The next is due in about `gap` seconds; with none, it is cleared."""
        self._balance -= pixels
        cleared = 0 if gap is not None else self._turns[track].cleared + 1
        # The wait is random, so that nobody can show a patch between two examinations.
        self._turns[track] = _Turn(self._clock, None, gap, cleared, track.box, self._rng.uniform(0.6, 1.4))

    def _deadline(self, track: Track, turn: _Turn, is_full_check: bool) -> float:
        """The time by which a track must be examined, or infinity if it is not due."""
        settings, clock = self._settings, self._clock
        if not track.suspect:
            turn.due = None
            return math.inf
        likelihood = max(track.suspect.strength * min(geometry.sizes(track.box).max() / _FULL_SIZE, 1) ** 0.5, 1e-3)
        is_new = turn.examined_box is None
        if turn.due is None and clock >= turn.since + self._wait(track, turn, likelihood, is_full_check):
            turn.due = clock
        if turn.due is None:
            return math.inf
        return turn.due + (0 if is_new and likelihood >= settings.likely else settings.patience / likelihood)

    def _wait(self, track: Track, turn: _Turn, likelihood: float, is_full_check: bool) -> float:
        """How long after `turn.since` a suspect is due."""
        settings = self._settings
        if turn.gap is not None:
            return turn.jitter * turn.gap
        if turn.examined_box is None:
            # Most new suspects are a flicker and wait, but the next search may not find what a full check did.
            is_fleeting = is_full_check and likelihood >= settings.likely / 4
            return (
                0 if is_fleeting else min(settings.wait * (1 / likelihood - 1 / settings.likely), settings.longest_wait)
            )
        has_moved_on = geometry.iou(turn.examined_box[None], track.box[None]) < SAME_OBJECT
        doublings = min(turn.cleared, _DOUBLINGS_ON_THE_MOVE if has_moved_on else 8)
        return turn.jitter * min(settings.wait / likelihood * 2**doublings, settings.longest_wait)


def _is_surely_detected(track: Track) -> bool:
    return track.is_detected and track.certainty >= _SURELY_DETECTED
