"""Second looks: a window around a suspect, changed at random, in which a hidden object may be seen again.

No change depends on what a patch looks like. Some paint over it, so no patch can be trained to survive them all.
"""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator

from patchcanary.guard.settings import LookSettings
from patchcanary.guard.suspects import Suspect
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape
from patchcanary.ops.windows import Window
from patchcanary.repair.completion import Mask
from patchcanary.repair.regions import Region

Change = Literal["median", "erosion", "opening", "paint", "blur", "grey"]
FLATTENING: tuple[Change, ...] = ("median", "erosion")
"""Real prints survive a change of scale, and yield to these."""
ANY_CHANGE: tuple[Change, ...] = ("median", "erosion", "opening", "paint", "blur", "grey")

_ROUND = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (15, 15)).astype(bool)


@dataclass(frozen=True)
class Look:
    """One draw: the window, the change, the (H, W) part of the window that changes, and the filter's side in pixels."""

    window: Window
    change: Change
    area: Mask
    kernel: int

    @classmethod
    def draw(cls, suspect: Suspect, change: Change, frame: Shape, settings: LookSettings, rng: Generator) -> "Look":
        """A random look at a suspect in a frame of this shape."""
        window = look_window(suspect.box, frame, settings, rng)
        extent = geometry.sizes(window.from_frame(suspect.box)).max()
        kernel = max(int(extent * rng.uniform(*settings.kernel)) | 1, 3)
        return cls(window, change, _changed_area(suspect, change, window, settings), kernel)

    def apply(self, view: Pixels) -> Pixels:
        """A changed copy of the window's pixels."""
        if not self.area.any():
            return view
        left, top, width, height = cv2.boundingRect(self.area.view(np.uint8))
        part = np.s_[top : top + height, left : left + width]
        result = view.copy()
        np.copyto(result[part], self._changed(view[part], self.area[part]), where=self.area[part][..., None])
        return result

    def _changed(self, pixels: Pixels, area: Mask) -> Pixels:
        match self.change:
            case "median":
                return cv2.medianBlur(pixels, self.kernel)
            case "erosion":
                return cv2.medianBlur(cv2.erode(pixels, None), self.kernel)
            case "opening":
                return cv2.morphologyEx(pixels, cv2.MORPH_OPEN, np.ones((self.kernel - 2,) * 2, np.uint8))
            case "blur":
                return cv2.blur(pixels, (self.kernel // 2 + 1,) * 2)
            case "grey":
                return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
            case _:
                return _two_tones(pixels, area)


def look_window(box: Floats, frame: Shape, settings: LookSettings, rng: Generator, side: int | None = None) -> Window:
    """A window around a (4,) box, at a random scale, aspect and place, and mirrored half of the time."""
    size, side = geometry.sizes(box), side or settings.window
    zoom = min(rng.uniform(*settings.fill) * side / max(size.max(), 1), settings.most_zoom)
    zooms = zoom * np.array([1 + rng.uniform(-1, 1) * settings.stretch, 1])
    centre = geometry.centres(box) + rng.uniform(-1, 1, 2) * settings.shift * size
    return Window.around(centre, zooms, (side, side), frame, mirrored=rng.random() < 0.5)


def head_window(box: Floats, settings: LookSettings, rng: Generator) -> Window:
    """A window that ends just below the shoulders of a (4,) box. No pattern on the body is in it at all."""
    width, height = geometry.sizes(box)
    shown = rng.uniform(*settings.head) * height
    extent = max(np.ceil(settings.head_margin[0] * width), np.ceil(settings.head_margin[1] * shown), 1)
    left, bottom = round(geometry.centres(box)[0] - extent / 2), round(box[1] + shown)
    region = np.array([left, bottom - extent, left + extent, bottom], np.float32)
    return Window(region, settings.head_window, settings.head_window, mirrored=rng.random() < 0.5)


def _changed_area(suspect: Suspect, change: Change, window: Window, settings: LookSettings) -> Mask:
    """Filters take the body, and leave the head by which a person is known. Paint needs an outline to keep."""
    if change == "grey":
        return np.ones(window.shape, bool)
    x1, y1, x2, y2 = suspect.box
    shoulders, ankles = (y1 + share * (y2 - y1) for share in settings.body)
    body = Region.filling(np.array([x1, shoulders, x2, ankles], np.float32))
    if change != "paint":
        return body.seen_in(window)
    if suspect.silhouette is None:
        return Region(body.box, _ROUND).seen_in(window) | suspect.patch.seen_in(window)
    below_head = Region.filling(np.array([x1, shoulders, x2, y2], np.float32))
    return suspect.silhouette.seen_in(window) & below_head.seen_in(window)


def _two_tones(pixels: Pixels, area: Mask) -> Pixels:
    """A plain top in the area's mean colour, over darker trousers."""
    colour = np.array(cv2.mean(pixels, area.view(np.uint8))[:3])
    painted = np.empty_like(pixels)
    waist = len(pixels) // 2
    painted[:waist], painted[waist:] = 0.8 * colour, 0.4 * colour
    return painted
