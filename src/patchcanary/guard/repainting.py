"""Ways to take the texture off a suspect. None depends on what a patch looks like, and each is drawn at random."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator

from patchcanary.guard.settings import LookSettings
from patchcanary.guard.suspects import Suspect
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import GREY, Pixels, Window, shape_of
from patchcanary.repair.regions import Mask, Region, silhouette_in

Way = Literal["median", "erosion", "two tones", "dark"]
FILTERS: tuple[Way, ...] = ("median", "erosion")
"""These keep what is under the texture, so they can show that something is there. Real prints yield to them."""
PAINTS: tuple[Way, ...] = ("two tones", "dark")
"""These leave an attacker no say, and tell an attack from an honest miss best. But they can invent a person."""

_DARK_TONES = (25, 70)
_COVER = np.array([-0.08, 0.19, 0.08, -0.1], np.float32)
"""Moves the edges of a box to those of its cover, by these shares of its size. A person's head and feet stay free."""
_LARGEST_KERNEL = 7
"""A wider median filter is slow, so it is run on a smaller picture."""


@dataclass(frozen=True)
class Repainting:
    """One draw: the way, the (H, W) part of the window that changes, a filter's side in pixels and a paint's tone."""

    way: Way
    area: Mask
    kernel: int
    tone: int

    @classmethod
    def draw(
        cls, way: Way, suspect: Suspect, window: Window, view: Pixels, settings: LookSettings, rng: Generator
    ) -> "Repainting":
        """A random repainting of a suspect, in a window of its frame that has the pixels `view`."""
        extent = geometry.sizes(window.from_frame(suspect.box)).max()
        kernel = max(int(extent * rng.uniform(*settings.kernel)) | 1, 3)
        return cls(way, _area(way, suspect, window, view, settings), kernel, int(rng.integers(*_DARK_TONES)))

    def apply(self, view: Pixels) -> Pixels:
        """A repainted copy of the window's pixels."""
        if not self.area.any():
            return view
        left, top, width, height = cv2.boundingRect(self.area.view(np.uint8))
        part = np.s_[top : top + height, left : left + width]
        result = view.copy()
        np.copyto(result[part], self._repainted(view[part], self.area[part]), where=self.area[part][..., None])
        return result

    def _repainted(self, pixels: Pixels, area: Mask) -> Pixels:
        match self.way:
            case "median":
                return _median(pixels, self.kernel)
            case "erosion":
                return _median(cv2.erode(pixels, None), self.kernel)
            case "two tones":
                return _two_tones(pixels, area)
            case "dark":
                return np.full_like(pixels, self.tone)


def cover_of(box: Floats) -> Region:
    """The rectangle that hides any garment on the object in a (4,) box."""
    return Region.filling(box + _COVER * np.tile(geometry.sizes(box), 2))


def covered(view: Pixels, box: Floats) -> Pixels:
    """A copy of a window in which the cover of the object in the (4,) box is grey."""
    return np.where(cover_of(box).mask(shape_of(view))[..., None], np.uint8(GREY), view)


def _area(way: Way, suspect: Suspect, window: Window, view: Pixels, settings: LookSettings) -> Mask:
    """The body, without the head by which a person is known. Paint keeps their outline, from motion or from GrabCut."""
    x1, y1, x2, y2 = suspect.box
    shoulders, shins = (y1 + share * (y2 - y1) for share in settings.body)
    body = Region.filling(np.array([x1, shoulders, x2, shins if way in FILTERS else y2], np.float32)).seen_in(window)
    if way in FILTERS:
        return body | (suspect.patch.seen_in(window) & suspect.has_mask)
    if suspect.silhouette:
        return body & suspect.silhouette.seen_in(window)
    return body & silhouette_in(view, window.from_frame(suspect.box)).mask(window.shape)


def _median(pixels: Pixels, kernel: int) -> Pixels:
    if kernel <= _LARGEST_KERNEL:
        return cv2.medianBlur(pixels, kernel)
    height, width = pixels.shape[:2]
    small = cv2.resize(pixels, (1 + width * 5 // kernel, 1 + height * 5 // kernel), interpolation=cv2.INTER_AREA)
    return cv2.resize(cv2.medianBlur(small, 5), (width, height))


def _two_tones(pixels: Pixels, area: Mask) -> Pixels:
    """A plain top in the area's mean colour, over darker trousers."""
    colour = np.array(cv2.mean(pixels, area.view(np.uint8))[:3])
    painted = np.empty_like(pixels)
    waist = len(pixels) // 2
    painted[:waist], painted[waist:] = 0.8 * colour, 0.4 * colour
    return painted
