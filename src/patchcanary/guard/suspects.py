"""Places where an object may be hidden."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from pydantic import BaseModel, Field
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Detections, Predictions
from patchcanary.core.pixels import fitted_shape
from patchcanary.core.scenes import WEAK_FLOOR, Scene
from patchcanary.core.windows import Window
from patchcanary.repair.regions import Region

_MIN_SIDE, _MIN_LONGER_SIDE = 20, 48
_WEARER_OVER_PATCH = torch.tensor([1.35, 3.0])
_PATCH_SHARE, _PATCH_RAISE = 0.3, torch.tensor([0, 0.04])


@dataclass(frozen=True)
class Suspect:
    """An object that may be hidden, and the patch that may hide it. One was seen, and the other is a guess."""

    box: Tensor
    patch: Region
    weight: float
    from_mask: bool = False

    @classmethod
    def at(cls, box: Tensor, weight: float) -> "Suspect":
        centre = geometry.centres(box) - _PATCH_RAISE * geometry.sizes(box)
        side = (_PATCH_SHARE * geometry.areas(box)).sqrt().clamp(min=1)
        return cls(box, Region.filling(geometry.around(centre, side)), weight)

    @classmethod
    def wearing(cls, patch: Region, confidence: float, shape: tuple[int, int]) -> "Suspect":
        size = geometry.areas(patch.box).sqrt() * _WEARER_OVER_PATCH
        return cls(geometry.clip(geometry.around(geometry.centres(patch.box), size), *shape), patch, confidence, True)


class Glance(BaseModel, frozen=True):
    """A second look at the frame, mirrored and small. A patch that was fitted to the first look seldom survives it."""

    side: int = Field(default=160, ge=64, le=1024)
    jitter: float = Field(default=0.12, ge=0, le=0.5)
    threshold: float = Field(default=0.1, gt=0, lt=1)

    def window(self, shape: tuple[int, int], rng: Generator, size: int | None = None) -> Window:
        """All of a frame of `shape`, with a random margin. The window's own shape is steady, so that frames batch.

        `size` is the frame's longer side, where `shape` is only a part of it.
        """
        margins = rng.uniform(0, self.jitter / 2, 4) * [-shape[1], -shape[0], shape[1], shape[0]]
        box = (torch.tensor([0, 0, shape[1], shape[0]]) + torch.from_numpy(margins)).round().float()
        return Window(box, *fitted_shape(*shape, round(self.side * max(shape) / (size or max(shape)))))

    def suspects(self, scene: Scene, window: Window, seen: Predictions, protected: Sequence[int]) -> list[Suspect]:
        found = Predictions(seen.boxes, seen.scores[:, list(protected)]).above(self.threshold)
        boxes = geometry.clip(window.to_frame(geometry.mirror(found.boxes, window.width)), *scene.shape)
        return _voted(boxes, found.scores.amax(1), scene.detections.only(protected).boxes)


class CandidateRule(BaseModel, frozen=True):
    """How weak boxes become suspects: the paper's candidate boxes."""

    threshold: float = Field(default=0.01, ge=WEAK_FLOOR, lt=1)
    limit: int = Field(default=3, ge=1, le=100)
    """At most this many are probed in one frame."""
    as_in_paper: bool = False
    """Merge into enclosing boxes, and take only boxes whose top class is protected."""

    def find(self, scene: Scene, protected: Sequence[int]) -> list[Suspect]:
        weak = scene.weak.where(scene.weak.is_of(protected) & (scene.weak.scores > self.threshold))
        seen = scene.detections.only(protected).boxes
        return _merged(weak, seen, scene.weak) if self.as_in_paper else _voted(weak.boxes, weak.scores, seen)


def draw(suspects: Sequence[Suspect], limit: int, rng: Generator) -> list[Suspect]:
    """Up to `limit`, likely the heaviest first. It is random so that decoys cannot always push the attacker out."""
    if len(suspects) < 2:
        return list(suspects)
    odds = np.array([suspect.weight for suspect in suspects]) + 1e-12
    order = np.argsort(rng.exponential(size=len(odds)) / odds)
    return [suspects[index] for index in order[:limit]]


def _voted(boxes: Tensor, scores: Tensor, seen: Tensor) -> list[Suspect]:
    """Each cluster of weak boxes votes for one box. An enclosing box would drift off the patch in a crowd."""
    sizes = geometry.sizes(boxes)
    kept = (sizes.amin(1) > _MIN_SIDE) & (sizes.amax(1) > _MIN_LONGER_SIDE) & ~geometry.explained(boxes, seen)
    boxes, weights = boxes[kept], (scores * geometry.areas(boxes))[kept]
    suspects = []
    while len(boxes):
        voters = geometry.iou(boxes, boxes[weights.argmax()][None])[:, 0] >= 0.5
        box = (boxes[voters] * weights[voters, None]).sum(0) / weights[voters].sum()
        suspects.append(Suspect.at(box, float(weights.max())))
        rest = ~voters & (geometry.ioa(boxes, box[None])[:, 0] < 0.6)
        boxes, weights = boxes[rest], weights[rest]
    return suspects


def _merged(weak: Detections, seen: Tensor, all_classes: Detections) -> list[Suspect]:
    rivals = all_classes.where(all_classes.scores >= weak.scores.min()) if len(weak) else weak
    same_box = (weak.boxes[:, None] == rivals.boxes).all(-1)
    weak = weak.where(~(same_box & (rivals.scores > weak.scores[:, None])).any(1))
    centres = geometry.around(geometry.centres(weak.boxes), 1.0)
    weak = weak.where(~((geometry.ioa(weak.boxes, seen) >= 0.4) | (geometry.ioa(centres, seen) > 0.5)).any(1))
    boxes, scores = geometry.merge(weak.boxes, weak.scores, 0.04)
    large = geometry.sizes(boxes).amin(1) > _MIN_SIDE
    return [Suspect.at(box, float(score)) for box, score in zip(boxes[large], scores[large], strict=True)]
