"""The threshold that holds a guard to its false-alarm rate."""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.guard.scoring import Fitted, Rule
from patchcanary.media.sources import ASIDE_SHARE, MAX_PHOTOS

CONFIDENCE = 0.9
MAX_RATE = 0.25
_STEPS = 4000


class CleanScores(BaseModel, frozen=True):
    """What the clean photos scored, with the detector at one size and confidence."""

    size: int
    confidence: float
    highest: dict[str, list[FiniteFloat]]
    """For each set of checks, the highest log-odds of the clean views, in falling order."""


class Calibration(BaseModel, frozen=True):
    """The scoring, and what it gave on clean photos. With no photos, the threshold is 0."""

    fitted: Fitted
    false_alarms: float = Field(default=0.02, gt=0, le=MAX_RATE)
    photos: int = Field(default=0, ge=0)
    views: int = Field(default=0, ge=0)
    """How many times each clean photo was checked."""
    clean: list[CleanScores] = []
    is_estimate: bool = False
    """Whether the clean scores come from an earlier release's scoring."""
    lowest_threshold: FiniteFloat = -3.0
    """Weaker evidence raises no alarm, however quiet the clean photos were."""

    def rule(self, checks: tuple[str, ...], detector: Detector, rate: float | None = None) -> Rule:
        """How these checks decide for a detector, at this false-alarm rate or the guard's own."""
        rate = self.false_alarms if rate is None else check_rate(rate)
        name = ",".join(checks)
        thresholds = [self.threshold(scores.highest.get(name, []), rate) for scores in self._around(detector)]
        return Rule(checks, self.fitted.scorings[name], max(thresholds, default=0.0))

    def threshold(self, scores: Sequence[float], rate: float) -> float:
        """The lowest threshold within `rate` at 90% confidence. With too few photos, it is just over the top score."""
        counts = range(1, len(scores) + 1)
        allowed = bisect_right(counts, rate, key=lambda alarms: upper_bound(alarms / self.views, self.photos))
        return max(scores[allowed] + 1e-3 if allowed < len(scores) else -math.inf, self.lowest_threshold)

    def covers(self, detector: Detector) -> bool:
        """Whether the rate was set at the detector's size, and at its confidence or at one on each side of it."""
        confidences = [scores.confidence for scores in self.clean if scores.size == detector.size]
        is_between = bool(confidences) and min(confidences) <= round(detector.confidence, 6) <= max(confidences)
        return is_between and not self.is_estimate

    def _around(self, detector: Detector) -> list[CleanScores]:
        """The clean scores of the nearest size, at the nearest confidence on each side of the detector's."""
        size = min((scores.size for scores in self.clean), key=lambda size: abs(size - detector.size), default=0)
        rising = sorted((scores for scores in self.clean if scores.size == size), key=lambda scores: scores.confidence)
        below = [scores for scores in rising if scores.confidence <= round(detector.confidence, 6)]
        above = [scores for scores in rising if scores.confidence >= round(detector.confidence, 6)]
        return below[-1:] + above[:1]

    def require_support(self, rate: float) -> None:
        """Raise if there were too few photos for this rate. One no stricter than the guard's own always passes."""
        if self.photos < photos_needed(rate) and (rate < self.false_alarms or not self.photos):
            photos = photos_to_give(rate)
            advice = f"on {photos} or more" + ", with --max-photos" * (photos > MAX_PHOTOS)
            raise PatchcanaryError(
                f"a false-alarm rate of {rate:g} needs {photos_needed(rate)} photos kept aside, and this guard had "
                f"{self.photos}: run `patchcanary fit` {advice}"
            )


def check_rate(rate: float) -> float:
    """The rate, if it is one that a guard can be set for."""
    if not 0 < rate <= MAX_RATE:
        raise PatchcanaryError(f"the false-alarm rate must be above 0 and at most {MAX_RATE}: for 2%, give 0.02")
    return rate


def upper_bound(alarms: float, photos: int) -> float:
    """The Clopper-Pearson bound on the rate. Each photo counts once, so `alarms` may be fractional.

    It is a quantile of a beta distribution. SciPy has that, but would be a quarter of the slim package.
    """
    if alarms >= photos:
        return 1.0
    edges = np.linspace(0, min((2 * alarms + 30) / photos, 1), _STEPS + 1)
    rates = (edges[:-1] + edges[1:]) / 2
    log_density = alarms * np.log(rates) + (photos - alarms - 1) * np.log1p(-rates)
    belief = np.exp(log_density - log_density.max()).cumsum()
    return float(np.interp(CONFIDENCE * belief[-1], belief, edges[1:]))


def photos_needed(rate: float) -> int:
    """The fewest clean photos that can support `rate`."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - rate))


def photos_to_give(rate: float) -> int:
    """How many photos `fit` needs to keep `photos_needed(rate)` aside, since it trains on the rest."""
    return math.ceil(photos_needed(rate) / ASIDE_SHARE)
