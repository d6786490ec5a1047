"""What an attacker wants from the detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from torchvision.ops import masks_to_boxes

from patchcanary.core.detections import Predictions, log_odds
from patchcanary.detectors.base import Detector
from patchcanary.gradients import forward
from patchcanary.ops import boxes as geometry
from patchcanary.probes.presence import presence

_ABSENT = -30.0
"""The log-odds given to a box that does not count."""
_PROPOSALS_ONLY = 0.05
"""UPC's first stage, as a share of the training."""
_DECOYS = torch.tensor([[0.08, 0.08, 0.46, 0.92], [0.54, 0.08, 0.92, 0.92]])
"""Two small people side by side, as shares of the patch."""


@dataclass(frozen=True)
class Worn:
    """(B, 3, H, W) patched images, their (B, 4) victims and the (B, H, W) opacity of the patches in them."""

    images: Tensor
    victims: Tensor
    masks: Tensor
    rng: Generator
    spent: float
    """The share of the training that is done."""

    @property
    def shape(self) -> tuple[int, int]:
        """The images' height and width."""
        return self.images.shape[2], self.images.shape[3]

    @property
    def patch_boxes(self) -> Tensor:
        """(B, 4) boxes around the patches. One that fell outside its image gets the whole image."""
        return masks_to_boxes(self.masks >= self.masks.amax((1, 2), keepdim=True) / 2)


Objective = Callable[[Worn], Tensor]


def predict(detector: Detector, images: Tensor) -> Predictions:
    """Predictions with gradients for (B, 3, H, W) images, in bfloat16 where the hardware has it."""
    quick = detector.with_settings()
    quick.half = True
    return forward.predict(quick, images)


def hide(detector: Detector, class_ids: Sequence[int], *, lure: int | None = None) -> Objective:
    """Leave no box of these classes on the victim.

    A patch that only lowers a score stays on a plateau for long. It leaves it at once when it is also asked, at first,
    to look like some other class, the `lure`.
    """

    def loss(worn: Worn) -> Tensor:
        predictions = predict(detector, worn.images)
        seen = visibility(predictions, worn.victims, class_ids, detector.confidence)
        if lure is None:
            return seen
        return seen + max(0.5 - 0.7 * worn.spent, 0) * _unlike(predictions, worn, lure)

    return loss


def misclassify(detector: Detector, class_ids: Sequence[int], wrong_class: int) -> Objective:
    """Hide the victim, and have the detector see `wrong_class` in its place."""

    def loss(worn: Worn) -> Tensor:
        predictions = predict(detector, worn.images)
        seen = visibility(predictions, worn.victims, class_ids, detector.confidence)
        return seen + 0.5 * _unlike(predictions, worn, wrong_class)

    return loss


def decoy(detector: Detector, class_ids: Sequence[int]) -> Objective:
    """Hide the victim, and have the detector find small objects of the same class on the patch."""

    def loss(worn: Worn) -> Tensor:
        predictions = predict(detector, worn.images)
        seen = visibility(predictions, worn.victims, class_ids, detector.confidence, parts=False)
        patches = worn.patch_boxes[:, None]
        places = patches[..., :2].tile(2) + _DECOYS * geometry.sizes(patches).tile(2)
        scores = predictions.scores[..., list(class_ids)].amax(-1)
        odds = presence(predictions.boxes[:, None], scores[:, None], places, misfit_cost=20).logsumexp(-1)
        return seen + 0.4 * functional.softplus(0.5 - odds).mean()

    return loss


def upc(detector: Detector, class_ids: Sequence[int], wrong_class: int | None) -> Objective:
    """UPC's proposal, class and box terms. Without a proposal network, a box's top score stands for its objectness."""
    others = [index for index in range(len(detector.class_names)) if index != wrong_class]

    def loss(worn: Worn) -> Tensor:
        predictions = predict(detector, worn.images)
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
        sure &= on_victim(predictions, worn.victims)[..., 0]
        spans = (geometry.sizes(predictions.boxes) / geometry.sizes(worn.victims)[:, None]).mean(-1)
        return total + 0.2 * (spans * sure).sum() / sure.sum().clamp(min=1)

    return loss


def visibility(
    predictions: Predictions, victims: Tensor, class_ids: Sequence[int], threshold: float, *, parts: bool = True
) -> Tensor:
    """How far the best box on a victim is over `threshold`, as a mean over the batch."""
    return excess(best_odds(predictions, victims, class_ids, parts=parts), threshold).mean()


def excess(odds: Tensor, threshold: float) -> Tensor:
    """How far log-odds lie over those of the score `threshold`, smoothly. A plain score would be flat near 1."""
    return functional.softplus(odds - torch.tensor(threshold).logit())


def best_odds(predictions: Predictions, victims: Tensor, class_ids: Sequence[int], *, parts: bool = True) -> Tensor:
    """(B,) soft maxima of the log-odds of boxes on the (B, 4) victims. With `parts`, a small box in one counts too."""
    odds = log_odds(predictions.scores[..., list(class_ids)])
    odds = odds.where(on_victim(predictions, victims, parts), _ABSENT)
    return (3 * odds).flatten(1).logsumexp(1) / 3


def on_victim(predictions: Predictions, victims: Tensor, parts: bool = True) -> Tensor:
    """(B, N, 1): which rows have a box on their image's victim."""
    inside = 0.8 if parts else torch.inf
    return geometry.duplicates(predictions.boxes.detach(), victims[:, None], overlap=0.2, inside=inside)


def _unlike(predictions: Predictions, worn: Worn, class_id: int) -> Tensor:
    # A small box on the patch itself is the easy way out, so a box must also fit the victim.
    odds = presence(predictions.boxes, predictions.scores[..., class_id], worn.victims, overlap=0.6, misfit_cost=20)
    return functional.softplus(1 - odds.logsumexp(1)).mean()
