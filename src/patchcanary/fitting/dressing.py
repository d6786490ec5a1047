"""Putting a texture on someone in a training window, as a patch or as a garment."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.rendering import Rendering
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.scene import Scene
from patchcanary.media.photos import Photo
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.pixels import resize as resize_pixels
from patchcanary.ops.windows import Window
from patchcanary.training.augmentation import as_printed, log_uniform, smooth_noise, warp
from patchcanary.training.tensors import resize, to_tensor
from patchcanary.training.victims import Victim

_CLOTHES_LEVEL, _BODY_LEVEL = 200, 60
"""A mask is white on clothes, mid-grey on skin and hair, and black elsewhere."""


@dataclass(frozen=True)
class Clothed:
    """Someone to put a garment on: their (4,) box and, if known, the scene's (H, W) mask, with 255 on their clothes."""

    scene: Scene
    box: Floats
    clothes: Pixels | None = None

    def clothes_in(self, window: Window, rng: Generator) -> Tensor:
        """The (H, W) share of each of the window's pixels that is clothes."""
        if self.clothes is None:
            return _guessed_clothes(window.from_frame(self.box), window.width, rng)
        # A window is mid-grey beyond the frame, which must not count.
        return (2 * to_tensor(window.cut(self.clothes)[..., None])[0] - 1).clamp(0, 1)


def clothed_in(
    photos: Sequence[Photo], scenes: Sequence[Scene], folder: Path | None, victims: Sequence[Victim]
) -> list[Clothed]:
    """The person of each photo that has a mask in `folder`, as a PNG of the photo's name; or else the victims."""
    if folder is None:
        return [Clothed(it.scene, it.box) for it in victims]
    found = []
    for photo, scene in zip(photos, scenes, strict=True):
        path = folder / f"{photo.source.path.stem}.png"
        mask = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_GRAYSCALE) if path.is_file() else None
        if mask is not None and mask.max() > _CLOTHES_LEVEL:
            mask = resize_pixels(mask, *scene.shape)
            x, y, width, height = cv2.boundingRect((mask > _BODY_LEVEL).astype(np.uint8))
            box = np.array([x, y, x + width, y + height], np.float32)
            found.append(Clothed(scene, box, np.where(mask > _CLOTHES_LEVEL, 255, 0).astype(np.uint8)))
    if not found:
        raise PatchcanaryError(f"{folder} has no clothes mask for these photos: name each as its photo, with .png")
    return found


def _guessed_clothes(wearer: Floats, side: int, rng: Generator) -> Tensor:
    """A (side, side) mask of roughly a coat and trousers, for someone of whom only the (4,) box is known."""
    across = (torch.arange(side) - geometry.centres(wearer)[0]) / geometry.sizes(wearer)[0]
    down = (torch.arange(side)[:, None] - wearer[1]) / geometry.sizes(wearer)[1]
    ragged = 0.05 * smooth_noise(rng, 2, 8, side)
    half_width = rng.uniform(0.36, 0.48) - 0.3 * (down - 0.45).clamp(min=0)
    is_between_neck_and_hem = (down + ragged[1] / 3 > rng.uniform(0.15, 0.25)) & (down < rng.uniform(0.7, 0.95))
    return (((across + ragged[0]).abs() < half_width) & is_between_neck_and_hem).float()


def wear_patch(image: Tensor, texture: Tensor, box: Floats, rng: Generator) -> tuple[Tensor, Tensor]:
    """The image with the texture at the (4,) box, from a sharp paste to a dull, skewed print; and its opacity."""
    kind, rendering = rng.random(), Rendering()
    if kind > 0.25:
        rendering = Rendering(
            degrees=25 if rng.random() < 0.3 else 3,
            corner_shift=0.09,
            contrast=(0.65, 1.0) if kind <= 0.7 else (1, 1),
            brightness=0.06,
            blur=rng.uniform(0.3, 1) if rng.random() < 0.6 else 0,
            feather=rng.uniform(0.4, 1.7) if rng.random() < 0.5 else 0,
        )
    if kind > 0.7:
        texture = as_printed(texture, rng)
    elif rng.random() < 0.2:
        texture = _cut_out(texture, rng)
    return rendering.draw(image, texture, torch.tensor(box, dtype=torch.float32), rng)


def wear_garment(
    image: Tensor, texture: Tensor, clothes: Tensor, height: float, rng: Generator
) -> tuple[Tensor, Tensor]:
    """The square image with the texture tiled over the (H, W) `clothes` of someone `height` pixels tall; and its opacity."""
    tile, side = max(round(height * log_uniform(rng, 0.17, 0.5)), 6), image.shape[1]
    if rng.random() < 0.3:  # A top only.
        rows = torch.arange(side)[:, None]
        clothes = clothes * (rows < _mean_within(rows, clothes) + rng.uniform(-0.05, 0.1) * height)
    repeats, (top, left) = side // tile + 2, rng.integers(tile, size=2)
    cloth = resize(texture, tile, tile).repeat(1, repeats, repeats)[:, top : top + side, left : left + side]
    if rng.random() < 0.5:
        cloth = warp(cloth, rng, 0.06 * height / side)
    cloth = (cloth - 0.5) * rng.uniform(0.55, 1) + rng.uniform(0.38, 0.55)
    return torch.lerp(image, (cloth * _shading(image, clothes, height, rng)).clamp(0, 1), clothes), clothes


def _shading(image: Tensor, clothes: Tensor, height: float, rng: Generator) -> Tensor:
    """(H, W) factors near 1: the folds and shadows of the real clothes."""
    sigma = max(height * log_uniform(rng, 0.003, 0.02), 0.3)
    light = torch.from_numpy(cv2.GaussianBlur(image.detach().mean(0).numpy(), (0, 0), sigma)) + 0.1
    shading = (light / _mean_within(light, clothes).clamp(min=0.1)).clamp(0.4, 1.4)
    return 1 + (shading - 1) * rng.uniform(0.3, 1)


def _mean_within(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def _cut_out(texture: Tensor, rng: Generator) -> Tensor:
    """With a fourth channel that makes it round or ragged."""
    side = texture.shape[1]
    axis = torch.linspace(-1, 1, side)
    radius = 1 + smooth_noise(rng, 1, 4, side) * (0.2 if rng.random() < 0.5 else 0)
    return torch.cat([texture, (axis.hypot(axis[:, None]) < radius).float()])
