"""Each camera's annotated frames, as videos that stay playable if the process is killed."""

import itertools
import logging
import queue
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import av

from patchcanary.core.errors import first_line
from patchcanary.media.h264 import H264Writer
from patchcanary.ops.pixels import Pixels
from patchcanary.watch.quota import Quota

_PART_NAME = re.compile(r"[\w-]+-\d{8}T\d{6}-[0-9a-f]{4}-part\d+\.mkv")
_PARTS_FOR_EACH_CAMERA = 10
_CONTAINER_BYTES_A_FRAME = 32
_RETRY_SECONDS = 1.0

TimedPicture = tuple[Pixels, float]

log = logging.getLogger(__name__)


class VideoFolder:
    """Holds at most `megabytes` of video for all `cameras`. Videos are written in parts, and the oldest are deleted."""

    def __init__(self, path: Path, megabytes: float, cameras: int) -> None:
        self.path = path
        self.part_bytes = megabytes * 1e6 / (_PARTS_FOR_EACH_CAMERA * cameras)
        # Each camera has an open part, which may exceed its size by one frame.
        self.quota = Quota(path, _PART_NAME, megabytes * 1e6 - 2 * cameras * self.part_bytes)


class Recording:
    """Encodes one camera on a thread of its own. With `may_drop`, frames are left out while the encoder is behind."""

    def __init__(self, folder: VideoFolder, camera: str, *, may_drop: bool) -> None:
        name = re.sub(r"[^\w-]", "_", camera)[:40]
        self._stem = f"{name}-{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(2)}"
        self._folder, self._may_drop = folder, may_drop
        self.problem: str | None = None
        """Why the video is not being written."""
        self._waiting: queue.Queue[TimedPicture | None] = queue.Queue(8)
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def add(self, picture: Pixels, clock: float) -> None:
        """Queue an (H, W, 3) RGB picture, with its time in seconds."""
        with suppress(queue.Full):
            self._waiting.put((picture, clock), block=not self._may_drop)

    def close(self) -> None:
        """Finish the file, waiting a few seconds at most."""
        with suppress(queue.Full):
            self._waiting.put(None, timeout=5)
        self._thread.join(5)

    def _keep_writing(self) -> None:
        """After a failure, such as a full disk, the video goes on in a new part."""
        pictures, retry_at = iter(self._waiting.get, None), 0.0
        for number, first in enumerate((picture for picture in pictures if time.monotonic() >= retry_at), 1):
            path = self._folder.path / f"{self._stem}-part{number:04d}.mkv"
            try:
                path.parent.mkdir(exist_ok=True, mode=0o750)
                self._write_part(path, first, pictures)
            except Exception as error:
                if not self.problem:
                    log.error("Cannot write the video %s (%s); trying again", self._stem, first_line(error))
                self.problem, retry_at = f"cannot write the video {self._stem}", time.monotonic() + _RETRY_SECONDS
            with suppress(OSError):
                if path.stat().st_size:
                    self._folder.quota.add(path)
                else:
                    path.unlink()

    def _write_part(self, path: Path, first: TimedPicture, rest: Iterator[TimedPicture]) -> None:
        """Take pictures until the part is full or there are no more."""
        with av.open(f"file:{path}", "w", options={"cluster_time_limit": "1000", "flush_packets": "1"}) as file:
            writer, size = H264Writer(file), 0
            for picture, clock in itertools.chain([first], rest):
                size += writer.add(picture, clock) + _CONTAINER_BYTES_A_FRAME
                # The muxer holds back its first second, so only the file shows that writing works again.
                if self.problem and path.exists() and path.stat().st_size:
                    self.problem = None
                if size >= self._folder.part_bytes:
                    break
            writer.finish()
