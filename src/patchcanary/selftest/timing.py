"""Sharing out a limited time."""

import time


class Deadline:
    """A stretch of wall-clock time that starts now."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._started = seconds, time.monotonic()

    @property
    def elapsed(self) -> float:
        """Seconds since the start."""
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        """Seconds to the end, or 0."""
        return max(self.seconds - self.elapsed, 0)

    @property
    def spent(self) -> float:
        """The share of it that has gone, in 0..1."""
        return min(self.elapsed / self.seconds, 1)
