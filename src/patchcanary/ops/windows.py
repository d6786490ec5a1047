"""Windows: scaled crops of a frame. Running the detector on one costs far less than on the whole frame."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, pad, resize, shape_of

IntBox = tuple[int, int, int, int]


@dataclass(frozen=True)
class Window:
    """The region `box` of a frame, seen at `height` x `width`. It may reach beyond the frame.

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
