"""A second opinion from the segmenter: one suspect's patch, mirrored and at the size that it judges best."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.pixels import Pixels
from patchcanary.core.windows import Window
from patchcanary.repair.finder import PatchFinder
from patchcanary.repair.regions import Region

_SIDE, _PATCH_SIDES, _MOST_ZOOM = 160, (64, 76), 4
_CORE = 0.8
"""A patch's rim says little: its outline may be off, or only a guess."""


def close_window(patch: Tensor, frame: tuple[int, int], rng: Generator) -> Window:
    zoom = rng.uniform(*_PATCH_SIDES) / float(geometry.areas(patch).sqrt().clamp(min=1))
    return Window.around(geometry.centres(patch), min(zoom, _MOST_ZOOM), (_SIDE, _SIDE), frame)


def close_heats(finder: PatchFinder, pixels: Pixels, patches: Sequence[Region], seeds: Sequence[int]) -> list[float]:
    frame = pixels.shape[0], pixels.shape[1]
    windows = [
        close_window(it.box, frame, np.random.default_rng(seed)) for it, seed in zip(patches, seeds, strict=True)
    ]
    heats = finder.on_windows([window.cut(pixels).flip(2) for window in windows])
    return [
        heat_in(heat.flip(1), patch.with_box(window.from_frame(patch.box)), _SIDE)
        for patch, window, heat in zip(patches, windows, heats, strict=True)
    ]


def heat_in(heat: Tensor, patch: Region, height: int) -> float:
    """The mean belief in a patch, where `heat` spans a picture of this `height`."""
    core = patch.grown(_CORE)
    inside = heat.numpy()[core.with_box(core.box * heat.shape[0] / height).mask((heat.shape[0], heat.shape[1]))]
    return float(inside.mean()) if inside.size else 0.0
