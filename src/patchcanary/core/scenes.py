"""A frame together with the detector's one pass over it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Detections
from patchcanary.core.pixels import Pixels

WEAK_FLOOR = 0.001
VICTIM_CONFIDENCE = 0.5
VICTIM_HEIGHT = 0.18
"""Of the image's longer side."""


@dataclass(frozen=True)
class Scene:
    """`pixels` is the frame at the detector's size, and boxes are in those pixels."""

    pixels: Pixels
    detections: Detections
    weak: Detections
    """Every pair of box and class that scores above `WEAK_FLOOR`, before threshold and NMS."""
    source_shape: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    def to_source(self, boxes: Tensor) -> Tensor:
        return boxes * (torch.tensor(self.source_shape) / torch.tensor(self.shape)).flip(0).repeat(2)

    def in_source(self, detections: Detections) -> Detections:
        return detections.with_boxes(self.to_source(detections.boxes))

    def from_source(self, boxes: Tensor) -> Tensor:
        return boxes / self.to_source(torch.ones(4))

    def victims(self, class_ids: Sequence[int], min_height: float = VICTIM_HEIGHT) -> list["Victim"]:
        """The objects worth attacking, largest first: surely detected, and not small."""
        found = self.detections.only(class_ids)
        tall = geometry.sizes(found.boxes)[:, 1] >= min_height * max(self.shape)
        found = found.where(tall & (found.scores >= VICTIM_CONFIDENCE))
        return [
            Victim(self, found.boxes[index], int(found.class_ids[index]))
            for index in geometry.areas(found.boxes).argsort(descending=True)
        ]


@dataclass(frozen=True)
class Victim:
    scene: Scene
    box: Tensor
    class_id: int

    def confidence_in(self, detections: Detections, overlap: float) -> float:
        """The best score of a box of the victim's class with at least this IoU, or 0."""
        found = detections.only([self.class_id])
        scores = found.scores[geometry.iou(found.boxes, self.box[None])[:, 0] >= overlap]
        return float(scores.max()) if len(scores) else 0.0


def victims_of(scenes: Sequence[Scene], class_ids: Sequence[int], *, per_scene: int = 1) -> list[Victim]:
    return [victim for scene in scenes for victim in scene.victims(class_ids)[:per_scene]]
