"""A model file's colour order, range of pixels and unit of boxes, and the test picture that checks them."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Array, array_namespace
from patchcanary.ops.pixels import GREY, Pixels, paste

UNIT, BYTES, IMAGENET, SIGNED = "0..1", "0..255", "imagenet", "-1..1"
RANGES = {
    UNIT: ((0, 0, 0), (255, 255, 255)),
    BYTES: ((0, 0, 0), (1, 1, 1)),
    IMAGENET: ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    SIGNED: ((127.5, 127.5, 127.5), (127.5, 127.5, 127.5)),
}
"""For each range, the offsets that are subtracted from RGB values in 0..255, and the divisors that follow."""

_WORDS: dict[str, tuple[str, Any]] = {
    "rgb": ("bgr", False),
    "bgr": ("bgr", True),
    **{name: ("pixels", name) for name in RANGES},
    "pixel-boxes": ("relative_boxes", False),
    "relative-boxes": ("relative_boxes", True),
}
_PORTRAIT_BOXES = geometry.stack([(4, 32, 168, 224), (172, 80, 254, 176)])
_LEAST_SCORE, _LEAST_IOU = 0.25, 0.5
_LEAST_REACTION = 30
"""In pixels. The test picture moves some box of a YOLO by over 150, but by about 10 if it is 255 times too faint."""


@dataclass(frozen=True)
class Convention:
    """The pixels that a model takes, and whether its boxes are relative (in 0..1) or in pixels.

    >>> str(Convention().told("bgr, 0..255"))
    'bgr,0..255,pixel-boxes'
    """

    bgr: bool = False
    pixels: str = UNIT
    relative_boxes: bool = False

    def __str__(self) -> str:
        return ",".join(word for word, (field, value) in _WORDS.items() if getattr(self, field) == value)

    def told(self, text: str) -> "Convention":
        """This convention, with the changes that the words of `--convention` state."""
        stated: dict[str, Any] = {}
        for word in text.lower().replace(",", " ").split() or [""]:
            if word not in _WORDS:
                raise PatchcanaryError(f"--convention takes words from {', '.join(_WORDS)}, not {word!r}")
            field, value = _WORDS[word]
            if stated.setdefault(field, value) != value:
                raise PatchcanaryError(f"--convention {text} contradicts itself: leave out {word} or its opposite")
        return replace(self, **stated)

    def prepare(self, planes: Array) -> Array:
        """The model's input, from (B, 3, H, W) RGB values in 0..255, as a NumPy array or a tensor."""
        xp = array_namespace(planes)
        offset, divisor = xp.asarray(RANGES[self.pixels], dtype=xp.float32, device=planes.device)
        if self.pixels in (IMAGENET, SIGNED):
            planes = planes - offset[:, None, None]
        if self.pixels != BYTES:
            planes = planes * (1 / divisor[:, None, None])
        return xp.flip(planes, axis=1) if self.bgr else planes


def trial_picture() -> Pixels:
    """The US Navy's public-domain portrait of Grace Hopper, large and small on a grey square."""
    portrait = cv2.imdecode(np.fromfile(ASSETS / "person.jpg", np.uint8), cv2.IMREAD_COLOR)
    picture = np.full((256, 256, 3), GREY, np.uint8)
    for box in _PORTRAIT_BOXES:
        picture = paste(picture, cv2.cvtColor(portrait, cv2.COLOR_BGR2RGB), box)
    return picture


def sees_person(detector: Detector) -> bool:
    """Whether the detector finds a person at one of the portrait's places in the test picture."""
    [found] = detector.on_windows([trial_picture()])
    is_person = found.scores[:, detector.class_ids(["person"])].max(-1) > _LEAST_SCORE
    return bool((geometry.iou(found.boxes[is_person], _PORTRAIT_BOXES) > _LEAST_IOU).any())


def reacts_to_picture(detector: Detector) -> bool:
    """Whether the test picture moves the raw boxes from where a blank picture leaves them. Final boxes cannot tell."""
    if detector.final_boxes_only:
        return False
    picture = trial_picture()
    [shown], [blank] = detector.on_windows([picture]), detector.on_windows([np.full_like(picture, GREY)])
    return bool(np.abs(shown.boxes - blank.boxes).max() > _LEAST_REACTION)
