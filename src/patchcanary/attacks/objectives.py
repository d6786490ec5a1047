"""What an attacker wants from the detector."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Predictions, log_odds
from patchcanary.core.detector import Detector

Objective = Callable[[Tensor, Tensor], Tensor]
"""From (B, 3, H, W) patched images and their (B, 4) victims to a loss."""

_ABSENT = -30.0


def hide(detector: Detector, class_ids: Sequence[int]) -> Objective:
    """Leave no box of these classes on the victim."""

    def loss(images: Tensor, victims: Tensor) -> Tensor:
        return _visibility(detector(images), victims, class_ids, detector.confidence)

    return loss


def misclassify(detector: Detector, class_ids: Sequence[int], wrong_class: int) -> Objective:
    """Hide the victim, and have the detector see `wrong_class` in its place."""

    def loss(images: Tensor, victims: Tensor) -> Tensor:
        predictions = detector(images)
        overlap = geometry.iou(predictions.boxes, victims[:, None])[..., 0]
        # A small box on the patch itself is the easy way out, so a box must also fit the victim.
        fit = log_odds(predictions.scores[..., wrong_class]) - 20 * (0.6 - overlap).clamp(min=0)
        disguise = functional.softplus(1 - fit.logsumexp(1)).mean()
        return _visibility(predictions, victims, class_ids, detector.confidence) + 0.5 * disguise

    return loss


def _visibility(predictions: Predictions, victims: Tensor, class_ids: Sequence[int], confidence: float) -> Tensor:
    """AdvPatch's highest score, in log-odds: the plain score is flat near 1, where training would stall."""
    boxes = predictions.boxes.detach()
    on_victim = (geometry.iou(boxes, victims[:, None]) > 0.2) | (geometry.ioa(boxes, victims[:, None]) > 0.8)
    odds = log_odds(predictions.scores[..., list(class_ids)]).where(on_victim, _ABSENT)
    highest = (3 * odds).flatten(1).logsumexp(1) / 3
    return functional.softplus(highest - torch.tensor(confidence).logit()).mean()
