"""Recognising an incident that someone has dismissed as a false alarm: the same look at the same place."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Window, shape_of

_SIDE, _PART_SIDE = 32, 6
_SAME_PLACE, _INSIDE = 0.5, 0.9
"""A box is at a place if it has this IoU with it, or this share of it lies inside."""
_SHAKE = 0.003
"""How far the camera may have moved, as a share of the picture's longer side."""
_LEAST_CONTRAST = 12.0
"""The least contrast, in grey levels. Without it, the noise of a plain surface would count as its pattern."""
_MOST_DIFFERENCE = 0.6
"""The largest difference between two looks of one thing, in units of their own contrast."""


@dataclass(frozen=True, eq=False)
class Appearance:
    """A (4,) `place` in shares of the picture, and (32, 32, 3) RGB `pixels` of what was there.

    >>> picture = np.random.default_rng(0).integers(200, size=(90, 120, 3), dtype=np.uint8)
    >>> look = Appearance.of(picture, box := np.array([10.0, 10, 40, 70]))
    >>> look.is_at(picture + 30, box), look.is_at(picture[::-1], box)
    (True, False)
    """

    place: Floats
    pixels: Pixels

    @classmethod
    def of(cls, picture: Pixels, box: Floats) -> "Appearance":
        """What a (4,) box of an (H, W, 3) RGB picture holds."""
        box = geometry.clip(box, *shape_of(picture))
        return cls(box / _extent(picture), Window(box, _SIDE, _SIDE).cut(picture))

    @classmethod
    def from_bytes(cls, place: Sequence[float], pixels: bytes) -> "Appearance":
        """The look that was stored as `place.tolist()` and `pixels.tobytes()`."""
        return cls(np.array(place, np.float32), np.frombuffer(pixels, np.uint8).reshape(_SIDE, _SIDE, 3))

    def is_at(self, picture: Pixels, box: Floats) -> bool:
        """Whether a (4,) box of the picture is at this place, and that still looks the same in any brightness."""
        place = self.place * _extent(picture)
        if not geometry.duplicates(box[None], place[None], overlap=_SAME_PLACE, inside=_INSIDE).any():
            return False
        # The picture is cut at the stored place, since the box of one object moves a little from look to look.
        step = max(_SHAKE * max(shape_of(picture)), 1)
        shifted = (geometry.moved(place, step * right, step * down) for right, down in product((0, -1, 1), repeat=2))
        return any(self.difference(Appearance.of(picture, moved)) <= _MOST_DIFFERENCE for moved in shifted)

    def difference(self, other: "Appearance") -> float:
        """The RMS difference in the part that differs most, so that a small patch is not averaged away."""
        squares = np.square(_normalised(self.pixels) - _normalised(other.pixels)).mean(2)
        return float(np.sqrt(cv2.blur(squares, (_PART_SIDE, _PART_SIDE)).max()))


@dataclass(frozen=True)
class Dismissal:
    """The id of a dismissed `incident`, and its look when it started."""

    incident: str
    look: Appearance


def _extent(picture: Pixels) -> Floats:
    return geometry.whole(*shape_of(picture))[[2, 3, 2, 3]]


def _normalised(pixels: Pixels) -> Floats:
    values = cv2.GaussianBlur(pixels.astype(np.float32), (3, 3), 0)
    values -= values.mean((0, 1))
    return values / max(values.std(), _LEAST_CONTRAST)
