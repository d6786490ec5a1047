"""One scale for the evidence of all checks, and one threshold on it."""

import math
from collections.abc import Collection

from pydantic import BaseModel, Field, FiniteFloat
from scipy import optimize, stats

from patchcanary.core.errors import PatchcanaryError
from patchcanary.guard.rule import Rule, Scale, scale_for
from patchcanary.media.photos import ASIDE_SHARE, MAX_PHOTOS

CONFIDENCE = 0.9
MAX_RATE = 0.25
_LOWEST_THRESHOLD = -4.0
"""Weaker evidence raises no alarm, however quiet the clean photos were."""


class Calibration(BaseModel, frozen=True):
    """The default is what a detector with no fitted guard gets: a threshold of 0."""

    scales: dict[str, Scale] = {}
    """For each set of checks. Stored, so that a later release's weights cannot upset this guard's thresholds."""
    false_alarms: float = Field(default=0.02, gt=0, le=MAX_RATE)
    photos: int = Field(default=0, ge=0)
    views: int = Field(default=0, ge=0)
    """How many times each clean photo was checked."""
    clean: dict[str, list[FiniteFloat]] = {}
    """For each set of checks, the highest log-odds of the clean views, in falling order."""

    def rule(self, checks: tuple[str, ...], rate: float | None = None) -> Rule:
        return Rule(checks, self.scales.get(",".join(checks)) or scale_for(checks), self.threshold(checks, rate))

    def threshold(self, checks: Collection[str], rate: float | None = None) -> float:
        """The lowest whose false-alarm rate is within `rate` at 90% confidence, or else above every clean view."""
        rate = self.false_alarms if rate is None else check_rate(rate)
        scores = self.clean.get(",".join(checks), [])
        allowed = math.floor(allowed_alarms(self.photos, rate) * self.views)
        if not scores:
            return 0.0
        return max(scores[allowed] + 1e-3 if allowed < len(scores) else -math.inf, _LOWEST_THRESHOLD)

    def require_support(self, rate: float) -> None:
        """A rate no stricter than the guard's own is as well founded as that."""
        if self.photos < photos_needed(rate) and (rate < self.false_alarms or not self.photos):
            photos = photos_to_give(rate)
            advice = f"on {photos} or more" + ", with --max-photos" * (photos > MAX_PHOTOS)
            raise PatchcanaryError(
                f"a false-alarm rate of {rate:g} needs {photos_needed(rate)} photos kept aside, and this guard had "
                f"{self.photos}: run `patchcanary fit` {advice}"
            )


def check_rate(rate: float) -> float:
    if not 0 < rate <= MAX_RATE:
        raise PatchcanaryError(f"the false-alarm rate must be above 0 and at most {MAX_RATE}: for 2%, give 0.02")
    return rate


def upper_bound(alarms: float, photos: int) -> float:
    """Clopper-Pearson. A photo counts once however often it was checked, so `alarms` may be fractional."""
    return float(stats.beta.ppf(CONFIDENCE, alarms + 1, photos - alarms)) if alarms < photos else 1.0


def allowed_alarms(photos: int, rate: float) -> float:
    if upper_bound(0, photos) >= rate:
        return 0.0
    return float(optimize.brentq(lambda alarms: upper_bound(alarms, photos) - rate, 0, photos))


def photos_needed(rate: float) -> int:
    """The fewest clean photos that can support `rate`."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - rate))


def photos_to_give(rate: float) -> int:
    """To `fit`, which trains on the rest."""
    return math.ceil(photos_needed(rate) / ASIDE_SHARE)
