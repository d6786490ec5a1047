"""The tables as CSV and Markdown. A file's or a class's name stays text in each."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from patchcanary.bench.report.grids import grids_of
from patchcanary.bench.report.rows import Cells, Results, Table


def as_csv(table: Table) -> str:
    """One table, with every count."""
    rows, buffer = [_flat(row) for row in table], io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    for row in rows:
        # A spreadsheet would run a name that starts like a formula.
        writer.writerow(
            {
                key: f"'{it}" if isinstance(it, str) and re.match(r"\s*[=+\-@\t\r]", it) else it
                for key, it in row.items()
            }
        )
    return buffer.getvalue()


def as_markdown(results: Results) -> str:
    """Every table that has rows, under its title and note."""
    return "\n".join(
        f"## {_escaped(grid.title)}\n\n{_escaped(grid.note)}\n\n{_line(grid.head)}"
        f"{'|---' * grid.labels}{'|--:' * (len(grid.head) - grid.labels)}|\n{''.join(map(_line, grid.body))}"
        for grid in grids_of(results)
    )


def _flat(row: Cells) -> dict[str, Any]:
    """A row with one value in each cell, and each rate's count, total and interval."""
    cells = {key: value for key, value in row.items() if not isinstance(value, dict | list)}
    cells |= row.get("mean_confidence", {}) | {f"{stage} ms": ms for stage, ms in row.get("stages", {}).items()}
    cells |= {f"bypass by {attack}": rate for attack, rate in row.get("bypass_by_attack", {}).items()}
    for name, rate in row.get("counts", {}).items():
        cells |= {f"{name}_{part}": value for part, value in (rate or {}).items()}
    return cells


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(_escaped, cells)) + " |\n"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", " ".join(text.split()))
