"""The report's pictures, as JPEG files."""

from collections.abc import Iterable, Sequence

import numpy as np

from patchcanary.core.verdict import ALARM_COLOUR
from patchcanary.media.images import encode_image
from patchcanary.ops.boxes import as_box
from patchcanary.ops.drawing import Mark, draw_marks
from patchcanary.ops.pixels import Pixels, shape_of, shrink
from patchcanary.protocol.playback import ClipResult, Truth

_SIDE = 640
_UNNOTICED_COLOUR = 200, 110, 0


def thumbnail(pixels: Pixels, marks: Iterable[Mark]) -> bytes:
    """An (H, W, 3) frame, scaled for the page, with marks whose boxes are in its own pixels."""
    gain = _SIDE / max(shape_of(pixels))
    scaled = [mark._replace(box=as_box(gain * np.array(mark.box))) for mark in marks]
    return encode_image(draw_marks(shrink(pixels, _SIDE), scaled), ".jpg")


def attack_picture(frames: Sequence[Pixels], truth: Truth, result: ClipResult) -> bytes:
    """The frame in which the incident started, or else one in which the wearer is hidden."""
    if result.caught:
        incident = result.on_walker[0]
        return thumbnail(frames[incident.frame], [Mark(incident.box, "incident", ALARM_COLOUR)])
    hidden = [
        (frame, box) for frame, box, is_hidden in zip(frames, truth.boxes, truth.hidden, strict=True) if is_hidden
    ]
    frame, box = hidden[len(hidden) // 2]
    return thumbnail(frame, [Mark(box, "hidden, no incident", _UNNOTICED_COLOUR)] if box else [])
