"""Where the guard looks: the whole frame, a rescaled window, one at the detector's own scale, the segmenter's crop."""

import numpy as np
from numpy.random import Generator

from patchcanary.detectors.base import Detector
from patchcanary.guard.settings import GuardSettings, LookSettings, SuspectSettings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Shape, Window, fitted_shape

_GRID = 32
_USUAL_SIZE = 640
_UPRIGHT = 1.4
"""A suspect with this height over its width gets a narrower window."""


def search_zoom(detector: Detector, settings: SuspectSettings, *, has_copy: bool) -> float:
    """The scale of the search, against the detector's own. A fixed input costs the same at any scale."""
    if not has_copy:
        return min(settings.low_resolution_side / detector.size, 1)
    return 1 if detector.fixed_shape else min(settings.search_side / min(detector.size, _USUAL_SIZE), 1)


def search_window(frame: Shape, zoom: float, settings: SuspectSettings, rng: Generator) -> Window:
    """All of a frame, mirrored and with a random margin, so that no patch can be fitted to its exact pixels."""
    height, width = frame
    margins = rng.uniform(0, settings.search_margin, 4) * [-width, -height, width, height]
    box = (geometry.whole(height, width) + margins).round().astype(np.float32)
    return Window(box, *fitted_shape(height, width, round(zoom * max(frame))), mirrored=True)


def look_window(box: Floats, frame: Shape, height: int, settings: LookSettings, rng: Generator) -> Window:
    """A window of this height around a (4,) box, at a random scale and place, and mirrored half of the time."""
    size = geometry.sizes(box).clip(min=1)
    width = _GRID * round(0.7 * height / _GRID) if size[1] > _UPRIGHT * size[0] else height
    zoom = min(rng.uniform(*settings.fill) * min(width / size[0], height / size[1]), settings.most_zoom)
    centre = geometry.centres(box) + rng.uniform(-1, 1, 2) * settings.shift * size
    return Window.around(centre, zoom, (height, width), frame, mirrored=rng.random() < 0.5)


def own_scale_window(box: Floats, frame: Shape, detector: Detector, settings: GuardSettings, rng: Generator) -> Window:
    """The cells of the detector's own input around a (4,) box. Unchanged, they give about the frame's own score."""
    padding = np.array(detector.padding(*frame) * 2) % _GRID
    margin = rng.uniform(*settings.causes.margin) * np.sqrt(geometry.areas(box)) + _GRID / 4
    cells = (geometry.clip(box + margin * np.array([-1, -1, 1, 1]), *frame) + padding) / _GRID
    first = np.floor(cells[:2])
    count = np.maximum(np.ceil(cells[2:]) - first, 2)
    region = _GRID * np.concatenate([first, first + count]) - padding
    return Window(region.astype(np.float32), int(_GRID * count[1]), int(_GRID * count[0]))


def crop_window(patch: Floats, frame: Shape, settings: GuardSettings, rng: Generator) -> Window:
    """A mirrored crop that shows the (4,) box of a patch at the size that the segmenter judges best."""
    zoom = rng.uniform(*settings.causes.crop_patch_side) / max(float(np.sqrt(geometry.areas(patch))), 1)
    shape = (settings.causes.crop_window,) * 2
    return Window.around(geometry.centres(patch), min(zoom, settings.looks.most_zoom), shape, frame, mirrored=True)
