"""Places where an object may be hidden."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from pydantic import BaseModel, Field
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Detections
from patchcanary.core.scenes import WEAK_FLOOR, Scene

_MIN_SIDE, _MIN_LONGER_SIDE = 20, 48
_WEARER_OVER_PATCH = torch.tensor([1.35, 3.0])


@dataclass(frozen=True)
class Suspect:
    box: Tensor
    weight: float
    from_mask: bool = False


class CandidateRule(BaseModel, frozen=True):
    """How weak boxes become suspects: the paper's candidate boxes."""

    threshold: float = Field(default=0.002, ge=WEAK_FLOOR, lt=1)
    limit: int = Field(default=4, ge=1, le=100)
    """At most this many are probed in one frame."""
    as_in_paper: bool = False
    """Merge into enclosing boxes, and take only boxes whose top class is protected."""

    def find(self, scene: Scene, protected: Sequence[int]) -> list[Suspect]:
        weak = scene.weak.where(scene.weak.is_of(protected) & (scene.weak.scores > self.threshold))
        seen = scene.detections.only(protected).boxes
        return _merged(weak, seen, scene.weak) if self.as_in_paper else _voted(weak, seen)


def explained(boxes: Tensor, seen: Tensor) -> Tensor:
    """Which boxes are just another outline, or a part, of an object that is already detected."""
    return ((geometry.iou(boxes, seen) >= 0.45) | (geometry.ioa(boxes, seen) >= 0.8)).any(1)


def wearer_of(patch: Tensor, shape: tuple[int, int]) -> Tensor:
    """A guess at the box of whoever wears this patch."""
    size = geometry.areas(patch).sqrt() * _WEARER_OVER_PATCH
    return geometry.clip(geometry.around(geometry.centres(patch), size), *shape)


def draw_indices(weights: Sequence[float], limit: int, rng: Generator) -> list[int]:
    """Up to `limit`, in order. The draw is random so that decoys cannot always push the attacker out."""
    if len(weights) <= limit:
        return list(range(len(weights)))
    odds = np.asarray(weights, dtype=float) + 1e-12
    return sorted(rng.choice(len(weights), limit, replace=False, p=odds / odds.sum()).tolist())


def _voted(weak: Detections, seen: Tensor) -> list[Suspect]:
    """Each cluster of weak boxes votes for one box. An enclosing box would drift off the patch in a crowd."""
    sizes = geometry.sizes(weak.boxes)
    large = (sizes.amin(1) > _MIN_SIDE) & (sizes.amax(1) > _MIN_LONGER_SIDE)
    weak = weak.where(large & ~explained(weak.boxes, seen))
    boxes, weights = weak.boxes, weak.scores * geometry.areas(weak.boxes)
    suspects = []
    while len(boxes):
        voters = geometry.iou(boxes, boxes[weights.argmax()][None])[:, 0] >= 0.5
        box = (boxes[voters] * weights[voters, None]).sum(0) / weights[voters].sum()
        suspects.append(Suspect(box, float(weights.max())))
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
    return [Suspect(box, float(score)) for box, score in zip(boxes[large], scores[large], strict=True)]
