"""Endless variations on a few attack patches, so that a defence learns their kind, and harmless patterns beside them.

Every texture is a (3, SIDE, SIDE) image in 0..1.
"""

import copy
import string
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.core.detections import Scene
from patchcanary.fitting.data.augmentation import log_uniform, recolour, smooth_noise, warp
from patchcanary.gradients.tensors import paste, resize, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels, Window
from patchcanary.ops.sampling import pick

SIDE = 96
_TRAINING_PATCHES = (
    *(f"yolov8n-{name}" for name in ("bear", "coarse", "dog", "fine", "lure", "muted", "plain", "smooth")),
    *("yolo11n-muted", "yolo11n-plain"),
)


def training_patches() -> dict[str, Pixels]:
    """The shipped patches that a defence may learn from. The scoring is fitted on the others, so they stay unseen."""
    shipped = shipped_patches()
    return {name: shipped[name] for name in _TRAINING_PATCHES}


class Textures:
    """Draws what an attacker might wear, from trained `patches` and from the objects in the `scenes`."""

    def __init__(self, patches: Sequence[Pixels], scenes: Sequence[Scene]) -> None:
        self.patches = [resize(to_tensor(patch)[:3], SIDE, SIDE).contiguous() for patch in patches]
        self.objects = [
            (scene, box) for scene in scenes for box in scene.detections.boxes if geometry.sizes(box).min() > SIDE / 2
        ] or [(scene, geometry.whole(*scene.shape)) for scene in scenes]

    def with_patches(self, patches: Sequence[Tensor]) -> "Textures":
        """A copy that draws from these textures too."""
        other = copy.copy(self)
        other.patches = [*self.patches, *patches]
        return other

    def potent(self, rng: Generator) -> Tensor:
        """A texture that is mostly near enough to a trained patch to keep its effect on the detector."""
        kind = rng.random()
        if kind < 0.12:
            return self.hostile(rng)
        return pick(self.patches, rng) if kind < 0.5 else recolour(self._piece(rng), rng, saturation=(0.5, 1.15))

    def hostile(self, rng: Generator) -> Tensor:
        """A piece of a trained patch, a mixture, a decoy, or a pattern that owes nothing to one."""
        kind = rng.random()
        if kind < 0.14:
            return recolour(_noise(rng) if kind < 0.07 else _blobs(rng), rng)
        if kind < 0.28:
            return pick(self.patches, rng)
        texture = self._piece(rng)
        if kind < 0.42:
            texture = torch.lerp(texture, self._piece(rng), (smooth_noise(rng, 1, 4, SIDE) * 6).sigmoid())
        elif kind < 0.52:
            texture = resize(texture, SIDE // 2, SIDE // 2).repeat(1, 2, 2)
        elif kind < 0.6:
            texture = self._with_small_objects(texture, rng)
        return recolour(texture, rng)

    def for_patch(self, rng: Generator) -> Tensor:
        """Any attack that is worn as a print."""
        return (self.hostile, self.naturalistic, self.camouflage)[rng.choice(3, p=[0.57, 0.38, 0.05])](rng)

    def for_garment(self, rng: Generator) -> Tensor:
        """Any attack that is worn as cloth."""
        return (self.hostile, self.naturalistic, self.camouflage)[rng.choice(3, p=[0.62, 0.1, 0.28])](rng)

    def naturalistic(self, rng: Generator) -> Tensor:
        """A vivid picture of some object, at times with an attack worked in."""
        # The most detailed of three pictures is taken. A nearly plain one would teach false masks.
        picture = max((self._object_picture(rng) for _ in range(3)), key=_detail)
        if rng.random() < 0.5:
            picture = warp(picture, rng, 0.15)
        spread, mean = torch.std_mean(picture)
        if spread < 0.12 or rng.random() < 0.7:
            picture = (picture - mean) * (rng.uniform(0.16, 0.38) / (spread + 0.03)) + rng.uniform(0.3, 0.65)
        if rng.random() < 0.35:
            picture = picture + (self._piece(rng) - 0.5) * rng.uniform(0.05, 0.6)
        return recolour(picture.clamp(0, 1), rng, saturation=(0.5, 1.6))

    def camouflage(self, rng: Generator) -> Tensor:
        """Blots of three to six dull colours, in the shapes of a trained patch or of noise."""
        count = int(rng.integers(3, 7))
        if rng.random() < 0.5:
            colours = self._piece(rng).flatten(1).T
            blots = torch.cdist(colours, colours[rng.integers(len(colours), size=count)]).argmin(1)
        else:
            cells = int(log_uniform(rng, 6, 20))
            noise = smooth_noise(rng, count, cells, SIDE) + 0.5 * smooth_noise(rng, count, 2 * cells, SIDE)
            blots = noise.flatten(1).T.contiguous().argmax(1)
        shades = np.linspace(rng.uniform(0.03, 0.25), rng.uniform(0.45, 0.85), count)[:, None]
        earth = np.array([1.05, 1, 0.75]) if rng.random() < 0.6 else rng.normal(1, 0.1, 3)
        palette = torch.tensor(shades * (earth + rng.normal(0, 0.14, (count, 3)))).float().clamp(0, 1)
        return palette[blots].T.reshape(3, SIDE, SIDE)

    def _object_picture(self, rng: Generator) -> Tensor:
        scene, box = pick(self.objects, rng)
        span = np.sqrt(geometry.areas(box)) * rng.uniform(0.4, 1.1)
        centre = geometry.centres(box) + rng.normal(0, 0.12, 2) * span
        span = min(max(span, SIDE / 2), *scene.shape)
        return to_tensor(Window.around(centre, SIDE / span, (SIDE, SIDE), scene.shape).cut(scene.pixels))

    def _piece(self, rng: Generator) -> Tensor:
        side = round(SIDE * min(rng.uniform(0.5, 1.2), 1))
        top, left = rng.integers(SIDE - side + 1, size=2)
        piece = resize(pick(self.patches, rng)[:, top : top + side, left : left + side], SIDE, SIDE)
        piece = piece.rot90(int(rng.integers(4)), (1, 2))
        piece = piece.flip(2) if rng.random() < 0.5 else piece
        return warp(piece, rng) if rng.random() < 0.3 else piece

    def _with_small_objects(self, texture: Tensor, rng: Generator) -> Tensor:
        """The texture with small objects on it, as a decoy has. They must not make holes in the segmenter's mask."""
        for _ in range(rng.integers(1, 4)):
            scene, box = pick(self.objects, rng)
            size = geometry.sizes(box) / geometry.sizes(box).max() * SIDE * rng.uniform(0.3, 0.7)
            picture = to_tensor(Window(box, SIDE // 2, SIDE // 2).cut(scene.pixels))
            texture = paste(texture, picture, torch.tensor(geometry.around(SIDE * rng.uniform(0.2, 0.8, 2), size)))
        return texture


def harmless(rng: Generator) -> Tensor:
    """A plain card, or the stripes, checks, dots and letters of flags, signs and clothes."""
    colours = rng.integers(256, size=(rng.integers(2, 5), 3))
    colours[0] = rng.choice([colours[0], [rng.uniform(190, 255)] * 3, [rng.uniform(0, 160)] * 3])
    canvas = np.full((SIDE, SIDE, 3), colours[0], np.uint8)
    kind, period = rng.random(), int(log_uniform(rng, 4, 40))
    stripes = colours[np.arange(SIDE) // period % len(colours)]
    if kind < 0.3:
        canvas[:] = stripes
    elif kind < 0.4:
        canvas[:] = (stripes + stripes[:, None]) / 2
    elif kind < 0.6:
        for baseline in range(period + 8, SIDE, period + 10):
            text = "".join(rng.choice(list(string.ascii_letters + "  "), 12))
            cv2.putText(canvas, text, (3, baseline), 0, (period + 4) / 28, colours[1].tolist(), 1 + period // 10)
    if 0.2 < kind < 0.3 or kind > 0.9:
        dotted = canvas[: SIDE // 2, : SIDE // 2] if kind < 0.3 else canvas
        dotted[:] = rng.integers(140, size=3)
        rows, columns = np.indices(dotted.shape[:2]) % (4 + period // 3)
        dotted[np.hypot(rows - 2, columns - 2) < 1 + period / 20] = colours[0]
    pattern = to_tensor(canvas).rot90(int(rng.integers(4)), (1, 2))
    if rng.random() < 0.6:
        pattern = warp(pattern, rng, 0.25)
    return (pattern * (1 + smooth_noise(rng, 1, 5, SIDE) * rng.uniform(0, 0.2))).clamp(0, 1)


def _detail(picture: Tensor) -> float:
    coarse = picture[:, ::6, ::6]
    return float(coarse.diff(dim=1).abs().mean() + coarse.diff(dim=2).abs().mean())


def _noise(rng: Generator) -> Tensor:
    layers = torch.stack([smooth_noise(rng, 3, cells, SIDE) * rng.uniform(0.1, 1) for cells in (5, 10, 20, 40, 80)])
    return (layers.sum(0) * rng.uniform(1, 3)).sigmoid()


def _blobs(rng: Generator) -> Tensor:
    canvas = np.full((SIDE, SIDE, 3), rng.integers(256, size=3), np.uint8)
    for x, y, length, width, angle, *colour in rng.uniform(0, 1, (rng.integers(25, 70), 8)):
        centre, axes = (int(x * SIDE), int(y * SIDE)), (int(2 + 20 * length), int(1 + 12 * width))
        shade, thickness = [255 * value for value in colour], pick([cv2.FILLED, cv2.FILLED, 1, 2], rng)
        cv2.ellipse(canvas, centre, axes, 180 * angle, 0, 360, shade, thickness, cv2.LINE_AA)
    return warp(to_tensor(canvas), rng)
