"""How a patch looks once it is printed, worn and filmed."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.interpolate import RBFInterpolator
from torch import Tensor
from torch.nn import functional

from patchcanary.gradients.pasting import corners, paste_warped
from patchcanary.gradients.tensors import luma, to_pixels, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, through_jpeg

_CREASE_KNOTS = 5
_NIGHT_BRIGHTNESS, _SENSOR_NOISE = 0.8, 0.02


@dataclass(frozen=True)
class Rendering:
    """Limits of the random changes to a patch. The default changes nothing. Images are (3, H, W) tensors in 0..1."""

    degrees: float = 0.0
    """Rotation: the largest turn either way."""
    corner_shift: float = 0.0
    """Perspective: how far each corner moves, as a share of the patch's side."""
    cloth: float = 0.0
    """How far creases move a point, as a share of half the side."""
    contrast: tuple[float, float] = (1.0, 1.0)
    saturation: tuple[float, float] = (1.0, 1.0)
    brightness: float = 0.0
    noise: float = 0.0
    blur: float = 0.0
    """The sigma of the patch's blur, in the image's pixels. `feather` is the sigma of its outline's blur."""
    feather: float = 0.0
    monochrome: bool = False
    """The whole picture is grey, darker and noisy, as from a camera by night."""
    jpeg: int | None = None

    def draw(self, image: Tensor, patch: Tensor, box: Floats, rng: Generator) -> tuple[Tensor, Tensor]:
        """The image with the patch at a (4,) box, with gradients, and the patch's (H, W) opacity in it."""
        quad = self._corners(torch.tensor(box, dtype=torch.float32), rng)
        return paste_warped(image, self.printed(patch, rng), quad, softness=self.blur, feather=self.feather)

    def printed(self, patch: Tensor, rng: Generator) -> Tensor:
        """A (3 or 4, h, w) patch after the changes of colour and the creases."""
        colour = torch.lerp(luma(patch[:3]), patch[:3], rng.uniform(*self.saturation))
        colour = (colour - 0.5) * rng.uniform(*self.contrast) + 0.5 + rng.uniform(-1, 1) * self.brightness
        if self.noise:
            colour = colour + torch.from_numpy(rng.uniform(-self.noise, self.noise, colour.shape)).float()
        picture = torch.cat([colour.clamp(0, 1), patch[3:]])
        return crease(picture, self.cloth, rng) if self.cloth else picture

    def filmed(self, image: Tensor, rng: Generator) -> Tensor:
        """The whole image as the camera's sensor records it, with gradients."""
        if not self.monochrome:
            return image
        noise = _SENSOR_NOISE * torch.from_numpy(rng.standard_normal(image.shape[1:], np.float32))
        return (_NIGHT_BRIGHTNESS * luma(image) + noise).clamp(0, 1).expand(3, -1, -1)

    def finish(self, pixels: Pixels, rng: Generator) -> Pixels:
        """A whole photo after the sensor and the compression. Clean photos get the same treatment as attacked ones."""
        if self.monochrome:
            pixels = to_pixels(self.filmed(to_tensor(pixels), rng))
        return pixels if self.jpeg is None else through_jpeg(pixels, self.jpeg)

    def _corners(self, box: Tensor, rng: Generator) -> Tensor:
        if not self.degrees and not self.corner_shift:
            # The corners lie on whole pixels, so that resampling does not soften a sharp paste.
            corner = box[:2].round()
            return corners(torch.cat([corner, corner + geometry.sizes(box).round().clamp(min=1)]))
        angle = math.radians(rng.uniform(-self.degrees, self.degrees))
        turn = torch.tensor([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        shifts = torch.from_numpy(rng.uniform(-1, 1, (4, 2))).float() * self.corner_shift * geometry.sizes(box)
        centre = geometry.centres(box)
        return (corners(box) + shifts - centre) @ turn + centre


SHARP = Rendering()
PRINT_LIKE = Rendering(corner_shift=0.08, contrast=(0.7, 0.9), blur=0.7, feather=1.5, jpeg=60)
MONOCHROME = Rendering(monochrome=True, jpeg=60)
RENDERINGS = {
    "sharp": SHARP,
    "print-like": PRINT_LIKE,
    "cloth": replace(PRINT_LIKE, cloth=0.1, degrees=8, brightness=0.05),
    "dull": replace(PRINT_LIKE, contrast=(0.55, 0.8), saturation=(0.5, 0.8), brightness=0.08),
    "monochrome": MONOCHROME,
}

_PRINTED = Rendering(degrees=5, corner_shift=0.05, contrast=(0.75, 1.1), brightness=0.05, noise=0.04)
TRAINING_RENDERINGS = {
    "sharp": Rendering(degrees=2, contrast=(0.95, 1.05)),
    "print-like": _PRINTED,
    "cloth": Rendering(degrees=20, corner_shift=0.04, cloth=0.1, contrast=(0.8, 1.2), brightness=0.1, noise=0.1),
    "dull": replace(_PRINTED, degrees=8, corner_shift=0.08, contrast=(0.55, 1), saturation=(0.5, 1), brightness=0.08),
    "monochrome": replace(_PRINTED, monochrome=True),
}
"""The random changes that a patch is trained under, to survive each of the `RENDERINGS`. `cloth` has TC-EGA's."""


def crease(picture: Tensor, amount: float, rng: Generator) -> Tensor:
    """Crease a (C, H, W) picture as TC-EGA does: a thin-plate spline's knots move by up to `amount` of half a side."""
    height, width = picture.shape[1:]
    knots = _lattice(_CREASE_KNOTS, _CREASE_KNOTS) + rng.uniform(-amount, amount, (_CREASE_KNOTS**2, 2))
    grid = (_spline(height, width) @ torch.from_numpy(knots).float()).view(1, height, width, 2)
    return functional.grid_sample(picture[None], grid, padding_mode="reflection", align_corners=True)[0]


@lru_cache(maxsize=8)
def _spline(height: int, width: int) -> Tensor:
    """Each knot's weight in each pixel. The spline is linear in the knots, so it is solved once for a size."""
    knots = _lattice(_CREASE_KNOTS, _CREASE_KNOTS)
    spline = RBFInterpolator(knots, np.eye(len(knots)), kernel="thin_plate_spline")
    return torch.from_numpy(spline(_lattice(height, width))).float()


def _lattice(height: int, width: int) -> NDArray[np.float64]:
    return np.stack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), -1).reshape(-1, 2)
