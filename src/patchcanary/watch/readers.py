"""One reader for each camera."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from patchcanary.core.errors import BadImageError
from patchcanary.core.pixels import Pixels
from patchcanary.media.streams import read_stream
from patchcanary.media.video import read_video, upright

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 10.0
_FRAMES_A_SECOND_IF_UNTIMED = 25
_chance = random.SystemRandom()


@dataclass(frozen=True)
class Shot:
    """`clock` is in seconds and never runs back. `pixels` is None for a damaged frame."""

    pixels: Pixels | None
    index: int
    clock: float
    video_time: float | None


class Reader(Protocol):
    is_live: bool
    finished: bool
    error: str | None
    """Why no frames are coming."""
    received: int

    def take(self, most: int) -> list[Shot]:
        """The frames that are due for a check. It never waits for a camera."""

    def close(self) -> None: ...


def random_gap(fps: float | None) -> float:
    """Until the next check. An attacker who knew the rhythm could show the patch only between checks."""
    return _chance.uniform(0, 2 / fps) if fps else 0.0


class FileReader:
    is_live = False

    def __init__(self, path: Path, fps: float | None) -> None:
        self.finished, self.received = False, 0
        self.error: str | None = None
        self._shots = self._read(path, fps)

    def take(self, most: int) -> list[Shot]:
        return list(islice(self._shots, most))

    def close(self) -> None:
        self._shots = iter(())

    def _read(self, path: Path, fps: float | None) -> Iterator[Shot]:
        clock, due, previous = 0.0, 0.0, None
        try:
            for index, (pixels, stamp) in enumerate(read_video(path)):
                step = 0.0 if stamp is None or previous is None else stamp - previous
                if index:
                    clock += step if step > 0 else 1 / _FRAMES_A_SECOND_IF_UNTIMED
                self.received, previous = index + 1, stamp
                if clock >= due or pixels is None:
                    due = max(due + random_gap(fps), clock)
                    yield Shot(pixels, index, clock, stamp)
        except BadImageError as error:
            self.error = str(error)
        self.finished = True


class LiveReader:
    """Decodes in a thread of its own and keeps only the newest frame."""

    is_live, finished = True, False

    def __init__(self, source: str, fps: float | None, timeout: float, on_frame: Callable[[], None]) -> None:
        self.received = 0
        self.error: str | None = None
        self._source, self._fps, self._timeout, self._on_frame = source, fps, timeout, on_frame
        self._newest: tuple[Any, int, float] | None = None
        self._taken, self._due, self._clock = -1, 0.0, 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)
        self._thread.start()

    def take(self, most: int) -> list[Shot]:
        if (newest := self._newest) is None or newest[1] == self._taken or time.monotonic() < self._due:
            return []
        frame, self._taken, arrived = newest
        self._due = time.monotonic() + random_gap(self._fps)
        return [Shot(upright(frame), self._taken, arrived, frame.time)]

    def close(self) -> None:
        self._closed.set()
        self._thread.join(0.5)

    def _keep_reading(self) -> None:
        wait = _FIRST_WAIT
        while not self._closed.is_set():
            connected = time.monotonic()
            try:
                self._read()
            except Exception as error:
                # Another library's text might hold the address.
                self._newest, self.error = (
                    None,
                    str(error) if isinstance(error, BadImageError) else type(error).__name__,
                )
            wait = _FIRST_WAIT if time.monotonic() - connected > _LONGEST_WAIT else min(2 * wait, _LONGEST_WAIT)
            self._closed.wait(wait * _chance.uniform(0.5, 1))

    def _read(self) -> None:
        # The first picture may have to wait for a key frame.
        deadline, lag = time.monotonic() + 3 * self._timeout, Lag()
        # Other sources make their timestamps up.
        is_timed = self._source.startswith(("rtsp", "rtmp", "srt"))
        for frame in read_stream(self._source, self._timeout):
            now = time.monotonic()
            if self._closed.is_set():
                return
            if frame is not None:
                late = lag.of(frame.time, now) if is_timed and frame.time is not None else 0.0
                if late > 2 * self._timeout:
                    raise BadImageError(f"its frames come {late:.0f} s late")
                self._clock = max(self._clock, now - late)
                self._newest, self.error, deadline = (frame, self.received, self._clock), None, now + self._timeout
                self.received += 1
                self._on_frame()
            elif now > deadline:
                raise BadImageError("the stream runs, but has no readable picture")


class Lag:
    """How much later than at best a stream's frames are decoded, as when they queue up behind a slow decoder."""

    _DRIFT = 0.005
    """How far the camera's clock may stray from ours in a second."""

    def __init__(self) -> None:
        self._best = math.inf

    def of(self, stamp: float, now: float) -> float:
        delay = (1 - self._DRIFT) * now - stamp
        self._best = min(self._best, delay)
        return delay - self._best
