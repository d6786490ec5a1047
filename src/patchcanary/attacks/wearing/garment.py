"""A patch worn as clothes: repeated over them, under the photo's own shading."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.wearing.placement import Wearing
from patchcanary.attacks.wearing.rendering import Rendering
from patchcanary.core.errors import PatchcanaryError
from patchcanary.gradients.pasting import blur
from patchcanary.gradients.tensors import luma, resize, toroidal_crop
from patchcanary.media.images import read_image
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.repair.regions import Mask, Region, scale_mask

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
class Garment(Wearing):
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
