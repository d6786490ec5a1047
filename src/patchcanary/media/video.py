"""Frames of a video file, with their real times."""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition

from patchcanary.core.errors import BadImageError, first_line
from patchcanary.media.decoding import Decoder, VideoFrame
from patchcanary.media.images import check_size
from patchcanary.media.jpeg import JPEG_START

_SLACK_SECONDS = 0.5
_LONGEST_FRAME_SECONDS = 2
_PACKETS_READ_AHEAD = 30
# FFmpeg can draw text files as video, and guesses these formats from a suffix or a few bytes.
_TEXT_ART = {"tty", "bin", "adf", "idf", "xbin"}
# Photos in the container of MP4, whose tiles and thumbnails FFmpeg shows as tracks.
_STILLS = {"heic", "heix", "mif1", "avif", "crx "}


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
    try:
        with _open(path) as container:
            name = container.format.name
            if name in _TEXT_ART or not any(track.codec_context and track.width for track in _tracks(container)):
                return None
            is_still = name == "image2" or name.endswith("_pipe") or container.metadata.get("major_brand") in _STILLS
            return "image" if is_still else "video"
    except (av.FFmpegError, OSError):
        return None


def video_seconds(path: Path) -> float | None:
    """The length that the file states or FFmpeg guesses. None if there is none, or the file cannot be opened."""
    try:
        with _open(path) as container:
            return container.duration / av.time_base if container.duration else None
    except (av.FFmpegError, OSError):
        return None


def _open(path: Path, **options: str) -> InputContainer:
    with path.open("rb") as file:
        # Under the name of a photo, FFmpeg would read only the first of a run of JPEGs.
        container_format = "mjpeg" if file.read(len(JPEG_START)) == JPEG_START else None
    # A playlist that is named like a video must not make us fetch anything.
    options["protocol_whitelist"] = "file"
    return av.open(f"file:{path}", "r", container_format, options, metadata_errors="replace")


def _tracks(container: InputContainer) -> list[av.VideoStream]:
    return [track for track in container.streams.video if not track.disposition & Disposition.attached_pic]


def _decode(container: InputContainer, starts_damaged: bool, fps: float | None) -> Iterator[VideoFrame]:
    if not (tracks := _tracks(container)):
        raise BadImageError("the file has no video stream")
    stream = tracks[0]
    check_size(stream.height, stream.width)
    reached = 0.0

    def demux() -> Iterator[av.Packet]:
        nonlocal reached  # Every stream counts, since the sound may go on for longer than the pictures.
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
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
        return any(packet.is_corrupt for packet in islice(container.demux(_tracks(container)[:1]), 1))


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
        promised = _promised_end(stream) if packet_count < stream.frames else 0.0
        slack = 1.5 / float(stream.average_rate)
    else:
        promised, slack = (container.duration or 0) / av.time_base, _SLACK_SECONDS
    if reached < promised - slack:
        raise BadImageError(f"the video is truncated: it ends at {reached:.1f} s of {promised:.1f} s")


def _promised_end(stream: av.VideoStream) -> float:
    assert stream.time_base and stream.average_rate
    # A trimmed MP4 still counts the frames that it no longer shows. A cut AVI has only its count left.
    is_mp4 = "mp4" in stream.container.format.name
    length = stream.duration * stream.time_base if is_mp4 and stream.duration else stream.frames / stream.average_rate
    return float((stream.start_time or 0) * stream.time_base + length)
