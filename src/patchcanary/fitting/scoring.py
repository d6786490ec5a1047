"""Fitting the scoring: a logistic regression for each branch, and a screen that saves it the second round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from patchcanary.guard.checks import CANARY, CHECKS, REPAIR, WOODPECKER, sets_of
from patchcanary.guard.evidence import Features
from patchcanary.guard.scoring import Linear, Scoring

_FOR, _AGAINST = (0, None), (None, 0)
_PLACE = {
    "own_score": _AGAINST,
    "size": _FOR,
    "tallness": _FOR,
    "uncovered": _FOR,
    "crowded": _AGAINST,
    "at_border": _AGAINST,
}
_LOOKS = dict.fromkeys(("best_look", "mean_look", "head", "repair", "repair_gain", "look_gain"), _FOR)
_SEGMENTER = dict.fromkeys(("patch_probability", "crop_probability"), _FOR)
_PROBES = {CANARY: {"canary_loss": _FOR}, WOODPECKER: {"woodpecker": _FOR}}
"""Each weight's sign is fixed, so that no attacker gains by making a check see more."""

_PENALTY = 1.0
"""On the squared weights of standardised features. It spreads the weight over features that agree."""
_TAIL = 0.01
"""Each branch is shifted so that this share of the clean photos, its worst, scores 0 on average."""
_HANDICAP = {"probes": 1.0, "probes_and_looks": 1.0, "looks": 1.5}
"""In log-odds. The branch that reads everything catches most for each false alarm, so it gets most of them."""
_SCREEN_KEEPS, _SCREEN_PASSES = 0.985, 0.03
"""A screen passes this share of the attacks that its branch catches, and at least that share of clean suspects."""

Bounds = dict[str, tuple[float | None, float | None]]


@dataclass(frozen=True)
class Example:
    """One suspect: its photo's number, and its features after each round."""

    photo: int
    is_attack: bool
    screened: Features
    features: Features


def fit_scorings(examples: Sequence[Example]) -> dict[str, Scoring]:
    """A scoring for every set of checks, by their names joined with commas."""
    return {",".join(checks): _fit_scoring(examples, checks) for checks in sets_of(CHECKS)}


def branches_of(checks: Sequence[str]) -> dict[str, Bounds]:
    """The features that each branch reads, with the bounds of their weights."""
    probes: Bounds = {name: bounds for check in checks for name, bounds in _PROBES.get(check, {}).items()}
    branches: dict[str, Bounds] = {"probes": {**probes, **_PLACE}} if probes else {}
    if REPAIR in checks:
        branches["looks"] = {**_LOOKS, **_PLACE}
        if probes:
            branches["probes_and_looks"] = {**probes, **_LOOKS, **_PLACE}
        branches["all"] = {**probes, **_LOOKS, **_SEGMENTER, **_PLACE}
    return branches


def _fit_scoring(examples: Sequence[Example], checks: Sequence[str]) -> Scoring:
    screens, branches = {}, {}
    for name, bounds in branches_of(checks).items():
        chosen = _one_for_each_attack(examples, bounds)
        is_attack = np.array([it.is_attack for it in chosen])
        branch = _regression([it.features for it in chosen], is_attack, bounds)
        branch = branches[name] = _shifted(branch, _clean_tail(branch, chosen) + _HANDICAP.get(name, 0))
        screen = _regression([it.screened for it in chosen], is_attack, bounds)
        caught = [screen(it.screened) for it in chosen if it.is_attack and branch(it.features) > 0]
        clean = [screen(it.screened) for it in chosen if not it.is_attack]
        # Real attacks give less evidence than those at hand, so the screen is as open as its cost allows.
        least = min(np.quantile(caught or clean, 1 - _SCREEN_KEEPS), np.quantile(clean, 1 - _SCREEN_PASSES))
        screens[name] = _shifted(screen, float(least))
    return Scoring(screens=screens, branches=branches)


def _clean_tail(branch: Linear, examples: Sequence[Example]) -> float:
    """The mean log-odds of the worst clean photos. With that at 0 in each, the branches share the false alarms."""
    clean = sorted((branch(it.features), it.photo) for it in examples if not it.is_attack)
    by_photo = sorted({photo: odds for odds, photo in clean}.values(), reverse=True)
    return float(np.mean(by_photo[: math.ceil(_TAIL * len(by_photo))]))


def _shifted(linear: Linear, zero: float) -> Linear:
    return Linear(weights=linear.weights, bias=round(linear.bias - zero, 3))


def _one_for_each_attack(examples: Sequence[Example], bounds: Bounds) -> list[Example]:
    """All the clean examples, and the strongest on each victim: one alarm on them is enough."""
    first = _regression([it.features for it in examples], np.array([it.is_attack for it in examples]), bounds)
    attacks = sorted((it for it in examples if it.is_attack), key=lambda it: first(it.features))
    return [it for it in examples if not it.is_attack] + list({it.photo: it for it in attacks}.values())


def _regression(rows: Sequence[Features], is_attack: NDArray[np.bool_], bounds: Bounds) -> Linear:
    """Logistic regression with bounded weights, which scikit-learn's does not offer."""
    values = np.array([[row[name] for name in bounds] for row in rows])
    mean, spread = values.mean(0), values.std(0) + 1e-6
    inputs = np.column_stack([(values - mean) / spread, np.ones(len(rows))])

    def loss_and_gradient(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        odds, penalised = inputs @ weights, np.append(weights[:-1], 0)
        loss = np.logaddexp(0, np.where(is_attack, -odds, odds)).sum() + _PENALTY * penalised @ penalised
        return float(loss), inputs.T @ (expit(odds) - is_attack) + 2 * _PENALTY * penalised

    start = np.zeros(inputs.shape[1])
    fitted = minimize(loss_and_gradient, start, jac=True, bounds=[*bounds.values(), (None, None)]).x
    weights = fitted[:-1] / spread
    used = {name: round(weight, 3) for name, weight in zip(bounds, weights.tolist(), strict=True) if abs(weight) > 1e-3}
    return Linear(weights=used, bias=round(float(fitted[-1] - weights @ mean), 3))
