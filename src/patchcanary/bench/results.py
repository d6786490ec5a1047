"""`results.json`, and the files that show the same tables. A file's or a class's name stays text in every format."""

import csv
import io
import json
import re
import unicodedata
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, select_autoescape

from patchcanary.bench.report import tables
from patchcanary.bench.report.figures import Picture, draw_figures, sample
from patchcanary.bench.report.tables import LAYOUT, Results, Row, distinct, tables_of, where
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text, write_atomically
from patchcanary.core.wording import counted

RESULTS_FORMAT = 1
TABLES = (
    *("rows", "comparisons", "sizes", "harmless", "confidence", "aware", "certified"),
    *("tracks", "walkers", "incidents", "speed"),
)
_MODES = {"photos": "a benchmark on photos", "camera": "a benchmark on a camera", "speed": "timings"}
_CSV_NAMES = {table: f"results-{table}.csv" for table in TABLES} | {"rows": "results.csv"}
_ALWAYS_WRITTEN = ("report.html", "results.md", "results.tex", "report.tex", "records.jsonl")
_OPTIONAL = (*_CSV_NAMES.values(), *(f"figure-{name}.pdf" for name in LAYOUT["figures"]))

_LATEX_COMMANDS = {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\`{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"\u2013": "--", tables.BY_IMAGE: r"$^\dagger$"},
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: letter for letter in "ßæÆœŒøØłŁ\u0131"},
}
_LATEX_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327", "`'^~=u.\"rHvdc", strict=True)
)


@dataclass(frozen=True)
class Measurement:
    """What a run found for one detector: rows by table, lines of `records.jsonl`, pictures, and what was measured."""

    tables: dict[str, list[Row]]
    records: Sequence[Row] = ()
    pictures: Sequence[Picture] = ()
    provenance: Row = field(default_factory=dict)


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


def require_own_folder(out: Path, mode: str) -> None:
    """Raise if this run would replace results of another mode in `out`, or a file that no benchmark wrote."""
    if not (out / "results.json").exists():
        foreign = [name for name in (*_ALWAYS_WRITTEN, *_OPTIONAL) if (out / name).exists()]
    elif (held := read_results(out / "results.json")["mode"]) != mode:
        foreign = [_MODES[held]]
    else:
        # The first release wrote no such file, so a user may have put their own beside its results.
        document, preamble = out / "report.tex", render("bench/report/preamble.tex").encode()
        foreign = [document.name] if document.exists() and not document.read_bytes().startswith(preamble) else []
    if foreign:
        raise PatchcanaryError(f"{out} holds {foreign[0]}, which this run would replace: give --out another folder")


def write_results(
    out: Path, mode: str, settings: Row, measurements: Sequence[tuple[Row, Measurement]]
) -> dict[str, Any]:
    """Write every output, and return what `results.json` holds. Each measurement comes with its detector's columns."""
    versions = {package: version(package) for package in ("patchcanary", "torch", "numpy", "faster-coco-eval")}
    detectors = [measured.provenance for _, measured in measurements if measured.provenance]
    settings = settings | {"detectors": detectors, "versions": versions}
    results: dict[str, Any] = {"format": RESULTS_FORMAT, "mode": mode, "settings": settings}
    for name in TABLES:
        results[name] = [own | row for own, measured in measurements for row in measured.tables.get(name, ())]
    records = (json.dumps(own | record) + "\n" for own, measured in measurements for record in measured.records)
    write_atomically(out / "results.json", json.dumps(results, indent=1).encode())
    write_atomically(out / "records.jsonl", "".join(records).encode())
    for name in _OPTIONAL:
        (out / name).unlink(missing_ok=True)  # An earlier run wrote it, and this one may not.
    write_report(results, out, [picture for _, measured in measurements for picture in measured.pictures])
    return results


def write_report(results: Results, out: Path, pictures: Sequence[Picture] = ()) -> None:
    """Write what `read_results` gave as HTML, Markdown, LaTeX, CSV and PDF figures, into the folder `out`."""
    tables, figures, examples = list(tables_of(results)), list(draw_figures(results)), sample(pictures, 2)
    others = [picture for picture in sample(pictures, 12) if picture not in examples]
    page = {"conclusion": conclusion_of(results), "examples": examples, "others": others, "figures": figures}
    texts = {
        "report.html": render("bench/report/report.html.jinja", tables=tables, settings=results["settings"], **page),
        "results.md": render("bench/report/results.md.jinja", tables=tables),
        "results.tex": render("bench/report/results.tex.jinja", tables=tables),
        "report.tex": render("bench/report/results.tex.jinja", tables=tables, is_document=True),
        **{_CSV_NAMES[table]: as_csv(results[table]) for table in TABLES if results[table]},
    }
    for name, text in texts.items():
        write_atomically(out / name, text.encode(errors="replace"))
    for chart, pdf, _ in figures:
        write_atomically(out / f"figure-{chart.name}.pdf", pdf)


def conclusion_of(results: Results) -> list[str]:
    """What the benchmark found, in a few sentences."""
    by_detector = [
        {"detector": detector} | {name: where(results[name], detector=detector) for name in TABLES}
        for detector in distinct((row for name in TABLES for row in results[name]), "detector")
    ]
    return sentences("bench/report/conclusion.jinja", results=results, by_detector=by_detector)


def render(template: str, **values: object) -> str:
    """Fill in the template at this path in the package. It can call the functions of `tables` as `t`."""
    return _ENVIRONMENT.get_template(template).render(values)


def sentences(template: str, **values: object) -> list[str]:
    """The items of a template that is a list, each of which starts a line with `- `."""
    text = _ENVIRONMENT.overlay(finalize=_on_one_line).get_template(template).render(values)
    return [*map(_on_one_line, re.split(r"^ *- ", text, flags=re.MULTILINE)[1:])]


def as_csv(rows: Sequence[tables.Row]) -> str:
    """One table of the results, with each rate's count, total and interval."""
    lines, buffer = [], io.StringIO()
    for row in map(tables.flattened, rows):
        counts = row.pop("counts", {}).items()
        row |= {f"{name}_{part}": value for name, rate in counts if rate for part, value in rate.items()}
        # A spreadsheet would run a name that starts like a formula.
        row |= {
            key: f"'{text}" for key, text in row.items() if isinstance(text, str) and re.match(r"\s*[=+\-@\t\r]", text)
        }
        lines.append({key: value for key, value in row.items() if key != "roc"})
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for line in lines for key in line)))
    writer.writeheader()
    writer.writerows(lines)
    return buffer.getvalue()


def latex_text(text: str) -> str:
    r"""The text for plain pdfLaTeX. A letter that its fonts lack would stop it, and so becomes its code point.

    >>> print(latex_text("café_人--"))
    caf\'{e}\_{[}U+4EBA{]}-{}-
    """
    # Two hyphens would be set as one dash.
    parts = re.split("(?<=-)(?=-)", unicodedata.normalize("NFC", _on_one_line(text)))
    return "{}".join("".join(map(_latex_letter, part)) for part in parts)


def _latex_letter(letter: str) -> str:
    if letter in _LATEX_COMMANDS or " " <= letter <= "~":
        return _LATEX_COMMANDS.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(letter):04X}{{]}}"


def _percent(share: float, decimals: int = 0) -> str:
    return f"{share:.{decimals}%}"


def _on_one_line(value: object) -> str:
    return " ".join(str(value).split())


_ENVIRONMENT = Environment(
    loader=PackageLoader("patchcanary", "."), autoescape=select_autoescape(["html.jinja"]), trim_blocks=True
)
_ENVIRONMENT.globals |= {"t": tables, "counted": counted}
_ENVIRONMENT.filters |= {
    "base64": lambda content: b64encode(content).decode(),
    "latex": latex_text,
    "markdown": lambda text: re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", _on_one_line(text)),
    "percent": _percent,
}
