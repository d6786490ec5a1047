"""How surely the detector sees one object at one place."""

from patchcanary.core.detections import log_odds
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Array


def presence(boxes: Array, scores: Array, places: Array, *, overlap: float = 0.5, misfit_cost: float = 6) -> Array:
    """(..., N) log-odds that each of (..., N, 4) boxes, with its (..., N) score, is the object at the (..., 4) place.

    A box with an IoU under `overlap` is marked down in proportion, so this one number holds both the class term and the
    box term of the paper's Eq. 2, 3, 5 and 6.
    """
    shortfall = (overlap - geometry.iou(boxes, places[..., None, :])[..., 0]).clip(min=0)
    return log_odds(scores) - misfit_cost * shortfall
