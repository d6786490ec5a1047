"""Video files: reading their frames with their real times, and writing H.264."""

import io
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice, pairwise
from pathlib import Path
from typing import Literal

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition

from patchcanary.core.errors import BadImageError, first_line
from patchcanary.media.decoding import Decoder, VideoFrame
from patchcanary.media.images import JPEG_START
from patchcanary.ops.pixels import Pixels

_SLACK_SECONDS = 0.5
_LONGEST_FRAME_SECONDS = 2
_PACKETS_READ_AHEAD = 30
# FFmpeg can draw text files as video, and guesses these formats from a suffix or a few bytes.
_TEXT_ART = {"tty", "bin", "adf", "idf", "xbin"}
# Photos in the container of MP4, whose tiles and thumbnails FFmpeg shows as tracks.
_STILLS = {"heic", "heix", "mif1", "avif", "crx "}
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


def decode_video(path: Path, fps: float | None = None) -> Iterator[VideoFrame]:
    """Each frame, unconverted. A file that cannot be read to its end raises `BadImageError` after its last frame.

    For a caller who takes only about `fps` frames a second, H.264 frames that no other frame needs are left out, where
    a frame that is given follows within half of that caller's interval.
    """
    try:
        if not path.stat().st_size:
            raise BadImageError("the file is empty")
        with _open(path) as container:
            yield from _decode(container, container.format.name == "mpegts" and _starts_damaged(path), fps)
    except BadImageError:
        raise
    except Exception as error:  # PyAV raises many types on odd files.
        cause = getattr(error, "strerror", "") or first_line(error)
        raise BadImageError(f"the video cannot be read: {cause}") from error


def probe(path: Path) -> str | None:
    """The kind of content that FFmpeg finds in the file: "video", "image" or None."""
    with suppress(av.FFmpegError, OSError), _open(path) as container:
        name, codecs = container.format.name, (track.codec_context for track in _tracks(container))
        if name not in _TEXT_ART and any(codec and codec.width for codec in codecs):
            is_still = name == "image2" or name.endswith("_pipe") or container.metadata.get("major_brand") in _STILLS
            return "image" if is_still else "video"
    return None


def video_seconds(path: Path) -> float | None:
    """The length that the file states or FFmpeg guesses. None if there is none, or the file cannot be opened."""
    with suppress(av.FFmpegError, OSError), _open(path) as container:
        return container.duration / av.time_base if container.duration else None
    return None


def _open(path: Path, **options: str) -> InputContainer:
    with path.open("rb") as file:
        # Under the name of a photo, FFmpeg would read only the first of a run of JPEGs.
        container_format = "mjpeg" if file.read(len(JPEG_START)) == JPEG_START else None
    # A playlist that is named like a video must not make us fetch anything.
    options["protocol_whitelist"] = "file"
    return av.open(path, "r", container_format, options)


def _tracks(container: InputContainer) -> list[av.VideoStream]:
    return [track for track in container.streams.video if not track.disposition & Disposition.attached_pic]


def _decode(container: InputContainer, starts_damaged: bool, fps: float | None) -> Iterator[VideoFrame]:
    if not (tracks := _tracks(container)):
        raise BadImageError("the file has no video stream")
    stream = tracks[0]
    reached = 0.0

    def demux() -> Iterator[av.Packet]:
        nonlocal reached  # Every stream counts, since the sound may go on for longer than the pictures.
        for packet in container.demux():
            if packet.pts is not None:
                reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                yield packet

    packets = demux()
    ahead = deque(islice(packets, _PACKETS_READ_AHEAD))
    frame_step = _steady_step([packet.dts for packet in ahead if packet.dts is not None])
    decoder = Decoder(stream, frame_step, skip_seconds=0.5 / fps if fps else 0)
    packet_count, frame_count = 0, 0
    while ahead:
        packet = ahead.popleft()
        ahead.extend(islice(packets, 1))
        # MPEG-TS flags the start of a second recording as it does lost data.
        lost_data = packet.is_corrupt and not _has_join([packet, *islice(ahead, 2)])
        frames = decoder.decode(packet, lost_data=lost_data or (starts_damaged and not packet_count))
        packet_count += packet.size > 0
        frame_count += len(frames)
        yield from frames
    if not frame_count:
        raise BadImageError("the video is damaged: no frame could be read")
    if len(tracks) > 1:
        raise BadImageError(f"only the first of {len(tracks)} video tracks was read: save each as a file of its own")
    _check_length(container, stream, packet_count, reached)


def _starts_damaged(path: Path) -> bool:
    """Whether the first packet lost data. FFmpeg's parser moves each flag one packet back, and so loses the first."""
    with _open(path, fflags="noparse+nofillin") as container:
        return any(packet.is_corrupt for packet in islice(container.demux(tuple(_tracks(container)[:1])), 1))


def _has_join(packets: Sequence[av.Packet]) -> bool:
    """Whether another recording starts among the packets: a key frame whose time does not follow on."""
    return any(
        later.is_keyframe and not 0 < (later.dts - earlier.dts) * later.time_base < _LONGEST_FRAME_SECONDS
        for earlier, later in pairwise(packets)
        if earlier.dts is not None and later.dts is not None
    )


def _steady_step(ticks: Sequence[int]) -> float | None:
    """The ticks from one frame to the next, if nearly all frames keep to one rate."""
    steps = [later - earlier for earlier, later in pairwise(ticks)]
    if len(steps) < 6:
        return None
    usual = statistics.median(steps)
    rounding = 1 if usual > 10 else 0
    steady = sum(abs(step - usual) <= rounding for step in steps)
    return usual if steady >= 0.85 * len(steps) else None


def _check_length(container: InputContainer, stream: av.VideoStream, packet_count: int, reached: float) -> None:
    """Raise if the packets ended, at `reached` seconds, before the end that the file's header promises."""
    # These formats state no length. FFmpeg guesses one from the bit rate, or from timestamps that may wrap or restart.
    if Flags(container.format.flags) & (Flags.ts_discont | Flags.no_timestamps):
        return
    if stream.frames and stream.average_rate:
        promised, slack = 0.0, 1.5 / float(stream.average_rate)
        if packet_count < stream.frames:
            # A trimmed MP4 still counts the frames that it no longer shows. A cut AVI has only its count left.
            ticks = stream.duration if "mp4" in container.format.name else None
            length = ticks * stream.time_base if ticks else stream.frames / stream.average_rate
            promised = float((stream.start_time or 0) * stream.time_base + length)
    else:
        promised, slack = (container.duration or 0) / av.time_base, _SLACK_SECONDS
    if reached < promised - slack:
        raise BadImageError(f"the video is truncated: it ends at {reached:.1f} s of {promised:.1f} s")


@contextmanager
def h264_writer(
    target: Path | io.BytesIO, container: str, quality: Quality = "quick", fps: int | None = None, **options: str
) -> Iterator[Callable[[Pixels, float], int]]:
    """A function that writes an (H, W, 3) RGB picture at a time in seconds, and returns the number of bytes written.

    The video has the size of the first picture, and others are scaled to that. `options` are the container's.
    `quick` takes little time, and grows an odd side by a pixel so that any player can show it. `faithful` keeps the
    exact size and times, and loses little detail. `camera` compresses as a camera at a steady `fps` would, and gives
    the same bytes for the same pictures.
    """
    tick = Fraction(1, fps) if fps else _MILLISECOND if quality == "quick" else _FINE_TICK
    started, timestamp = 0.0, -1

    def write(picture: Pixels, clock: float) -> int:
        nonlocal started, timestamp
        if timestamp < 0:
            started, (height, width) = clock, picture.shape[:2]
            if quality == "quick":
                height, width = height + height % 2, width + width % 2
            codec.height, codec.width = height, width
            # Colour at half the resolution needs even sides.
            codec.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        frame, previous = av.VideoFrame.from_ndarray(picture, format="rgb24"), timestamp
        frame.pts = timestamp = max(round((clock - started) / tick), previous + 1)
        frame.time_base = tick
        packets = stream.encode(frame)
        for packet in packets if previous >= 0 else ():
            # Only the last frame's duration matters. That frame is shown for as long as the one before it.
            packet.duration = timestamp - previous
        size = sum(packet.size for packet in packets)
        file.mux(packets)
        return size

    with av.open(target, "w", container, options) as file:
        stream = file.add_stream("libx264", fps, options=_OPTIONS[quality])
        codec = stream.codec_context
        codec.time_base, codec.colorspace = tick, _SMPTE_170M
        yield write
        file.mux(stream.encode())  # The encoder still holds the last frames.


def encode_h264(frames: Sequence[Pixels], fps: int) -> bytes:
    """The content of an MP4 file, compressed as a camera would. An odd last row or column is dropped."""
    height, width = (side // 2 * 2 for side in frames[0].shape[:2])
    content = io.BytesIO()
    with h264_writer(content, "mp4", "camera", fps) as write:
        for number, pixels in enumerate(frames):
            write(pixels[:height, :width].copy(), number / fps)
    return content.getvalue()


def decode_h264(video: bytes) -> list[Pixels]:
    """The frames of a file that `encode_h264` made.

    >>> import numpy as np
    >>> [frame.shape for frame in decode_h264(encode_h264([np.zeros((33, 48, 3), np.uint8)] * 2, fps=6))]
    [(32, 48, 3), (32, 48, 3)]
    """
    with av.open(io.BytesIO(video), "r") as container:
        return [frame.to_ndarray(format="rgb24").astype("uint8") for frame in container.decode(video=0)]
