"""The figures, one column of a paper wide: as PDF files, and as SVG for the report."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.path import Path

from patchcanary.bench.report.charts import NAMES, Chart, charts_of, labels_of
from patchcanary.bench.report.rows import Results
from patchcanary.ops.boxes import Floats

_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
"""Okabe and Ito's, which colour-blind readers can tell apart. Markers and dashes do that in grey print."""
_MARKERS, _DASHES = "os^DvPX<>*", ("-", "--", "-.", ":")
_FONT = "DejaVu Sans"
_POINTS_ON_A_SLOPE = 40
_WIDTH, _PLOT_HEIGHT, _LEGEND_ROW = 3.4, 2.5, 0.15
"""In inches."""
_LETTERS_ACROSS = 50
_MS_TICKS = 0, 10, 30, 100, 300, 1000, 3000, 30000
_STYLE: dict[Any, Any] = {
    **{"font.family": _FONT, "font.size": 8, "axes.titlesize": 8, "legend.fontsize": 7, "legend.frameon": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.color": "#e5e5e5"},
    **{"lines.linewidth": 1.2, "lines.markersize": 4},
    # Publishers refuse Type 3 fonts, and a $ in a name is no formula.
    **{"pdf.fonttype": 42, "text.parse_math": False, "text.usetex": False, "svg.hashsalt": "patchcanary"},
}


@dataclass(frozen=True)
class Drawing:
    """The figure of this `name`. The `pdf` has a page for each detector and attack, and the `svg` is its first."""

    name: str
    caption: str
    pdf: bytes
    svg: bytes


def draw_figures(results: Results) -> list[Drawing]:
    """Each figure that the results have points for."""
    charts, labels, drawings = charts_of(results), labels_of(results), []
    with matplotlib.rc_context(_STYLE):
        for own in filter(None, ([it for it in charts if it.name == name] for name in NAMES)):
            pages, pdf, svg = [_figure(chart, labels) for chart in own], io.BytesIO(), io.BytesIO()
            with PdfPages(pdf, metadata={"CreationDate": None}) as file:
                for page in pages:
                    file.savefig(page)
            pages[0].savefig(svg, format="svg", metadata={"Date": None})
            drawings.append(Drawing(own[0].name, own[0].caption, pdf.getvalue(), svg.getvalue()))
    return drawings


def _figure(chart: Chart, labels: Mapping[str, str]) -> Figure:
    names = [_printable(labels[it.defence]) for it in chart.series]
    columns = min(max(_LETTERS_ACROSS // (max(map(len, names)) + 6), 1), len(names))
    legend_height = _LEGEND_ROW * -(-len(names) // columns) + 0.1
    height = _PLOT_HEIGHT + legend_height
    figure = Figure((_WIDTH, height))
    axes = figure.add_axes((0.18, (legend_height + 0.4) / height, 0.76, (_PLOT_HEIGHT - 0.65) / height))
    lines = [_plot(axes, chart, number, list(labels).index(it.defence)) for number, it in enumerate(chart.series)]
    axes.set(title=_printable(chart.title), xlabel=chart.x_label, ylabel=chart.y_label, ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    _set_x_axis(axes, chart)
    figure.legend(lines, names, loc="lower center", ncols=columns, columnspacing=1.2, labelspacing=0.4)
    return figure


def _plot(axes: Axes, chart: Chart, number: int, style: int) -> Line2D:
    series, colour = chart.series[number], _COLOURS[style % len(_COLOURS)]
    x = _side_by_side(chart, number)
    dashes = "" if chart.axis == "ms" else _DASHES[style % len(_DASHES)]
    if not series.intervals:
        # A slope is straight on a linear axis, so it takes many points to draw on this one.
        curve = Path(np.column_stack([x, series.y])).interpolated(_POINTS_ON_A_SLOPE).vertices
        return axes.plot(*np.transpose(curve), color=colour, linestyle=dashes)[0]
    axes.vlines(x, *np.transpose(series.intervals), color=colour, linewidth=0.7, alpha=0.6)
    return axes.plot(x, series.y, color=colour, linestyle=dashes, marker=_MARKERS[style % len(_MARKERS)])[0]


def _side_by_side(chart: Chart, number: int) -> Floats:
    """The x of this series, moved a little where all share it, so that the intervals do not cover each other."""
    x, shift = np.array(chart.series[number].x), (number + 0.5) / len(chart.series) - 0.5
    if chart.axis == "steps":
        budgets = [it for series in chart.series for it in series.x]
        return x * (max(budgets) / min(budgets)) ** (0.07 * shift)
    return x + 0.4 * shift if chart.axis == "ranges" else x


def _set_x_axis(axes: Axes, chart: Chart) -> None:
    values = sorted({x for series in chart.series for x in series.x})
    match chart.axis:
        case "false alarms":
            axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.abs(x) ** 0.5, lambda x: x * np.abs(x)))
            axes.set(xlim=(-0.0004, 1), xticks=(0, 0.02, 0.1, 0.25, 0.5, 1))
            axes.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
        case "ranges":
            axes.set_xticks(range(len(chart.ticks)), chart.ticks)
            axes.set_xlim(-0.5, len(chart.ticks) - 0.5)
        case "steps":
            axes.set_xscale("log")
            axes.set_xticks(values, map(str, values))
        case "ms":
            axes.set_xscale("symlog", linthresh=10, linscale=0.5)
            most = max(2 * values[-1], 12)
            axes.set(xlim=(-1, most), xticks=[it for it in _MS_TICKS if it <= most])
            axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()


def _printable(text: str) -> str:
    """On one line that fits. A letter that the font lacks becomes its code point, as in the LaTeX tables."""
    font = font_manager.get_font(font_manager.findfont(_FONT))
    text = "".join(it if font.get_char_index(ord(it)) else f"[U+{ord(it):04X}]" for it in " ".join(text.split()))
    half = _LETTERS_ACROSS // 2
    return text if len(text) <= _LETTERS_ACROSS else f"{text[:half]}…{text[1 - half :]}"
