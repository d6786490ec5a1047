"""The threshold that holds a guard to its false-alarm rate."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.guard.scoring import Fitted, Rule
from patchcanary.media.sources import ASIDE_SHARE, MAX_PHOTOS

CONFIDENCE = 0.9
MAX_RATE = 0.25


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
        allowed = math.floor(allowed_alarms(self.photos, rate) * self.views)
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
    """The Clopper-Pearson bound on the rate. Each photo counts once, so `alarms` may be fractional."""
    return _solve(lambda rate: _belief_within(rate, alarms, photos) >= CONFIDENCE, 1) if alarms < photos else 1.0


def allowed_alarms(photos: int, rate: float) -> float:
    """The most alarms, as a fraction, whose `upper_bound` is within `rate`."""
    if photos < photos_needed(rate):
        return 0.0
    return _solve(lambda alarms: _belief_within(rate, alarms, photos) < CONFIDENCE, photos)


def _belief_within(rate: float, alarms: float, photos: int) -> float:
    """The chance of more alarms than these at this rate: the incomplete beta function, by its series.

    SciPy has it, but would be a quarter of the slim package.
    """
    a, b = alarms + 1, photos - alarms
    if rate > (a + 1) / (a + b + 2):  # The series is short only on one side of the mean.
        return 1 - _beta_series(1 - rate, b, a)
    return _beta_series(rate, a, b)


def _beta_series(x: float, a: float, b: float) -> float:
    log_scale = math.lgamma(a + b) - math.lgamma(a + 1) - math.lgamma(b) + a * math.log(x) + b * math.log1p(-x)
    steps = np.arange(20 * (a + b) + 50)
    return math.exp(log_scale) * (1 + float(np.cumprod(x * (a + b + steps) / (a + 1 + steps)).sum()))


def _solve(is_past: Callable[[float], bool], most: float) -> float:
    """The least value from 0 to `most` that `is_past`, by bisection."""
    steps = 2**32
    return most * bisect_left(range(steps), True, lo=1, key=lambda step: is_past(most * step / steps)) / steps


def photos_needed(rate: float) -> int:
    """The fewest clean photos that can support `rate`."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - rate))


def photos_to_give(rate: float) -> int:
    """How many photos `fit` needs to keep `photos_needed(rate)` aside, since it trains on the rest."""
    return math.ceil(photos_needed(rate) / ASIDE_SHARE)
