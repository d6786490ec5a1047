"""What is normal for one camera: the objects that it detects, and the harmless things that keep giving evidence."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from patchcanary.core.detections import Detections
from patchcanary.monitor.dismissals import Dismissal
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, shape_of
from patchcanary.ops.windows import Window

_LOOK_SIDE = 16
_SAME_PLACE = 0.5
_MOST_HARMLESS, _HEIGHTS_KEPT, _HEIGHTS_NEEDED = 500, 500, 20
_SURELY_DETECTED = 0.6


@dataclass(frozen=True)
class Harmless:
    """A thing that is known to be harmless: its (4,) place in shares of the picture, its look, and its log-odds."""

    place: Floats
    look: Floats
    odds: float


class Baseline:
    """A camera's false alarms repeat, as with a coat on a hook, so no vote over frames can remove them."""

    def __init__(self, settings: MonitorSettings) -> None:
        self.ignored = geometry.stack([])
        """(N, 4) zones in shares of the picture. An object centred in one is never examined."""
        self.harmless: deque[Harmless] = deque(maxlen=_MOST_HARMLESS)
        self.dismissals: list[Dismissal] = []
        """Incidents that were judged false. It may be replaced at any time."""
        self._heights: deque[float] = deque(maxlen=_HEIGHTS_KEPT)
        self._settings = settings

    def is_ignored(self, box: Floats, shape: Shape) -> bool:
        """Whether a (4,) box in a picture of `shape` is centred in an ignore zone."""
        if not len(self.ignored):
            return False
        centre = geometry.centres(_as_shares(box, shape))
        return bool(((self.ignored[:, :2] <= centre) & (centre <= self.ignored[:, 2:])).all(1).any())

    def dismissal_of(self, pixels: Pixels, box: Floats) -> str | None:
        """The dismissed incident that has the place and the look of what is in this box, if any."""
        return next((it.incident for it in self.dismissals if it.look.is_at(pixels, box)), None)

    def learn(self, pixels: Pixels, box: Floats, odds: float) -> None:
        """Remember that what is in this box of the picture is harmless, though it gave these log-odds."""
        if all(it.odds < odds for it in self._alike(pixels, box)):
            self.harmless.append(Harmless(_as_shares(box, shape_of(pixels)), _look_of(pixels, box), odds))

    def discount(self, pixels: Pixels, box: Floats) -> float | None:
        """The log-odds to forgive what is in this box, or None unless it has the place and look of a harmless thing."""
        if not (alike := self._alike(pixels, box)):
            return None
        excess = max(it.odds for it in alike) - self._settings.neutral_odds + self._settings.odds_per_unit
        return min(max(excess, 0), self._settings.most_discount)

    def note(self, detections: Detections, shape: Shape) -> None:
        """Remember how tall the protected objects are that the camera surely detects."""
        sure = detections.boxes[detections.scores >= _SURELY_DETECTED]
        self._heights.extend((geometry.sizes(sure)[:, 1] / shape[0]).tolist())

    def clear_height(self) -> float:
        """The share of the picture's height from which the detector should not miss an object."""
        if len(self._heights) < _HEIGHTS_NEEDED:
            return self._settings.clear_height
        return min(float(np.median(self._heights)), self._settings.clear_height)

    def _alike(self, pixels: Pixels, box: Floats) -> list[Harmless]:
        """The harmless things that have the place and the look of what is in this box."""
        places = geometry.stack(it.place for it in self.harmless)
        near = np.flatnonzero(geometry.iou(places, _as_shares(box, shape_of(pixels))[None])[:, 0] >= _SAME_PLACE)
        size = geometry.whole(*shape_of(pixels))[[2, 3, 2, 3]]
        # Compared in the learned box, since a second look's own box moves a little from draw to draw.
        return [
            it
            for it in (self.harmless[index] for index in near)
            if float(it.look @ _look_of(pixels, it.place * size)) >= self._settings.same_look
        ]


def _as_shares(box: Floats, shape: Shape) -> Floats:
    return box / geometry.whole(*shape)[[2, 3, 2, 3]]


def _look_of(pixels: Pixels, box: Floats) -> Floats:
    """A unit vector of the box's pixels, which a change of brightness or contrast leaves as it is."""
    values = Window(box, _LOOK_SIDE, _LOOK_SIDE).cut(pixels).astype(np.float32)
    values = (values - values.mean((0, 1))).ravel()
    return values / (np.linalg.norm(values) + 1e-6)
