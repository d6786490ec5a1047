"""Frames of a video file, upright and with their real times."""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from patchcanary.core.errors import BadImageError, first_line
from patchcanary.core.pixels import Pixels
from patchcanary.media.images import check_size

_SLACK_SECONDS = 0.5


def read_video(path: Path) -> Iterator[tuple[Pixels, float | None]]:
    """Each frame and its time in seconds. A damaged or cut file raises after the frames that could be read."""
    try:
        if path.stat().st_size == 0:
            raise BadImageError("the file is empty")
        # A playlist that is named like a video must not make us fetch anything.
        with av.open(f"file:{path}", options={"protocol_whitelist": "file"}, metadata_errors="replace") as container:
            yield from _decode(container)
    except (av.FFmpegError, OSError) as error:
        raise BadImageError(f"the video cannot be read: {error.strerror or first_line(error)}") from error


def _decode(container: InputContainer) -> Iterator[tuple[Pixels, float | None]]:
    if not container.streams.video:
        raise BadImageError("the file has no video stream")
    stream = container.streams.video[0]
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
            upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            yield np.ascontiguousarray(upright, dtype=np.uint8), frame.time
    if damaged or not frames:
        raise BadImageError(f"the video is damaged: {frames} frames could be read and {damaged} could not")
    if stream.frames and stream.average_rate:
        promised = float(stream.frames / stream.average_rate) if packets < stream.frames else 0.0
        slack = 1.5 / float(stream.average_rate)
    else:
        promised, slack = (container.duration or 0) / av.time_base, _SLACK_SECONDS
    if reached < promised - slack:
        raise BadImageError(f"the video is truncated: it ends at {reached:.1f} s of {promised:.1f} s")
