"""The one H.264 encoder: pictures in, video with their real times out."""

from fractions import Fraction
from typing import Literal

import av
from av.container import OutputContainer

from patchcanary.ops.pixels import Pixels

Quality = Literal["quick", "faithful", "camera"]
_OPTIONS = {
    "quick": {"preset": "ultrafast", "tune": "zerolatency"},
    "faithful": {"preset": "veryfast", "tune": "zerolatency", "crf": "14"},
    "camera": {"preset": "veryfast", "threads": "1"},
}
_MILLISECOND, _FINE_TICK = Fraction(1, 1000), Fraction(1, 360_000)
"""The fine tick divides a millisecond, and a frame at every usual rate."""
_SMPTE_170M = 6
"""The number, in ITU-T H.273, of the colour matrix that FFmpeg converts RGB with."""


class H264Writer:
    """Adds a video stream to `file`. The stream has the size of the first picture, and others are scaled to that.

    `quick` takes little time, and grows an odd side by a pixel so that any player can show it. `faithful` keeps the
    exact size and times, and loses little detail. `camera` compresses as a camera at a steady `fps` would, and gives
    the same bytes for the same pictures.
    """

    def __init__(self, file: OutputContainer, quality: Quality = "quick", fps: int | None = None) -> None:
        self._file, self._quality = file, quality
        self._stream = file.add_stream("libx264", fps, options=_OPTIONS[quality])
        self._tick = Fraction(1, fps) if fps else _MILLISECOND if quality == "quick" else _FINE_TICK
        self._stream.codec_context.time_base = self._tick
        self._stream.codec_context.colorspace = _SMPTE_170M
        self._started: float | None = None
        self._timestamp = -1

    def add(self, picture: Pixels, clock: float) -> int:
        """Write an (H, W, 3) RGB picture at a time in seconds. Returns the number of bytes written."""
        if self._started is None:
            self._started = clock
            self._set_size(*picture.shape[:2])
        frame, previous = av.VideoFrame.from_ndarray(picture, format="rgb24"), self._timestamp
        frame.pts = self._timestamp = max(round((clock - self._started) / self._tick), previous + 1)
        frame.time_base = self._tick
        packets = self._stream.encode(frame)
        for packet in packets if previous >= 0 else ():
            # Only the last frame's duration matters. That frame is shown for as long as the one before it.
            packet.duration = self._timestamp - previous
        size = sum(packet.size for packet in packets)
        self._file.mux(packets)
        return size

    def finish(self) -> None:
        """Write the frames that the encoder still holds."""
        self._file.mux(self._stream.encode())

    def _set_size(self, height: int, width: int) -> None:
        if self._quality == "quick":
            height, width = height + height % 2, width + width % 2
        self._stream.height, self._stream.width = height, width
        # Colour at half the resolution needs even sides.
        self._stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
