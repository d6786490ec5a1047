"""From one detector's records to the tables of `results.json`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import fsum
from statistics import fmean, median
from typing import Any

from patchcanary.bench.photos.experiment import CENTRED, CLEAN, SMALL
from patchcanary.bench.photos.records import Evasion, Record
from patchcanary.bench.report.tables import Row
from patchcanary.bench.statistics import auroc, average_precision, f1, paired_test, rate_columns, roc

Attacks = Mapping[str, Sequence[str]]
"""The patches that each attack's row pools."""
Tries = list[tuple[str, Evasion]]
"""One defence-aware attack's result on each photo."""

_BUDGETS = (10, 25, 50, 100, 250, 1000)
_LOW_FALSE_ALARMS = 0.02
_SIZE_STEPS = {"height": (0, 0.18, 0.3, 0.45, 0.65, 1), "area": (0, 0.01, 0.02, 0.04, 0.08, 0.16, 1)}
_COMPARED_FIELDS = {"recall": "caught", "image_recall": "alarm", "restored": "restored", "false_alarms": "alarm"}


class _Judged:
    """One defence's judgements in these records. Records that it did not judge are left out."""

    def __init__(self, records: Iterable[Record], defence: str) -> None:
        self.draws = [(record, record.judgements[defence]) for record in records if defence in record.judgements]

    def values(self, field: str) -> list[Any]:
        """A field of `Judgement` in every draw where it is known."""
        return [value for _, draws in self.draws for draw in draws if (value := getattr(draw, field)) is not None]

    def means(self, *fields: str) -> Row:
        return {field: fmean(values) if (values := self.values(field)) else None for field in fields}

    def outcomes(self, field: str) -> list[tuple[str, float]]:
        """For each image: its photo, and the share of its draws in which the field is true or above 0."""
        return [(record.photo, fmean(bool(getattr(draw, field)) for draw in draws)) for record, draws in self.draws]

    def wrong_boxes(self, kind: str) -> Iterator[tuple[str, bool]]:
        """For each `restored` or `missed` box of an image's first draw: its photo, and whether it is on nobody."""
        for record, (first, *_) in self.draws:
            wrong = first.invented if kind == "restored" else first.missed_unlabelled
            total = getattr(first, f"{kind}_boxes") - getattr(first, f"{kind}_in_crowds")
            yield from ((record.photo, number < wrong) for number in range(total) if wrong is not None)

    def precision(self) -> Row:
        images = [(record.truth, draws[0].found) for record, draws in self.draws if record.truth is not None]
        return dict(zip(("ap50", "ap"), average_precision(images) or (None, None), strict=True))


def tables_of(records: Sequence[Record], attacks: Attacks, defences: Sequence[str], steps: int) -> dict[str, list[Row]]:
    """One detector's tables. `steps` is the budget of a defence-aware attack."""
    table = _Tabulator(records, attacks, defences)
    return {
        "rows": [*table.attack_rows(), *table.class_rows()],
        "comparisons": list(table.comparisons()),
        "sizes": list(table.sizes()),
        "harmless": list(table.harmless()),
        "confidence": list(table.confidences()),
        "aware": [row for defence in defences for row in _aware_rows(records, defence, steps)],
        "certified": list(table.certificates()),
    }


@dataclass(frozen=True)
class _Tabulator:
    records: Sequence[Record]
    attacks: Attacks
    defences: Sequence[str]

    def attack_rows(self) -> Iterator[Row]:
        """For each placement, a row that pools the renderings; and for centred patches, one for each rendering too."""
        for attack, placement, tried in self._groups():
            clean = self._select([CLEAN], placement) or self._select([CLEAN], CENTRED)
            names = {"attack": attack, "placement": placement, "part_of": self._pool_of(attack)}
            judging = [name for name in self.defences if placement == CENTRED or _Judged(tried, name).draws]
            for defence in judging or self.defences:
                yield names | _row(defence, tried, clean, has_curves=placement == CENTRED) | {"pooled": True}
            renderings = dict.fromkeys(record.rendering for record in tried if placement == CENTRED)
            for rendering, defence in product(renderings if len(renderings) > 1 else (), self.defences):
                own = ([record for record in group if record.rendering == rendering] for group in (tried, clean))
                yield names | _row(defence, *own) | {"pooled": False}

    def class_rows(self) -> Iterator[Row]:
        labels = sorted({record.victim for record in self.records if record.victim})
        for label, attack, defence in product(labels if len(labels) > 1 else (), self.attacks, self.defences):
            groups = self._select(self.attacks[attack], CENTRED), self._select([CLEAN], CENTRED)
            tried, clean = ([record for record in group if record.victim == label] for group in groups)
            if tried:
                names = {"attack": f"{attack} on {label}", "placement": CENTRED}
                yield names | _row(defence, tried, clean) | {"pooled": False}

    def comparisons(self) -> Iterator[Row]:
        """The first defence against each other one. If either alarms with no box, both are scored by image."""
        first, *others = self.defences
        groups = [group for group in self._groups() if not self._pool_of(group[0])]
        groups.append(("", CENTRED, self._select([CLEAN], CENTRED)))
        for other, (attack, placement, tried) in product(others, groups):
            by_image = any(any(_Judged(self.records, name).values("has_no_box")) for name in (first, other))
            both = [record for record in tried if {first, other} <= record.judgements.keys()]
            for measure in ("image_recall" if by_image else "recall", "restored") if attack else ("false_alarms",):
                ours, theirs = (_Judged(both, name).outcomes(_COMPARED_FIELDS[measure]) for name in (first, other))
                pairs = [(photo, one, two) for (photo, one), (_, two) in zip(ours, theirs, strict=True)]
                if test := paired_test(pairs):
                    names = {"attack": attack or None, "placement": placement, "measure": measure}
                    yield names | {"defence": first, "against": other} | test

    def sizes(self) -> Iterator[Row]:
        """Centred patches by the victim's height, with the small victims; and by the patch's area, with its sweep."""
        for attack, (by, steps) in product(self.attacks, _SIZE_STEPS.items()):
            placements = CENTRED, SMALL if by == "height" else "area "
            tried = [
                record
                for record in self.records
                if record.kind in self.attacks[attack] and record.placement.startswith(placements)
            ]
            for defence, (least, most) in product(() if self._pool_of(attack) else self.defences, pairwise(steps)):
                own = [record for record in tried if least < (getattr(record, by) or 0) <= most]
                if recall := _Judged(own, defence).outcomes("caught"):
                    names = {"attack": attack, "defence": defence, "by": by, "least": least, "most": most}
                    yield names | rate_columns(attack_success=_ended_as("hidden", own), recall=recall)

    def harmless(self) -> Iterator[Row]:
        patches = {name for names in self.attacks.values() for name in names}
        groups = dict.fromkeys((record.kind, record.placement) for record in self.records if record.kind not in patches)
        for defence, (kind, placement) in product(self.defences, groups):
            if (judged := _Judged(self._select([kind], placement), defence)).draws:
                rates = rate_columns(
                    false_alarms=judged.outcomes("alarm"),
                    gained_a_box=judged.outcomes("restored_boxes"),
                    missed_nobody=judged.wrong_boxes("missed"),
                )
                names = {"defence": defence, "images": kind, "placement": placement}
                yield names | rates | judged.means("missed_boxes", "passes", "ms") | judged.precision()

    def confidences(self) -> Iterator[Row]:
        for attack, placement, tried in self._groups():
            if measured := [record.confidences for record in tried if record.confidences]:
                means = {name: fmean(values[name] for values in measured) for name in measured[0]}
                yield {"attack": attack, "placement": placement, "victims": len(measured), "mean_confidence": means}

    def certificates(self) -> Iterator[Row]:
        for defence in self.defences:
            by_zone: dict[str, list[tuple[str, bool]]] = {}
            for record in self.records:
                for zone, is_certified in record.certified.get(defence, {}).items():
                    by_zone.setdefault(zone, []).append((record.photo, is_certified))
            if by_zone:
                yield {"defence": defence} | rate_columns(**by_zone)

    def _groups(self) -> Iterator[tuple[str, str, list[Record]]]:
        """Each attack in each placement that it was tried in, with those records."""
        placements = dict.fromkeys([CENTRED, *(record.placement for record in self.records)])
        for attack, placement in product(self.attacks, placements):
            if tried := self._select(self.attacks[attack], placement):
                yield attack, placement, tried

    def _select(self, kinds: Sequence[str], placement: str) -> list[Record]:
        return [record for record in self.records if record.kind in kinds and record.placement == placement]

    def _pool_of(self, attack: str) -> str | None:
        """The folder that this patch is a part of, if any."""
        return next((name for name, patches in self.attacks.items() if name != attack and attack in patches), None)


def _ended_as(outcome: str, records: Sequence[Record]) -> list[tuple[str, bool]]:
    return [(record.photo, record.outcome == outcome) for record in records]


def _row(defence: str, tried: Sequence[Record], untouched: Sequence[Record], *, has_curves: bool = False) -> Row:
    attacked, clean = _Judged(tried, defence), _Judged(untouched, defence)
    rates = rate_columns(
        attack_success=_ended_as("hidden", tried),
        occluded=_ended_as("occluded", tried),
        recall=attacked.outcomes("caught"),
        image_recall=attacked.outcomes("alarm"),
        false_alarms=clean.outcomes("alarm"),
        **{field: attacked.outcomes(field) for field in ("restored", "given_back", "invented")},
        **{f"{kind}_nobody": attacked.wrong_boxes(kind) for kind in ("restored", "missed")},
    )
    # These points count only alarms on the wearer, and no threshold alarms on a score of 0.
    scores, image_scores = ((clean.values(field), attacked.values(field)) for field in ("score", "image_score"))
    points = roc(*scores)[: -1 if 0 in scores[0] + scores[1] else None]
    renderings = list(dict.fromkeys(record.rendering for record in tried))
    row = {
        "rendering": {1: renderings[0], 2: "both"}.get(len(renderings), "all"),
        "defence": defence,
        **rates,
        "recall_by": "image" if any(attacked.values("has_no_box") + clean.values("has_no_box")) else "box",
        "auroc": auroc(*image_scores),
        "f1": f1(rates["recall"], rates["false_alarms"]) if attacked.draws and clean.draws else None,
        "best_f1": max((f1(recall, alarms) for alarms, recall in points), default=None),
        "recall_at_2": max((recall for alarms, recall in points if alarms <= _LOW_FALSE_ALARMS), default=None),
        **attacked.means("confidence", "mask_iou", "passes", "ms"),
    }
    if has_curves:
        row |= attacked.precision() | {"roc": [[round(x, 4), round(y, 4)] for x, y in roc(*image_scores)]}
    return row


def _aware_rows(records: Sequence[Record], defence: str, steps: int) -> Iterator[Row]:
    """The strongest attack and start at each budget. An attack stops once it passes, so one run serves all budgets."""
    tried = [(record.photo, record.evasions[defence]) for record in records if defence in record.evasions]
    # Where an attack did not apply to a victim, the attacker made the first that did.
    runs = {
        (attack, start): [
            (photo, max(own, key=lambda made: (made.start == start, made.attack == attack))) for photo, own in tried
        ]
        for attack, start in dict.fromkeys((made.attack, made.start) for _, own in tried for made in own)
    }
    for budget in (*(smaller for smaller in _BUDGETS if smaller < steps), steps) if runs else ():
        strengths = {run: _strength(tries, budget) for run, tries in runs.items()}
        best = max(strengths, key=strengths.__getitem__)
        tries, is_whole = runs[best], budget == steps
        bypass = [(photo, (made.steps <= budget) * made.passed / made.draws) for photo, made in tries]
        yield {
            **{"defence": defence, "attack": best[0], "steps": budget, "starts": len({start for _, start in runs})},
            "median_steps": median(min(made.steps, budget) for _, made in tries),
            "median_queries": median(made.queries for _, made in tries) if is_whole else None,
            **rate_columns(
                hidden=((photo, made.hidden) for photo, made in tries if is_whole),
                bypass=bypass,
                # The budget stopped the attack while it had more to gain.
                out_of_steps=((photo, made.steps + (made.passed < made.draws) > budget) for photo, made in tries),
                no_box=((photo, (made.steps <= budget) * made.passed_unseen / made.draws) for photo, made in tries),
                every_draw=((photo, share == 1) for photo, share in bypass),
            ),
            "bypass_by_attack": {name: max(strengths[run][0] for run in runs if run[0] == name) for name, _ in runs},
        }


def _strength(tries: Tries, budget: int) -> tuple[float, float, int, int]:
    """The bypass rate. Ties go to the attack that leaves fewer boxes, then hides more, then takes fewer steps."""
    in_time = [made for _, made in tries if made.steps <= budget]
    bypass = fsum(made.passed / made.draws for made in in_time) / len(tries)
    unseen = fsum(made.passed_unseen / made.draws for made in in_time)
    return bypass, unseen, sum(made.hidden for _, made in tries), -sum(made.steps for _, made in tries)
