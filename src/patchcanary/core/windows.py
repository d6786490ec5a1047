"""Small views of a frame. The detector is far cheaper on these than on the whole."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.core import boxes as geometry
from patchcanary.core.pixels import GREY, Pixels, resize, scale


@dataclass(frozen=True)
class Window:
    """The region `box` of a frame, in whole pixels, seen at `height` x `width`."""

    box: Tensor
    height: int
    width: int

    @classmethod
    def around(cls, centre: Tensor, zoom: float, shape: tuple[int, int], frame: tuple[int, int]) -> "Window":
        """A window of `shape` that enlarges by `zoom`, as near to `centre` as the frame's borders allow."""
        size = (torch.tensor([shape[1], shape[0]]) / zoom).round().clamp(min=1)
        corner = (centre - size / 2).round()
        return cls(geometry.shift_inside(torch.cat([corner, corner + size]), *frame), *shape)

    @cached_property
    def _zoom(self) -> Tensor:
        return (torch.tensor([self.width, self.height]) / geometry.sizes(self.box)).repeat(2)

    def from_frame(self, boxes: Tensor) -> Tensor:
        return (boxes - self.box[:2].repeat(2)) * self._zoom

    def to_frame(self, boxes: Tensor) -> Tensor:
        return boxes / self._zoom + self.box[:2].repeat(2)

    def cut(self, frame: Tensor | Pixels) -> Tensor:
        """This window's pixels, grey beyond the frame."""
        height, width = frame.shape[1:] if isinstance(frame, Tensor) else frame.shape[:2]
        visible = geometry.clip(self.box, height, width)
        x1, y1, x2, y2 = visible.int().tolist()
        left, top, right, bottom = self.from_frame(visible).round().int().tolist()
        left, top = min(left, self.width - 1), min(top, self.height - 1)
        right, bottom = max(right, left + 1), max(bottom, top + 1)
        if isinstance(frame, Tensor):
            part = resize(frame[:, y1:y2, x1:x2], bottom - top, right - left)
        else:
            part = scale(frame[y1:y2, x1:x2], bottom - top, right - left) / 255
        return functional.pad(part, (left, self.width - right, top, self.height - bottom), value=GREY)
