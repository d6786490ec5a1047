"""The hardened copy: the detector with its weights changed, so that it finds an object whatever that wears."""

from dataclasses import dataclass

from patchcanary.core.detections import log_odds
from patchcanary.detectors.base import Detector
from patchcanary.detectors.weight_change import WeightChange
from patchcanary.ops.boxes import Array

_DRESSED_OFFSET = 7
"""A spare class starts with log-odds far under 0, so its new meaning is quicker to learn around those."""


@dataclass(frozen=True)
class Hardening:
    """What a guard file holds of the copy: the change to the weights, and the class whose score has a new meaning."""

    change: WeightChange
    dressed_class: int | None
    """In the copy, this spare class says whether a row's object is dressed in an attack. None if no class is spare."""

    def applied_to(self, detector: Detector) -> "HardenedCopy | None":
        """The copy of this detector, or None if its weights cannot be changed, as in an 8-bit export."""
        changed = detector.with_change(self.change)
        return None if changed is None else HardenedCopy(changed, self)


@dataclass(frozen=True)
class HardenedCopy:
    """The changed detector. Only its boxes, its protected classes and its `dressed_class` mean anything."""

    detector: Detector
    hardening: Hardening


def dressed_odds(scores: Array) -> Array:
    """From the copy's scores for its `dressed_class` to the log-odds that each row's object wears an attack."""
    return log_odds(scores) + _DRESSED_OFFSET
