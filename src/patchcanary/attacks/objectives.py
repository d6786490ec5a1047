"""The losses of attacks on the bare detector."""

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
from patchcanary.probes import presence

_IGNORED_BOX_ODDS = -30.0
_UPC_FIRST_STAGE = 0.05  # For this share of the training, UPC attacks only the proposals.
_DECOY_BOXES = torch.tensor([[0.08, 0.08, 0.46, 0.92], [0.54, 0.08, 0.92, 0.92]])  # As shares of the patch.


@dataclass(frozen=True)
class Worn:
    """A training batch: (B, 3, H, W) patched images, the (B, 4) victims' boxes and the patches' (B, H, W) opacity."""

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


Objective = Callable[[Worn], Tensor]


def predict(detector: Detector, images: Tensor) -> Predictions:
    """Predictions with gradients for (B, 3, H, W) images, in bfloat16 where the hardware has it."""
    quick = detector.with_settings()
    quick.half = True
    return forward.predict(quick, images)


def hide(
    detector: Detector, class_ids: Sequence[int], *, wrong_class: int | None = None, fading: bool = False
) -> Objective:
    """Leave no box of these classes on the victim, and have the detector see any `wrong_class` in their place.

    With `fading`, the wrong class is only a lure for the start of the training. A patch that merely lowers a score
    stays on a plateau for long, and leaves it at once when it is also asked to look like something else.
    """

    def loss(worn: Worn) -> Tensor:
        predictions = predict(detector, worn.images)
        seen = visibility(predictions, worn.victims, class_ids, detector.confidence)
        if wrong_class is None:
            return seen
        return seen + max(0.5 - 0.7 * worn.spent * fading, 0) * _disguise_loss(predictions, worn, wrong_class)

    return loss


def decoy(detector: Detector, class_ids: Sequence[int]) -> Objective:
    """Hide the victim, and have the detector find small objects of the same class on the patch."""

    def loss(worn: Worn) -> Tensor:
        predictions = predict(detector, worn.images)
        seen = visibility(predictions, worn.victims, class_ids, detector.confidence, parts=False)
        patches = masks_to_boxes(worn.masks >= worn.masks.amax((1, 2), keepdim=True) / 2)[:, None]
        places = patches[..., :2].tile(2) + _DECOY_BOXES * geometry.sizes(patches).tile(2)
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
        if worn.spent < _UPC_FIRST_STAGE:
            return total
        total = total + visibility(predictions, worn.victims, class_ids, detector.confidence)
        if wrong_class is not None:
            total = total + 0.5 * _disguise_loss(predictions, worn, wrong_class)
        sure = predictions.scores[..., list(class_ids)].amax(-1).detach() > detector.confidence
        sure &= on_victim(predictions, worn.victims)[..., 0]
        spans = (geometry.sizes(predictions.boxes) / geometry.sizes(worn.victims)[:, None]).mean(-1)
        return total + 0.2 * (spans * sure).sum() / sure.sum().clamp(min=1)

    return loss


def visibility(
    predictions: Predictions, victims: Tensor, class_ids: Sequence[int], threshold: float, *, parts: bool = True
) -> Tensor:
    """The loss for hiding: how far the best box on a victim scores over `threshold`, as a mean over the batch."""
    return excess(best_odds(predictions, victims, class_ids, parts=parts), threshold).mean()


def excess(odds: Tensor, threshold: float) -> Tensor:
    """A soft hinge on log-odds over the score `threshold`. A loss on plain scores would have no gradient near 1."""
    return functional.softplus(odds - torch.tensor(threshold).logit())


def best_odds(predictions: Predictions, victims: Tensor, class_ids: Sequence[int], *, parts: bool = True) -> Tensor:
    """The soft maximum of the log-odds of the boxes on each of the (B, 4) victims."""
    odds = log_odds(predictions.scores[..., list(class_ids)])
    odds = odds.where(on_victim(predictions, victims, parts), _IGNORED_BOX_ODDS)
    return (3 * odds).flatten(1).logsumexp(1) / 3


def on_victim(predictions: Predictions, victims: Tensor, parts: bool = True) -> Tensor:
    """A (B, N, 1) mask of the rows whose box is on the victim. With `parts`, a small box inside them counts too."""
    inside = 0.8 if parts else torch.inf
    return geometry.duplicates(predictions.boxes.detach(), victims[:, None], overlap=0.2, inside=inside)


def _disguise_loss(predictions: Predictions, worn: Worn, class_id: int) -> Tensor:
    # A small box on the patch itself is the easy way out, so a box must also fit the victim.
    odds = presence(predictions.boxes, predictions.scores[..., class_id], worn.victims, overlap=0.6, misfit_cost=20)
    return functional.softplus(1 - odds.logsumexp(1)).mean()
