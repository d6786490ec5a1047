"""From records to the tables of results.json."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import product
from statistics import fmean, median
from typing import Any

from patchcanary.bench.cases import CENTRED, CLEAN, HARMLESS
from patchcanary.bench.records import Evasion, Judgement, Record
from patchcanary.evaluation.measures import Rate, f1, rate_by_photo, roc
from patchcanary.evaluation.precision import average_precision

BOTH = "both"
Row = dict[str, Any]
Attacks = Mapping[str, Sequence[str]]
"""The patches that each attack's row pools."""

_BUDGETS = (50, 250, 1000)
_OF_ATTACKS: dict[str, Callable[[Judgement], float]] = {
    "recall": lambda it: it.caught,
    "restored": lambda it: it.restored,
    "invented": lambda it: it.invented > 0,
}


def tables_of(records: Sequence[Record], attacks: Attacks, defences: Sequence[str], steps: int) -> dict[str, list[Row]]:
    return {
        "rows": [*_attack_rows(records, attacks, defences), *_class_rows(records, attacks, defences)],
        "harmless": list(_harmless_rows(records, defences)),
        "confidence": list(_confidence_rows(records, attacks)),
        "aware": list(_aware_rows(records, defences, steps)),
        "certified": list(_certified_rows(records, defences)),
    }


def _attack_rows(records: Sequence[Record], attacks: Attacks, defences: Sequence[str]) -> Iterator[Row]:
    renderings = list(dict.fromkeys(it.rendering for it in records))
    settings = [(placement, BOTH) for placement in dict.fromkeys([CENTRED, *(it.placement for it in records)])]
    settings[1:1] = [(CENTRED, rendering) for rendering in renderings if len(renderings) > 1]
    for attack, patches in attacks.items():
        for placement, rendering in settings:
            tried, clean = _select(records, patches, rendering, placement), _select(records, [CLEAN], rendering)
            succeeded = any(record.judgements for record in tried)
            for defence in defences if tried else ():
                if succeeded and placement != CENTRED and not _judged(tried, defence):
                    continue
                names = {"attack": attack, "rendering": rendering, "placement": placement, "defence": defence}
                yield names | _measures(tried, clean, defence, in_full=(placement, rendering) == (CENTRED, BOTH))


def _class_rows(records: Sequence[Record], attacks: Attacks, defences: Sequence[str]) -> Iterator[Row]:
    labels = sorted({it.victim for it in records if it.victim})
    for label, (attack, patches), defence in product(labels if len(labels) > 1 else (), attacks.items(), defences):
        own = [it for it in records if it.victim == label]
        if tried := _select(own, patches):
            names = {"attack": f"{attack} on {label}", "rendering": BOTH, "placement": CENTRED, "defence": defence}
            yield names | _measures(tried, _select(own, [CLEAN]), defence, in_full=False)


def _measures(tried: Sequence[Record], clean: Sequence[Record], defence: str, *, in_full: bool) -> Row:
    rates = {name: _rate(tried, defence, measure) for name, measure in _OF_ATTACKS.items()}
    rates["false_alarms"] = _rate(clean, defence, lambda it: it.alarm)
    for name, outcome in (("attack_success", "hidden"), ("occluded", "occluded")):
        rates[name] = rate_by_photo((record.photo, record.outcome == outcome) for record in tried)
    recall, alarms, attacked = rates["recall"], rates["false_alarms"], _judged(tried, defence)
    curve = roc([it.score for it in _judged(clean, defence)], [it.score for it in attacked])
    row: Row = {
        "f1": f1(recall.value, alarms.value) if recall and alarms else None,
        "best_f1": max((f1(hits, misses) for misses, hits in curve), default=None),
        "recall_at_2": max((hits for misses, hits in curve if misses <= 0.02), default=None),
        "confidence": _mean(it.confidence for it in attacked),
        "mask_iou": _mean(it.mask_iou for it in attacked),
        "passes": _mean(it.passes for it in attacked),
        "ms": _mean(it.ms for it in attacked),
    }
    if in_full:
        row |= _precision(tried, defence) | {"roc": [[round(x, 4), round(y, 4)] for x, y in curve]}
    return rate_columns(rates) | row


def _harmless_rows(records: Sequence[Record], defences: Sequence[str]) -> Iterator[Row]:
    for defence in defences:
        for kind in HARMLESS:
            if judged := _judged(chosen := _select(records, [kind]), defence):
                rates = {
                    "false_alarms": _rate(chosen, defence, lambda it: it.alarm),
                    "gained_a_box": _rate(chosen, defence, _OF_ATTACKS["invented"]),
                }
                costs = {"passes": _mean(it.passes for it in judged), "ms": _mean(it.ms for it in judged)}
                yield {"defence": defence, "images": kind} | costs | _precision(chosen, defence) | rate_columns(rates)


def _confidence_rows(records: Sequence[Record], attacks: Attacks) -> Iterator[Row]:
    for attack, patches in attacks.items():
        for placement in dict.fromkeys(it.placement for it in records):
            if measured := [it.confidences for it in _select(records, patches, BOTH, placement) if it.confidences]:
                means = {name: fmean(values[name] for values in measured) for name in measured[0]}
                yield {"attack": attack, "placement": placement, "victims": len(measured), "mean_confidence": means}


def _aware_rows(records: Sequence[Record], defences: Sequence[str], steps: int) -> Iterator[Row]:
    """For the strongest start. An attack stops once it seems to pass, so one run tells of smaller budgets too."""
    for defence in defences:
        tried = [record for record in records if defence in record.evasions]
        starts = list(zip(*([(record.photo, it) for it in record.evasions[defence]] for record in tried), strict=True))
        for budget in (*(it for it in _BUDGETS if it < steps), steps) if tried else ():
            rows = (_aware_row(tries, budget, is_whole=budget == steps) for tries in starts)
            yield {"defence": defence, "steps": budget, "starts": len(starts)} | max(rows, key=lambda it: it["bypass"])


def _aware_row(tries: Sequence[tuple[str, Evasion]], budget: int, *, is_whole: bool) -> Row:
    shares = [(photo, (it.steps <= budget) * it.passed / it.draws) for photo, it in tries]
    rates = {
        "hidden": rate_by_photo((photo, it.hidden) for photo, it in tries if is_whole),
        "bypass": rate_by_photo(shares),
        "every_draw": rate_by_photo((photo, share == 1) for photo, share in shares),
    }
    return {"median_steps": median(min(it.steps, budget) for _, it in tries)} | rate_columns(rates)


def _certified_rows(records: Sequence[Record], defences: Sequence[str]) -> Iterator[Row]:
    for defence in defences:
        if tried := [(record.photo, record.certified[defence]) for record in records if defence in record.certified]:
            names = dict.fromkeys(zone for _, it in tried for zone in it)
            zones = {zone: rate_by_photo((photo, it[zone]) for photo, it in tried if zone in it) for zone in names}
            yield {"defence": defence} | rate_columns(zones)


def _select(
    records: Sequence[Record], kinds: Sequence[str], rendering: str = BOTH, placement: str = CENTRED
) -> list[Record]:
    return [
        it for it in records if it.kind in kinds and it.placement == placement and rendering in (BOTH, it.rendering)
    ]


def _judged(records: Sequence[Record], defence: str) -> list[Judgement]:
    return [it for record in records for it in record.judgements.get(defence, ())]


def _rate(records: Sequence[Record], defence: str, measure: Callable[[Judgement], float]) -> Rate | None:
    judged = [(record.photo, record.judgements[defence]) for record in records if defence in record.judgements]
    return rate_by_photo((photo, fmean(map(measure, draws))) for photo, draws in judged)


def _precision(records: Sequence[Record], defence: str) -> Row:
    images = [
        (it.truth, it.judgements[defence][0].found)
        for it in records
        if it.truth is not None and defence in it.judgements
    ]
    return dict(zip(("ap50", "ap"), average_precision(images) or (None, None), strict=True))


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def rate_columns(rates: Mapping[str, Rate | None]) -> Row:
    return {
        **{name: rate and rate.value for name, rate in rates.items()},
        "counts": {name: rate and asdict(rate) for name, rate in rates.items()},
    }
