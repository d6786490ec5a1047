"""What a benchmark found, in a few sentences."""

from collections.abc import Iterator
from pathlib import PurePath

from patchcanary.bench.plan import SHIPPED
from patchcanary.bench.report.rows import (
    BY_IMAGE,
    TABLES,
    Cells,
    Results,
    Table,
    attack_name,
    clean_row,
    distinct,
    is_pooled,
    main_rows,
    rate_of,
    where,
)
from patchcanary.core.wording import counted

_ENOUGH = 30
"""Successful attacks, under which a rate is only a hint."""
_ENOUGH_TO_SINGLE_OUT = 10
_CHANCE = 0.05
_STRONG_ATTACK = 0.5
"""A defence-aware attack counts only if it hides this share of the victims from the bare detector."""


def conclusion_of(results: Results) -> list[str]:
    """One finding after another, for each detector in turn."""
    sentences: list[str] = []
    detectors = distinct((row for name in TABLES for row in results.get(name, ()) if "detector" in row), "detector")
    for (detector,) in detectors:
        own = {name: where(results.get(name, ()), detector=detector) for name in TABLES}
        for part in (_on_attacks if own["rows"] else _on_clean_images, _on_aware_attacks, _on_a_camera, _on_speed):
            sentences += [f"{detector}: {it}" if len(detectors) > 1 else it for it in part(own)]
    for row in results.get("tracks", ()):
        sentences.append(
            f"On {row['class']} tracks, PercepGuard alarmed on {_share(row, 'recall')} of wrong classes "
            f"and {_share(row, 'false_alarms')} of right ones."
        )
    if results.get("rows") and (draws := results["settings"].get("plan", {}).get("draws", 1)) > 1:
        sentences.append(f"For a defence that draws at random, a share of images is the mean of {draws} draws on each.")
    patches = results["settings"].get("plan", {}).get("patches", ())
    if any(it == SHIPPED or PurePath(it).parts[-2:] == ("assets", "patches") for it in patches):
        sentences.append("Our guards were trained on the shipped patches, so those flatter them.")
    return sentences


def _on_attacks(results: Results) -> Iterator[str]:
    """Of the first attack that hid anyone, and the first defence."""
    judged = [row for row in main_rows(results) if rate_of(row, "recall")]
    if not judged:
        yield "No defence met an attack that hid anyone, so this run says nothing of how well they protect."
        yield from _on_clean_images(results)
        return
    first, *others = where(judged, attack=judged[0]["attack"], placement=judged[0]["placement"])
    success = first["counts"]["attack_success"]
    yield (
        f"The attack {attack_name(first)} hid its wearer from the detector in "
        f"{success['count']:.0f} of {success['total']} tries ({first['attack_success']:.0%})."
    )
    yield f"The defence {_protection(results, first)}."
    if others:
        best = max(others, key=lambda it: it["recall"])
        opening = "Of the others, the most were caught by" if others[1:] else "The other is"
        yield f"{opening} {_protection(results, best, ', which')}."
        names = {key: first[key] for key in ("attack", "placement", "defence")}
        yield from map(_difference, where(results["comparisons"], against=best["defence"], **names)[:1])
    if boxless := [row["defence"] for row in (first, *others) if row.get("recall_by") == "image"]:
        yield f"Any alarm counts as a catch for {', '.join(boxless)} ({BY_IMAGE}), whose alarms have no box."
    if (total := first["counts"]["recall"]["total"]) < _ENOUGH:
        yield f"With only {counted(total, 'successful attack')}, take all this as a hint."
    yield from _on_the_weakest(results["rows"], first)
    if not results["aware"]:
        yield "This run did not adapt any attack to the defences: --attack aware does that."


def _protection(results: Results, row: Cells, joint: str = "") -> str:
    rate, clean = row["counts"]["recall"], clean_row(results, row["detector"], row["defence"])
    alarms = row if rate_of(row, "false_alarms") else clean
    return (
        f"{row['defence']}{joint} caught {row['recall']:.0%} of {counted(rate['total'], 'successful attack')} "
        f"(95% interval {rate['low']:.0%} to {rate['high']:.0%}), gave the wearer's box back in "
        f"{row['restored']:.0%}, and alarmed on {_share(alarms, 'false_alarms')} clean images"
    )


def _difference(test: Cells) -> str:
    p = "p < 0.001" if test["p"] < 0.001 else f"p = {test['p']:.3f}"
    ahead, behind = (test["defence"], test["against"])[:: 1 if test["difference"] >= 0 else -1]
    if test["p"] >= _CHANCE:
        return f"On the same trials, this run cannot tell {ahead} from {behind} by what they catch ({p})."
    points = f"{100 * abs(test['difference']):.0f} points"
    return f"On the same trials, {ahead} is ahead of {behind} by {points}, which is more than chance ({p})."


def _on_the_weakest(rows: Table, first: Cells) -> Iterator[str]:
    own = (row for row in where(rows, defence=first["defence"]) if is_pooled(row) and rate_of(row, "recall"))
    enough = [row for row in own if row["counts"]["recall"]["total"] >= _ENOUGH_TO_SINGLE_OUT]
    if enough and (worst := min(enough, key=lambda it: it["recall"]))["recall"] < first["recall"]:
        yield f"The hardest for {first['defence']} was {attack_name(worst)}: it caught {_share(worst, 'recall')}."


def _on_clean_images(results: Results) -> Iterator[str]:
    for (defence,) in distinct(results["harmless"], "defence"):
        rows = where(results["harmless"], defence=defence, placement="centred")
        shares = ", ".join(f"{_share(row, 'false_alarms')} ({row['images']})" for row in rows)
        yield f"Of the images with no attack, {defence} alarmed on {shares}."


def _on_aware_attacks(results: Results) -> Iterator[str]:
    for row in _at_whole_budget(results["aware"]):
        attack = f" ({row['attack']})" if "attack" in row else ""
        finding = (
            f"An attacker who knows the defence{attack}, with {counted(row['steps'], 'step')} for each photo, "
            f"got past {row['defence']} in {row['bypass']:.1%} of the defence's draws "
            f"on {counted(row['counts']['bypass']['total'], 'victim')}."
        )
        yield " ".join([finding, *cautions_on_bypass([row])])
    yield from _on_unequal_attacks(_at_whole_budget(results["aware"]))


def cautions_on_bypass(rows: Table) -> Iterator[str]:
    """Why one detector's `aware` rows may flatter a defence. They belong beside the figures, wherever those are."""
    whole = _at_whole_budget(rows)
    for row in whole:
        if (stopped := rate_of(row, "out_of_steps")) and stopped["count"]:
            yield (
                f"The attack on {row['defence']} ran out of steps on {stopped['count']:.0f} of "
                f"{counted(stopped['total'], 'victim')}, so the true figure may be far higher: give more --steps."
            )
        if row["hidden"] < _STRONG_ATTACK:
            yield f"The attack on {row['defence']} hid under half of the victims, too few to show robustness."
    yield from _on_unequal_attacks(whole)


def _on_unequal_attacks(whole: Table) -> Iterator[str]:
    tried = {row["defence"]: ", ".join(sorted(row.get("bypass_by_attack", ()))) for row in whole}
    if len(set(tried.values())) > 1:
        met = "; ".join(f"{defence}: {attacks}" for defence, attacks in tried.items())
        yield f"The defences met different attacks ({met}), so a lower bypass may only mean a weaker attack."


def _at_whole_budget(rows: Table) -> list[Cells]:
    return where(rows, steps=max((row["steps"] for row in rows), default=0))


def _on_a_camera(results: Results) -> Iterator[str]:
    for (defence,) in distinct([*results["walkers"], *results["incidents"]], "defence"):
        name = f"the defence {defence}" if defence else "the guard"
        # The last row of each kind of walker pools its others.
        for walker, row in {row["walker"]: row for row in where(results["walkers"], defence=defence)}.items():
            delay = "" if row["median_delay"] is None else f", after a median of {row['median_delay']:.1f} s"
            caught = f"On a camera, {name} caught {_share(row, 'caught')} hidden {walker} walkers{delay}."
            yield (
                caught if rate_of(row, "caught") else f"No patch hid a {walker} walker, so there was nothing to catch."
            )
        yield from map(_difference, where(results["comparisons"], measure="caught", against=defence)[-1:])
        if rows := where(results["incidents"], defence=defence):
            incidents = counted(sum(row["false_incidents"] for row in rows), "false incident")
            yield f"In {sum(row['minutes'] for row in rows):.1f} minutes of clean footage, {name} raised {incidents}."


def _on_speed(results: Results) -> Iterator[str]:
    for row in where(results["speed"], batch=1):
        name = row.get("defence", "the guard")
        yield f"On {row['frames']}, a frame takes {row['ratio']:.2f} times as long with {name} as without."


def _share(row: Cells, key: str) -> str:
    return f"{row[key]:.1%} of {rate['total']}" if (rate := rate_of(row, key)) else "an unmeasured share of"
