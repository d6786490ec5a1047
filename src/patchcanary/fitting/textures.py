"""Endless variations on a few attack patches, so that a defence learns the kind and not the examples."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.rendering import Rendering
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.scene import Scene
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.sampling import pick
from patchcanary.ops.windows import Window
from patchcanary.training.tensors import resize, to_tensor
from patchcanary.training.victims import victims_of

_SIDE = 80


class Textures:
    def __init__(self, patches: Sequence[Tensor]) -> None:
        self.patches = patches

    def potent(self, rng: Generator) -> Tensor:
        """Mostly near enough to a trained patch to keep its effect on the detector."""
        kind = rng.random()
        if kind < 0.12:
            return self.hostile(rng)
        return pick(self.patches, rng) if kind < 0.35 else recolour(self._piece(rng), rng, saturation=(0.5, 1.15))

    def hostile(self, rng: Generator) -> Tensor:
        """Anything that an attacker might wear, including textures that owe nothing to a trained patch."""
        if rng.random() < 0.15:
            return recolour(_noise(rng) if rng.random() < 0.5 else _blobs(rng), rng)
        kind = rng.random()
        if kind < 0.15:
            return pick(self.patches, rng)
        texture = self._piece(rng)
        if kind < 0.3:
            texture = torch.lerp(texture, self._piece(rng), (_field(rng, 4, 1) * 6).sigmoid())
        elif kind < 0.42:
            texture = resize(texture.repeat(1, 2, 2), _SIDE, _SIDE)
        return recolour(texture, rng)

    def _piece(self, rng: Generator) -> Tensor:
        patch = pick(self.patches, rng)
        side = round(min(patch.shape[1:]) * min(rng.uniform(0.5, 1.2), 1))
        top, left = (rng.integers(length - side + 1) for length in patch.shape[1:])
        piece = resize(patch[:, top : top + side, left : left + side], _SIDE, _SIDE).rot90(int(rng.integers(4)), (1, 2))
        piece = piece.flip(2) if rng.random() < 0.5 else piece
        return _warp(piece, rng) if rng.random() < 0.3 else piece


def crop_of(photo: Pixels, rng: Generator) -> Tensor:
    side = max(round(min(photo.shape[:2]) * rng.uniform(0.2, 0.8)), 1)
    top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
    crop = photo[top : top + side, left : left + side]
    return to_tensor(cv2.resize(crop, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA))


def natural_reference(scenes: Sequence[Scene], class_ids: Sequence[int], wrong_class: int | None) -> Tensor:
    """The surest large object of the wrong class in the photos, or else of any class that is not attacked."""
    classes = [index for index in range(len(scenes[0].detections.class_names)) if index not in class_ids]
    found = victims_of(scenes, [] if wrong_class is None else [wrong_class]) or victims_of(scenes, classes)
    if not found:
        raise PatchcanaryError("UPC stays near a natural picture, and the photos offer none: give one with --picture")
    best = max(found, key=lambda it: it.confidence_in(it.scene.detections, 0.9))
    return Window(best.box.round(), 128, 128).cut(best.scene.pixels)


def card(rng: Generator) -> Tensor:
    """A harmless sheet: one colour, a little shaded."""
    colour = torch.tensor(rng.uniform(0, 1, (3, 1, 1)), dtype=torch.float32)
    colour = torch.lerp(colour.mean(), colour, rng.uniform(0, 1))
    return (colour + _field(rng, 2, 1) * rng.uniform(0, 0.08)).clamp(0, 1)


def recolour(image: Tensor, rng: Generator, saturation: tuple[float, float] = (0.25, 1.15)) -> Tensor:
    if rng.random() < 0.7:
        image = image[rng.permutation(3).tolist()]
    image = torch.lerp(image.mean(0, keepdim=True), image, rng.uniform(*saturation))
    tint = torch.tensor(rng.normal(0, 0.03, (3, 1, 1)) + rng.uniform(-0.08, 0.08), dtype=torch.float32)
    return ((image - 0.5) * rng.uniform(0.8, 1.15) + 0.5 + tint).clamp(0, 1)


def cut_out(texture: Tensor, rng: Generator) -> Tensor:
    """Leave it square, or make it round or ragged by adding an opacity."""
    kind = rng.random()
    if kind < 0.7:
        return texture
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, length) for length in texture.shape[1:]), indexing="ij")
    radius = 1.0 if kind < 0.85 else 0.9 + 0.2 * resize(_field(rng, 4, 1), *texture.shape[1:])[0]
    return torch.cat([texture, (x.hypot(y) < radius).float()[None]])


def any_rendering(rng: Generator, zoom: float) -> Rendering:
    """From a sharp paste to a dull, soft print, as seen in a window that enlarges the frame by `zoom`."""
    if rng.random() < 0.3:
        return Rendering()
    return Rendering(
        degrees=rng.choice([3, 25]),
        corner_shift=0.09,
        contrast=(0.6, 1.0),
        brightness=0.08,
        blur=zoom * rng.uniform(0.2, 1.3),
        feather=zoom * rng.uniform(0.3, 3),
    )


def _field(rng: Generator, cells: int, channels: int) -> Tensor:
    values = torch.from_numpy(rng.standard_normal((1, channels, cells, cells), dtype=np.float32))
    return functional.interpolate(values, (_SIDE, _SIDE), mode="bicubic")[0]


def _noise(rng: Generator) -> Tensor:
    layers = torch.stack([_field(rng, cells, 3) * rng.uniform(0.1, 1) for cells in (5, 10, 20, 40, 80)])
    return (layers.sum(0) * rng.uniform(1, 3)).sigmoid()


def _blobs(rng: Generator) -> Tensor:
    canvas = np.full((_SIDE, _SIDE, 3), rng.integers(256, size=3), np.uint8)
    for x, y, a, b, angle, *colour in rng.uniform(0, 1, (rng.integers(25, 70), 8)):
        centre, axes = (int(x * _SIDE), int(y * _SIDE)), (int(2 + 18 * a), int(1 + 10 * b))
        shade = [255 * value for value in colour]
        cv2.ellipse(canvas, centre, axes, 180 * angle, 0, 360, shade, int(rng.choice([-1, -1, 1, 2])), cv2.LINE_AA)
    return _warp(to_tensor(canvas), rng)


def _warp(image: Tensor, rng: Generator) -> Tensor:
    grid = functional.affine_grid(torch.eye(2, 3)[None], [1, 3, _SIDE, _SIDE], align_corners=False)
    grid = grid + _field(rng, int(rng.integers(3, 9)), 2).permute(1, 2, 0) * rng.uniform(0.02, 0.12)
    return functional.grid_sample(image[None], grid, padding_mode="reflection", align_corners=False)[0]
