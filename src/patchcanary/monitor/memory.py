"""What one camera knows to be harmless. A coat on a hook misleads in every frame, so more frames do not help."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, Window, shape_of

_SIDE, _PART_SIDE = 32, 6
_SAME_PLACE, _INSIDE = 0.5, 0.9
"""A box is at a place if it has this IoU with it, or this share of it lies inside."""
_SHAKE = 0.003
"""How far the camera may have moved, as a share of the picture's longer side."""
_LEAST_CONTRAST = 12.0
"""The least contrast, in grey levels. Without it, the noise of a plain surface would count as its pattern."""
_MOST_DIFFERENCE = 0.6
"""The largest difference between two looks of one thing, in units of their own contrast."""
_MOST_LEARNED = 500
_MARGIN = 4.0
"""What is learned is forgiven this many log-odds more than it gave, since its next examination may give more."""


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


@dataclass(frozen=True)
class Learned:
    """A thing in clean footage, and the log-odds to forgive it."""

    look: Appearance
    discount: float


class Memory:
    """Ignore zones, dismissed incidents, and what clean footage showed. The last two are tied to a place and a look."""

    def __init__(self, most_discount: float) -> None:
        self.ignored = geometry.stack([])
        """(N, 4) zones in shares of the picture. An object centred in one is never examined."""
        self.dismissals: list[Dismissal] = []
        """Incidents that were judged false. It may be replaced at any time."""
        self.learned: deque[Learned] = deque(maxlen=_MOST_LEARNED)
        self._most_discount = most_discount

    def is_ignored(self, box: Floats, shape: Shape) -> bool:
        """Whether a (4,) box in a picture of `shape` is centred in an ignore zone."""
        if not len(self.ignored):
            return False
        centre = geometry.centres(box) / np.array(shape[::-1])
        return bool(((self.ignored[:, :2] <= centre) & (centre <= self.ignored[:, 2:])).all(1).any())

    def dismissal_of(self, pixels: Pixels, box: Floats) -> str | None:
        """The dismissed incident that has the place and the look of what is in this box, if any."""
        return next((dismissal.incident for dismissal in self.dismissals if dismissal.look.is_at(pixels, box)), None)

    def learn(self, pixels: Pixels, box: Floats, odds: float) -> None:
        """Remember that what is in this box of the picture is harmless, though it gave these log-odds."""
        if (discount := min(odds + _MARGIN, self._most_discount)) > self.discount(pixels, box):
            self.learned.append(Learned(Appearance.of(pixels, box), discount))

    def discount(self, pixels: Pixels, box: Floats) -> float:
        """The log-odds to forgive what is in this box: 0 unless it has the place and the look of a learned thing."""
        return max((thing.discount for thing in self.learned if thing.look.is_at(pixels, box)), default=0.0)
