"""The tables that people read, as text. `layout.toml` says which there are, and every output format shows these."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchcanary.core.files import read_toml
from patchcanary.core.wording import counted

Row = dict[str, Any]
Results = Mapping[str, Any]
"""What `results.json` holds."""

LAYOUT = read_toml(Path(__file__).with_name("layout.toml"))
BY_IMAGE = "†"
"""The mark of a recall that counts any alarm, since the defence does not say where the attack is."""

_LEGENDS = {
    "\u2013": " In brackets: the 95% interval, with each photo or video as one case. Any n is the number of tries.",
    BY_IMAGE: f" {BY_IMAGE} This defence alarms with no box, so any alarm counts: compare it by image-level recall.",
}
_NESTED_COLUMNS = {"mean_confidence": "{}", "stages": "{} ms", "bypass_by_attack": "bypass by {}"}
_STRONG_ATTACK = 0.5
"""A defence-aware attack counts only if it hides this share of the victims from the bare detector."""


@dataclass(frozen=True)
class Table:
    """A table as text. Its first `labels` columns name the row, and `meanings` explains each heading."""

    title: str
    note: str
    head: list[str]
    body: list[list[str]]
    labels: int
    meanings: dict[str, str]
    lead_rows: int = 0
    """The number of rows at the top that describe the attacks, and not a defence."""
    is_detail: bool = False
    """Whether the table is too long for a paper, and folded away in the report."""

    @property
    def caption(self) -> str:
        """The note, with a legend for the signs that the cells use."""
        return self.note + "".join(legend for sign, legend in _LEGENDS.items() if sign in str(self.body))


def tables_of(results: Results) -> Iterator[Table]:
    """The tables that have rows. Between them they hold every value of the results but the ROC curves."""
    main = main_rows(results)
    rest = [row for row in results["rows"] if row not in main]
    patches = where(filter(is_pooled, rest), placement="centred")
    parts = {**results, "main": main, "rest": rest, "patches": patches}
    for layout in LAYOUT["tables"]:
        rows = parts[layout["rows"]]
        if "measure" in layout:
            for detector in distinct(rows, "detector"):
                yield _defences_by_attacks(results, where(rows, detector=detector), layout["title"], layout["measure"])
        elif rows:
            yield _listing(rows, layout)


def where(rows: Iterable[Row], **wanted: object) -> list[Row]:
    """The rows with these values. A key that a row lacks, as one of an earlier release may, matches anything."""
    return [row for row in rows if all(row.get(key, value) == value for key, value in wanted.items())]


def distinct(rows: Iterable[Row], key: str) -> list[Any]:
    """A column's values, in the order in which they first come."""
    return list(dict.fromkeys(row[key] for row in rows if key in row))


def is_pooled(row: Row) -> bool:
    """Whether a row of the table `rows` holds every rendering and class."""
    return bool(row.get("pooled", row["rendering"] == "both"))


def main_rows(results: Results) -> list[Row]:
    """The pooled `rows` of whole attacks, without the single patches of a folder."""
    return [row for row in results["rows"] if is_pooled(row) and not row.get("part_of")]


def clean_row(results: Results, row: Row) -> Row:
    """What this row's defence did on the clean test photos. Empty if there were none."""
    names = {"detector": row["detector"], "defence": row["defence"], "images": "clean", "placement": "centred"}
    return next(iter(where(results["harmless"], **names)), {})


def attack_name(row: Row) -> str:
    """The attack or the kind of walker, with its condition if that is not the usual one."""
    attack, condition = (row["walker"], row["condition"]) if "walker" in row else (row["attack"], row["placement"])
    return attack if condition in ("centred", "all") else f"{attack}, {condition}"


def flattened(row: Row) -> Row:
    """The row with a column for each entry of a nested value, such as `stages`."""
    entries = {
        name.format(part): value for key, name in _NESTED_COLUMNS.items() for part, value in row.get(key, {}).items()
    }
    return {key: value for key, value in row.items() if key not in _NESTED_COLUMNS} | entries


def cell_text(row: Row, key: str, *, interval: bool = True, total: bool = True) -> str:
    """One value on one line. A rate can have its 95% interval and its number of tries.

    >>> cell_text({"recall": 0.75, "counts": {"recall": {"low": 0.25, "high": 1, "total": 4}}}, "recall")
    '75.0% (25\u2013100) n=4'
    """
    if (value := row.get(key)) is None:
        return "-"
    if rate := row.get("counts", {}).get(key):
        mark = BY_IMAGE if key == "recall" and row.get("recall_by") == "image" else ""
        bounds = f" ({100 * rate['low']:.0f}\u2013{100 * rate['high']:.0f})" if interval else ""
        return f"{value:.1%}{mark}{bounds}" + (f" n={rate['total']}" if total else "")
    if key == "difference":
        return f"{100 * value:+.1f} ({100 * row['low']:+.0f} to {100 * row['high']:+.0f})"
    if key == "p" and value < 0.001:
        return "<0.001"
    if isinstance(value, float):
        usual = ".1%" if key.startswith("bypass by") else ".1f" if value >= 10 else ".3f"
        return format(value, _column(key)[2] or usual)
    return _column(value)[0] if key == "measure" else " ".join(str(value).split())


def bypass_cautions(rows: Sequence[Row]) -> Iterator[str]:
    """Why one detector's `aware` rows may flatter a defence. Every output gives these beside the figures."""
    at_whole_budget = where(rows, steps=max(distinct(rows, "steps"), default=0))
    for row in at_whole_budget:
        if row.get("out_of_steps"):
            stopped = row["counts"]["out_of_steps"]
            yield (
                f"The attack on {row['defence']} ran out of steps on {stopped['count']:.0f} of "
                f"{counted(stopped['total'], 'victim')}, so the true figure may be far higher: give more --steps."
            )
        if row["hidden"] < _STRONG_ATTACK:
            yield f"The attack on {row['defence']} hid under half of the victims, too few to show robustness."
    tried = {row["defence"]: ", ".join(sorted(row.get("bypass_by_attack", ()))) for row in at_whole_budget}
    if len(set(tried.values())) > 1:
        met = "; ".join(f"{defence}: {attacks}" for defence, attacks in tried.items())
        yield f"The defences met different attacks ({met}), so a lower bypass may only mean a weaker attack."


def _column(key: str, table: str = "") -> list[str]:
    """A column's heading, meaning and format. A key that the layout lacks is its own heading."""
    columns = LAYOUT["columns"]
    return [*(columns.get(f"{table}.{key}") or columns.get(key) or [key.replace("_", " "), ""]), ""]


def _defences_by_attacks(results: Results, rows: Sequence[Row], title: str, measure: str) -> Table:
    """One detector's rows as a row for each defence and a column for each attack, under the attack's own success."""
    detector, attacks = rows[0]["detector"], {attack_name(row): row for row in rows}
    successes = {name: row["counts"]["attack_success"] for name, row in attacks.items()}
    body = [
        ["Attack success", "", *(cell_text(row, "attack_success", total=False) for row in attacks.values())],
        ["Successful attacks", "", *(f"{rate['count']:.0f} of {rate['total']}" for rate in successes.values())],
    ]
    for defence in distinct(rows, "defence") or ["guard"]:
        cells = dict.fromkeys(attacks, "-")
        for row in where(rows, defence=defence):
            judged = row["counts"][measure]
            is_sample = bool(judged) and judged["total"] != row["counts"]["attack_success"]["count"]
            cells[attack_name(row)] = cell_text(row, measure, total=is_sample)
        alarms = cell_text(clean_row(results, rows[0] | {"defence": defence}), "false_alarms", total=False)
        if footage := where(results["incidents"], detector=detector, defence=defence):
            incidents, minutes = (sum(row[key] for row in footage) for key in ("false_incidents", "minutes"))
            alarms = f"{incidents} in {minutes:.1f} min"
        body.append([defence, alarms, *cells.values()])
    unattacked = "false_incidents" if measure == "caught" else "false_alarms"
    meanings = {heading: meaning for heading, meaning, *_ in map(_column, (measure, "attack_success", unattacked))}
    head = ["Defence", _column(unattacked)[0], *attacks]
    return Table(f"{title}, on {detector}", _column(measure)[1], head, body, 2, meanings, lead_rows=2)


def _listing(unflattened: Sequence[Row], layout: Mapping[str, Any]) -> Table:
    """A plain table of the rows. A name that all rows share goes into the note, and empty columns are left out."""
    rows, name, note = [*map(flattened, unflattened)], layout["rows"], layout["note"]
    every_key = dict.fromkeys(key for row in rows for key in row)
    keys = [key for key in every_key if key not in LAYOUT["hidden"] and any(row.get(key) is not None for row in rows)]
    shared = [key for key in keys if key in LAYOUT["shared"] and len(distinct(rows, key)) == 1]
    labels = [key for key in keys if key in LAYOUT["labels"] and key not in shared]
    values = [key for key in keys if key not in LAYOUT["labels"]]
    if "alarms" in layout:
        values = [key for key in values if (key in LAYOUT["alarms"]) == layout["alarms"]]
    note += "".join(f" {_column(key, name)[0]}: {rows[0][key]}." for key in shared)
    for detector in distinct(rows, "detector") if name == "aware" else ():
        whose = "" if "detector" in shared else f"{detector}: "
        note += "".join(f" {whose}{caution}" for caution in bypass_cautions(where(unflattened, detector=detector)))
    columns = [_column(key, name) for key in labels + values]
    body = [[cell_text(row, key) for key in labels + values] for row in rows]
    head, meanings = [column[0] for column in columns], {column[0]: column[1] for column in columns if column[1]}
    return Table(layout["title"], note, head, body, len(labels), meanings, is_detail=layout.get("is_detail", False))
