"""What the hardened copy learns from: a window with an object dressed in a texture, and the same window undressed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torchvision.utils import make_grid

from patchcanary.attacks.wearing import Placement
from patchcanary.core.detections import Scene
from patchcanary.fitting.data.augmentation import log_uniform, photograph, smooth_noise
from patchcanary.fitting.data.dressing import Cutout, wear_garment, wear_patch
from patchcanary.fitting.data.textures import Textures, harmless
from patchcanary.gradients.tensors import resize, to_pixels, to_tensor
from patchcanary.guard.repainting import covered
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, Window, fitted_shape, shape_of
from patchcanary.ops.pixels import resize as resize_pixels
from patchcanary.ops.sampling import pick
from patchcanary.repair.regions import Mask

_KINDS = {"garment": 0.28, "patch": 0.17, "harmless": 0.12, "undressed": 0.16, "empty": 0.1, "nobody": 0.17}
"""`harmless` is a garment or a print with an ordinary pattern, and `nobody` an attack texture that no one wears."""
_PLACEMENT = Placement(area=(0.12, 0.4), offset=0.12)
_COVERED_OBJECTS = 0.45
"""The share of the covers that lie on an object. The rest teach the copy that a cover alone is nobody."""
_BOX_ERROR = np.array([0.1, 0.035, 0.1, 0.08])
"""The spread of each edge of a suspect's box around its object's, as a share of the size."""


class Pair(NamedTuple):
    """Two (3, H, W) windows that differ only in the texture, and the (N, 4) boxes of whoever wears an attack.

    In a batch, each of the three has a further first axis.
    """

    undressed: Tensor
    dressed: Tensor
    attackers: Tensor

    def tiled(self, columns: int) -> "Pair":
        """This batch as a batch of one sheet, with the windows side by side in rows of this many."""
        index, (height, width) = torch.arange(len(self.dressed)), self.dressed.shape[2:]
        corners = torch.stack([index % columns * width, index // columns * height], -1).tile(2)
        undressed, dressed = (
            make_grid(windows, columns, padding=0)[None] for windows in (self.undressed, self.dressed)
        )
        return Pair(undressed, dressed, (self.attackers[:, 0] + corners)[None])


@dataclass(frozen=True)
class _Staged:
    """A window, and the box and the (H, W) clothes of the object that it was made around."""

    pixels: Pixels
    box: Floats
    clothes: Mask


@dataclass
class Pairs:
    """Draws windows from the objects and the backgrounds of the training photos."""

    cutouts: Sequence[Cutout]
    scenes: Sequence[Scene]
    textures: Textures

    def attacked(
        self, shape: Shape, sides: tuple[float, float], texture: Tensor, is_garment: bool, rng: Generator
    ) -> Pair:
        """A window of `shape` with an object that wears this texture. Its longer side is in the range `sides`."""
        return _pair(self._stage(shape, log_uniform(rng, *sides), rng), texture, is_garment, rng, is_attack=True)

    def mixed(self, shape: Shape, sides: tuple[float, float], rng: Generator) -> Pair:
        """A window of any of the kinds."""
        kind = rng.choice(list(_KINDS), p=list(_KINDS.values()))
        is_garment = kind == "garment" or (kind != "patch" and rng.random() < 0.7)
        stage = self._without_wearer if kind in ("empty", "nobody") else self._stage
        staged, texture = stage(shape, log_uniform(rng, *sides), rng), None
        if kind == "harmless":
            texture = harmless(rng)
        elif kind not in ("empty", "undressed"):
            # An informed attacker's garment often looks like a heap of some object, so cloth gets pictures too.
            is_cloth = is_garment and rng.random() < 0.4
            texture = self.textures.for_garment(rng) if is_cloth else self.textures.for_patch(rng)
        return _pair(staged, texture, is_garment, rng, is_attack=kind in ("garment", "patch"))

    def covered(self, shape: Shape, sides: tuple[float, float], rng: Generator) -> Pair:
        """A window with the guard's grey cover on an object's body, or on anything else that might be a suspect."""
        side, chance = log_uniform(rng, *sides), rng.random()
        if chance < _COVERED_OBJECTS:
            staged = self._stage(shape, side, rng)
            box = staged.box
        else:
            # A shadow or a swinging door is often a suspect right beside someone who is detected.
            staged = self._stage(shape, side, rng) if chance > 0.87 else self._without_wearer(shape, side, rng)
            centre = rng.uniform(0.35, 0.65, 2) * shape[::-1] + (chance > 0.87) * rng.uniform(0.2, 0.5, 2) * side
            box = geometry.around(centre, side * np.array([log_uniform(rng, 0.24, 1.1), 1]))
        box = box + rng.normal(0, _BOX_ERROR) * np.tile(geometry.sizes(box), 2)
        texture = self.textures.potent(rng) if rng.random() < (0.6 if chance < _COVERED_OBJECTS else 0.2) else None
        pair = _pair(staged, texture, True, rng, is_attack=False)
        return pair._replace(dressed=to_tensor(covered(to_pixels(pair.dressed), box.astype(np.float32))))

    def _stage(self, shape: Shape, side: float, rng: Generator) -> _Staged:
        """An object in its own photo or cut out of it, at times in a crowd or half hidden."""
        cutout, pixels = self._cutout(rng), self._background(shape, rng)
        slack = np.maximum(np.array(shape[::-1]) - side * np.array([0.5, 1]), 0.3 * side)
        centre = np.array(shape[::-1]) / 2 + rng.uniform(-0.5, 0.5, 2) * slack
        is_cut_out = rng.random() < (0.3 if cutout.clothes is None else 0.7)
        if is_cut_out and rng.random() < 0.3:
            pixels = self._with_neighbour(pixels, centre, side, rng)[0]
        pixels, box, silhouette, clothes = _placed(cutout, pixels, centre, side, is_cut_out, rng)
        clothes = _garment_area(silhouette, clothes, box, rng)
        if (chance := rng.random()) < 0.15:
            pixels, in_front = self._with_neighbour(pixels, centre, side, rng)
            clothes &= ~in_front
        elif chance < 0.25:
            counter = round(max(box[1] + rng.uniform(0.45, 0.8) * (box[3] - box[1]), 0))
            pixels[counter:], clothes[counter:] = self._background(shape, rng)[counter:], False
        return _Staged(pixels, box, clothes)

    def _without_wearer(self, shape: Shape, side: float, rng: Generator) -> _Staged:
        """A window with nobody in it, and an area for a texture: a rack of clothes or a blot."""
        pixels, centre = self._background(shape, rng), rng.uniform(0.3, 0.7, 2) * shape[::-1]
        box = geometry.around(centre, side * rng.uniform((0.3, 0.5), (0.9, 1))).astype(np.float32)
        if rng.random() < 0.6:
            rows, columns = np.indices(shape)
            reach = np.stack([columns, rows], -1) - centre
            power = pick((2, 3, 8), rng)
            distance = (np.abs(2 * reach / geometry.sizes(box)) ** power).sum(-1) ** (1 / power)
            wobble = smooth_noise(rng, 1, 6, max(shape))[0, : shape[0], : shape[1]].numpy() * rng.uniform(0, 0.25)
            return _Staged(pixels, box, distance + wobble < 1)
        for step in np.linspace(-0.4, 0.4, rng.integers(2, 5)):
            hung, box, silhouette, clothes = _placed(
                self._cutout(rng), pixels, centre + np.array([step * side, 0]), side, True, rng
            )
            area = (silhouette if clothes is None else clothes) & _between(box, 0.22, rng.uniform(0.5, 0.8), shape)
            pixels = np.where(area[..., None], hung, pixels)
        return _Staged(pixels, box, area)

    def _with_neighbour(self, pixels: Pixels, centre: Floats, side: float, rng: Generator) -> tuple[Pixels, Mask]:
        beside = centre + side * np.array([pick((-1, 1), rng) * rng.uniform(0.15, 0.45), rng.uniform(-0.15, 0.25)])
        pixels, _, silhouette, _ = _placed(self._cutout(rng), pixels, beside, side * rng.uniform(0.8, 1.1), True, rng)
        return pixels, silhouette

    def _cutout(self, rng: Generator) -> Cutout:
        # Photos with masks are mostly of one standing person, and must not crowd out the other poses.
        masked = [cutout for cutout in self.cutouts if cutout.clothes is not None]
        guessed = [cutout for cutout in self.cutouts if cutout.clothes is None]
        return pick(pick([group for group in (masked, guessed) if group], rng), rng)

    def _background(self, shape: Shape, rng: Generator) -> Pixels:
        """A crop of a random photo. Photos with small objects are preferred, since cameras mostly show places."""
        scene = min((pick(self.scenes, rng) for _ in range(4)), key=_largest_object)
        zoom = max(log_uniform(rng, 0.4, 1.6), *np.divide(shape, scene.shape))
        centre = rng.uniform(0, 1, 2) * scene.shape[::-1]
        return Window.around(centre, zoom, shape, scene.shape, mirrored=rng.random() < 0.5).cut(scene.pixels).copy()


def _pair(staged: _Staged, texture: Tensor | None, is_garment: bool, rng: Generator, *, is_attack: bool) -> Pair:
    """The window without the texture and with it, both through the same random camera."""
    undressed = dressed = to_tensor(staged.pixels)
    if texture is not None and is_garment:
        dressed, _ = wear_garment(undressed, texture, staged.clothes, staged.box, rng)
    elif texture is not None:
        dressed, _ = wear_patch(undressed, texture, _PLACEMENT.box_on(staged.box, rng), rng)
    camera = int(rng.integers(2**32))
    attacker = torch.from_numpy(geometry.clip(staged.box, *shape_of(staged.pixels)) * is_attack)
    return Pair(_filmed(undressed, camera), _filmed(dressed, camera), attacker[None])


def _largest_object(scene: Scene) -> float:
    return float(geometry.areas(scene.detections.boxes).max(initial=0)) / scene.pixels.size


def _placed(
    cutout: Cutout, background: Pixels, centre: Floats, side: float, is_cut_out: bool, rng: Generator
) -> tuple[Pixels, Floats, Mask, Mask | None]:
    """The background with the object on it, turned and squashed as high cameras see it; its box and its two masks."""
    shape, photo = shape_of(background), cutout.pixels
    zoom = side / geometry.sizes(cutout.box).max()
    degrees = rng.uniform(-80, 80) if rng.random() < 0.08 else rng.normal(0, 6)
    stretch = np.diag([pick((-1, 1), rng) * log_uniform(rng, 0.85, 1.35), 1])
    linear = cv2.getRotationMatrix2D((0, 0), degrees, zoom)[:, :2] @ stretch
    shift = centre - linear @ geometry.centres(cutout.box)

    def warped(image: np.ndarray, coarseness: float = 1) -> np.ndarray:
        return cv2.warpAffine(image, np.column_stack([linear * coarseness, shift]), shape[::-1])

    # An affine warp does not average pixels, so a photo that shrinks is scaled down first.
    small = resize_pixels(photo, *fitted_shape(*shape_of(photo), round(max(photo.shape) * min(zoom, 1))))
    opacity = warped(cutout.silhouette.astype(np.float32))
    silhouette = opacity > 0.5
    if not is_cut_out:
        opacity = warped(np.ones(shape_of(photo), np.float32))
    pixels = cv2.blendLinear(warped(small, max(photo.shape) / max(small.shape)), background, opacity, 1 - opacity)
    size = np.sqrt(linear**2 @ geometry.sizes(cutout.box) ** 2)
    clothes = None if cutout.clothes is None else warped(cutout.clothes.view(np.uint8)) > 0
    return pixels, geometry.around(centre, size).astype(np.float32), silhouette, clothes


def _garment_area(silhouette: Mask, clothes: Mask | None, box: Floats, rng: Generator) -> Mask:
    """The area that a garment covers: the clothes, or shoulders to ankles; at times loose or with a hat."""
    shape = shape_of(silhouette)
    if clothes is None or rng.random() < 0.6:
        clothes = silhouette & _between(box, rng.uniform(0.1, 0.22), rng.uniform(0.85, 1.05), shape)
    if rng.random() < 0.15:
        clothes = clothes | (silhouette & _between(box, -0.05, rng.uniform(0.06, 0.15), shape))
    looseness = 1 + 2 * round(geometry.sizes(box).max() * max(rng.uniform(-0.02, 0.035), 0))
    return cv2.dilate(clothes.view(np.uint8), np.ones((looseness, looseness), np.uint8)) > 0


def _between(box: Floats, top: float, bottom: float, shape: Shape) -> Mask:
    """The (H, 1) rows between these shares of a box's height."""
    shares = (np.arange(shape[0])[:, None] - box[1]) / (box[3] - box[1])
    return (shares >= top) & (shares < bottom)


def _filmed(image: Tensor, seed: int) -> Tensor:
    """The window as one random camera gives it. Many have fewer pixels than the detector's input."""
    rng, (height, width) = np.random.default_rng(seed), image.shape[1:]
    if (coarseness := rng.uniform(-1.5, 2.2)) > 1.2:
        image = resize(resize(image, round(height / coarseness), round(width / coarseness)), height, width)
    return photograph(image, rng)
