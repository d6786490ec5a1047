"""`results.json`, and the files that show the same tables."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from patchcanary.bench.report import charts
from patchcanary.bench.report.exports import as_csv, as_markdown
from patchcanary.bench.report.figures import draw_figures
from patchcanary.bench.report.latex import as_latex, as_latex_document, is_own_document
from patchcanary.bench.report.page import Picture, render_report
from patchcanary.bench.report.rows import TABLES, Results
from patchcanary.bench.statistics import Rate
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text, write_atomically

RESULTS_FORMAT = 1

Row = dict[str, Any]
Mode = Literal["photos", "camera", "speed"]
_HOLDS = {"photos": "a benchmark on photos", "camera": "a benchmark on a camera", "speed": "timings"}
_CSV_NAMES = {table: f"results-{table}.csv" for table in TABLES} | {"rows": "results.csv"}
_ALWAYS_WRITTEN = ("report.html", "results.md", "results.tex", "report.tex", "records.jsonl")
_OPTIONAL = (*_CSV_NAMES.values(), *(f"figure-{name}.pdf" for name in charts.NAMES))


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
    """Raise if this run would replace results of another mode in `out`, or a file that no benchmark wrote."""
    if not (out / "results.json").exists():
        foreign = [name for name in (*_ALWAYS_WRITTEN, *_OPTIONAL) if (out / name).exists()]
    elif (held := read_results(out / "results.json")["mode"]) != mode:
        foreign = [_HOLDS[held]]
    else:
        # The first release wrote no such file, so a user may have put their own beside its results.
        document = out / "report.tex"
        foreign = [document.name] if document.exists() and not is_own_document(document.read_bytes()) else []
    if foreign:
        raise PatchcanaryError(f"{out} holds {foreign[0]}, which this run would replace: give --out another folder")


def write_results(
    out: Path, mode: Mode, settings: dict[str, Any], tables: Mapping[str, list[Row]], gallery: Sequence[Picture] = ()
) -> dict[str, Any]:
    """Write `results.json` and the files that show it. Returns what the JSON holds."""
    versions = {package: version(package) for package in ("patchcanary", "torch", "numpy", "faster-coco-eval")}
    results: dict[str, Any] = {"format": RESULTS_FORMAT, "mode": mode, "settings": settings | {"versions": versions}}
    results |= {name: tables.get(name, []) for name in TABLES}
    write_atomically(out / "results.json", json.dumps(results, indent=1).encode())
    for name in _OPTIONAL:
        (out / name).unlink(missing_ok=True)  # An earlier run's, which this one may not write.
    write_report(results, out, gallery)
    return results


def write_report(results: Results, out: Path, gallery: Sequence[Picture] = ()) -> None:
    """Write what `read_results` gave as HTML, Markdown, LaTeX, CSV and PDF figures, into the folder `out`."""
    drawings = draw_figures(results)
    texts = {
        "report.html": render_report(results, gallery, drawings),
        "results.md": as_markdown(results),
        "results.tex": as_latex(results),
        "report.tex": as_latex_document(results),
        **{_CSV_NAMES[table]: as_csv(results[table]) for table in TABLES if results[table]},
    }
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    files |= {f"figure-{it.name}.pdf": it.pdf for it in drawings}
    for name, content in files.items():
        write_atomically(out / name, content)
