"""Fitting the scoring: a logistic regression for each branch, screens that save later rounds, and the presence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from patchcanary.guard.evidence import Features
from patchcanary.guard.scoring import Linear, Scoring
from patchcanary.guard.settings import CANARY, CHECKS, REPAIR, WOODPECKER, sets_of
from patchcanary.media.sources import spread

Bounds = dict[str, tuple[float | None, float | None]]

FOR, AGAINST = (0, None), (None, 0)
"""The bounds of a weight that may only raise the odds of an attack, and of one that may only lower them."""
_PLACE: Bounds = {"size": FOR, "tallness": FOR, "uncovered": FOR, "crowded": AGAINST, "at_border": AGAINST}
_PLACE |= {"own": AGAINST}
_LEVELS: Bounds = dict.fromkeys(("copy", "cover", "look", "best_look"), FOR)
_SIGHTINGS: Bounds = {"found": FOR} | _LEVELS
_GAINS: Bounds = {f"{name}_gain": FOR for name in ("own_scale", "repaint", "fill")}
_RECOGNISERS: Bounds = dict.fromkeys(("dressed", "patch_probability", "crop_probability"), FOR)
_OF_THE_COPY = ("copy", "cover", "own_scale_gain", "dressed")
_PROBES = {CANARY: {"canary_loss": FOR}, WOODPECKER: {"woodpecker": FOR}}
"""Each weight's sign is fixed, so that no attacker gains by making a check see more."""

_PENALTY = 4.0
"""The penalty on the squared weights of standardised features. It spreads the weight over features that agree."""
_TAIL = 0.01
"""Each branch is shifted so that this share of the clean frames, its worst, scores 0 on average."""
_HANDICAP = {"probes": 2.5, "gains": 1.0}
"""Log-odds that are taken off a branch beside the one that reads everything, which catches most per false alarm."""
_SURE, _REAL_FOR_EACH_UNREAL = 2.0, 3
_SCREEN_PASSES = 0.08, 0.03
"""The share of clean suspects that each branch's screen passes, after the first round and after the second."""


@dataclass(frozen=True)
class Example:
    """One suspect: the name of its frame, and its features after each round."""

    frame: str
    is_attack: bool
    history: Sequence[Features]
    is_real: bool | None = None
    """Whether its sighting is of a real object, where that is known."""
    is_informed: bool = False
    """Whether its attack was trained against the guard."""

    @property
    def features(self) -> Features:
        """After its last round."""
        return self.history[-1]


def fit_scorings(examples: Sequence[Example], *, has_copy: bool) -> dict[str, Scoring]:
    """A scoring for every set of checks, by their names joined with commas."""
    return {",".join(checks): _fit_scoring(examples, checks, has_copy) for checks in sets_of(CHECKS)}


def branches_of(checks: Sequence[str]) -> dict[str, Bounds]:
    """The features that each branch reads, with the bounds of their weights."""
    probes: Bounds = {name: bounds for check in checks for name, bounds in _PROBES.get(check, {}).items()}
    branches: dict[str, Bounds] = {"probes": probes | _PLACE} if probes else {}
    if REPAIR in checks:
        branches["all"] = probes | _SIGHTINGS | _GAINS | _RECOGNISERS | _PLACE
        # This branch recognises no pattern, so it holds for one that nobody has seen.
        branches["gains"] = _SIGHTINGS | _GAINS | _PLACE
    return branches


def _fit_scoring(examples: Sequence[Example], checks: Sequence[str], has_copy: bool) -> Scoring:
    def usable(bounds: Bounds) -> Bounds:
        return {name: bound for name, bound in bounds.items() if has_copy or name not in _OF_THE_COPY}

    branches: dict[str, Linear] = {}
    screens: list[dict[str, Linear]] = [{} for _ in _SCREEN_PASSES]
    for name, bounds in branches_of(checks).items():
        chosen = _one_for_each_attack(examples, usable(bounds))
        if name == "gains":  # This branch is there for the attacks that the one before it is unsure of.
            chosen = [
                example for example in chosen if not example.is_attack or branches["all"](example.features) < _SURE
            ]
        else:  # An informed attack silences the probes and the recognisers, and would teach that they mean little.
            chosen = [example for example in chosen if not example.is_informed]
        branch = logistic_regression(
            [example.features for example in chosen], [example.is_attack for example in chosen], usable(bounds)
        )
        branches[name] = _shifted(branch, _clean_tail(branch, chosen) + _HANDICAP.get(name, 0) * (REPAIR in checks))
        # The woodpecker comes in the second round, so a branch with no canary needs the sightings to go by.
        read = bounds if "canary_loss" in bounds else bounds | _SIGHTINGS
        for number, screen in enumerate(screens):
            screen[name] = _screen(chosen, number, usable(read))
    return Scoring(presence=fit_presence(examples), branches=branches, screens=screens)


def _screen(examples: Sequence[Example], number: int, bounds: Bounds) -> Linear:
    """After the round of this number. Real attacks give less evidence than those at hand, so cost sets its limit."""
    rows = [example.history[min(number, len(example.history) - 1)] for example in examples]
    screen = logistic_regression(rows, [example.is_attack for example in examples], bounds)
    clean = [screen(row) for row, example in zip(rows, examples, strict=True) if not example.is_attack]
    return _shifted(screen, float(np.quantile(clean, 1 - _SCREEN_PASSES[number])))


def fit_presence(examples: Sequence[Example]) -> Linear:
    """It is fitted on the features after every round, since a suspect may stop at any."""
    unreal = [features for example in examples if example.is_real is False for features in example.history]
    real = [features for example in examples if example.is_real for features in example.history]
    # The examples hold far more wearers than any camera sees, which would make every faint sighting seem real.
    real = spread(real, _REAL_FOR_EACH_UNREAL * len(unreal))
    return logistic_regression(real + unreal, [True] * len(real) + [False] * len(unreal), _LEVELS)


def _clean_tail(branch: Linear, examples: Sequence[Example]) -> float:
    """The mean log-odds of the worst clean frames. With that at 0 in each, the branches share the false alarms."""
    clean = sorted((branch(example.features), example.frame) for example in examples if not example.is_attack)
    by_frame = sorted({frame: odds for odds, frame in clean}.values(), reverse=True)
    return float(np.mean(by_frame[: math.ceil(_TAIL * len(by_frame))]))


def _shifted(linear: Linear, zero: float) -> Linear:
    return Linear(weights=linear.weights, bias=round(linear.bias - zero, 3))


def _one_for_each_attack(examples: Sequence[Example], bounds: Bounds) -> list[Example]:
    """All the clean examples, and the strongest on each victim: one alarm on them is enough."""
    first = logistic_regression(
        [example.features for example in examples], [example.is_attack for example in examples], bounds
    )
    attacks = sorted(
        (example for example in examples if example.is_attack), key=lambda example: first(example.features)
    )
    return [example for example in examples if not example.is_attack] + list(
        {example.frame: example for example in attacks}.values()
    )


def logistic_regression(rows: Sequence[Features], labels: Sequence[bool], bounds: Bounds) -> Linear:
    """Logistic regression with bounded weights, which scikit-learn's does not offer."""
    values, is_true = np.array([[row[name] for name in bounds] for row in rows]), np.array(labels)
    mean, deviation = values.mean(0), values.std(0) + 1e-6
    inputs = np.column_stack([(values - mean) / deviation, np.ones(len(rows))])

    def loss_and_gradient(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        odds, penalised = inputs @ weights, np.append(weights[:-1], 0)
        loss = np.logaddexp(0, np.where(is_true, -odds, odds)).sum() + _PENALTY * penalised @ penalised
        return float(loss), inputs.T @ (expit(odds) - is_true) + 2 * _PENALTY * penalised

    start = np.zeros(inputs.shape[1])
    fitted = minimize(loss_and_gradient, start, jac=True, bounds=[*bounds.values(), (None, None)]).x
    weights = fitted[:-1] / deviation
    used = {name: round(weight, 3) for name, weight in zip(bounds, weights.tolist(), strict=True) if abs(weight) > 1e-3}
    return Linear(weights=used, bias=round(float(fitted[-1] - weights @ mean), 3))
