"""Opening a webcam with each system's FFmpeg driver."""

import re
import sys
from contextlib import suppress

import av
from av.container import InputContainer

from patchcanary.core.errors import BadImageError

WEBCAM = re.compile(r"\d{1,2}|/dev/(video\d+|v4l/.+)|video=.+")
"""A webcam's number, its device on Linux, or video=NAME on macOS and Windows."""
# AVFoundation refuses any rate that the camera does not list, and few list its default of 29.97.
_MACOS_FRAME_RATES = (30, 25, 15, 60)


def open_webcam(source: str, timeout: float) -> InputContainer:
    """Open a `source` that matches `WEBCAM`. Raises FFmpeg's error if the device cannot be opened."""
    if sys.platform == "darwin":
        return _open_on_macos(source.removeprefix("video="), timeout)
    if sys.platform == "win32":
        name = _name_on_windows(int(source)) if source.isdigit() else source
        return av.open(name, format="dshow", timeout=timeout)
    if source.startswith("video="):
        raise BadImageError("video=NAME is for macOS and Windows: give the webcam's number or its /dev/video path")
    return av.open(f"/dev/video{source}" if source.isdigit() else source, format="v4l2", timeout=timeout)


def _open_on_macos(device: str, timeout: float) -> InputContainer:
    def at_rate(rate: int) -> InputContainer:
        return av.open(f"{device}:none", format="avfoundation", options={"framerate": str(rate)}, timeout=timeout)

    for rate in _MACOS_FRAME_RATES[:-1]:
        with suppress(av.FFmpegError):
            return at_rate(rate)
    return at_rate(_MACOS_FRAME_RATES[-1])


def _name_on_windows(number: int) -> str:
    """The name of the webcam with this number, since DirectShow takes no numbers."""
    webcams = [device for device in av.enumerate_input_devices("dshow") if "video" in device.media_types]
    if number >= len(webcams):
        raise BadImageError(f"there is no webcam {number}: {len(webcams)} found, counted from 0, or give video=NAME")
    return f"video={webcams[number].name}"
