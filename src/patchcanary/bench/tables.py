"""From records to the rows of results.json."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchcanary.bench.cases import CENTRED, CLEAN, OFF_CENTRE, OTHER, PICTURE, SMALL
from patchcanary.bench.contenders import OUTSIDE
from patchcanary.bench.records import Judgement, Record
from patchcanary.evaluation.measures import Rate, best_recall, f1, rate_by_photo
from patchcanary.evaluation.protocol import CARD
from patchcanary.guard.evidence import CANARY, WOODPECKER

BOTH = "both"
Row = dict[str, Any]
Attacks = Mapping[str, Sequence[str]]
"""The patches that each attack's row pools."""

_OF_ATTACKS: dict[str, Callable[[Judgement], float]] = {
    "recall": lambda it: it.caught,
    "restored": lambda it: it.restored,
    "recovered": lambda it: it.recovered,
    "invented": lambda it: it.invented > 0,
}


def attack_rows(records: Sequence[Record], attacks: Attacks, defences: Sequence[str], detector: str) -> Iterator[Row]:
    settings = [(CENTRED, rendering) for rendering in (BOTH, "sharp", "print-like")] + [
        (OFF_CENTRE, BOTH),
        (SMALL, BOTH),
    ]
    for attack, patches in attacks.items():
        for placement, rendering in settings:
            tried, clean = _select(records, patches, rendering, placement), _select(records, [CLEAN], rendering)
            for defence in defences if tried else ():
                rates = {name: _rate(tried, defence, measure) for name, measure in _OF_ATTACKS.items()}
                rates["false_alarms"] = _rate(clean, defence, lambda it: it.alarm)
                for name, outcome in (("attack_success", "hidden"), ("occluded", "occluded")):
                    rates[name] = rate_by_photo((record.photo, record.outcome == outcome) for record in tried)
                recall, alarms = rates["recall"], rates["false_alarms"]
                yield {
                    **{"detector": detector, "attack": attack, "rendering": rendering, "placement": placement},
                    **{"defence": defence, "f1": f1(recall.value, alarms.value) if recall and alarms else None},
                    **_columns(rates),
                }


def harmless_rows(records: Sequence[Record], defences: Sequence[str]) -> Iterator[Row]:
    for defence in defences:
        for kind in (CLEAN, OTHER, CARD, PICTURE):
            chosen = _select(records, [kind])
            alarms, gained = (
                _rate(chosen, defence, lambda it: it.alarm),
                _rate(chosen, defence, _OF_ATTACKS["invented"]),
            )
            yield {"defence": defence, "images": kind, **_columns({"false_alarms": alarms, "gained_a_box": gained})}


def confidence_rows(records: Sequence[Record], attacks: Attacks) -> Iterator[Row]:
    for attack, patches in attacks.items():
        if measured := [record.confidences for record in _select(records, patches) if record.confidences]:
            means = {name: fmean(values[name] for values in measured) for name in measured[0]}
            yield {"attack": attack, "victims": len(measured), "mean_confidence": means}


def outside_rows(records: Sequence[Record], attacks: Attacks, defences: Sequence[str]) -> Iterator[Row]:
    """The outside probes with thresholds tuned on this very data, at each other defence's false-alarm rate."""
    clean = _select(records, [CLEAN])
    for attack, patches in attacks.items():
        attacked = _select(records, patches)
        for defence in defences:
            alarms, recall = _rate(clean, defence, lambda it: it.alarm), _rate(attacked, defence, lambda it: it.caught)
            if alarms and recall and defence != OUTSIDE:
                # Rounded up to a whole image, in the outsider's favour.
                rate = math.ceil(alarms.count) / alarms.total
                theirs = best_recall(_outside_cues(clean), _outside_cues(attacked), rate)
                row = {"attack": attack, "defence": defence, "false_alarms": alarms.value, "recall": recall.value}
                yield row | {"outside_recall": theirs}


def _outside_cues(records: Sequence[Record]) -> NDArray[np.float64]:
    judged = (record.judgements[OUTSIDE][0] for record in records if OUTSIDE in record.judgements)
    return np.array([[it.cues.get(check, -np.inf) for check in (CANARY, WOODPECKER)] for it in judged])


def _select(
    records: Sequence[Record], kinds: Sequence[str], rendering: str = BOTH, placement: str = CENTRED
) -> list[Record]:
    return [
        it for it in records if it.kind in kinds and it.placement == placement and rendering in (BOTH, it.rendering)
    ]


def _rate(records: Sequence[Record], defence: str, measure: Callable[[Judgement], float]) -> Rate | None:
    judged = [(record.photo, record.judgements[defence]) for record in records if defence in record.judgements]
    return rate_by_photo((photo, fmean(map(measure, draws))) for photo, draws in judged)


def _columns(rates: Mapping[str, Rate | None]) -> Row:
    return {
        **{name: rate and rate.value for name, rate in rates.items()},
        "counts": {name: rate and asdict(rate) for name, rate in rates.items()},
    }
