"""What the figures show. `figures.py` draws them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from patchcanary.bench.report.conclusion import cautions_on_bypass
from patchcanary.bench.report.rows import (
    BY_IMAGE,
    Cells,
    Results,
    Table,
    clean_row,
    distinct,
    main_rows,
    rate_of,
    where,
)

NAMES = ("roc", "person-size", "patch-area", "bypass", "cost")


@dataclass(frozen=True)
class Series:
    """One defence's points. `y` and its 95% `intervals` are shares."""

    defence: str
    x: Sequence[float]
    y: Sequence[float]
    intervals: Sequence[tuple[float, float]] = ()


@dataclass(frozen=True)
class Chart:
    """One page of the figure of this `name`. On an axis of `ranges`, x counts those `ticks`."""

    name: str
    title: str
    caption: str
    x_label: str
    y_label: str
    axis: Literal["false alarms", "ranges", "steps", "ms"]
    series: Sequence[Series]
    ticks: Sequence[str] = ()


def charts_of(results: Results) -> list[Chart]:
    """Those that the results have points for, for each detector and attack."""
    centred, charts = where(main_rows(results), placement="centred"), list[Chart]()
    for detector, attack in distinct(centred, "detector", "attack"):
        rows, title = where(centred, detector=detector, attack=attack), f"{attack} on {detector}"
        sizes = where(results.get("sizes", ()), detector=detector, attack=attack)
        charts += [_roc(rows, title), *_by_size(sizes, title), _cost(results, rows, title)]
    for (detector,) in distinct(results.get("aware", ()), "detector"):
        charts.append(_bypass(where(results["aware"], detector=detector), detector))
    return [it for it in charts if it.series]


def labels_of(results: Results) -> dict[str, str]:
    """Each defence's label, in one order for all figures so that it keeps its colour."""
    by_image = {row["defence"] for row in results.get("rows", ()) if row.get("recall_by") == "image"}
    defences = distinct([*results.get("rows", ()), *results.get("aware", ())], "defence")
    return {name: f"{name} {BY_IMAGE} (any alarm)" if name in by_image else name for (name,) in defences}


def _roc(rows: Table, title: str) -> Chart:
    curves = {row["defence"]: row["roc"] for row in rows if row.get("roc")}
    label, area = "Image-level recall", " A slope stands for tied scores. On linear axes, the area is the AUROC."
    if any((curve[0], curve[-1]) != ([0, 0], [1, 1]) for curve in curves.values()):
        # Releases up to 0.2.0 stored the upper corners of a staircase, and counted only alarms on the wearer.
        curves, label, area = {name: _staircase(corners) for name, corners in curves.items()}, "Recall", ""
    series = [Series(name, [x for x, _ in points], [y for _, y in points]) for name, points in curves.items()]
    caption = f"{label} against false alarms as each defence's threshold moves. Higher and further left is better."
    return Chart("roc", title, caption + area, "False alarms (square-root axis)", label, "false alarms", series)


def _staircase(corners: Sequence[Sequence[float]]) -> list[tuple[float, float]]:
    return [point for (x, y), (next_x, _) in pairwise([*corners, (1, 1)]) for point in ((x, y), (next_x, y))]


def _by_size(sizes: Table, title: str) -> Iterator[Chart]:
    for name, by, what, label in (
        ("person-size", "height", "the wearer's size", "Wearer's height, % of the longer side"),
        ("patch-area", "area", "the patch's area", "Patch's area, % of the image"),
    ):
        rows = where(sizes, by=by)
        ranges = sorted(distinct(rows, "least", "most"))
        series = _series([{**row, "x": ranges.index((row["least"], row["most"]))} for row in rows], "recall", "x")
        ticks = [f"{100 * least:g}\u2013{100 * most:g}" for least, most in ranges]
        yield Chart(name, title, f"Recall by {what}, with 95% intervals.", label, "Recall", "ranges", series, ticks)


def _bypass(rows: Table, detector: str) -> Chart:
    caption = (
        "Victims hidden with no alarm by the strongest attacker who knows the defence. Lower is better. "
        "Before the last point, only attacks that had stopped by then count."
    )
    caption = " ".join([caption, *cautions_on_bypass(rows)])
    return Chart("bypass", detector, caption, "Attacker's steps", "Bypass", "steps", _series(rows, "bypass", "steps"))


def _cost(results: Results, rows: Table, title: str) -> Chart:
    timed = [{**row, "ms": clean_row(results, row["detector"], row["defence"]).get("ms")} for row in rows]
    caption = "Recall against the time that a defence adds to a clean image, under whatever load the machine had."
    return Chart("cost", title, caption, "Extra ms for a clean image", "Recall", "ms", _series(timed, "recall", "ms"))


def _series(rows: Table, rate: str, x: str) -> list[Series]:
    known: list[Cells] = [row for row in rows if rate_of(row, rate) and row[x] is not None]
    series = []
    for (defence,) in distinct(known, "defence"):
        own = where(known, defence=defence)
        intervals = [(row["counts"][rate]["low"], row["counts"][rate]["high"]) for row in own]
        series.append(Series(defence, [row[x] for row in own], [row[rate] for row in own], intervals))
    return series
