"""`report.html`: one page that needs no other file."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from patchcanary.bench.report.conclusion import conclusion_of
from patchcanary.bench.report.figures import Drawing
from patchcanary.bench.report.grids import grids_of
from patchcanary.bench.report.rows import Results
from patchcanary.core.verdict import ALARM_COLOUR
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.drawing import Mark, draw_marks
from patchcanary.ops.pixels import Pixels, encode_jpeg, shape_of, shrink

CAUGHT, MISSED, FALSE_ALARM = "Caught by", "Missed by", "False alarm of"
PICTURES = {CAUGHT: 6, MISSED: 12, FALSE_ALARM: 12}
"""The most of each kind in the gallery."""

_SIDE, _QUALITY = 480, 75
_WEARER_COLOUR = (240, 170, 0)
_SURROUNDINGS = 1.6
"""The side of a picture, over that of the boxes in it."""
_EXAMPLES = 6


@dataclass(frozen=True)
class Picture:
    """One of the report's gallery, which groups them by `heading`. `jpeg` is in Base64."""

    heading: str
    caption: str
    jpeg: str

    @classmethod
    def of(cls, pixels: Pixels, wearers: Floats, alarms: Floats, heading: str, caption: str) -> "Picture":
        """The part of an (H, W, 3) image around these (N, 4) boxes, with them drawn on it."""
        shape, boxes = shape_of(pixels), np.concatenate([wearers, alarms])
        marked = geometry.enclosing(boxes) if len(boxes) else geometry.whole(*shape)
        square = geometry.around(geometry.centres(marked), max(_SURROUNDINGS * geometry.sizes(marked).max(), 32))
        left, top, right, bottom = geometry.clip(geometry.shift_inside(square, *shape), *shape).round().astype(int)
        part = shrink(pixels[top:bottom, left:right], _SIDE)
        placed = geometry.moved(boxes, -left, -top) * len(part) / (bottom - top)
        kinds = [("wearer", _WEARER_COLOUR)] * len(wearers) + [("alarm", ALARM_COLOUR)] * len(alarms)
        marks = [Mark(geometry.as_box(box), *kind) for box, kind in zip(placed, kinds, strict=True)]
        return cls(heading, caption, _base64(encode_jpeg(draw_marks(part, marks), _QUALITY)))


def render_report(results: Results, gallery: Sequence[Picture] = (), drawings: Sequence[Drawing] = ()) -> str:
    """The page for what a `results.json` holds. It opens with a few of the pictures, from each heading in turn."""
    environment = Environment(
        loader=PackageLoader("patchcanary.bench.report", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["base64"] = _base64
    groups = [[it for it in gallery if it.heading == name] for name in dict.fromkeys(it.heading for it in gallery)]
    in_turn = [it for turn in zip_longest(*groups) for it in turn if it][:_EXAMPLES]
    return environment.get_template("report.html.jinja").render(
        conclusion=conclusion_of(results),
        examples=[it for it in gallery if it in in_turn],
        others=[it for it in gallery if it not in in_turn],
        drawings=drawings,
        grids=grids_of(results),
        settings=results["settings"],
    )


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
