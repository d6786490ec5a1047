"""Images as `Pixels`: (H, W, 3) RGB arrays of uint8."""

from typing import TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats

Pixels: TypeAlias = NDArray[np.uint8]
Shape: TypeAlias = tuple[int, int]
"""Height and width."""

GREY = 114
"""The value that YOLO pads its input with."""


def shape_of(pixels: NDArray[np.generic]) -> Shape:
    """The height and width of an image or a mask."""
    return pixels.shape[0], pixels.shape[1]


def fitted_shape(height: int, width: int, longer_side: int) -> Shape:
    """The shape with the same aspect and this longer side."""
    gain = longer_side / max(height, width)
    return max(round(height * gain), 1), max(round(width * gain), 1)


def resize(pixels: Pixels, height: int, width: int) -> Pixels:
    """Scale an image, averaging its pixels where it shrinks so that fine patterns do not alias."""
    # Halving is OpenCV's fast path, many times quicker than one large step.
    while pixels.shape[0] >= 4 * height and pixels.shape[1] >= 4 * width:
        even = pixels[: pixels.shape[0] // 2 * 2, : pixels.shape[1] // 2 * 2]
        pixels = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    shrinks = height <= pixels.shape[0] and width <= pixels.shape[1]
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def shrink(pixels: Pixels, longer_side: int) -> Pixels:
    """Scale an image to this longer side, keeping its aspect."""
    return resize(pixels, *fitted_shape(*shape_of(pixels), longer_side))


def pad(pixels: Pixels, shape: Shape, left: int = 0, top: int = 0, value: int = GREY) -> Pixels:
    """An image of `shape` that holds `pixels` at this place, and `value` elsewhere."""
    bottom, right = shape[0] - pixels.shape[0] - top, shape[1] - pixels.shape[1] - left
    if not (left or top or right or bottom):
        return pixels
    return cv2.copyMakeBorder(pixels, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(value,) * 3)


def paste(pixels: Pixels, picture: Pixels, box: Floats) -> Pixels:
    """A copy of `pixels` with `picture` filling `box`, which is rounded to whole pixels and cut at the borders.

    A fourth channel of the picture is its opacity.
    """
    result = pixels.copy()
    x1, y1, x2, y2 = box.round().astype(int).tolist()
    left, top, right, bottom = geometry.clip(box.round(), *shape_of(pixels)).astype(int).tolist()
    if right <= left or bottom <= top:
        return result
    part = resize(picture, y2 - y1, x2 - x1)[top - y1 : bottom - y1, left - x1 : right - x1]
    under = result[top:bottom, left:right]
    opacity = part[..., 3].astype(np.float32) / 255 if part.shape[2] == 4 else np.ones(part.shape[:2], np.float32)
    under[:] = cv2.blendLinear(part[..., :3], under, opacity, 1 - opacity)
    return result


def encode_jpeg(pixels: Pixels, quality: int = 95) -> bytes:
    """The content of a JPEG file of this quality, from 1 to 100."""
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return bytes(encoded)


def through_jpeg(pixels: Pixels, quality: int) -> Pixels:
    """The image after saving it as a JPEG of this quality, from 1 to 100."""
    encoded = np.frombuffer(encode_jpeg(pixels, quality), np.uint8)
    return cv2.cvtColor(cv2.imdecode(encoded, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
