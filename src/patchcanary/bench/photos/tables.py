"""From records to the tables of `results.json`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise, product
from math import fsum
from statistics import fmean, median

from patchcanary.bench.material import CLEAN
from patchcanary.bench.photos.conditions import CENTRED, SMALL
from patchcanary.bench.photos.records import Evasion, Judgement, Record
from patchcanary.bench.precision import average_precision
from patchcanary.bench.results import Row, rate_columns
from patchcanary.bench.statistics import Rate, auroc, f1, paired_test, rate_by_photo, roc

Attacks = Mapping[str, Sequence[str]]
"""The patches that each attack's row pools."""
Tries = list[tuple[str, Evasion]]
"""One defence-aware attack's result on each photo."""

_BUDGETS = (10, 25, 50, 100, 250, 1000)
_LOW_FALSE_ALARMS = 0.02
_SIZE_STEPS = {"height": (0, 0.18, 0.3, 0.45, 0.65, 1), "area": (0, 0.01, 0.02, 0.04, 0.08, 0.16, 1)}


def tables_of(records: Sequence[Record], attacks: Attacks, defences: Sequence[str], steps: int) -> dict[str, list[Row]]:
    """One detector's tables. `steps` is the budget of a defence-aware attack."""
    return {
        "rows": [*_attack_rows(records, attacks, defences), *_class_rows(records, attacks, defences)],
        "comparisons": list(_comparison_rows(records, attacks, defences)),
        "sizes": list(_size_rows(records, attacks, defences)),
        "harmless": list(_harmless_rows(records, attacks, defences)),
        "confidence": list(_confidence_rows(records, attacks)),
        "aware": list(_aware_rows(records, defences, steps)),
        "certified": list(_certified_rows(records, defences)),
    }


def _attack_rows(records: Sequence[Record], attacks: Attacks, defences: Sequence[str]) -> Iterator[Row]:
    """For each placement, a row that pools the renderings; and for centred patches, one for each rendering too."""
    for (attack, patches), placement in product(attacks.items(), _placements(records)):
        tried = _select(records, patches, placement)
        clean = _select(records, [CLEAN], placement) or _select(records, [CLEAN])
        renderings, pool = _renderings(tried), {"part_of": _pool_of(attack, attacks)}
        judging = [it for it in defences if placement == CENTRED or _judged(tried, it)] or defences
        for defence in judging if tried else ():
            row = _row(attack, placement, defence, tried, clean) | pool
            yield row | (_curves(tried, clean, defence) if placement == CENTRED else {})
        for rendering, defence in product(renderings if placement == CENTRED and len(renderings) > 1 else (), defences):
            own, own_clean = ([it for it in group if it.rendering == rendering] for group in (tried, clean))
            yield _row(attack, placement, defence, own, own_clean) | pool | {"pooled": False}


def _class_rows(records: Sequence[Record], attacks: Attacks, defences: Sequence[str]) -> Iterator[Row]:
    labels = sorted({it.victim for it in records if it.victim})
    for label, (attack, patches), defence in product(labels if len(labels) > 1 else (), attacks.items(), defences):
        own = [it for it in records if it.victim == label]
        if tried := _select(own, patches):
            yield _row(f"{attack} on {label}", CENTRED, defence, tried, _select(own, [CLEAN])) | {"pooled": False}


def _row(attack: str, placement: str, defence: str, tried: Sequence[Record], clean: Sequence[Record]) -> Row:
    rates = {
        "attack_success": rate_by_photo((record.photo, record.outcome == "hidden") for record in tried),
        "occluded": rate_by_photo((record.photo, record.outcome == "occluded") for record in tried),
        "recall": _rate(tried, defence, lambda it: it.caught),
        "image_recall": _rate(tried, defence, lambda it: it.alarm),
        "false_alarms": _rate(clean, defence, lambda it: it.alarm),
        "restored": _rate(tried, defence, lambda it: it.restored),
        "given_back": _rate(tried, defence, lambda it: it.given_back),
        "invented": _rate(tried, defence, lambda it: it.invented > 0),
        "restored_nobody": _share_of_boxes(
            tried, defence, lambda it: (it.invented, it.restored_boxes - it.restored_in_crowds)
        ),
        "missed_nobody": _missed_nobody(tried, defence),
    }
    recall, alarms, attacked = rates["recall"], rates["false_alarms"], _judged(tried, defence)
    curve, renderings = _operating_points(tried, clean, defence), _renderings(tried)
    rendering = {1: renderings[0], 2: "both"}.get(len(renderings), "all")
    return {
        **{"attack": attack, "rendering": rendering, "placement": placement, "defence": defence, "pooled": True},
        **rate_columns(rates),
        "recall_by": "image" if _lacks_boxes([*tried, *clean], defence) else "box",
        "auroc": auroc(_image_scores(clean, defence), _image_scores(tried, defence)),
        "f1": f1(recall.value, alarms.value) if recall and alarms else None,
        "best_f1": max((f1(hits, false) for false, hits in curve), default=None),
        "recall_at_2": max((hits for false, hits in curve if false <= _LOW_FALSE_ALARMS), default=None),
        "confidence": _mean(it.confidence for it in attacked),
        "mask_iou": _mean(it.mask_iou for it in attacked),
        **_costs(attacked),
    }


def _curves(tried: Sequence[Record], clean: Sequence[Record], defence: str) -> Row:
    curve = roc(_image_scores(clean, defence), _image_scores(tried, defence))
    points = [[round(false, 4), round(hits, 4)] for false, hits in curve]
    return _precision(tried, defence) | {"roc": points}


def _comparison_rows(records: Sequence[Record], attacks: Attacks, defences: Sequence[str]) -> Iterator[Row]:
    """The first defence against each other one. Where one gives no box, both are held to any alarm."""
    first, *others = defences
    for other in others:
        by_image = _lacks_boxes(records, first) or _lacks_boxes(records, other)
        for (attack, patches), placement in product(_whole_attacks(attacks).items(), _placements(records)):
            tried = _select(records, patches, placement)
            for measure in ("image_recall" if by_image else "recall", "restored"):
                yield from _compared(tried, first, other, measure, {"attack": attack, "placement": placement})
        yield from _compared(
            _select(records, [CLEAN]), first, other, "false_alarms", {"attack": None, "placement": CENTRED}
        )


def _compared(records: Sequence[Record], first: str, other: str, measure: str, names: Row) -> Iterator[Row]:
    """On the images that both judged."""
    field = {"recall": "caught", "restored": "restored"}.get(measure, "alarm")

    def outcome(record: Record, defence: str) -> float:
        return fmean(getattr(it, field) for it in record.judgements[defence])

    both = (it for it in records if {first, other} <= it.judgements.keys())
    if test := paired_test([(it.photo, outcome(it, first), outcome(it, other)) for it in both]):
        yield names | {"measure": measure, "defence": first, "against": other} | asdict(test)


def _size_rows(records: Sequence[Record], attacks: Attacks, defences: Sequence[str]) -> Iterator[Row]:
    """Centred patches by the victim's height, with the small victims; and by the patch's area, with its sweep."""
    sweep = [it for it in _placements(records) if it.startswith("area ")]
    for (attack, patches), (by, steps) in product(_whole_attacks(attacks).items(), _SIZE_STEPS.items()):
        placements = CENTRED, *([SMALL] if by == "height" else sweep)
        tried = [it for placement in placements for it in _select(records, patches, placement)]
        for defence, (least, most) in product(defences, pairwise(steps)):
            own = [it for it in tried if least < (getattr(it, by) or 0) <= most]
            if recall := _rate(own, defence, lambda it: it.caught):
                success = rate_by_photo((it.photo, it.outcome == "hidden") for it in own)
                names = {"attack": attack, "defence": defence, "by": by, "least": least, "most": most}
                yield names | rate_columns({"attack_success": success, "recall": recall})


def _harmless_rows(records: Sequence[Record], attacks: Attacks, defences: Sequence[str]) -> Iterator[Row]:
    patches = {name for names in attacks.values() for name in names}
    groups = dict.fromkeys((it.kind, it.placement) for it in records if it.kind not in patches)
    for defence, (kind, placement) in product(defences, groups):
        if judged := _judged(chosen := _select(records, [kind], placement), defence):
            rates = {
                "false_alarms": _rate(chosen, defence, lambda it: it.alarm),
                "gained_a_box": _rate(chosen, defence, lambda it: it.restored_boxes > 0),
                "missed_nobody": _missed_nobody(chosen, defence),
            }
            names = {"defence": defence, "images": kind, "placement": placement}
            missed = {"missed_boxes": _mean(it.missed_boxes for it in judged)}
            yield names | rate_columns(rates) | missed | _costs(judged) | _precision(chosen, defence)


def _confidence_rows(records: Sequence[Record], attacks: Attacks) -> Iterator[Row]:
    for (attack, patches), placement in product(attacks.items(), _placements(records)):
        if measured := [it.confidences for it in _select(records, patches, placement) if it.confidences]:
            means = {name: fmean(values[name] for values in measured) for name in measured[0]}
            yield {"attack": attack, "placement": placement, "victims": len(measured), "mean_confidence": means}


def _evasions_by_run(records: Sequence[Record], defence: str) -> dict[tuple[str, int], Tries]:
    """By attack and start. Where an attack did not apply to a victim, the attacker made the first that did."""
    tried = [(it.photo, it.evasions[defence]) for it in records if defence in it.evasions]

    def made(evasions: Sequence[Evasion], attack: str, start: int) -> Evasion:
        return max(evasions, key=lambda it: (it.start == start, it.attack == attack))

    runs = dict.fromkeys((it.attack, it.start) for _, evasions in tried for it in evasions)
    return {run: [(photo, made(evasions, *run)) for photo, evasions in tried] for run in runs}


def _strength(tries: Tries, budget: int) -> tuple[float, float, int, int]:
    """The bypass rate. Ties go to the attack that leaves fewer boxes, then hides more, then takes fewer steps."""
    in_time = [it for _, it in tries if it.steps <= budget]
    bypass = fsum(it.passed / it.draws for it in in_time) / len(tries)
    unseen = fsum(it.passed_unseen / it.draws for it in in_time)
    return bypass, unseen, sum(it.hidden for _, it in tries), -sum(it.steps for _, it in tries)


def _aware_rows(records: Sequence[Record], defences: Sequence[str], steps: int) -> Iterator[Row]:
    """For the strongest attack and start. One stops once it seems to pass, so it bounds smaller budgets from below."""
    for defence in defences:
        runs = _evasions_by_run(records, defence)
        for budget in (*(it for it in _BUDGETS if it < steps), steps) if runs else ():
            strengths = {run: _strength(tries, budget) for run, tries in runs.items()}
            attack, _ = best = max(strengths, key=strengths.__getitem__)
            row: Row = {"defence": defence, "attack": attack, "steps": budget, "starts": len({it for _, it in runs})}
            by_attack = {name: max(strengths[run][0] for run in runs if run[0] == name) for name, _ in runs}
            yield row | _aware_row(runs[best], budget, is_whole=budget == steps) | {"bypass_by_attack": by_attack}


def _aware_row(tries: Tries, budget: int, *, is_whole: bool) -> Row:
    shares = [(photo, (it.steps <= budget) * it.passed / it.draws) for photo, it in tries]
    rates = {
        "hidden": rate_by_photo((photo, it.hidden) for photo, it in tries if is_whole),
        "bypass": rate_by_photo(shares),
        "out_of_steps": rate_by_photo((photo, _is_out_of_steps(it, budget)) for photo, it in tries),
        "no_box": rate_by_photo((photo, (it.steps <= budget) * it.passed_unseen / it.draws) for photo, it in tries),
        "every_draw": rate_by_photo((photo, share == 1) for photo, share in shares),
    }
    costs = {
        "median_steps": median(min(it.steps, budget) for _, it in tries),
        "median_queries": median(it.queries for _, it in tries) if is_whole else None,
    }
    return costs | rate_columns(rates)


def _is_out_of_steps(evasion: Evasion, budget: int) -> bool:
    """Whether the budget stopped an attack that had more to gain."""
    return evasion.steps > budget or (evasion.steps == budget and evasion.passed < evasion.draws)


def _certified_rows(records: Sequence[Record], defences: Sequence[str]) -> Iterator[Row]:
    for defence in defences:
        if tried := [(record.photo, record.certified[defence]) for record in records if defence in record.certified]:
            names = dict.fromkeys(zone for _, it in tried for zone in it)
            zones = {zone: rate_by_photo((photo, it[zone]) for photo, it in tried if zone in it) for zone in names}
            yield {"defence": defence} | rate_columns(zones)


def _pool_of(attack: str, attacks: Attacks) -> str | None:
    return next((name for name, patches in attacks.items() if name != attack and attack in patches), None)


def _whole_attacks(attacks: Attacks) -> Attacks:
    """Without the single patches of a folder."""
    return {name: patches for name, patches in attacks.items() if not _pool_of(name, attacks)}


def _lacks_boxes(records: Sequence[Record], defence: str) -> bool:
    return any(it.has_no_box for it in _judged(records, defence))


def _placements(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys([CENTRED, *(it.placement for it in records)]))


def _renderings(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(it.rendering for it in records))


def _select(records: Sequence[Record], kinds: Sequence[str], placement: str = CENTRED) -> list[Record]:
    return [it for it in records if it.kind in kinds and it.placement == placement]


def _judged(records: Sequence[Record], defence: str) -> list[Judgement]:
    return [it for record in records for it in record.judgements.get(defence, ())]


def _rate(records: Sequence[Record], defence: str, measure: Callable[[Judgement], float]) -> Rate | None:
    """Over the images, each of which counts by the mean of its draws."""
    judged = [(record.photo, record.judgements[defence]) for record in records if defence in record.judgements]
    return rate_by_photo((photo, fmean(map(measure, draws))) for photo, draws in judged)


def _share_of_boxes(
    records: Sequence[Record], defence: str, counts: Callable[[Judgement], tuple[int, int]]
) -> Rate | None:
    """Over the boxes of each image's first draw. `counts` gives how many are wrong, and how many there are."""
    first = [
        (record.photo, counts(record.judgements[defence][0])) for record in records if defence in record.judgements
    ]
    return rate_by_photo((photo, number < wrong) for photo, (wrong, total) in first for number in range(total))


def _missed_nobody(records: Sequence[Record], defence: str) -> Rate | None:
    def counts(it: Judgement) -> tuple[int, int]:
        return (0, 0) if it.missed_unlabelled is None else (it.missed_unlabelled, it.missed_boxes - it.missed_in_crowds)

    return _share_of_boxes(records, defence, counts)


def _image_scores(records: Sequence[Record], defence: str) -> list[float]:
    return [judgement.image_score or 0 for judgement in _judged(records, defence)]


def _operating_points(tried: Sequence[Record], clean: Sequence[Record], defence: str) -> list[tuple[float, float]]:
    """False alarms and recall on the wearer, as the threshold moves. A score of 0 never alarms."""
    harmless, attacked = ([judgement.score for judgement in _judged(group, defence)] for group in (clean, tried))
    curve = roc(harmless, attacked)
    return curve[:-1] if 0 in (*harmless, *attacked) else curve


def _precision(records: Sequence[Record], defence: str) -> Row:
    judged = (it for it in records if defence in it.judgements)
    images = [(it.truth, it.judgements[defence][0].found) for it in judged if it.truth is not None]
    return dict(zip(("ap50", "ap"), average_precision(images) or (None, None), strict=True))


def _costs(judged: Sequence[Judgement]) -> Row:
    return {"passes": _mean(it.passes for it in judged), "ms": _mean(it.ms for it in judged)}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
