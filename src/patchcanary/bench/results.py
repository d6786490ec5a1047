"""`results.json`, and the files that show the same tables."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from patchcanary.bench.exports import TABLES, as_csv, as_latex, as_markdown
from patchcanary.bench.report import Picture, render_report
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text, write_atomically
from patchcanary.evaluation.measures import Rate

RESULTS_FORMAT = 1

Row = dict[str, Any]
Mode = Literal["photos", "camera", "speed"]
_HOLDS = {"photos": "a benchmark on photos", "camera": "a benchmark on a camera", "speed": "timings"}


def rate_columns(rates: Mapping[str, Rate | None]) -> Row:
    """Each rate under its name, and its count, total and interval under `counts`."""
    values = {name: rate and rate.value for name, rate in rates.items()}
    return values | {"counts": {name: rate and asdict(rate) for name, rate in rates.items()}}


def read_results(path: Path) -> dict[str, Any]:
    """A `results.json` of this release or an earlier one. Tables that came later are there, and empty."""
    try:
        results = json.loads(read_text(path))
        known = results["format"] == RESULTS_FORMAT and "settings" in results
    except (ValueError, KeyError, TypeError):
        known = False
    if not known:
        raise PatchcanaryError(f"{path} does not hold benchmark results of format {RESULTS_FORMAT}")
    return {"mode": "speed" if results.get("speed") else "photos"} | {name: [] for name in TABLES} | results


def require_own_folder(out: Path, mode: Mode) -> None:
    """Raise if `out` holds results of another mode, which this run would replace."""
    if (out / "results.json").exists() and (held := read_results(out / "results.json")["mode"]) != mode:
        raise PatchcanaryError(f"{out} holds {_HOLDS[held]}, which this run would replace: give --out another folder")


def write_results(
    out: Path, mode: Mode, settings: dict[str, Any], tables: Mapping[str, list[Row]], gallery: Sequence[Picture] = ()
) -> dict[str, Any]:
    """Write the tables as JSON, HTML, Markdown, LaTeX and CSV. Returns what the JSON holds."""
    versions = {package: version(package) for package in ("patchcanary", "torch", "numpy", "faster-coco-eval")}
    results: dict[str, Any] = {"format": RESULTS_FORMAT, "mode": mode, "settings": settings | {"versions": versions}}
    results |= {name: tables.get(name, []) for name in TABLES}
    texts = {
        "results.json": json.dumps(results, indent=1),
        "report.html": render_report(results, gallery),
        "results.md": as_markdown(results),
        "results.tex": as_latex(results),
    }
    for table in TABLES:
        name = "results.csv" if table == "rows" else f"results-{table}.csv"
        if results[table]:
            texts[name] = as_csv(results[table])
        else:
            (out / name).unlink(missing_ok=True)  # An earlier run's.
    for name, text in texts.items():
        write_atomically(out / name, text.encode(errors="replace"))
    return results
