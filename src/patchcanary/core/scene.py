"""A frame together with the detector's one pass over it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from patchcanary.core.detections import Detections
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, shape_of
from patchcanary.ops.windows import Window

WEAK_FLOOR = 0.001


@dataclass(frozen=True)
class Scene:
    """A frame and its detections. Boxes refer to `pixels`, which is the `source` frame at the detector's size."""

    pixels: Pixels
    detections: Detections
    weak: Detections
    """Every pair of box and class that scores above `WEAK_FLOOR`, before threshold and NMS."""
    source: Pixels
    given: Detections | None = None
    """The `detections` as a caller gave them, in the source's pixels, if the pass was the caller's."""

    @classmethod
    def with_given(cls, pixels: Pixels, source: Pixels, given: Detections) -> "Scene":
        """A scene from the caller's own detections of the `source`. They are its only weak boxes too."""
        scene = cls(pixels, given, given, source, given)
        found = given.with_boxes(geometry.clip(scene.from_source(given.boxes), *scene.shape))
        return replace(scene, detections=found, weak=found)

    @property
    def reported(self) -> Detections:
        """The `detections` in the source's pixels. A caller's own come back exactly as they were given."""
        return self.in_source(self.detections) if self.given is None else self.given

    @property
    def shape(self) -> Shape:
        """Height and width at the detector's size."""
        return shape_of(self.pixels)

    @property
    def source_shape(self) -> Shape:
        """Height and width of the source frame."""
        return shape_of(self.source)

    @cached_property
    def _scale(self) -> Floats:
        down, across = np.divide(self.source_shape, self.shape)
        return np.array([across, down, across, down], np.float32)

    def to_source(self, boxes: Floats) -> Floats:
        """(..., 4) boxes of the scene, in the source's pixels."""
        return np.asarray(boxes) * self._scale

    def from_source(self, boxes: Floats) -> Floats:
        """(..., 4) boxes of the source, in the scene's pixels."""
        return np.asarray(boxes) / self._scale

    def in_source(self, detections: Detections) -> Detections:
        """Detections of the scene, in the source's pixels."""
        return detections.with_boxes(self.to_source(detections.boxes))

    def cut(self, window: Window) -> Pixels:
        """A window of the scene. A window that enlarges is cut from the source, which may have more detail."""
        if window.height <= window.box[3] - window.box[1]:
            return window.cut(self.pixels)
        return replace(window, box=self.to_source(window.box)).cut(self.source)
