"""How a patch is worn: its look once printed and filmed, and its place on the body or over the clothes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.interpolate import RBFInterpolator
from torch import Tensor
from torch.nn import functional

from patchcanary.core.errors import PatchcanaryError
from patchcanary.gradients.tensors import blur, corners, luma, paste_warped, resize, to_pixels, to_tensor, toroidal_crop
from patchcanary.media.images import read_image
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, through_jpeg
from patchcanary.repair.regions import Mask, Region, scale_mask

_CREASE_KNOTS = 5
_NIGHT_BRIGHTNESS, _SENSOR_NOISE = 0.8, 0.02

_RAISE = 0.05  # A patch sits above the centre by this share of the wearer's height.
_SPAN_OF_PIECES = 0.8  # Several pieces spread over this share of the wearer's length.

_BODY = np.array(
    [
        *((0.38, 0.17), (0.62, 0.17), (0.86, 0.22), (0.96, 0.48), (0.8, 0.5), (0.78, 0.92), (0.55, 0.92)),
        *((0.5, 0.6), (0.45, 0.92), (0.22, 0.92), (0.2, 0.5), (0.04, 0.48), (0.14, 0.22)),
    ]
)
"""The outline of a standing person's top and trousers, as shares of their box."""
_HAT_BOX = np.array([0.3, 0, 0.7, 0.075])
_HAT_SHAPE = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (15, 15))[:9] > 0
_BODY_VARIATION = 0.03, 0.015  # Each point moves across and down by up to these shares of the box.
_SHADING_BLUR, _SHADING_RANGE = 0.015, (0.55, 1.25)  # The blur is a share of the wearer's height.
_WHITE_LEVEL = 192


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


@dataclass(frozen=True)
class Places:
    """A copy of the patch at each of these (4,) boxes, wherever the wearer is."""

    boxes: Sequence[Floats]

    def draw(
        self, image: Tensor, patch: Tensor, wearer: Floats, rendering: Rendering, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        mask = torch.zeros(image.shape[1:])
        for box in self.boxes:
            image, opacity = rendering.draw(image, patch, box, rng)
            mask = mask.maximum(opacity)
        return image, mask


@dataclass(frozen=True)
class Placement:
    """A patch on the body. By default, as in the benchmark: a quarter of the box, centred, raised by 5% of its height.

    >>> Placement().box_on(np.float32([0, 0, 40, 160]), np.random.default_rng()).tolist()
    [0.0, 52.0, 40.0, 92.0]
    """

    area: tuple[float, float] = (0.25, 0.25)
    """The range of the patch's share of the box."""
    offset: float = 0.0
    """The largest random move, as a share of the box's width and height."""
    pieces: int = 1

    def draw(
        self, image: Tensor, patch: Tensor, wearer: Floats, rendering: Rendering, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        places = Places(self.boxes_on(wearer, rng, aspect=patch.shape[2] / patch.shape[1]))
        return places.draw(image, patch, wearer, rendering, rng)

    def box_on(self, wearer: Floats, rng: Generator, aspect: float = 1.0) -> Floats:
        """The patch's (4,) box. `aspect` is its width over its height."""
        side = np.sqrt(rng.uniform(*self.area) * geometry.areas(wearer))
        move = rng.uniform(-self.offset, self.offset, 2) - [0, _RAISE]
        centre = geometry.centres(wearer) + move * geometry.sizes(wearer)
        return geometry.around(centre, side * np.array([aspect**0.5, aspect**-0.5])).astype(np.float32)

    def boxes_on(self, wearer: Floats, rng: Generator, aspect: float = 1.0) -> list[Floats]:
        """One box for each of the `pieces`, which share the area and line up along the wearer's longer side."""
        whole = self.box_on(wearer, rng, aspect)
        extent = geometry.sizes(wearer)
        step = _SPAN_OF_PIECES * extent * (np.arange(2) == extent.argmax()) / self.pieces
        centres = (geometry.centres(whole) + (index - (self.pieces - 1) / 2) * step for index in range(self.pieces))
        return [geometry.around(centre, geometry.sizes(whole) / self.pieces**0.5) for centre in centres]


CENTRED = Placement()
OFF_CENTRE = Placement(offset=0.2)


@dataclass(frozen=True)
class Garment:
    """A tiled patch. `clothes` is a mask of the whole image at any resolution. By default, the outline is guessed."""

    clothes: Mask | None = None
    tile: float = 1 / 3
    """The height of one repeat of the patch, as a share of the wearer's."""
    hat: bool = False
    """Whether the same cloth covers the top of their head too."""

    def draw(
        self, image: Tensor, patch: Tensor, wearer: Floats, rendering: Rendering, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        shape = image.shape[1], image.shape[2]
        left, top, right, bottom = geometry.clip(wearer, *shape).round().astype(int).tolist()
        coverage = torch.zeros(shape)
        if right <= left or bottom <= top:
            return image, coverage
        part = np.s_[..., top:bottom, left:right]
        mask = body_outline(wearer, shape, rng) if self.clothes is None else scale_mask(self.clothes, shape)
        if self.hat:
            hat_box = wearer[[0, 1, 0, 1]] + _HAT_BOX * np.tile(geometry.sizes(wearer), 2)
            mask = mask | Region(hat_box, _HAT_SHAPE).mask(shape)
        opacity = blur(torch.from_numpy(mask[part]).float()[None], rendering.feather)

        height = float(wearer[3] - wearer[1])
        rows = max(round(self.tile * height), 2)
        columns = max(round(rows * patch.shape[2] / patch.shape[1]), 2)
        tile = resize(rendering.printed(patch, rng), rows, columns)
        cloth = toroidal_crop(tile, (bottom - top, right - left), rng)
        shading = _shading(image[part].detach(), opacity, _SHADING_BLUR * height)
        colour = (blur(cloth[:3], rendering.blur) * shading).clamp(0, 1)
        if len(cloth) == 4:
            opacity = opacity * cloth[3:].detach()

        dressed = image.clone()
        dressed[part], coverage[part] = torch.lerp(image[part], colour, opacity), opacity[0]
        return dressed, coverage


Wearing = Places | Placement | Garment
"""A way to wear a patch. Its `draw` gives the (3, H, W) image with the patch on, and the patch's (H, W) opacity."""


def body_outline(wearer: Floats, shape: tuple[int, int], rng: Generator) -> Mask:
    """A guess at the clothes of someone who stands in a (4,) box, as a mask of this shape."""
    shares = _BODY + rng.uniform(-1, 1, _BODY.shape) * _BODY_VARIATION
    points = (wearer[:2] + shares * geometry.sizes(wearer)).round().astype(np.int32)
    return cv2.fillPoly(np.zeros(shape, np.uint8), [points], 1) > 0


def read_clothes(path: Path) -> Mask:
    """The white part of a mask file. Grey, which data sets use for skin and hair, is not clothes."""
    return read_image(path).min(2) >= _WHITE_LEVEL


def clothes_of(photo: Path, folder: Path | None) -> Mask | None:
    """A photo's clothes mask, from the .png file of the same name in `folder`, or None if no folder is given."""
    if folder is None:
        return None
    if not (path := folder / f"{photo.stem}.png").is_file():
        raise PatchcanaryError(f"there is no {path}: --clothes needs a mask for each photo, white on the clothes")
    return read_clothes(path)


def _shading(image: Tensor, opacity: Tensor, sigma: float) -> Tensor:
    """(1, h, w) factors for the light on the clothes. A square root keeps dark trousers from blacking out the cloth."""
    light = blur(luma(image) * opacity, sigma) / (blur(opacity, sigma) + 1e-3) + 0.1
    mean = (light * opacity).sum() / opacity.sum().clamp(min=1)
    return (light / mean.clamp(min=0.1)).sqrt().clamp(*_SHADING_RANGE)
