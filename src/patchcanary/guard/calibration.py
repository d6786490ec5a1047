"""One scale for the evidence of all checks, and one threshold on it."""

import math
from collections.abc import Collection, Iterable

from pydantic import BaseModel, Field, FiniteFloat, model_validator
from scipy import optimize, stats

from patchcanary.core.errors import PatchcanaryError
from patchcanary.guard.evidence import CANARY, PAIR, REPAIR, WOODPECKER, Evidence, pairs

CONFIDENCE = 0.9
MAX_RATE = 0.25
# Evidence that is not positive is held at or under this, so it raises no alarm however quiet the clean photos were.
_LOWEST_THRESHOLD = -5.0
_CLEAR_REPAIR, _STEEPNESS = 2.0, 4.0


class Scale(BaseModel, frozen=True):
    """From one check's cues to log-odds of an attack."""

    weights: tuple[FiniteFloat, ...]
    bias: FiniteFloat

    def __call__(self, cues: Iterable[float]) -> float:
        return self.bias + sum(weight * cue for weight, cue in zip(self.weights, cues, strict=True))


# Rounded from YOLOv8n's. Repair's bias also holds the threshold, for a detector with no fitted guard.
DEFAULT_SCALES = {
    CANARY: Scale(weights=(1.0,), bias=-4.0),
    WOODPECKER: Scale(weights=(7.0,), bias=-3.0),
    PAIR: Scale(weights=(1.0, 5.0), bias=-5.0),
    REPAIR: Scale(weights=(9.0, 4.0), bias=-4.5),
}


class Calibration(BaseModel, frozen=True):
    """The default is what a detector with no fitted guard gets: fixed scales and a threshold of 0."""

    scales: dict[str, Scale] = DEFAULT_SCALES
    pairing: bool = True
    false_alarms: float = Field(default=0.02, gt=0, le=MAX_RATE)
    photos: int = Field(default=0, ge=0)
    views: int = Field(default=0, ge=0)
    """How many times each clean photo was checked."""
    clean: dict[str, list[FiniteFloat]] = {}
    """For each set of checks, the highest log-odds of the clean views, in falling order."""

    @model_validator(mode="after")
    def _has_every_scale(self) -> "Calibration":
        for check in DEFAULT_SCALES:
            if check not in self.scales or len(self.scales[check].weights) != len(DEFAULT_SCALES[check].weights):
                raise ValueError(f"the scale of {check} is incomplete")
        return self

    def weigh(self, evidence: Iterable[Evidence], checks: Collection[str]) -> list[tuple[float, Evidence]]:
        """The evidence of these checks with its log-odds, strongest first.

        A canary dies beside many things and a woodpecker brings out real but faint objects, yet both on one suspect
        is rare. So where both ran, the woodpecker is weighed together with the canary and never alone.
        """
        counted = [it for it in evidence if it.counts_for(checks)]
        odds = {id(it): self._alone(it) for it in counted}
        for canary, woodpecker in pairs(counted) if self.pairing else ():
            odds[id(woodpecker)] = self.scales[PAIR](canary.cues + woodpecker.cues)
            odds[id(canary)] = max(odds[id(canary)], odds[id(woodpecker)])
        odds = {id(it): odds[id(it)] if it.is_positive else min(odds[id(it)], _LOWEST_THRESHOLD) for it in counted}
        return sorted(((odds[id(it)], it) for it in counted), key=lambda weighed: -weighed[0])

    def _alone(self, evidence: Evidence) -> float:
        odds = self.scales[evidence.check](evidence.cues)
        # A clear repair climbs steeply, so that noisy canaries cannot push the shared threshold out of its reach.
        return odds + _STEEPNESS * max(odds - _CLEAR_REPAIR, 0) if evidence.check == REPAIR else odds

    def threshold(self, checks: Collection[str], rate: float | None = None) -> float:
        """The lowest whose false-alarm rate is within `rate` at 90% confidence, or else above every clean view."""
        rate = self.false_alarms if rate is None else check_rate(rate)
        scores = self.clean.get(",".join(checks), [])
        allowed = math.floor(allowed_alarms(self.photos, rate) * self.views)
        if not scores:
            return 0.0
        return max(scores[allowed] + 1e-3 if allowed < len(scores) else -math.inf, _LOWEST_THRESHOLD)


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
