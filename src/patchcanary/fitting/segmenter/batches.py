"""The segmenter's batch generator: windows of photos with attacks and harmless patterns put on, and their masks."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.core.detections import Scene
from patchcanary.fitting.data.augmentation import log_uniform, photograph, recolour
from patchcanary.fitting.data.dressing import Clothed, wear_garment, wear_patch
from patchcanary.fitting.data.textures import Textures, harmless
from patchcanary.gradients.tensors import resize, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Window
from patchcanary.ops.pixels import resize as resize_pixels
from patchcanary.ops.sampling import pick
from patchcanary.repair.regions import Mask, Region

_GARMENT_SHARE, _CLEAN_SHARE, _ENLARGED_SHARE, _FAR_SHARE = 0.27, 0.27, 0.18, 0.18
"""The shares of the images that show a garment, no attack, an enlarged crop and a far wearer."""
_PAIR_SHARE = 0.2
"""The share with two patches side by side."""
_STRAY_SHARE = 0.25
"""The share with a patch or a card that nobody wears."""
_FAR_PATCH_SIDES = 9, 24
"""The side, in pixels, of a patch on someone who is a tenth or a fifth of the frame tall."""
_SMALLEST_OBJECT = 0.045
"""The least square root of a wearer's area, as a share of the photo's longer side."""


class SegmenterBatches:
    """Draws (3, side, side) images, each with the (side, side) opacity of the attacks in it.

    They span both views that the guard takes: a whole frame scaled to `size`, and a crop enlarged from few pixels.
    """

    def __init__(
        self, scenes: Sequence[Scene], clothed: Sequence[Clothed], textures: Textures, *, size: int, side: int
    ) -> None:
        self.clothed, self.textures, self.size, self.side = clothed, textures, size, side
        # Photos with clothes masks are drawn for garments as well, so the others count three times here.
        has_mask = {id(wearer.scene) for wearer in clothed if wearer.clothes is not None}
        self.scenes = [scene for scene in scenes for _ in range(1 if id(scene) in has_mask else 3)]
        self._objects = [
            (scene, box)
            for scene in self.scenes
            for box in scene.detections.boxes
            if np.sqrt(geometry.areas(box)) > _SMALLEST_OBJECT * max(scene.shape)
        ]

    def draw(self, rng: Generator, texture: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One image and its mask. A given `texture` is surely worn in it, and gets the image's gradients."""
        clothed = pick(self.clothed, rng) if self.clothed and rng.random() < _GARMENT_SHARE else None
        scene, box = (clothed.scene, clothed.box) if clothed else self._subject(rng)
        window = self._window(scene, box, rng)
        image, wearer = self._with_surroundings(scene, window, rng), window.from_frame(box)
        if rng.random() < 0.55:
            # A few hundred photos are soon learned by heart, unless they never look the same twice.
            image = recolour(image, rng, saturation=(0.4, 1.8))
        mask = torch.zeros(window.shape)
        if texture is None and rng.random() < _STRAY_SHARE:
            stray = geometry.around(rng.uniform(0, window.width, 2), window.width * log_uniform(rng, 0.08, 0.6))
            image, mask = self._with_patches(image, mask, [stray], None, rng, harmless_share=0.55)
        if texture is not None or rng.random() > _CLEAN_SHARE:
            if clothed:
                image, mask = self._with_garment(image, mask, clothed.clothes_in(window, rng), wearer, texture, rng)
            else:
                image, mask = self._with_patches(image, mask, _patch_boxes(wearer, rng), texture, rng)
        image, mask = (resize(layer, self.side, self.side) for layer in (photograph(image, rng), mask[None]))
        return (image.mT, mask[0].T) if rng.random() < 0.1 else (image, mask[0])

    def _subject(self, rng: Generator) -> tuple[Scene, Floats]:
        """An object, or at times any place at all."""
        if self._objects and rng.random() < 0.75:
            # The larger of two is taken, so that the many small objects do not crowd out those worth hiding.
            return max((pick(self._objects, rng) for _ in range(2)), key=lambda subject: geometry.areas(subject[1]))
        scene = pick(self.scenes, rng)
        centre = rng.uniform(0.1, 0.9, 2) * scene.shape[::-1]
        return scene, geometry.around(centre, max(scene.shape) * log_uniform(rng, 0.1, 0.6))

    def _window(self, scene: Scene, box: Floats, rng: Generator) -> Window:
        """A window on the box. A window that stands for an enlarged crop has fewer than `side` pixels."""
        patch_side, side = np.sqrt(geometry.areas(box)) / 2, self.side
        kind = rng.random()
        if kind < _FAR_SHARE:
            zoom = min(log_uniform(rng, *_FAR_PATCH_SIDES) / patch_side, 1)
        elif kind < _FAR_SHARE + _ENLARGED_SHARE:
            side = round(self.side / log_uniform(rng, 1.2, 4))
            zoom = min(side * rng.uniform(0.3, 0.55) / patch_side, 1.3)
        else:
            zoom = self.size / max(scene.shape) * log_uniform(rng, 0.5, 1.6)
            zoom = np.clip(zoom, 11 / patch_side, 0.7 * side / patch_side)
        centre = geometry.centres(box) + rng.uniform(-0.25, 0.25, 2) * side / zoom
        return Window.around(centre, zoom, (side, side), scene.shape, mirrored=rng.random() < 0.5)

    def _with_surroundings(self, scene: Scene, window: Window, rng: Generator) -> Tensor:
        """The window's pixels. Another photo surrounds one that is shrunk a lot, or far patches would lie on grey."""
        image = to_tensor(window.cut(scene.pixels)).contiguous()
        if geometry.areas(window.box) < 1.5 * np.prod(scene.shape):
            return image
        other = to_tensor(resize_pixels(pick(self.scenes, rng).pixels, *window.shape))
        in_photo = Region.filling(geometry.whole(*scene.shape)).seen_in(window)
        return image.where(torch.from_numpy(in_photo), other)

    def _with_patches(
        self,
        image: Tensor,
        mask: Tensor,
        boxes: Sequence[Floats],
        texture: Tensor | None,
        rng: Generator,
        harmless_share: float = 0.1,
    ) -> tuple[Tensor, Tensor]:
        # Harmless cards get the same edges, so that an edge alone means nothing.
        is_attack = texture is not None or rng.random() > harmless_share
        if texture is None:
            texture = self.textures.for_patch(rng) if is_attack else harmless(rng)
        for box in boxes:
            image, opacity = wear_patch(image, texture, box, rng)
            mask = torch.lerp(mask, torch.tensor(float(is_attack)), opacity)
        return image, mask

    def _with_garment(
        self, image: Tensor, mask: Tensor, clothes: Mask, wearer: Floats, texture: Tensor | None, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        is_attack = texture is not None or rng.random() > 0.15
        if texture is None:
            texture = self.textures.for_garment(rng) if is_attack else harmless(rng)
        image, opacity = wear_garment(image, texture, clothes, wearer, rng)
        return image, torch.lerp(mask, torch.tensor(float(is_attack)), opacity)


def _patch_boxes(wearer: Floats, rng: Generator) -> list[Floats]:
    """The box of a patch on the wearer, and at times of another a short way off, which must get a mask of its own."""
    aspect = log_uniform(rng, 0.7, 1.4) if rng.random() < 0.3 else 1
    size = np.sqrt(geometry.areas(wearer) * rng.uniform(0.1, 0.4)) * np.array([aspect, 1 / aspect])
    centre = geometry.centres(wearer) + geometry.sizes(wearer) * rng.uniform([-0.15, -0.2], [0.15, 0.1])
    if rng.random() > _PAIR_SHARE:
        return [geometry.around(centre, size)]
    half_step = size * [rng.uniform(1.1, 1.5), rng.normal(0, 0.15)] / 2
    return [geometry.around(centre - half_step, size), geometry.around(centre + half_step, size)]
