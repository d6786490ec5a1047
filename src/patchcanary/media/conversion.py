"""Converts a decoded video frame to the picture that a player shows."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Colorspace

from patchcanary.core.errors import BadImageError
from patchcanary.media.images import check_size
from patchcanary.media.levels import to_eight_bits
from patchcanary.ops.pixels import Pixels

# Colour matrices, by their number in ITU-T H.273, that FFmpeg does not convert. Each is replaced by a close
# relative: 3 is reserved and means nothing, and the rest are variants of BT.2020.
_CLOSEST_MATRIX = {3: Colorspace.ITU601, 10: Colorspace.BT2020, 12: Colorspace.BT2020, 13: Colorspace.BT2020}


def upright(frame: av.VideoFrame, sample_aspect: Fraction | None = None) -> Pixels:
    """(H, W, 3) RGB with square pixels, turned and mirrored as the frame's display matrix says.

    `sample_aspect` is a stored pixel's width over its height. The squeezed side is stretched, so that no detail is
    lost. Raises `BadImageError` if the colours cannot be converted or the picture is too large.
    """
    aspect = float(sample_aspect or 1)
    width = round(frame.width * max(aspect, 1))
    height = round(frame.height / min(aspect, 1))
    check_size(height, width)
    try:
        pixels = _to_rgb(frame, height, width)
    except av.FFmpegError as error:
        raise BadImageError(
            f"its colours ({frame.format.name}, colour matrix {frame.colorspace}) cannot be converted to RGB "
            f"({error.strerror}): record it as BT.709"
        ) from error
    return np.ascontiguousarray(_oriented(pixels, frame))


def _to_rgb(frame: av.VideoFrame, height: int, width: int) -> Pixels:
    # Thermal and industrial cameras fill only a part of 16 bits, as they do in still pictures.
    is_grey_or_rgb = frame.format.is_rgb or len(frame.format.components) == 1
    is_deep = is_grey_or_rgb and frame.format.components[0].bits > 8
    matrix = _CLOSEST_MATRIX.get(frame.colorspace)
    if is_deep and not frame.format.is_rgb:
        grey = frame.to_ndarray(width=width, height=height, format="gray16le")
        return to_eight_bits(grey)[..., None].repeat(3, axis=2)
    rgb_format = "rgb48le" if is_deep else "rgb24"
    return to_eight_bits(frame.reformat(width, height, rgb_format, matrix, matrix).to_ndarray())


def _oriented(pixels: Pixels, frame: av.VideoFrame) -> Pixels:
    """The pixels after the display matrix. `frame.rotation` would read a mirror as half a turn."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return pixels
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    (x_to_x, x_to_y), (y_to_x, y_to_y) = matrix[:2, :2].tolist()
    across, down = x_to_x, y_to_y
    if abs(x_to_y) + abs(y_to_x) > abs(x_to_x) + abs(y_to_y):
        pixels = pixels.swapaxes(0, 1)
        across, down = y_to_x, x_to_y
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
