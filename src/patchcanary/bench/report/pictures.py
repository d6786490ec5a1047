"""Example pictures for a report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchcanary.core.verdict import ALARM_COLOUR
from patchcanary.media.sources import spread
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Mark, Pixels, draw_marks, encode_jpeg, shape_of, shrink

CAUGHT, MISSED, FALSE_ALARM = "Caught", "Missed", "False alarm"
_SIDE, _QUALITY = 480, 75
_WEARER_COLOUR = (240, 170, 0)
_SURROUNDINGS = 1.6
"""The side of a picture, over that of the boxes in it."""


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
