"""From a suspect's features to the log-odds of an attack, by weights that were fitted on attacks and clean photos."""

from dataclasses import dataclass
from functools import cache

from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter

from patchcanary.core.files import ASSETS
from patchcanary.guard.evidence import Evidence, Features

SHIPPED_SCORING = ASSETS / "scoring.json"


class Linear(BaseModel, frozen=True):
    """A logistic regression's log-odds.

    >>> Linear(weights={"repair": 8.0}, bias=-5.0)({"repair": 0.75, "size": -1.0})
    1.0
    """

    weights: dict[str, FiniteFloat]
    bias: FiniteFloat

    def __call__(self, features: Features) -> float:
        return self.bias + sum(weight * features[name] for name, weight in self.weights.items())


class Scoring(BaseModel, frozen=True):
    """How one set of checks weighs evidence."""

    screens: dict[str, Linear] = Field(min_length=1)
    """One for each branch. After the first round, only a suspect that one of them puts above 0 gets the second."""
    branches: dict[str, Linear] = Field(min_length=1)
    """The highest counts. Each reads other features, so an attacker who silences one check still faces the rest."""

    def passes(self, evidence: Evidence) -> bool:
        """Whether the first round leaves enough doubt for a second."""
        return any(screen(evidence.screened) > 0 for screen in self.screens.values())

    def odds(self, evidence: Evidence) -> float:
        """The log-odds of an attack, before the threshold."""
        features = evidence.features() if self.passes(evidence) else evidence.screened
        settings = evidence.frame.settings.causes
        half_seen = max(features["own_score"] - settings.usual_confidence, 0.0)
        return max(branch(features) for branch in self.branches.values()) - settings.half_seen_cost * half_seen


@dataclass(frozen=True)
class Rule:
    """The checks in force, their scoring, and the threshold on its log-odds."""

    checks: tuple[str, ...]
    scoring: Scoring
    threshold: float = 0.0

    def signs(self, evidence: Evidence) -> tuple[str, ...]:
        """Those of the checks in force that saw something."""
        return tuple(check for check in evidence.signs() if check in self.checks)

    def is_in_doubt(self, evidence: Evidence) -> bool:
        """Whether the first round has neither cleared a suspect, nor found a sure attack with its wearer."""
        if not self.scoring.passes(evidence):
            return False
        settings, odds = evidence.frame.settings, self.odds(evidence)
        is_sure = odds is not None and odds > settings.causes.sure_odds
        return not (is_sure and evidence.is_found_again())

    def odds(self, evidence: Evidence) -> float | None:
        """The log-odds over the threshold, so above 0 for an alarm. None if no check saw anything."""
        return self.scoring.odds(evidence) - self.threshold if self.signs(evidence) else None


SCORINGS = TypeAdapter(dict[str, Scoring])
"""One for each set of checks, by their names joined with commas."""


@cache
def shipped_scorings() -> dict[str, Scoring]:
    """Those that `fit` puts in a guard, and that a detector with no guard gets."""
    return SCORINGS.validate_json(SHIPPED_SCORING.read_bytes())
