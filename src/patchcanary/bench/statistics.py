"""The benchmark's measures: rates with intervals, paired tests, ROC curves and average precision."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from scipy import special, stats

_RESAMPLES = 2000
_ENOUGH_TO_RESAMPLE = 10
"""With fewer photos than this, the resampled interval is far too narrow."""

Label = tuple[str, list[float], bool]
"""A labelled object's class, its box, and whether it is a crowd."""
Found = tuple[str, float, list[float]]
"""A detection's class, score and box."""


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
    """The rate in (photo, outcome) pairs. Its interval resamples photos, as trials on one are not independent.

    >>> rate = rate_by_photo([("the only photo", 1), ("the only photo", 0)])
    >>> rate.value, round(rate.low, 4), round(rate.high, 4)
    (0.5, 0.0125, 0.9875)
    """
    photos: dict[Hashable, list[float]] = {}
    for photo, outcome in outcomes:
        photos.setdefault(photo, []).append(outcome)
    if not photos:
        return None
    hits, tries = np.array([(sum(values), len(values)) for values in photos.values()], dtype=float).T
    picks = np.random.default_rng(0).integers(len(photos), size=(_RESAMPLES, len(photos)))
    low, high = np.percentile(hits[picks].sum(1) / tries[picks].sum(1), [2.5, 97.5])
    # Resampling gives no width when every photo agrees, so the exact binomial bound stands in.
    if np.ptp(hits / tries) < 1e-9:
        agreeing = 0.025 ** (1 / len(photos))
        low, high = agreeing * low, agreeing * high + (1 - agreeing)
    elif len(photos) < _ENOUGH_TO_RESAMPLE:
        # The exact binomial interval, as if each photo were one trial.
        wins = len(photos) * hits.sum() / tries.sum()
        losses = len(photos) - wins
        low, high = stats.beta.ppf(0.025, wins, losses + 1), stats.beta.ppf(0.975, wins + 1, losses)
    return Rate(float(hits.sum()), int(tries.sum()), float(low), float(high))


def rate_columns(**outcomes: Iterable[tuple[Hashable, float]]) -> dict[str, Any]:
    """For a row of results: each `rate_by_photo` under its name, and its count, total and interval under `counts`."""
    rates = {name: rate_by_photo(pairs) for name, pairs in outcomes.items()}
    values = {name: rate and rate.value for name, rate in rates.items()}
    return values | {"counts": {name: rate and asdict(rate) for name, rate in rates.items()}}


def paired_test(outcomes: Sequence[tuple[Hashable, float, float]]) -> dict[str, float] | None:
    """One defence's rate minus another's, with a 95% interval and a two-sided `p`, from (photo, one, other) outcomes.

    All trials of a photo change sides together. The permutation test is exact if the two differ on up to 13 photos,
    and else cannot give a `p` under 0.0002.

    >>> paired_test([(photo, 1, 0) for photo in range(6) for trial in range(10)])["p"]
    0.03125
    """
    if (rate := rate_by_photo((photo, (one - other + 1) / 2) for photo, one, other in outcomes)) is None:
        return None
    gains: dict[Hashable, float] = {}
    for photo, one, other in outcomes:
        gains[photo] = gains.get(photo, 0) + one - other
    # A photo on which they tie changes no sum.
    unequal, p = [gain for gain in gains.values() if abs(gain) > 1e-9], 1.0
    if len(unequal) > 1:
        p = float(
            stats.permutation_test([unequal], np.sum, permutation_type="samples", batch=500, random_state=0).pvalue
        )
    difference = {"difference": sum(unequal) / rate.total, "low": 2 * rate.low - 1, "high": 2 * rate.high - 1}
    return difference | {"p": p, "trials": rate.total, "photos": len(gains)}


def most_per_hour(incidents: int, seconds: float) -> float:
    """The upper 95% bound on incidents an hour, if they come independently of each other.

    >>> round(most_per_hour(0, seconds=3600), 1)
    3.0
    """
    return float(special.gammaincinv(incidents + 1, 0.95)) * 3600 / seconds


def auroc(clean: Sequence[float], attacked: Sequence[float]) -> float | None:
    """The chance that an attacked image scores higher than a clean one. A tie counts half.

    >>> auroc([0, 0, 0.6, 0], [0.9, 0])
    0.6875
    """
    if not clean or not attacked:
        return None
    return float(stats.mannwhitneyu(attacked, clean, method="asymptotic").statistic) / len(clean) / len(attacked)


def f1(recall: float, false_alarms: float) -> float:
    """The F1 score for equal numbers of attacked and clean images."""
    return 2 * recall / (1 + recall + false_alarms)


def roc(clean: Sequence[float], attacked: Sequence[float]) -> list[tuple[float, float]]:
    """False alarms and recall at each corner from (0, 0) to (1, 1). Joined by straight lines, its area is the AUROC.

    A score that clean and attacked images share makes a slope, which no threshold can stop on.

    >>> roc([0, 0, 0.6, 0], [0.9, 0])
    [(0.0, 0.0), (0.0, 0.5), (0.25, 0.5), (1.0, 1.0)]
    """
    if not clean or not attacked:
        return []
    thresholds = np.unique([*clean, *attacked, np.inf])[::-1]
    ordered = (np.sort(scores) for scores in (clean, attacked))
    points = np.stack([(len(scores) - np.searchsorted(scores, thresholds)) / len(scores) for scores in ordered])
    is_corner = [True, *(points[:, :-2] != points[:, 2:]).all(0), True]
    return [(alarms, recall) for alarms, recall in points.T[is_corner].tolist()]


def average_precision(images: Sequence[tuple[Sequence[Label], Sequence[Found]]]) -> tuple[float, float] | None:
    """AP50 and AP50:95 by COCO's rules, or None with nothing to find."""
    names = sorted({name for labels, _ in images for name, _, is_crowd in labels if not is_crowd})

    def entry(image: int, name: str, box: list[float], **more: float) -> dict[str, object]:
        width, height = box[2] - box[0], box[3] - box[1]
        place = {"bbox": [*box[:2], width, height], "area": width * height}
        return {"image_id": image, "category_id": names.index(name), **place, **more}

    wanted, got = list[dict[str, object]](), list[dict[str, object]]()
    for image, (labels, found) in enumerate(images):
        wanted += [entry(image, name, box, iscrowd=int(is_crowd)) for name, box, is_crowd in labels if name in names]
        got += [entry(image, name, box, score=score) for name, score, box in found if name in names]
    if not got:
        return (0.0, 0.0) if names else None
    truth = COCO(
        {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
            "annotations": [annotation | {"id": number} for number, annotation in enumerate(wanted, 1)],
        }
    )
    evaluation = COCOeval_faster(truth, truth.loadRes(got), "bbox", print_function=lambda *_: None)
    evaluation.run()
    return float(evaluation.stats[1]), float(evaluation.stats[0])
