"""The windows that probes are trained on, cut as the guard will cut them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.wearing import Placement
from patchcanary.core.detections import Scene
from patchcanary.fitting.data.augmentation import log_uniform, photograph, recolour
from patchcanary.fitting.data.dressing import Clothed, wear_garment, wear_patch
from patchcanary.fitting.data.textures import Textures, harmless
from patchcanary.gradients.tensors import resize, to_tensor
from patchcanary.guard.settings import GuardSettings
from patchcanary.guard.suspects import Frame, find_suspects
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Window
from patchcanary.ops.sampling import pick
from patchcanary.probes import Framing
from patchcanary.protocol.trials import Victim

_GARMENT_SHARE, _CAMOUFLAGE_SHARE, _FAR_SHARE, _CARD_SHARE = 0.25, 0.2, 0.3, 0.05
_SUSPECTS_IN_A_SCENE = 6
_WORN = Placement(area=(0.16, 0.34), offset=0.1)


@dataclass(frozen=True)
class Sample:
    """A (3, H, W) image, the probe's (4,) `place` in it, and the (N, 4) protected `objects` that should be seen."""

    image: Tensor
    place: Tensor
    objects: Tensor


@dataclass
class ProbeWindows:
    """Draws attacked and clean samples. Both are near and far, by day and by night, so that only the attack tells."""

    scenes: Sequence[Scene]
    protected: Sequence[int]
    victims: Sequence[Victim]
    clothed: Sequence[Clothed]
    textures: Textures

    def __post_init__(self) -> None:
        frames = [Frame(scene, self.protected, GuardSettings(), np.random.default_rng(0)) for scene in self.scenes]
        self.suspects = [
            (frame.scene, suspect.box) for frame in frames for suspect in find_suspects(frame)[:_SUSPECTS_IN_A_SCENE]
        ]

    def attacked(self, framing: Framing, rng: Generator) -> Sample:
        """A window on someone with a patch or in a garment, who is the sample's one object."""
        wearer: Clothed | Victim = pick(self.clothed, rng) if rng.random() < _GARMENT_SHARE else pick(self.victims, rng)
        suspect = _misjudged(wearer.box, rng, 2 if rng.random() < 0.15 else 1)
        window, place = framing.stage(suspect, wearer.scene.shape, rng)
        image, box = _cut(wearer.scene, window, rng), window.from_frame(wearer.box)
        if isinstance(wearer, Clothed):
            cloth = self.textures.camouflage(rng) if rng.random() < _CAMOUFLAGE_SHARE else self.textures.potent(rng)
            image, _ = wear_garment(image, cloth, wearer.clothes_in(window, rng), box, rng)
        else:
            image, _ = wear_patch(image, self.textures.potent(rng), _WORN.box_on(box, rng), rng)
        return _photographed(image, place, box[None], rng, is_near=True)

    def clean(self, framing: Framing, rng: Generator) -> Sample:
        """A window of a clean photo: on a real suspect, on someone in their own clothes, or anywhere."""
        kind = rng.random()
        if self.suspects and kind < 0.6:
            scene, box = pick(self.suspects, rng)
        elif kind < 0.85:
            victim = pick(self.victims, rng)
            scene, box = victim.scene, victim.box
        else:
            scene = pick(self.scenes, rng)
            box = _anywhere(scene, rng)
        window, place = framing.stage(_misjudged(box, rng, 0.5), scene.shape, rng)
        image = _cut(scene, window, rng)
        if rng.random() < _CARD_SHARE:
            image, _ = wear_patch(image, harmless(rng), _WORN.box_on(window.from_frame(box), rng), rng)
        seen = window.from_frame(scene.detections.only(self.protected).boxes)
        return _photographed(image, place, seen, rng, is_near=geometry.sizes(window.box)[0] > window.width)


def _cut(scene: Scene, window: Window, rng: Generator) -> Tensor:
    image = to_tensor(scene.cut(window)).contiguous()
    return recolour(image, rng, saturation=(0.7, 1.5)) if rng.random() < 0.3 else image


def _photographed(image: Tensor, place: Floats, objects: Floats, rng: Generator, *, is_near: bool) -> Sample:
    """The sample after a random camera. A near object is at times made as coarse as an enlarged far one."""
    side = image.shape[1]
    pixels = round(side / log_uniform(rng, 1.3, 2.8)) if is_near and rng.random() < _FAR_SHARE else side
    image = resize(photograph(resize(image, pixels, pixels), rng), side, side)
    return Sample(image, torch.tensor(place).float(), torch.tensor(geometry.clip(objects, side, side)).float())


def _misjudged(box: Floats, rng: Generator, amount: float) -> Floats:
    """The box, moved and stretched at random, since a suspect outlines its object only roughly."""
    move, stretch = rng.normal(0, amount, (2, 2))
    size = geometry.sizes(box)
    return geometry.around(geometry.centres(box) + 0.06 * move * size, size * np.exp(0.16 * stretch))


def _anywhere(scene: Scene, rng: Generator) -> Floats:
    if len(scene.detections) and rng.random() < 0.6:
        return scene.detections.boxes[rng.integers(len(scene.detections))]
    frame = np.array(scene.shape[::-1])
    return geometry.around(rng.uniform(0.1, 0.9, 2) * frame, rng.uniform(0.1, 0.6, 2) * frame)
