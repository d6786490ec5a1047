"""How surely the detector sees one object at one place."""

import torch
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Predictions, log_odds

_FIT = 0.5
_COST_OF_MISFIT = 6


def presence(predictions: Predictions, places: Tensor, class_ids: Tensor, *, softness: float = 0) -> Tensor:
    """(B,) log-odds of each image's class at its (B, 4) place.

    A box with IoU under 0.5 is marked down in proportion, so this one number holds both the class term and the box
    term of the paper's Eq. 2, 3, 5 and 6. `softness` spreads the gradient over the runners-up.
    """
    scores = predictions.scores[torch.arange(len(places)), :, class_ids]
    overlap = geometry.iou(predictions.boxes, places[:, None])[..., 0]
    odds = log_odds(scores) - _COST_OF_MISFIT * (_FIT - overlap).clamp(min=0)
    return (odds / softness).logsumexp(1) * softness if softness else odds.amax(1)
