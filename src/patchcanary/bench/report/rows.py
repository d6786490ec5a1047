"""Reading the rows of `results.json`, of any release, and putting their values into words."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Results = Mapping[str, Any]
Cells = Mapping[str, Any]
"""One row of a table."""
Table = Sequence[Cells]

TABLES = (
    *("rows", "comparisons", "sizes", "harmless", "confidence", "aware", "certified"),
    *("tracks", "walkers", "incidents", "speed"),
)
BY_IMAGE = "†"
"""Marks a recall that counts any alarm, since the defence does not say where."""

_SHARES = ("recall_at_2", "least", "most")
_COUNTS = ("median_steps", "median_queries")


def where(table: Table, **wanted: object) -> list[Cells]:
    """The rows with these values. A key that a row lacks, as one of an earlier release may, matches anything."""
    return [row for row in table if all(row.get(key, value) == value for key, value in wanted.items())]


def distinct(table: Iterable[Cells], *keys: str) -> list[tuple[Any, ...]]:
    """The combinations of these keys' values, in the order in which they first come."""
    return list(dict.fromkeys(tuple(row.get(key) for key in keys) for row in table))


def is_pooled(row: Cells) -> bool:
    """Whether one of the `rows` holds every rendering and class."""
    return bool(row.get("pooled", row["rendering"] == "both"))


def main_rows(results: Results) -> list[Cells]:
    """The pooled `rows` of whole attacks, without the single patches of a folder."""
    return [row for row in results.get("rows", ()) if is_pooled(row) and not row.get("part_of")]


def clean_row(results: Results, detector: str, defence: str) -> Cells:
    """What this defence did on the clean test photos. Empty if there were none."""
    rows = where(results.get("harmless", ()), detector=detector, defence=defence, images="clean", placement="centred")
    return rows[0] if rows else {}


def attack_name(row: Cells) -> str:
    """The attack, with its condition if that is not the usual one."""
    is_plain = row["placement"] in ("centred", "all")
    return row["attack"] if is_plain else f"{row['attack']}, {row['placement']}"


def rate_of(row: Cells, key: str) -> Cells | None:
    """The `count`, `total`, `low` and `high` of a rate, or None if this is none or it has no cases."""
    return row.get("counts", {}).get(key)


def rate_text(row: Cells, key: str) -> str:
    """A rate with its 95% interval.

    >>> rate_text({"recall": 0.75, "counts": {"recall": {"low": 0.25, "high": 1}}}, "recall")
    '75.0% (25\u2013100)'
    """
    if not (rate := rate_of(row, key)):
        return "-"
    return f"{row[key]:.1%}{_mark(row, key)} ({100 * rate['low']:.0f}\u2013{100 * rate['high']:.0f})"


def cell_text(row: Cells, key: str) -> str:
    """One value on one line. A rate has its total in brackets.

    >>> cell_text({"recall": 0.75, "counts": {"recall": {"total": 4}}}, "recall")
    '75.0% (4)'
    """
    value = row.get(key)
    if rate := rate_of(row, key):
        return f"{value:.1%}{_mark(row, key)} ({rate['total']})"
    if value is None:
        return "-"
    if key == "difference":
        return "{:+.1f} ({:+.0f} to {:+.0f})".format(*(100 * row[it] for it in (key, "low", "high")))
    if key == "p" and value < 0.001:
        return "<0.001"
    if key in _COUNTS:
        return f"{value:g}"
    if key in _SHARES:
        return f"{value:.0%}"
    return f"{value:.{1 if value >= 10 else 3}f}" if isinstance(value, float) else " ".join(str(value).split())


def _mark(row: Cells, key: str) -> str:
    return BY_IMAGE if key == "recall" and row.get("recall_by") == "image" else ""
