"""Live pictures: network streams and webcams. An address may hold a password, so nothing here repeats one."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av

from patchcanary.core.errors import BadImageError
from patchcanary.media.images import check_size

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "udp", "tcp")
_WEBCAM = re.compile(r"\d{1,2}|/dev/(video\d+|v4l/.+)|video=.+")
# Without "file": a camera's playlist must not make us read from this machine.
_PROTOCOLS = ",".join((*SCHEMES, "rtp", "tls", "crypto"))


def is_live(source: str) -> bool:
    return "://" in source or _WEBCAM.fullmatch(source) is not None


def read_stream(source: str, timeout: float) -> Iterator[av.VideoFrame | None]:
    """Each frame, still unconverted, or None for a packet that gave none. Raises on a break or a stall."""
    try:
        with av.open(**_address(source), timeout=timeout, metadata_errors="replace") as container:
            if not container.streams.video:
                raise BadImageError("the stream has no video")
            for packet in container.demux():
                frames: list[Any] = []
                if packet.stream.index == container.streams.video[0].index:
                    with suppress(av.InvalidDataError):
                        frames = [frame for frame in packet.decode() if not frame.is_corrupt]
                for frame in frames:
                    check_size(frame.height, frame.width)
                yield from frames or [None]
    except av.ExitError:
        raise BadImageError(f"nothing came for {timeout:g} s") from None
    except av.FFmpegError as error:
        # Its own text and its traceback hold the address.
        raise BadImageError(error.strerror or type(error).__name__) from None
    raise BadImageError("the stream ended")


def _address(source: str) -> dict[str, Any]:
    if "://" in source:
        options = {"rtsp_transport": "tcp", "protocol_whitelist": _PROTOCOLS, "analyzeduration": "1000000"}
        return {"file": source, "container_options": options}
    driver = {"darwin": "avfoundation", "win32": "dshow"}.get(sys.platform, "v4l2")
    return {"file": f"/dev/video{source}" if driver == "v4l2" and source.isdigit() else source, "format": driver}
