"""Live pictures from streams, snapshot addresses and webcams. No message repeats an address or its password."""

import re
import ssl
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

import av
from av.container import InputContainer

from patchcanary.core.errors import BadImageError
from patchcanary.media.connections import Download, Tunnel, WebCamera, explain_connection_error
from patchcanary.media.decoding import Decoder, VideoFrame
from patchcanary.media.images import check_size, read_image
from patchcanary.ops.pixels import Pixels

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "udp", "tcp")

_TUNNEL_PORTS = {"rtsps": 322, "rtmps": 443}
# Without "file", a camera cannot make us read from this machine. Without "tls", FFmpeg cannot skip our verification.
_OPTIONS = {"protocol_whitelist": "rtsp,rtmp,rtp,srt,udp,tcp", "analyzeduration": "1000000"}
# A playlist's reader can reuse only FFmpeg's own connections.
_WEB_OPTIONS = {**_OPTIONS, "http_persistent": "0", "http_multiple": "0"}
# Each kind of source uses only some of these options, and which kind it is shows only once it is open.
warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=__name__)
_WEBCAM_POLL_SECONDS = 0.005
WEBCAM = re.compile(r"\d{1,2}|/dev/(video\d+|v4l/.+)|video=.+")
"""A webcam's number, its device on Linux, or video=NAME on macOS and Windows."""
# AVFoundation refuses any rate that the camera does not list, and few list its default of 29.97.
_MACOS_FRAME_RATES = (30, 25, 15, 60)


@dataclass(frozen=True)
class SnapshotFrame:
    """One picture file from a snapshot address, with the members of a `VideoFrame`."""

    content: bytes
    time: None = None
    damage: None = None

    def pixels(self) -> Pixels:
        """(H, W, 3) RGB. Raises `BadImageError` if the file is damaged."""
        return read_image(self.content)


LiveFrame = VideoFrame | SnapshotFrame


def is_live(source: str) -> bool:
    """Whether `source` is an address or a webcam, and not a file."""
    return "://" in source or WEBCAM.fullmatch(source) is not None


def read_stream(
    source: str, timeout: float, *, tls: ssl.SSLContext, snapshots_a_second: float
) -> Iterator[LiveFrame | None]:
    """Each frame, still unconverted, or None for a packet that gave none.

    Raises `BadImageError` on a break, or after `timeout` seconds of silence. `tls` comes from `tls_context`.
    """
    scheme = urlsplit(source).scheme if "://" in source else None
    try:
        if scheme is None:
            yield from _decode(open_webcam(source, timeout), timeout)
        elif scheme in ("http", "https"):
            yield from _read_web(WebCamera(source, tls, timeout), timeout, snapshots_a_second)
        elif scheme in _TUNNEL_PORTS:
            yield from _read_through_tunnel(source, timeout, tls)
        else:
            # FFmpeg knows schemes only in lower case. It falls back to UDP if an RTSP camera refuses TCP.
            address = scheme + source[len(scheme) :]
            yield from _decode(_open(address, timeout, {**_OPTIONS, "rtsp_flags": "prefer_tcp"}), timeout)
    except av.ExitError:
        raise BadImageError(f"nothing came for {timeout:g} s") from None
    except (av.FFmpegError, OSError) as error:
        # The error's own text and traceback hold the address.
        raise BadImageError(explain_connection_error(error)) from None
    raise BadImageError("the stream ended")


def _read_through_tunnel(source: str, timeout: float, tls: ssl.SSLContext) -> Iterator[LiveFrame | None]:
    parts = urlsplit(source)
    with closing(Tunnel(parts.hostname or "", parts.port or _TUNNEL_PORTS[parts.scheme], tls, timeout)) as tunnel:
        credentials, at, _ = parts.netloc.rpartition("@")
        local = parts._replace(
            scheme=parts.scheme.removesuffix("s"), netloc=f"{credentials}{at}127.0.0.1:{tunnel.port}"
        )
        try:
            yield from _decode(_open(local.geturl(), timeout, {**_OPTIONS, "rtsp_transport": "tcp"}), timeout)
        except av.FFmpegError:
            if tunnel.was_redirected:
                raise BadImageError("it redirects to another address: give that one as the source") from None
            raise


def _read_web(camera: WebCamera, timeout: float, snapshots_a_second: float) -> Iterator[LiveFrame | None]:
    with camera.client, closing(Download(camera, camera.address)) as download:
        if (kind := download.kind()) == "snapshot":
            yield from _poll(camera, download, 1 / snapshots_a_second)
        try:
            container = _open(download, timeout, _WEB_OPTIONS, format=kind, io_open=camera.open_for_ffmpeg)
            yield from takewhile(lambda _: not camera.error, _decode(container, timeout))
        except av.FFmpegError:
            # To FFmpeg a failed download is a file that ends, so its own error would not name the cause.
            if not camera.error:
                raise
    if camera.error:
        raise camera.error


def _poll(camera: WebCamera, download: Download, interval: float) -> Iterator[SnapshotFrame]:
    asked_at = time.monotonic()
    while True:
        yield SnapshotFrame(download.read_picture())
        time.sleep(max(asked_at + interval - time.monotonic(), 0))
        asked_at, download = time.monotonic(), Download(camera, camera.address)


def _open(file: str | Download, timeout: float, options: dict[str, str], **arguments: Any) -> InputContainer:
    return av.open(file, "r", container_options=options, timeout=timeout, **arguments)


def _decode(container: InputContainer, timeout: float) -> Iterator[VideoFrame | None]:
    with container:
        if not container.streams.video:
            raise BadImageError("the stream has no video")
        stream = container.streams.video[0]
        decoder = Decoder(stream)
        for packet in _packets(container, timeout):
            frames = decoder.decode(packet) if packet.stream_index == stream.index else []
            for decoded in (frame.decoded for frame in frames if frame.decoded):
                check_size(decoded.height, decoded.width)
            yield from frames
            if not frames:
                yield None


def _packets(container: InputContainer, timeout: float) -> Iterator[av.Packet]:
    """The container's packets. A webcam on macOS raises instead of waiting for a frame, so it is asked again."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        try:
            for packet in container.demux():
                yield packet
                deadline = time.monotonic() + timeout
            return
        except BlockingIOError:
            time.sleep(_WEBCAM_POLL_SECONDS)
    raise BadImageError(f"nothing came for {timeout:g} s")


def open_webcam(source: str, timeout: float) -> InputContainer:
    """Open a `source` that matches `WEBCAM`. Raises FFmpeg's error if the device cannot be opened."""
    if sys.platform == "darwin":
        at_rate = partial(av.open, f"{source.removeprefix('video=')}:none", format="avfoundation", timeout=timeout)
        for rate in _MACOS_FRAME_RATES[:-1]:
            with suppress(av.FFmpegError):
                return at_rate(options={"framerate": str(rate)})
        return at_rate(options={"framerate": str(_MACOS_FRAME_RATES[-1])})
    if sys.platform == "win32":
        if source.isdigit():  # DirectShow takes names, and no numbers.
            names = [device.name for device in av.enumerate_input_devices("dshow") if "video" in device.media_types]
            if (number := int(source)) >= len(names):
                advice = f"{len(names)} found, counted from 0, or give video=NAME"
                raise BadImageError(f"there is no webcam {number}: {advice}")
            source = f"video={names[number]}"
        return av.open(source, format="dshow", timeout=timeout)
    if source.startswith("video="):
        raise BadImageError("video=NAME is for macOS and Windows: give the webcam's number or its /dev/video path")
    return av.open(f"/dev/video{source}" if source.isdigit() else source, format="v4l2", timeout=timeout)
