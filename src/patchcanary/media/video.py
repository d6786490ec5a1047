"""Frames of a video file, upright and with their real times."""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from patchcanary.core.errors import BadImageError, first_line
from patchcanary.media.images import check_size
from patchcanary.ops.pixels import Pixels

_SLACK_SECONDS = 0.5


def read_video(path: Path) -> Iterator[tuple[Pixels | None, float | None]]:
    """Each frame, or None for a damaged one, and its time. A cut file raises after the frames that could be read."""
    try:
        if path.stat().st_size == 0:
            raise BadImageError("the file is empty")
        # A playlist that is named like a video must not make us fetch anything.
        with av.open(f"file:{path}", options={"protocol_whitelist": "file"}, metadata_errors="replace") as container:
            yield from _decode(container)
    except BadImageError:
        raise
    except Exception as error:  # PyAV raises many types on odd files.
        raise BadImageError(
            f"the video cannot be read: {getattr(error, 'strerror', '') or first_line(error)}"
        ) from error


def upright(frame: av.VideoFrame) -> Pixels:
    return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)), dtype=np.uint8)


def _decode(container: InputContainer) -> Iterator[tuple[Pixels | None, float | None]]:
    tracks = [it for it in container.streams.video if not it.disposition & Disposition.attached_pic]
    if not tracks:
        raise BadImageError("the file has no video stream")
    stream = tracks[0]
    check_size(stream.height, stream.width)
    packets, frames, reached, damaged = 0, 0, 0.0, 0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        packets += packet.size > 0
        try:
            decoded = stream.decode(packet)
        except av.InvalidDataError:
            damaged += 1
            continue
        for frame in decoded:
            frames += 1
            # A decoder smears over damage and goes on, and the smear may be where the attacker stood.
            yield None if frame.is_corrupt else upright(frame), frame.time
    if damaged or not frames:
        raise BadImageError(f"the video is damaged: {frames} frames could be read and {damaged} could not")
    if len(tracks) > 1:
        raise BadImageError(f"only the first of {len(tracks)} video tracks was read: save each as a file of its own")
    if stream.frames and stream.average_rate:
        promised, slack = _promised_end(stream) if packets < stream.frames else 0.0, 1.5 / float(stream.average_rate)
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
