"""Readers of recordings and live cameras. A reader never raises: a fault shows in its `error`, or in a frame's."""

import math
import os
import ssl
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random, SystemRandom

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.decoding import VideoFrame
from patchcanary.media.streams import LiveFrame, read_stream
from patchcanary.media.video import decode_video, video_seconds
from patchcanary.ops.pixels import Pixels

RECORDING_FPS = 6
"""The frames of a recording that are checked in a second by default. Protection is measured at this rate."""
_FRAMES_AHEAD, _MOST_SNAPSHOTS_A_SECOND = 6, 5.0
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 10.0
_CLOCK_DRIFT = 0.005
"""The seconds by which a camera's clock may stray from this machine's in a second."""
_secret_random = SystemRandom()


@dataclass(frozen=True)
class FeedFrame:
    """A frame to check. `pixels` is (H, W, 3) RGB, or None with an `error`. `clock` is its time in seconds."""

    pixels: Pixels | None
    index: int
    clock: float
    video_time: float | None
    error: str | None = None


class FileReader:
    """Reads `files` as one video, one file at a time, and picks `fps` frames of each second at random.

    A thread decodes a few frames ahead, so that decoding and checking each have a core.
    """

    def __init__(self, files: Sequence[Path], fps: float, rng: Random = _secret_random) -> None:
        self.files, self.finished = files, False
        self.received, self.seconds, self.files_done = 0, 0.0, 0.0
        self.error: str | None = None
        """Why a recording of one file could not be read to its end."""
        self.unreadable: list[tuple[str, str]] = []
        """For a recording of several files: each one that could not be read to its end, and why."""
        self._first_timestamp = 0.0
        self._starts: list[tuple[float, str]] = []
        """The `video_time` of the first frame, and the name, of each file that has been opened so far."""
        self._frames, self._decoder = self._picked_frames(fps, rng), ThreadPoolExecutor(1)
        self._ahead: deque[Future[FeedFrame | None]] = deque()

    def take(self) -> FeedFrame | None:
        """The next frame to check, or None at the end."""
        while len(self._ahead) < _FRAMES_AHEAD:
            self._ahead.append(self._decoder.submit(lambda: next(self._frames, None)))
        if (frame := self._ahead.popleft().result()) is None:
            self.close()
            self.finished, self.files_done = True, len(self.files)
            if len(self.files) == 1 and self.unreadable:
                self.error = self.unreadable.pop()[1]
        return frame

    def locate(self, video_time: float) -> dict[str, object]:
        """The `file` that holds a frame, and the frame's `position` in it, in seconds as a player shows them."""
        # Events round their times to the millisecond.
        later = bisect_right(self._starts, video_time + 0.001, key=lambda start: start[0])
        start, file = self._starts[max(later - 1, 0)]
        return {"file": file, "position": round(max(video_time - start, 0.0), 3)}

    def close(self) -> None:
        """Stop decoding, and close the open file."""
        self._decoder.shutdown(cancel_futures=True)
        self._frames.close()

    def _picked_frames(self, fps: float, rng: Random) -> Generator[FeedFrame, None, None]:
        """One frame at a random time in each 1/`fps` seconds. Only those frames are converted to RGB."""
        slot, due = 0, 0.0
        for frame, step in self._all_frames(fps):
            if self.seconds >= due or step * fps > 0.99 or frame.damage:
                slot = max(min(slot + 1, int(self.seconds * fps) + 1), int(self.seconds * fps))
                due = (slot + rng.random()) / fps
                yield _converted(frame, self.received - 1, self.seconds, self._first_timestamp + self.seconds)

    def _all_frames(self, fps: float) -> Iterator[tuple[VideoFrame, float]]:
        """Each frame with the seconds since the one before. Each file starts one frame after the previous file ends."""
        step = 0.0
        for number, path in enumerate(self.files):
            name, frames_before = os.fsencode(path).decode(errors="replace"), self.received
            start = self.seconds + min(step or 1, 1) if self._starts else 0.0
            try:
                length = video_seconds(path) or math.inf
                for frame in decode_video(path, fps):
                    if not self._starts:
                        self._first_timestamp = frame.time or 0.0
                    if self.received == frames_before:
                        self._starts.append((self._first_timestamp + start, name))
                    step, self.seconds = start + frame.position - self.seconds, start + frame.position
                    self.received = frames_before + frame.index + 1
                    self.files_done = number + min(frame.position / length, 1)
                    yield frame, step
            except Exception as error:
                self.unreadable.append((name, _cause(error)))


class LiveReader:
    """Decodes a camera on a thread, keeps only its newest frame, and reconnects with back-off."""

    finished = False

    def __init__(
        self, source: str, fps: float | None, timeout: float, tls: ssl.SSLContext, on_frame: Callable[[], None]
    ) -> None:
        self.received = 0
        self.error: str | None = None
        """Why no frames are coming."""
        self._source, self._fps, self._timeout, self._tls, self._on_frame = source, fps, timeout, tls, on_frame
        self._newest: tuple[LiveFrame, int, float] | None = None
        self._taken_index, self._due, self._clock = -1, 0.0, 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)
        self._thread.start()

    def take(self) -> FeedFrame | None:
        """The newest frame, if it is new and a check is due. This never waits for the camera."""
        if (newest := self._newest) is None or newest[1] == self._taken_index or time.monotonic() < self._due:
            return None
        frame, self._taken_index, arrived = newest
        # The gap is random, since an attacker who knew the rhythm could show the patch only between checks.
        self._due = time.monotonic() + (_secret_random.uniform(0, 2 / self._fps) if self._fps else 0)
        return _converted(frame, self._taken_index, arrived, frame.time)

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
                self._newest, self.error = None, _cause(error)
            wait = _FIRST_WAIT if time.monotonic() - connected > _LONGEST_WAIT else min(2 * wait, _LONGEST_WAIT)
            self._closed.wait(wait * _secret_random.uniform(0.5, 1))

    def _read(self) -> None:
        # The first picture may have to wait for a key frame.
        deadline, lag, has_picture = time.monotonic() + 3 * self._timeout, Lag(), False
        # Only these protocols carry the camera's own timestamps.
        is_timed = self._source.lower().startswith(("rtsp", "rtmp", "srt"))
        # Snapshots are fetched at twice `fps`, so that it stays a matter of chance which of them are checked.
        snapshot_rate = min(max(2 * (self._fps or math.inf), 1), _MOST_SNAPSHOTS_A_SECOND)
        for frame in read_stream(self._source, self._timeout, tls=self._tls, snapshots_a_second=snapshot_rate):
            now = time.monotonic()
            if self._closed.is_set():
                return
            if frame and not frame.damage:
                deadline, has_picture = now + self._timeout, True
            elif now > deadline:
                raise PatchcanaryError("the stream runs, but has no readable picture")
            # Frames before the first key frame are part of connecting. Damaged frames after it count as unchecked.
            if frame and has_picture:
                late = lag.measure(frame.time, now) if is_timed and frame.time is not None else 0.0
                if late > 2 * self._timeout:
                    raise PatchcanaryError(f"its frames come {late:.0f} s late")
                self._clock = max(self._clock, now - late)
                self._newest, self.error = (frame, self.received, self._clock), None
                self.received += 1
                self._on_frame()


class Lag:
    """Measures how long a stream's frames queue behind a slow decoder, against the shortest delay so far."""

    _shortest = math.inf

    def measure(self, timestamp: float, now: float) -> float:
        """The lag in seconds of a frame that has this `timestamp` and is decoded at the monotonic time `now`."""
        delay = (1 - _CLOCK_DRIFT) * now - timestamp
        self._shortest = min(self._shortest, delay)
        return delay - self._shortest


def _converted(frame: LiveFrame, index: int, clock: float, video_time: float | None) -> FeedFrame:
    try:
        return FeedFrame(frame.pixels(), index, clock, video_time)
    except Exception as error:
        return FeedFrame(None, index, clock, video_time, _cause(error))


def _cause(error: Exception) -> str:
    # Another library's message might hold the camera's address, and so its password.
    return str(error) if isinstance(error, PatchcanaryError) else type(error).__name__
