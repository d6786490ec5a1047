"""A camera's clock, and how much work each of its frames gets."""

import math
import time
from datetime import UTC, datetime
from numbers import Real

from numpy.random import Generator

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.decoding import Clock
from patchcanary.monitor.motion import has_changed
from patchcanary.monitor.sequential import Moment
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.ops.pixels import Pixels

_LONGEST_STEP = 2.0
"""One checked frame speaks for no more seconds than this."""


class Pacing:
    """Decides which frames are searched for suspects. The times are random, so that no patch can dodge them."""

    def __init__(self, settings: MonitorSettings, rng: Generator) -> None:
        self.now = Moment(-1, None, 0.0, datetime.now(UTC))
        self.is_full_check = self.is_unchanged = False
        """Whether the latest frame gets the whole-frame passes, and whether it keeps the detector's last pass."""
        self.is_live = False
        """Whether its frames are timed as they come. A camera that gives its own times may be a recording."""
        self.changed_at = 0.0
        """The clock of the last search of a changed picture."""
        self._settings, self._rng = settings, rng
        self._clock = Clock()
        self._searched: Pixels | None = None
        self._searched_at = 0.0
        self._next_search = self._next_full_check = -math.inf

    def advance(self, number: int | None, source_time: float | None, stamp: float | None) -> None:
        """A frame has come. `stamp` is on any clock, by default the source's own or else this machine's."""
        self.is_live = source_time is None or stamp is not None
        stamp = next(given for given in (stamp, source_time, time.monotonic()) if given is not None)
        for given in (stamp, source_time):
            if given is not None and not (isinstance(given, Real) and math.isfinite(given)):
                raise PatchcanaryError(
                    f"a frame's time must be a number of seconds, as time.time() gives, not {given!r}"
                )
        number = self.now.frame + 1 if number is None else int(number)
        source_time = None if source_time is None else float(source_time)
        self.now = Moment(number, source_time, self._clock.advance(float(stamp)), datetime.now(UTC))

    def plan(self, thumbnail: Pixels) -> None:
        """Decide whether the frame needs the detector, and the whole-frame passes."""
        self.is_full_check = self.now.clock >= self._next_full_check
        is_same = not has_changed(self._searched, thumbnail, self._settings.change_level)
        self.is_unchanged = is_same and not self.is_full_check
        if not is_same:  # The detector's pass will be of this frame, so an earlier picture must not keep it.
            self._searched = None

    @property
    def is_search_due(self) -> bool:
        """Whether enough time has passed since the last search for suspects."""
        return self.is_full_check or self.now.clock >= self._next_search

    def note_search(self, thumbnail: Pixels) -> float:
        """The frame is searched. Returns the seconds that this search speaks for."""
        clock, settings = self.now.clock, self._settings
        seconds, self._searched_at = min(clock - self._searched_at, _LONGEST_STEP), clock
        self._next_search = clock + self._rng.uniform(*settings.search_gap)
        if not self.is_unchanged:
            self._searched, self.changed_at = thumbnail, clock
        if self.is_full_check:
            self._next_full_check = clock + self._rng.uniform(*settings.full_check)
        return seconds

    def note_failure(self) -> None:
        """The frame could not be checked, so its time does not count, and the next one must not pass as unchanged."""
        self._next_full_check, self._searched_at = -math.inf, self.now.clock
