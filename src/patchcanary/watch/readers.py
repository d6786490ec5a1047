"""One reader for each camera."""

import math
import random
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Protocol

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.streams import SNAPSHOTS_A_SECOND, LiveFrame, read_stream
from patchcanary.media.video import decode_video, video_seconds
from patchcanary.ops.pixels import Pixels

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 10.0
_chance = random.SystemRandom()


@dataclass(frozen=True)
class Frame:
    """`pixels` is (H, W, 3) RGB, or None with an `error`. `clock` is in seconds and never runs back."""

    pixels: Pixels | None
    index: int
    clock: float
    video_time: float | None
    error: str | None = None


class Reader(Protocol):
    """A source of frames. What goes wrong with it shows in `error` or in a frame, and is never raised."""

    is_live: bool
    finished: bool
    error: str | None
    """Why no frames are coming."""
    received: int
    position: float
    """How many seconds of a file have been read."""
    share_done: float | None
    """Of a file, from 0 to 1, if its length is known."""

    def take(self, most: int) -> list[Frame]:
        """The frames that are due for a check. It never waits for a camera."""

    def position_of(self, video_time: float | None) -> float:
        """The `position` of a recent frame with this timestamp, or of the latest frame."""

    def close(self) -> None:
        """Stop reading."""


def random_gap(fps: float | None) -> float:
    """Until the next check. An attacker who knew the rhythm could show the patch only between checks."""
    return _chance.uniform(0, 2 / fps) if fps else 0.0


def _converted(frame: LiveFrame, index: int, clock: float) -> Frame:
    try:
        return Frame(frame.pixels(), index, clock, frame.time)
    except Exception as error:
        return Frame(None, index, clock, frame.time, _cause(error))


def _cause(error: Exception) -> str:
    # Another library's text might hold the address.
    return str(error) if isinstance(error, PatchcanaryError) else type(error).__name__


class FileReader:
    """A `Reader` of a video file, which gives about `fps` frames of each of its seconds, or all."""

    is_live = False

    def __init__(self, path: Path, fps: float | None) -> None:
        self.finished, self.received, self.position = False, 0, 0.0
        self.share_done: float | None = None
        self.error: str | None = None
        self._stamp_at_start = 0.0
        self._frames = self._read(path, fps)

    def take(self, most: int) -> list[Frame]:
        """The next `most` frames that are due."""
        return list(islice(self._frames, most))

    def position_of(self, video_time: float | None) -> float:
        """Seconds from the start, as a player shows them. A file's timestamps may start anywhere."""
        return self.position if video_time is None else max(video_time - self._stamp_at_start, 0)

    def close(self) -> None:
        """Close the file."""
        self._frames = iter(())

    def _read(self, path: Path, fps: float | None) -> Iterator[Frame]:
        due = 0.0
        try:
            length = video_seconds(path)
            for frame in decode_video(path, fps):
                index, clock = frame.index, frame.position
                self.received, self.position = index + 1, clock
                self._stamp_at_start = (frame.time or 0.0) - clock
                self.share_done = min(clock / length, 1.0) if length else None
                if clock >= due or frame.damage:
                    due = max(due + random_gap(fps), clock)
                    yield _converted(frame, index, clock)
        except Exception as error:
            self.error = _cause(error)
        self.finished, self.share_done = True, 1.0


class LiveReader:
    """A `Reader` of a camera, which decodes in a thread of its own and keeps only the newest frame."""

    is_live, finished, position = True, False, 0.0
    share_done: float | None = None

    def __init__(
        self, source: str, fps: float | None, timeout: float, tls: ssl.SSLContext, on_frame: Callable[[], None]
    ) -> None:
        self.received = 0
        self.error: str | None = None
        self._source, self._fps, self._timeout, self._on_frame = source, fps, timeout, on_frame
        self._tls = tls
        self._newest: tuple[LiveFrame, int, float] | None = None
        self._taken, self._due, self._clock = -1, 0.0, 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)
        self._thread.start()

    def take(self, most: int) -> list[Frame]:
        """The newest frame, if it is new and a check is due."""
        if (newest := self._newest) is None or newest[1] == self._taken or time.monotonic() < self._due:
            return []
        frame, self._taken, arrived = newest
        self._due = time.monotonic() + random_gap(self._fps)
        return [_converted(frame, self._taken, arrived)]

    def position_of(self, video_time: float | None) -> float:
        """A camera has no start to count from."""
        return self.position

    def close(self) -> None:
        """Disconnect."""
        self._closed.set()
        self._thread.join(0.5)

    def _keep_reading(self) -> None:
        wait = _FIRST_WAIT
        while not self._closed.is_set():
            connected = time.monotonic()
            try:
                self._read()
            except Exception as error:
                self._newest, self.error = None, _cause(error)
            wait = _FIRST_WAIT if time.monotonic() - connected > _LONGEST_WAIT else min(2 * wait, _LONGEST_WAIT)
            self._closed.wait(wait * _chance.uniform(0.5, 1))

    def _read(self) -> None:
        # The first picture may have to wait for a key frame.
        deadline, lag, has_picture = time.monotonic() + 3 * self._timeout, Lag(), False
        # Other sources make their timestamps up.
        is_timed = self._source.lower().startswith(("rtsp", "rtmp", "srt"))
        # Twice the budget, so that which of them is checked stays a matter of chance.
        snapshot_rate = min(max(2 * (self._fps or math.inf), 1), SNAPSHOTS_A_SECOND)
        for frame in read_stream(self._source, self._timeout, tls=self._tls, snapshots_a_second=snapshot_rate):
            now = time.monotonic()
            if self._closed.is_set():
                return
            if frame and not frame.damage:
                deadline, has_picture = now + self._timeout, True
            elif now > deadline:
                raise PatchcanaryError("the stream runs, but has no readable picture")
            # Frames before the first key frame are part of connecting. Damaged ones after it are unchecked.
            if frame and has_picture:
                late = lag.of(frame.time, now) if is_timed and frame.time is not None else 0.0
                if late > 2 * self._timeout:
                    raise PatchcanaryError(f"its frames come {late:.0f} s late")
                self._clock = max(self._clock, now - late)
                self._newest, self.error = (frame, self.received, self._clock), None
                self.received += 1
                self._on_frame()


class Lag:
    """How much later than at best a stream's frames are decoded, as when they queue up behind a slow decoder."""

    _DRIFT = 0.005
    """How far the camera's clock may stray from ours in a second."""

    def __init__(self) -> None:
        self._best = math.inf

    def of(self, stamp: float, now: float) -> float:
        """In seconds, for a frame with the timestamp `stamp` that is decoded at `now`."""
        delay = (1 - self._DRIFT) * now - stamp
        self._best = min(self._best, delay)
        return delay - self._best
