"""Finding an undetected object again by its pixels. In a busy scene, its suspects are parts of it or of others."""

from dataclasses import dataclass

import cv2
import numpy as np

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Window, shape_of

_CORE = np.array([0.2, 0.1, -0.2, -0.3], np.float32)
"""Moves the edges of a box in to the trunk, by these shares of its size. The rest is background and swinging legs."""
_SIDE = 20
"""The root of the trunk's area, in the pixels that are compared."""
_LEAST_CORRELATION, _DISTANCE_COST = 0.55, 0.15


@dataclass(frozen=True)
class Template:
    """The (4,) `box` of an object in the (H, W, 3) frame in which it was last surely outlined."""

    pixels: Pixels
    box: Floats

    def find(self, pixels: Pixels, expected: Floats, reach: float) -> Floats | None:
        """Its box in a later frame, within `reach` pixels of the `expected` one, or None if nothing there is alike."""
        core = (self.box + _CORE * np.tile(geometry.sizes(self.box), 2)).round()
        moved = core + np.tile(geometry.centres(expected) - geometry.centres(self.box), 2)
        area = geometry.clip(moved + np.array([-1, -1, 1, 1]) * reach, *shape_of(pixels)).round()
        if geometry.sizes(core).min() < 4 or (geometry.sizes(area) < geometry.sizes(core)).any():
            return None
        zoom = min(_SIDE / float(np.sqrt(geometry.areas(core))), 1)
        wanted, searched = (
            Window(part, *np.ceil(zoom * geometry.sizes(part)[::-1]).astype(int)) for part in (core, area)
        )
        correlations = cv2.matchTemplate(searched.cut(pixels), wanted.cut(self.pixels), cv2.TM_CCOEFF_NORMED)
        rows, columns = np.indices(correlations.shape)
        left, top = searched.from_frame(moved)[:2]
        # A garment's pattern repeats, so the nearer of two good places wins.
        costs = _DISTANCE_COST * np.hypot(columns - left, rows - top) / (zoom * reach) - correlations
        row, column = np.unravel_index(costs.argmin(), costs.shape)
        if correlations[row, column] < _LEAST_CORRELATION:
            return None
        found = searched.to_frame(np.array([column, row, column, row], np.float32))
        return self.box + found - core[[0, 1, 0, 1]]
