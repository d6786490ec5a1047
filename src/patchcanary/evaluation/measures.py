"""Rates with honest intervals."""

import itertools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_RESAMPLES = 2000


@dataclass(frozen=True)
class Rate:
    """`count` of `total`, with a 95% interval. A count is fractional when it is a mean over draws."""

    count: float
    total: int
    low: float
    high: float

    @property
    def value(self) -> float:
        return self.count / self.total


def rate_by_photo(outcomes: Iterable[tuple[Hashable, float]]) -> Rate | None:
    """From (photo, outcome) pairs. The interval resamples photos, since trials on one photo are not independent."""
    photos: dict[Hashable, list[float]] = {}
    for photo, outcome in outcomes:
        photos.setdefault(photo, []).append(outcome)
    if not photos:
        return None
    hits, tries = np.array([(sum(values), len(values)) for values in photos.values()], dtype=float).T
    picks = np.random.default_rng(0).integers(len(photos), size=(_RESAMPLES, len(photos)))
    low, high = np.percentile(hits[picks].sum(1) / tries[picks].sum(1), [2.5, 97.5])
    # Resampling gives no width when every photo agrees, so the exact binomial bound stands in.
    unanimous = 0.025 ** (1 / len(photos))
    low, high = (unanimous if hits.sum() == tries.sum() else low), (1 - unanimous if not hits.any() else high)
    return Rate(float(hits.sum()), int(tries.sum()), float(low), float(high))


def f1(recall: float, false_alarms: float) -> float:
    """For equal numbers of attacked and clean images."""
    return 2 * recall / (1 + recall + false_alarms)


def best_recall(clean: NDArray[np.float64], attacked: NDArray[np.float64], false_alarms: float) -> float:
    """The highest recall that any thresholds, one for each column of scores, reach within this false-alarm rate.

    The thresholds are picked on the very data that is scored, so this is an upper bound.
    """
    allowed = math.floor(false_alarms * len(clean) + 1e-9)
    options = [np.unique(np.sort(column)[::-1][: allowed + 1]) for column in clean.T]
    return max(
        float((attacked > thresholds).any(1).mean())
        for thresholds in itertools.product(*options)
        if (clean > thresholds).any(1).sum() <= allowed
    )
