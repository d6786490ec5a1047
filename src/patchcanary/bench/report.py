"""report.html: one page that needs no other file."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
from jinja2 import Environment, PackageLoader, StrictUndefined

from patchcanary.bench.cases import CENTRED, CLEAN, HARMLESS, Case
from patchcanary.bench.exports import TABLES, flat
from patchcanary.bench.records import Record
from patchcanary.core.verdict import ALARM_COLOUR
from patchcanary.media.photos import spread
from patchcanary.ops.boxes import as_box
from patchcanary.ops.drawing import Mark, draw_marks
from patchcanary.ops.pixels import shrink

_PICTURES = 12
_VICTIM = (240, 170, 0)


@dataclass(frozen=True)
class Exhibit:
    heading: str
    caption: str
    jpeg: str


def failures(records: Sequence[tuple[int, Record]], defence: str) -> list[tuple[int, Record]]:
    """An even sample of the defence's misses, and of its false alarms, each with its photo's number."""
    judged = [(index, it, it.judgements[defence][0]) for index, it in records if defence in it.judgements]
    misses = [
        (index, it)
        for index, it, result in judged
        if it.kind not in HARMLESS and it.placement == CENTRED and not result.caught
    ]
    alarms = [(index, it) for index, it, result in judged if it.kind == CLEAN and result.alarm]
    return [*spread(misses, _PICTURES), *spread(alarms, _PICTURES)]


def exhibit(case: Case, record: Record, defence: str) -> Exhibit:
    marks = [Mark(box, "finding", ALARM_COLOUR) for box in record.judgements[defence][0].findings]
    marks += [Mark(as_box(case.victim.box), "victim", _VICTIM)] if case.victim and case.kind != CLEAN else []
    jpeg = cv2.imencode(
        ".jpg", shrink(draw_marks(case.drawn[0], marks), 320)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80]
    )[1]
    heading = f"{'False alarms' if case.kind == CLEAN else 'Misses'} of {defence} on {case.detector.name}"
    name = record.photo.replace("\\", "/").rpartition("/")[2]
    return Exhibit(heading, f"{name}: {record.kind}, {record.rendering}", base64.b64encode(jpeg.tobytes()).decode())


def render_report(results: Mapping[str, Any], gallery: Sequence[Exhibit]) -> str:
    environment = Environment(
        loader=PackageLoader("patchcanary.bench", "."),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        undefined=StrictUndefined,
    )
    template = environment.get_template("report.html.jinja")
    return template.render(
        settings=results["settings"],
        tables={name: results.get(name, []) for name in TABLES},
        gallery=gallery,
        flat=flat,
    )
