"""Images as `Pixels`, which are (H, W, 3) RGB arrays of uint8: scaling, cutting windows, and drawing boxes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Box, Floats

Pixels: TypeAlias = NDArray[np.uint8]
Shape: TypeAlias = tuple[int, int]
"""Height and width."""

GREY = 114
"""The value that YOLO pads its input with."""
IntBox = tuple[int, int, int, int]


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


@dataclass(frozen=True)
class Window:
    """The region `box` of a frame, seen at `height` x `width`. It may reach beyond the frame.

    Running the detector on a window costs far less than on the whole frame.

    >>> window = Window(np.array([100.0, 0, 300, 200]), 100, 100)
    >>> window.from_frame(np.array([200.0, 100, 300, 200])).tolist()
    [50.0, 50.0, 100.0, 100.0]
    """

    box: Floats
    height: int
    width: int
    mirrored: bool = False

    @classmethod
    def around(
        cls, centre: Floats, zoom: float | Floats, shape: Shape, frame: Shape, *, mirrored: bool = False
    ) -> "Window":
        """A window of `shape`, as near to `centre` as the frame allows. `zoom` is one factor, or x's and y's."""
        size = (np.array([shape[1], shape[0]]) / zoom).round().clip(min=1)
        corner = (centre - size / 2).round()
        box = np.concatenate([corner, corner + size], dtype=np.float32)
        return cls(geometry.shift_inside(box, *frame), *shape, mirrored)

    @property
    def shape(self) -> Shape:
        """The window's height and width in its own pixels."""
        return self.height, self.width

    @cached_property
    def _zoom(self) -> Floats:
        return np.tile(np.array([self.width, self.height], np.float32) / geometry.sizes(self.box), 2)

    @cached_property
    def _corner(self) -> Floats:
        return self.box[[0, 1, 0, 1]]

    def from_frame(self, boxes: Floats) -> Floats:
        """(..., 4) boxes of the frame, in the window's pixels."""
        boxes = (boxes - self._corner) * self._zoom
        return geometry.mirror(boxes, self.width) if self.mirrored else boxes

    def to_frame(self, boxes: Floats) -> Floats:
        """(..., 4) boxes of the window, in the frame's pixels."""
        if self.mirrored:
            boxes = geometry.mirror(boxes, self.width)
        return boxes / self._zoom + self._corner

    def overlap(self, frame: Shape) -> tuple[IntBox, IntBox]:
        """The part of the frame that is in view, and where it lies in the window before mirroring."""
        x1, y1, x2, y2 = geometry.clip(self.box, *frame).round().astype(int).tolist()
        x1, y1 = min(x1, frame[1] - 1), min(y1, frame[0] - 1)
        source = x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)
        target = (geometry.clip(self.box, *frame) - self._corner) * self._zoom
        left, top, right, bottom = geometry.clip(target, *self.shape).round().astype(int).tolist()
        left, top = min(left, self.width - 1), min(top, self.height - 1)
        return source, (left, top, max(right, left + 1), max(bottom, top + 1))

    def cut(self, frame: Pixels) -> Pixels:
        """This window's pixels, grey beyond the frame."""
        (x1, y1, x2, y2), (left, top, right, bottom) = self.overlap(shape_of(frame))
        view = pad(resize(frame[y1:y2, x1:x2], bottom - top, right - left), self.shape, left, top)
        return cv2.flip(view, 1) if self.mirrored else view


class Mark(NamedTuple):
    """A box with its label and its RGB colour."""

    box: Box
    text: str
    colour: tuple[int, int, int]


def draw_marks(pixels: Pixels, marks: Iterable[Mark]) -> Pixels:
    """A copy of the image with the marks on it. No label covers another, and the last marks get the best places."""
    image = Image.fromarray(pixels)
    pen = ImageDraw.Draw(image)
    line = max(round(max(image.size) / 320), 1)
    font = ImageFont.load_default(6 * line + 4)
    labels: list[Box] = []
    marks = list(marks)
    for mark in marks:
        pen.rectangle(mark.box, outline=mark.colour, width=line)
    for box, text, colour in reversed(marks):
        size = math.ceil(pen.textlength(text, font)) + 2 * line, 7 * line + 6
        if label := _free_place(box, size, image.size, labels):
            labels.append(label)
            pen.rectangle((*label[:2], label[2] - 1, label[3] - 1), fill=colour)
            pen.text((label[0] + line, label[1]), text, fill="white", font=font)
    return np.array(image)


def _free_place(box: Box, size: tuple[int, int], image_size: tuple[int, int], taken: list[Box]) -> Box | None:
    """The place in the image nearest to just above `box` that overlaps none of `taken`. None if the image is full."""
    room = np.maximum(np.subtract(image_size, size), 0)
    wanted = np.clip(np.round([box[0], box[1] - size[1]]), 0, room)
    others = np.array(taken).reshape(-1, 4)
    # Besides the wanted place, try each side of each label that is already there.
    lefts, tops = np.column_stack([others[:, 0] - size[0], others[:, 2]]), others[:, [1, 3]] - [size[1], 0]
    beside = np.column_stack([lefts.ravel(), np.full(lefts.size, wanted[1])])
    above_or_below = np.column_stack([np.full(tops.size, wanted[0]), tops.ravel()])
    corners = np.clip(np.vstack([wanted, above_or_below, beside]), 0, room)
    overlaps = ((corners[:, None] < others[:, 2:]) & (others[:, :2] < corners[:, None] + size)).all(2).any(1)
    if overlaps.all():
        return None
    left, top = min(corners[~overlaps].tolist(), key=lambda corner: math.dist(corner, wanted))
    return left, top, left + size[0], top + size[1]
