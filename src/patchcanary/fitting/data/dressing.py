"""The objects in the training photos, and putting a patch or a garment on one in more ways than a benchmark does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.wearing import Garment, Rendering, body_outline, read_clothes
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.fitting.data.augmentation import as_printed, log_uniform, smooth_noise
from patchcanary.media.images import read_image
from patchcanary.media.sources import Photo
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Window
from patchcanary.protocol.trials import Victim
from patchcanary.repair.regions import Mask, Region, scale_mask, silhouette_in

_LEAST_SCORE, _LEAST_SIDE, _MOST_IN_A_PHOTO = 0.4, 48, 4
_SKIN_FROM = 64


@dataclass(frozen=True)
class Cutout:
    """An object at a (4,) box of a photo. `clothes` is known only where the user gave a mask."""

    pixels: Pixels
    box: Floats
    silhouette: Mask
    clothes: Mask | None = None


def cutouts_in(
    photos: Sequence[Photo], scenes: Sequence[Scene], protected: Sequence[int], masks: Path | None
) -> list[Cutout]:
    """The surely detected objects. A PNG file in `masks` that is named as a photo outlines its largest one."""
    cutouts = []
    for photo, scene in zip(photos, scenes, strict=True):
        found = scene.detections.only(protected)
        boxes = found.boxes[(found.scores >= _LEAST_SCORE) & (geometry.sizes(found.boxes).max(1) >= _LEAST_SIDE)]
        boxes = boxes[np.argsort(-geometry.areas(boxes))][:_MOST_IN_A_PHOTO]
        if masks and len(boxes) and (path := masks / f"{photo.source.path.stem}.png").is_file():
            silhouette, clothes = read_image(path).min(2) >= _SKIN_FROM, read_clothes(path)
            outlines = (scale_mask(mask, scene.shape) for mask in (silhouette, clothes))
            cutouts.append(Cutout(scene.pixels, boxes[0], *outlines))
        else:
            cutouts += [Cutout(scene.pixels, box, silhouette_in(scene.pixels, box).mask(scene.shape)) for box in boxes]
    return cutouts


@dataclass(frozen=True)
class Clothed:
    """Someone to put a garment on: their (4,) box and, if it is known, the scene's (H, W) mask of their clothes."""

    scene: Scene
    box: Floats
    clothes: Mask | None = None

    def clothes_in(self, window: Window, rng: Generator) -> Mask:
        """The mask of their clothes in a window of the scene, or a guess at it."""
        if self.clothes is None:
            return body_outline(window.from_frame(self.box), window.shape, rng)
        return Region(geometry.whole(*self.scene.shape), self.clothes).seen_in(window)


def clothed_in(
    photos: Sequence[Photo], scenes: Sequence[Scene], folder: Path | None, victims: Sequence[Victim]
) -> list[Clothed]:
    """The victims; or, given a `folder` of PNG masks that are named as the photos, those whose clothes are marked."""
    if folder is None:
        return [Clothed(victim.scene, victim.box) for victim in victims]
    paths = {id(scene): folder / f"{photo.source.path.stem}.png" for photo, scene in zip(photos, scenes, strict=True)}
    found = []
    for victim in victims:
        if (path := paths[id(victim.scene)]).is_file():
            clothes = scale_mask(read_clothes(path), victim.scene.shape)
            if clothes[Region.filling(victim.box).mask(victim.scene.shape)].sum() > 0.8 * clothes.sum():
                found.append(Clothed(victim.scene, victim.box, clothes))
    if not found:
        raise PatchcanaryError(f"{folder} has no clothes mask for these photos: name each as its photo, with .png")
    return found


def wear_patch(image: Tensor, texture: Tensor, box: Floats, rng: Generator) -> tuple[Tensor, Tensor]:
    """The image with the texture at the (4,) box, from a sharp paste to a dull, skewed print; and its opacity."""
    kind, rendering = rng.random(), Rendering()
    is_sharp, is_dull = kind < 0.25, kind > 0.7
    if not is_sharp:
        rendering = Rendering(
            degrees=25 if rng.random() < 0.3 else 3,
            corner_shift=0.09,
            contrast=(1, 1) if is_dull else (0.65, 1),
            brightness=0.06,
            blur=rng.uniform(0.3, 1) if rng.random() < 0.6 else 0,
            feather=rng.uniform(0.4, 1.7) if rng.random() < 0.5 else 0,
        )
    if is_dull:
        texture = as_printed(texture, rng)
    elif rng.random() < 0.2:
        texture = _cut_out(texture, rng)
    return rendering.draw(image, texture, box, rng)


def wear_garment(
    image: Tensor, texture: Tensor, clothes: Mask, wearer: Floats, rng: Generator
) -> tuple[Tensor, Tensor]:
    """The image with the texture tiled on all or the top of the (4,) `wearer`'s (H, W) `clothes`; and its opacity."""
    if rng.random() < 0.3:
        hem = wearer[1] + rng.uniform(0.48, 0.65) * geometry.sizes(wearer)[1]
        clothes = clothes & (np.arange(len(clothes))[:, None] < hem)
    rendering = Rendering(
        contrast=(0.55, 1), brightness=0.08, cloth=0.1 if rng.random() < 0.5 else 0, feather=rng.uniform(0.3, 1)
    )
    return Garment(clothes, tile=log_uniform(rng, 0.17, 0.5)).draw(image, texture, wearer, rendering, rng)


def _cut_out(texture: Tensor, rng: Generator) -> Tensor:
    """The texture with a fourth channel, whose opacity makes it round or ragged."""
    side = texture.shape[1]
    axis = torch.linspace(-1, 1, side)
    radius = 1 + smooth_noise(rng, 1, 4, side) * (0.2 if rng.random() < 0.5 else 0)
    return torch.cat([texture, (axis.hypot(axis[:, None]) < radius).float()])
