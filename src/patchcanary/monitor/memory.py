"""What one camera knows to be harmless. A coat on a hook misleads in every frame, so more frames do not help."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from patchcanary.monitor.dismissals import Appearance, Dismissal
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape

_MOST_LEARNED = 500
_MARGIN = 4.0
"""What is learned is forgiven this many log-odds more than it gave, since its next examination may give more."""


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
