"""Rates with honest intervals."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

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


def roc(clean: Sequence[float], attacked: Sequence[float]) -> list[tuple[float, float]]:
    """False alarms and recall at every threshold that is a corner of the curve. A score of 0 never alarms."""
    if not clean or not attacked:
        return []
    thresholds = np.unique([0.0, *clean])[::-1, None]
    alarms, recalls = ((np.array(scores) > thresholds).mean(1).tolist() for scores in (clean, attacked))
    return [
        point
        for index, point in enumerate(zip(alarms, recalls, strict=True))
        if not index or point[1] > recalls[index - 1]
    ]
