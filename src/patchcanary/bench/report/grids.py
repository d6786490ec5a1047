"""The tables that people read, as text. The report, Markdown and LaTeX all show these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from patchcanary.bench.report.conclusion import cautions_on_bypass
from patchcanary.bench.report.rows import (
    BY_IMAGE,
    Cells,
    Results,
    Table,
    attack_name,
    cell_text,
    clean_row,
    distinct,
    is_pooled,
    main_rows,
    rate_of,
    rate_text,
    where,
)
from patchcanary.core.files import read_toml

_INTERVALS = "In brackets: the 95% interval, with each photo or video as one case."
_BY_IMAGE = f"{BY_IMAGE} This defence alarms with no box, so any alarm counts: compare it by image-level recall."
_NAMES = ("detector", "attack", "placement", "rendering", "defence")
_LABELS = (
    *(*_NAMES, "images", "measure", "against", "by", "least", "most", "steps"),
    *("class", "walker", "condition", "footage", "frames", "batch"),
)
"""The columns that tell which row it is. They go first."""
_UNSHOWN = ("counts", "roc", "pooled", "part_of", "recall_by", "low", "high")
_ALARMS = (
    "attack_success",
    "occluded",
    "recall",
    "image_recall",
    "false_alarms",
    "auroc",
    "f1",
    "best_f1",
    "recall_at_2",
)
_TITLES = {
    "comparisons": ("Paired tests", "The first defence against each other one, on the trials that both judged."),
    "harmless": ("Harmless images", "Nothing here is attacked."),
    "aware": ("Attackers who know the defence", "A patch is made for each photo, against each defence."),
    "sizes": ("Recall by size", "Centred patches, on wearers of each height and at each area."),
    "confidence": ("Mean confidence in the victim", "On a sample of the attacks, with the whole frame detected again."),
    "certified": ("Certified victims", "For one square patch of 1% of the image."),
    "tracks": ("PercepGuard", "On tracks from videos that it was not trained on."),
    "walkers": ("Attacked walkers", "An attack succeeds if it hides its walker in half of their frames."),
    "incidents": ("False incidents", "On clean footage, at six frames a second."),
    "speed": ("Speed", "Bare and guarded are timed in turn."),
}


@dataclass(frozen=True)
class Grid:
    """A table as text. Its first `labels` columns tell which row it is, and `meanings` explains its terms."""

    title: str
    note: str
    head: list[str]
    body: list[list[str]]
    labels: int
    meanings: dict[str, str] = field(default_factory=dict)
    lead_rows: int = 0
    """So many rows at the top tell of the attacks, and not of a defence."""
    is_detail: bool = False
    """It is too long for a paper, and folded away in the report."""


def grids_of(results: Results) -> list[Grid]:
    """Between them they hold every value of the results but the points of the ROC curves."""
    main = main_rows(results)
    rest = [row for row in results.get("rows", ()) if row not in main]
    patches = [row for row in rest if is_pooled(row) and row["placement"] == "centred"]
    walkers = [
        {"defence": "guard", "attack": it["walker"], "placement": it["condition"], **it}
        for it in results.get("walkers", ())
    ]
    grids = [
        *_defences_by_attacks(results, walkers, "caught", "Walkers caught"),
        *_defences_by_attacks(results, main, "recall", "Recall by attack"),
        *_defences_by_attacks(results, main, "restored", "Restored by attack"),
        *_defences_by_attacks(results, patches, "recall", "Recall by patch"),
        *_attack_grids(main),
        *(_listing(name, results[name], *words) for name, words in _TITLES.items() if results.get(name)),
        *_attack_grids(rest, ", by patch, rendering and class", is_detail=True),
    ]
    return [grid for grid in grids if grid.body]


def describe(key: str, table: str = "rows") -> tuple[str, str]:
    """A column's heading, and what it means. The meaning of one that a later release added is empty."""
    heading, meaning = _columns().get(f"{table}.{key}") or _columns().get(key) or (key.replace("_", " "), "")
    return heading, meaning


@cache
def _columns() -> dict[str, list[str]]:
    return read_toml(Path(__file__).with_name("columns.toml"))


def _defences_by_attacks(results: Results, table: Table, measure: str, title: str) -> Iterator[Grid]:
    """For each detector: a row for each defence and a column for each attack, under the attack's own success."""
    for (detector,) in distinct(table, "detector"):
        own = where(table, detector=detector)
        columns = [where(own, attack=attack, placement=it) for attack, it in distinct(own, "attack", "placement")]
        body = [
            ["Attack success", "", *(rate_text(it[0], "attack_success") for it in columns)],
            ["Successful attacks", "", *(_successes(it[0]) for it in columns)],
        ]
        for (defence,) in distinct(own, "defence"):
            cells = (_on_successes(where(it, defence=defence), measure) for it in columns)
            body.append([defence, _unattacked(results, detector, defence), *cells])
        alarms = "false_incidents" if measure == "caught" else "false_alarms"
        head = ["Defence", describe(alarms)[0], *(attack_name(it[0]) for it in columns)]
        meanings = dict(map(describe, (measure, "attack_success", alarms)))
        is_sampled = any(" n=" in cell for row in body for cell in row[1:])
        note = describe(measure)[1] + " Where a defence judged only some of them, n is their number." * is_sampled
        yield Grid(f"{title}, on {detector}", _with_legend(note, body), head, body, 2, meanings, lead_rows=2)


def _unattacked(results: Results, detector: str, defence: str) -> str:
    """The defence's false incidents on a camera, or else its false alarms."""
    if rows := where(results.get("incidents", ()), detector=detector, defence=defence):
        return f"{sum(it['false_incidents'] for it in rows)} in {sum(it['minutes'] for it in rows):.1f} min"
    return rate_text(clean_row(results, detector, defence), "false_alarms")


def _successes(row: Cells) -> str:
    return f"{rate['count']:.0f} of {rate['total']}" if (rate := rate_of(row, "attack_success")) else "-"


def _on_successes(rows: Table, measure: str) -> str:
    if not rows or not (rate := rate_of(rows[0], measure)):
        return "-"
    is_all = rate["total"] == rows[0]["counts"]["attack_success"]["count"]
    return rate_text(rows[0], measure) if is_all else _text(rows[0], measure)


def _attack_grids(table: Table, ending: str = "", *, is_detail: bool = False) -> Iterator[Grid]:
    """The table `rows` is too wide for one."""
    others = [key for key in _keys(table) if key not in (*_NAMES, *_ALARMS)]
    note = "Each defence against each attack."
    yield _listing("rows", table, f"Alarms{ending}", note, (*_NAMES, *_ALARMS), is_detail)
    yield _listing("rows", table, f"Boxes given back, and cost{ending}", note, (*_NAMES, *others), is_detail)


def _listing(name: str, table: Table, title: str, note: str, keys: Sequence[str] = (), is_detail: bool = False) -> Grid:
    """A row for each row. A name that all rows share goes into the note, and a column with no value is left out."""
    keys = [key for key in keys or _keys(table) if any(row.get(key) is not None for row in table)]
    shared = [it for it in keys if it in _NAMES[:-1] and all(row.get(it) == table[0].get(it) for row in table)]
    note += "".join(f" {describe(key, name)[0]}: {cell_text(table[0], key)}." for key in shared)
    for (detector,) in distinct(table, "detector") if name == "aware" else ():
        whose = "" if "detector" in shared else f"{detector}: "
        note += "".join(f" {whose}{caution}" for caution in cautions_on_bypass(where(table, detector=detector)))
    labels = [key for key in keys if key in _LABELS and key not in shared]
    columns: dict[str, list[str]] = {}
    meanings = {}
    for key in (*labels, *(it for it in keys if it not in (*labels, *shared))):
        heading, meaning = describe(key, name)
        # A value such as `stages` holds several, each of which gets a column.
        parts = _keys([row[key] for row in table if isinstance(row.get(key), dict)])
        for part in parts:
            columns[f"{heading} {part}".strip()] = [_part_text(row, key, part) for row in table]
        if not parts:
            columns[heading] = [_text(row, key) for row in table]
        meanings[f"{heading} ..." if parts else heading] = meaning
    body = [list(cells) for cells in zip(*columns.values(), strict=True)]
    return Grid(
        title,
        _with_legend(note, body),
        list(columns),
        body,
        len(labels),
        meanings,
        is_detail=is_detail or name == "sizes",
    )


def _keys(table: Table) -> list[str]:
    return list(dict.fromkeys(key for row in table for key in row if key not in _UNSHOWN))


def _text(row: Cells, key: str) -> str:
    if rate := rate_of(row, key):
        return f"{rate_text(row, key)} n={rate['total']}"
    return describe(row[key])[0] if key == "measure" else cell_text(row, key)


def _part_text(row: Cells, key: str, part: str) -> str:
    value = (row.get(key) or {}).get(part)
    return f"{value:.1%}" if key == "bypass_by_attack" and value is not None else cell_text({"": value}, "")


def _with_legend(note: str, body: Sequence[Sequence[str]]) -> str:
    text = " ".join(cell for row in body for cell in row)
    legends = {"\u2013": _INTERVALS, BY_IMAGE: _BY_IMAGE}
    return " ".join([note, *(legend for sign, legend in legends.items() if sign in text)])
