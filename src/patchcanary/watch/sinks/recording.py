"""The checked frames of one camera, annotated, as a video that a kill leaves playable."""

import itertools
import logging
import queue
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path

import av

from patchcanary.core.errors import first_line
from patchcanary.core.pixels import Pixels

_MILLISECOND = Fraction(1, 1000)

log = logging.getLogger(__name__)


class Recording:
    def __init__(self, folder: Path, camera: str, *, may_drop: bool) -> None:
        folder.mkdir(exist_ok=True, mode=0o750)
        name = re.sub(r"[^\w-]", "_", camera)[:40]
        self.path = folder / f"{name}-{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(2)}.mkv"
        self._may_drop = may_drop
        self._waiting: queue.Queue[tuple[Pixels, float] | None] = queue.Queue(8)
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def add(self, picture: Pixels, clock: float) -> None:
        with suppress(queue.Full):
            self._waiting.put((picture, clock), block=not self._may_drop)

    def close(self) -> None:
        with suppress(queue.Full):
            self._waiting.put(None, timeout=5)
        self._thread.join(5)

    def _keep_writing(self) -> None:
        pictures = iter(self._waiting.get, None)
        try:
            self._write(pictures)
        except Exception as error:
            log.error("Cannot write %s: %s", self.path, first_line(error))
            for _ in pictures:
                pass

    def _write(self, pictures: Iterator[tuple[Pixels, float]]) -> None:
        if (first := next(pictures, None)) is None:
            return
        with av.open(f"file:{self.path}", "w", options={"cluster_time_limit": "1000", "flush_packets": "1"}) as file:
            stream = file.add_stream("libx264", options={"preset": "ultrafast", "tune": "zerolatency"})
            stream.height, stream.width = (length + length % 2 for length in first[0].shape[:2])
            stream.codec_context.time_base, stamp = _MILLISECOND, -1
            for picture, clock in itertools.chain([first], pictures):
                frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
                frame.pts = stamp = max(round((clock - first[1]) * 1000), stamp + 1)
                frame.time_base = _MILLISECOND
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
