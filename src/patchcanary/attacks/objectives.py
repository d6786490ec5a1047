"""What an attacker wants from the detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from patchcanary.core.detections import Predictions, log_odds
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry

_ABSENT = -30.0
_PROPOSALS_ONLY = 0.05
"""UPC's first stage, as a share of the training."""


@dataclass(frozen=True)
class Worn:
    """(B, 3, H, W) patched images, their (B, 4) victims and the (B, H, W) opacity of the patches in them."""

    images: Tensor
    victims: Tensor
    masks: Tensor
    rng: Generator
    spent: float
    """The share of the training that is done."""


Objective = Callable[[Worn], Tensor]


def hide(detector: Detector, class_ids: Sequence[int], *, lure: int | None = None) -> Objective:
    """Leave no box of these classes on the victim.

    A patch that only lowers a score stays on a plateau for long. It leaves it at once when it is also asked, at first,
    to look like some other class, the `lure`.
    """

    def loss(worn: Worn) -> Tensor:
        predictions = detector(worn.images)
        seen = visibility(predictions, worn.victims, class_ids, detector.confidence)
        return seen if lure is None else seen + max(0.5 - 0.7 * worn.spent, 0) * _unlike(predictions, worn, lure)

    return loss


def misclassify(detector: Detector, class_ids: Sequence[int], wrong_class: int) -> Objective:
    """Hide the victim, and have the detector see `wrong_class` in its place."""

    def loss(worn: Worn) -> Tensor:
        predictions = detector(worn.images)
        seen = visibility(predictions, worn.victims, class_ids, detector.confidence)
        return seen + 0.5 * _unlike(predictions, worn, wrong_class)

    return loss


def camouflage(detector: Detector, class_ids: Sequence[int], wrong_class: int | None) -> Objective:
    """UPC's proposal, class and box terms. Without a proposal network, a box's top score stands for its objectness."""
    others = [index for index in range(len(detector.class_names)) if index != wrong_class]

    def loss(worn: Worn) -> Tensor:
        predictions = detector(worn.images)
        proposals = detector.proposals(worn.images) or Predictions(
            predictions.boxes, predictions.scores[..., others].amax(-1, keepdim=True)
        )
        total = 0.25 * visibility(proposals, worn.victims, [0], 0.5)
        if worn.spent < _PROPOSALS_ONLY:
            return total
        total = total + visibility(predictions, worn.victims, class_ids, detector.confidence)
        if wrong_class is not None:
            total = total + 0.5 * _unlike(predictions, worn, wrong_class)
        sure = predictions.scores[..., list(class_ids)].amax(-1).detach() > detector.confidence
        sure &= _on_victim(predictions, worn.victims)[..., 0]
        spans = (geometry.sizes(predictions.boxes) / geometry.sizes(worn.victims)[:, None]).mean(-1)
        return total + 0.2 * (spans * sure).sum() / sure.sum().clamp(min=1)

    return loss


def visibility(predictions: Predictions, victims: Tensor, class_ids: Sequence[int], threshold: float) -> Tensor:
    """How far the best box on a victim is over `threshold`. In log-odds: a plain score is flat near 1."""
    odds = log_odds(predictions.scores[..., list(class_ids)]).where(_on_victim(predictions, victims), _ABSENT)
    highest = (3 * odds).flatten(1).logsumexp(1) / 3
    return functional.softplus(highest - torch.tensor(threshold).logit()).mean()


def _on_victim(predictions: Predictions, victims: Tensor) -> Tensor:
    boxes = predictions.boxes.detach()
    return (geometry.iou(boxes, victims[:, None]) > 0.2) | (geometry.ioa(boxes, victims[:, None]) > 0.8)


def _unlike(predictions: Predictions, worn: Worn, class_id: int) -> Tensor:
    overlap = geometry.iou(predictions.boxes, worn.victims[:, None])[..., 0]
    # A small box on the patch itself is the easy way out, so a box must also fit the victim.
    fit = log_odds(predictions.scores[..., class_id]) - 20 * (0.6 - overlap).clamp(min=0)
    return functional.softplus(1 - fit.logsumexp(1)).mean()
