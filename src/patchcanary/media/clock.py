"""Steady time from a source's timestamps, which may be missing, repeat, wrap or restart."""

_UNTIMED_STEP = 1 / 25
"""The seconds between two frames whose timestamps do not tell. FFmpeg assumes the same rate."""


class Clock:
    """The `seconds` since a source's first frame. They always increase.

    >>> clock = Clock()
    >>> [round(clock.advance(timestamp), 2) for timestamp in (70.0, 70.5, 3.0, None, 4.0, 5.0)]
    [0.0, 0.5, 0.54, 0.58, 0.62, 1.62]
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._previous: float | None = None
        self._has_started = False

    def advance(self, timestamp: float | None) -> float:
        """Move on to the next frame, given its own timestamp in seconds, and return `seconds`."""
        step = 0.0 if timestamp is None or self._previous is None else timestamp - self._previous
        if self._has_started:
            self.seconds += step if step > 0 else _UNTIMED_STEP
        self._previous, self._has_started = timestamp, True
        return self.seconds
