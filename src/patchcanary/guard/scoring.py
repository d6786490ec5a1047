"""Weighing a suspect's evidence into the log-odds of an attack, and into the probability that something is there."""

from dataclasses import dataclass
from functools import cache

from pydantic import BaseModel, Field, FiniteFloat

from patchcanary.core.detections import probability
from patchcanary.core.files import ASSETS
from patchcanary.guard.evidence import ROUNDS, Evidence, Features
from patchcanary.guard.experiments import LOOK

SHIPPED_SCORING = ASSETS / "scoring.json"


class Linear(BaseModel, frozen=True):
    """A logistic regression's log-odds.

    >>> Linear(weights={"fill_gain": 2.0}, bias=-5.0)({"fill_gain": 3.0, "size": -1.0})
    1.0
    """

    weights: dict[str, FiniteFloat]
    bias: FiniteFloat

    def __call__(self, features: Features) -> float:
        return self.bias + sum(weight * features[name] for name, weight in self.weights.items())


class Scoring(BaseModel, frozen=True):
    """How one set of checks weighs evidence."""

    presence: Linear
    """Is something there? The log-odds that a sighting is a real object."""
    branches: dict[str, Linear] = Field(min_length=1)
    """Was it an attack? The highest counts. Each reads other features, so silencing one check leaves the rest."""
    screens: list[dict[str, Linear]] = Field(min_length=ROUNDS - 1, max_length=ROUNDS - 1)
    """The screens after each round but the last. A suspect gets the next round only if one puts it above 0."""

    def is_still_suspect(self, history: list[Features]) -> bool:
        """Whether every round so far has left enough doubt for another."""
        return self._stopped_at(history) is None

    def odds(self, history: list[Features]) -> float:
        """The log-odds of an attack, before the threshold, from a suspect's features after each of its rounds."""
        features = self._stopped_at(history) or history[-1]
        return max(branch(features) for branch in self.branches.values())

    def _stopped_at(self, history: list[Features]) -> Features | None:
        """The features that no screen passed. Later rounds may have been run for another set of checks."""
        for features, screens in zip(history, self.screens, strict=False):
            if all(screen(features) <= 0 for screen in screens.values()):
                return features
        return None


class SequentialTest(BaseModel, frozen=True):
    """How a camera adds a track's examinations up: a sum of log-likelihood ratios that never falls under 0 (CUSUM)."""

    ratios: list[Linear] = Field(min_length=1)
    """One examination's log-likelihood ratio is the highest of these. They read the guard's `odds` and features, and
    what the camera knows of the track."""
    limits: tuple[FiniteFloat, FiniteFloat]
    """The range of that ratio. The upper limit lies under the threshold, so one frame is never enough."""
    detection: FiniteFloat = -0.4
    """The log-likelihood ratio of a frame in which the detector reports the object."""
    threshold: FiniteFloat = Field(gt=0)
    guard_threshold: FiniteFloat = 0.0
    """The guard's threshold when this test was fitted. A camera uses no lower one, which would make the test bolder."""

    def ratio(self, features: Features) -> float:
        """The log-likelihood ratio of one examination, within its limits."""
        return min(max(*(ratio(features) for ratio in self.ratios), self.limits[0]), self.limits[1])

    def step(self, total: float, features: Features | None) -> float:
        """The sum after one more examination, or with no features after a detection. It stops at the threshold.

        >>> test = SequentialTest(ratios=[Linear(weights={"odds": 1}, bias=0)], limits=(-2, 3), threshold=5)
        >>> test.step(1.0, {"odds": 9.0}), test.step(1.0, {"odds": -9.0})
        (4.0, 0.0)
        """
        ratio = self.detection if features is None else self.ratio(features)
        return min(max(total + ratio, 0.0), self.threshold)


class Fitted(BaseModel, frozen=True):
    """All that is fitted for a guard: a scoring for each set of checks, by their names joined with commas."""

    scorings: dict[str, Scoring]
    sequential_test: SequentialTest


class ShippedScoring(BaseModel, frozen=True):
    """What `fit` puts in a guard, and what a detector with no guard file gets."""

    with_copy: Fitted
    without_copy: Fitted


@cache
def shipped_scoring(*, has_copy: bool) -> Fitted:
    """The weights for a guard that has a hardened copy, or for one that has none."""
    shipped = ShippedScoring.model_validate_json(SHIPPED_SCORING.read_bytes())
    return shipped.with_copy if has_copy else shipped.without_copy


@dataclass(frozen=True)
class Rule:
    """The checks in force, their scoring, and the threshold on its log-odds."""

    checks: tuple[str, ...]
    scoring: Scoring
    threshold: float = 0.0

    def signs(self, evidence: Evidence) -> tuple[str, ...]:
        """Those of the checks in force that saw something."""
        return tuple(check for check in evidence.signs() if check in self.checks)

    def presence(self, evidence: Evidence) -> float:
        """The probability that the experiments have found a real object, which the detector did not report."""
        return probability(self.scoring.presence(evidence.history[-1])) if len(evidence.sighting) else 0.0

    def odds(self, evidence: Evidence) -> float:
        """The log-odds over the threshold, so above 0 for an alarm if some check saw a sign."""
        return self.scoring.odds(evidence.history) - self.threshold

    def is_in_doubt(self, evidence: Evidence) -> bool:
        """Whether the rounds so far have neither cleared a suspect, nor found a sure attack with its wearer."""
        settings = evidence.frame.settings
        if not self.scoring.is_still_suspect(evidence.history):
            return False
        # The copy's outlines are rough, so the detector itself must have had a second look.
        is_sure = self.odds(evidence) > settings.causes.sure_odds and self.signs(evidence) and evidence.values(LOOK)
        return not (is_sure and self.presence(evidence) > settings.looks.missed_presence)
