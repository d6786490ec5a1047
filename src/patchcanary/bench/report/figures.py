"""A report's example pictures, and its figures: one column of a paper wide, as PDF files and as SVG."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.ticker import PercentFormatter

from patchcanary.bench.report import tables
from patchcanary.bench.report.tables import BY_IMAGE, LAYOUT, Results, Row, distinct, where
from patchcanary.core.verdict import ALARM_COLOUR
from patchcanary.media.sources import spread
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Mark, Pixels, draw_marks, encode_jpeg, shape_of, shrink

_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
"""Okabe and Ito's, which colour-blind readers can tell apart. Markers and dashes do that in grey print."""
_MARKERS, _DASHES = "os^DvPX<>*", ("-", "--", "-.", ":")
_LETTERS_ACROSS = 50
_FALSE_ALARM_TICKS = 0, 0.02, 0.1, 0.25, 0.5, 1

CAUGHT, MISSED, FALSE_ALARM = "Caught", "Missed", "False alarm"
_SIDE, _QUALITY = 480, 75
_WEARER_COLOUR = (240, 170, 0)
_SURROUNDINGS = 1.6
"""An example picture's side is this many times the extent of the boxes in it."""


class Point(NamedTuple):
    """One defence's share `y` at `x`, which is a number or the name of a range, with its 95% interval."""

    defence: str
    x: Any
    y: float
    low: float = 0
    high: float = 0


@dataclass(frozen=True)
class Chart:
    """One page of the figure of this `name`."""

    name: str
    title: str
    points: Sequence[Point]
    caption: str
    x_label: str
    y_label: str


def draw_figures(results: Results) -> Iterator[tuple[Chart, bytes, bytes]]:
    """For each figure: its first chart, a PDF with a page for each detector and attack, and the first page as SVG."""
    charts = [chart for chart in charts_of(results) if chart.points]
    by_image = distinct((row for row in results["rows"] if row.get("recall_by") == "image"), "defence")
    # The defences have one order in all figures, so that each keeps its colour.
    defences = distinct([*results["rows"], *results["aware"]], "defence")
    legends = {name: _printable(f"{name} {BY_IMAGE} (any alarm)" if name in by_image else name) for name in defences}
    for own in filter(None, ([chart for chart in charts if chart.name == name] for name in LAYOUT["figures"])):
        pdf, svg = io.BytesIO(), io.BytesIO()
        with matplotlib.rc_context(LAYOUT["matplotlib"]), PdfPages(pdf, metadata={"CreationDate": None}) as file:
            for page in (pages := [_drawn(chart, legends) for chart in own]):
                file.savefig(page)
            pages[0].savefig(svg, format="svg", metadata={"Date": None})
        yield own[0], pdf.getvalue(), svg.getvalue()


def charts_of(results: Results) -> Iterator[Chart]:
    """What the figures show, for each detector and attack."""
    centred = where(tables.main_rows(results), placement="centred")
    for detector, attack in dict.fromkeys((row["detector"], row["attack"]) for row in centred):
        rows, title = where(centred, detector=detector, attack=attack), f"{attack} on {detector}"
        yield _roc(rows, title)
        for name, by in {"person-size": "height", "patch-area": "area"}.items():
            sizes = sorted(
                where(results["sizes"], detector=detector, attack=attack, by=by), key=lambda row: row["least"]
            )
            yield _chart(name, title, sizes, "recall", lambda row: f"{100 * row['least']:g}\u2013{100 * row['most']:g}")
        yield _chart("cost", title, rows, "recall", lambda row: tables.clean_row(results, row).get("ms"))
    for detector in distinct(results["aware"], "detector"):
        rows = where(results["aware"], detector=detector)
        chart = _chart("bypass", detector, rows, "bypass", lambda row: str(row["steps"]))
        yield replace(chart, caption=" ".join([chart.caption, *tables.bypass_cautions(rows)]))


def _chart(name: str, title: str, rows: Sequence[Row], rate: str, x_of: Callable[[Row], Any]) -> Chart:
    known = ((row, row["counts"][rate]) for row in rows if row[rate] is not None and x_of(row) is not None)
    points = [Point(row["defence"], x_of(row), row[rate], counts["low"], counts["high"]) for row, counts in known]
    return Chart(name, title, points, **LAYOUT["figures"][name])


def _roc(rows: Sequence[Row], title: str) -> Chart:
    curves, words = {row["defence"]: row["roc"] for row in rows if row.get("roc")}, LAYOUT["figures"]["roc"]
    if any((curve[0], curve[-1]) != ([0, 0], [1, 1]) for curve in curves.values()):
        # Releases up to 0.2.0 stored the upper corners of a staircase, and counted only alarms on the wearer.
        words = words | {"y_label": "Recall", "caption": "Recall against false alarms as the threshold moves."}
        for name, corners in curves.items():
            curves[name] = [(x, y) for (left, y), (right, _) in pairwise([*corners, (1, 1)]) for x in (left, right)]
    return Chart("roc", title, [Point(name, x, y) for name, curve in curves.items() for x, y in curve], **words)


def _drawn(chart: Chart, legends: dict[str, str]) -> Figure:
    series = {name: own for name in legends if (own := [point[1:] for point in chart.points if point.defence == name])}
    columns = max(_LETTERS_ACROSS // (max(len(legends[name]) for name in series) + 6), 1)
    figure = Figure((3.4, 2.6 + 0.15 * -(-len(series) // columns)), layout="constrained")
    axes, lines, ticks = figure.subplots(), [], list(dict.fromkeys(point.x for point in chart.points))
    for place, (name, points) in enumerate(series.items()):
        (x, y, low, high), number = zip(*points, strict=True), list(legends).index(name)
        style: dict[str, Any] = {"color": _COLOURS[number % len(_COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}
        if chart.name == "roc":
            # A slope is straight on a linear axis, so it takes many points to draw on a square-root one.
            alarms, recall = np.transpose(Path(np.column_stack([x, y])).interpolated(40).vertices)
            lines += axes.plot(np.sqrt(alarms), recall, **style)
            continue
        if chart.name != "cost":  # The defences stand side by side at each tick, so that every interval shows.
            x = tuple(ticks.index(tick) + 0.4 * ((place + 0.5) / len(series) - 0.5) for tick in x)
        axes.vlines(x, low, high, color=style["color"], linewidth=0.7, alpha=0.6)
        lines += axes.plot(x, y, marker=_MARKERS[number % len(_MARKERS)], **style)
    if chart.name == "roc":
        axes.set_xticks(np.sqrt(_FALSE_ALARM_TICKS), [f"{share:.0%}" for share in _FALSE_ALARM_TICKS])
    elif chart.name == "cost":
        axes.set_xscale("symlog", linthresh=10, linscale=0.5)
        axes.set_xlim(-1, max(2 * max(ticks), 12))
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.set(xticks=range(len(ticks)), xticklabels=ticks, xlim=(-0.5, len(ticks) - 0.5))
    axes.set(title=_printable(chart.title), xlabel=chart.x_label, ylabel=chart.y_label, ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(lines, [legends[name] for name in series], loc="outside lower center", ncols=columns)
    return figure


def _printable(text: str) -> str:
    """The text on one line that fits. A letter that the font lacks becomes its code point, as in the LaTeX tables."""
    font = font_manager.get_font(font_manager.findfont(LAYOUT["matplotlib"]["font.family"]))
    letters = " ".join(text.split())
    text = "".join(letter if font.get_char_index(ord(letter)) else f"[U+{ord(letter):04X}]" for letter in letters)
    half = _LETTERS_ACROSS // 2
    return text if len(text) <= _LETTERS_ACROSS else f"{text[:half]}…{text[1 - half :]}"


@dataclass(frozen=True)
class Picture:
    """An example of one `kind` of result: `CAUGHT`, `MISSED` or `FALSE_ALARM`."""

    kind: str
    caption: str
    jpeg: bytes

    @classmethod
    def of(cls, pixels: Pixels, wearers: Floats, alarms: Floats, kind: str, caption: str) -> "Picture":
        """The part of an (H, W, 3) image around these (N, 4) boxes, with them drawn on it."""
        shape, boxes = shape_of(pixels), np.concatenate([wearers, alarms])
        marked = geometry.enclosing(boxes) if len(boxes) else geometry.whole(*shape)
        square = geometry.around(geometry.centres(marked), max(_SURROUNDINGS * geometry.sizes(marked).max(), 32))
        left, top, right, bottom = geometry.clip(geometry.shift_inside(square, *shape), *shape).round().astype(int)
        part = shrink(pixels[top:bottom, left:right], _SIDE)
        placed = geometry.moved(boxes, -left, -top) * len(part) / (bottom - top)
        styles = [("wearer", _WEARER_COLOUR)] * len(wearers) + [("alarm", ALARM_COLOUR)] * len(alarms)
        marks = [Mark(geometry.as_box(box), *style) for box, style in zip(placed, styles, strict=True)]
        return cls(kind, caption, encode_jpeg(draw_marks(part, marks), _QUALITY))


def sample(pictures: Sequence[Picture], of_each_kind: int) -> list[Picture]:
    """An even sample of the catches, then of the misses, then of the false alarms."""
    by_kind = ([picture for picture in pictures if picture.kind == kind] for kind in (CAUGHT, MISSED, FALSE_ALARM))
    return [picture for own in by_kind for picture in spread(own, of_each_kind)]
