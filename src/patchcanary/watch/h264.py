"""Writing pictures as H.264 video, with their real times."""

from fractions import Fraction

import av
from av.container import OutputContainer

from patchcanary.ops.pixels import Pixels

_MILLISECOND = Fraction(1, 1000)


class H264Writer:
    """Adds a video stream to `file`. It has the size of the first picture, and others are scaled to that."""

    def __init__(self, file: OutputContainer) -> None:
        self._file = file
        self._stream = file.add_stream("libx264", options={"preset": "ultrafast", "tune": "zerolatency"})
        self._stream.codec_context.time_base = _MILLISECOND
        self._started: float | None = None
        self._timestamp = -1

    def add(self, picture: Pixels, clock: float) -> int:
        """Write an (H, W, 3) RGB picture at a time in seconds. Returns how many bytes that took."""
        if self._started is None:
            self._started = clock
            self._stream.height, self._stream.width = (length + length % 2 for length in picture.shape[:2])
        frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
        frame.pts = self._timestamp = max(round((clock - self._started) * 1000), self._timestamp + 1)
        frame.time_base = _MILLISECOND
        packets = self._stream.encode(frame)
        size = sum(packet.size for packet in packets)
        self._file.mux(packets)
        return size

    def finish(self) -> None:
        """Write what the encoder still holds."""
        self._file.mux(self._stream.encode())
