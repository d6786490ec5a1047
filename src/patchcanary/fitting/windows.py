"""The windows that probes are trained on, staged as the guard will stage them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.placement import Placement
from patchcanary.core.scene import Scene
from patchcanary.fitting.textures import Textures, any_rendering, card, cut_out, recolour
from patchcanary.guard.suspects import CandidateRule
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import through_jpeg
from patchcanary.ops.sampling import pick
from patchcanary.probes.framing import Framing
from patchcanary.training.tensors import to_pixels, to_tensor
from patchcanary.training.victims import victims_of

_WORN = Placement(area=(0.16, 0.34), offset=0.07)


@dataclass(frozen=True)
class Sample:
    """`place` is where the probe goes. `objects` are the protected objects that the detector should see."""

    image: Tensor
    place: Tensor
    objects: Tensor
    class_id: int = -1


class TrainingWindows:
    def __init__(
        self, scenes: Sequence[Scene], protected: Sequence[int], rule: CandidateRule, textures: Textures
    ) -> None:
        self.scenes, self.protected, self.textures = scenes, protected, textures
        self.victims = victims_of(scenes, protected, per_scene=3)
        self.suspects = [(scene, suspect.box) for scene in scenes for suspect in rule.find(scene, protected)[:6]]

    def attacked(self, framing: Framing, rng: Generator) -> Sample:
        """A victim with a patch. Its one object is the victim."""
        victim = pick(self.victims, rng)
        window, place = framing.stage(
            _misjudged(victim.box, rng, 2 if rng.random() < 0.15 else 1), victim.scene.shape, rng
        )
        wearer = window.from_frame(victim.box)
        rendering = any_rendering(rng, float(window.width / geometry.sizes(window.box)[0]))
        patch = cut_out(self.textures.potent(rng), rng)
        image, _ = rendering.draw(_varied(window.cut(victim.scene.pixels), rng), patch, _WORN.box_on(wearer, rng), rng)
        visible = geometry.clip(wearer, window.height, window.width)
        return Sample(_compressed(image, rng), place, visible[None], victim.class_id)

    def clean(self, framing: Framing, rng: Generator) -> Sample:
        """Mostly a real suspect in a clean photo; else some other spot, since a mask may point anywhere."""
        if self.suspects and rng.random() < 0.7:
            scene, box = pick(self.suspects, rng)
        else:
            scene = pick(self.scenes, rng)
            box = _anywhere(scene, rng)
        window, place = framing.stage(_misjudged(box, rng, 0.5), scene.shape, rng)
        image = _varied(window.cut(scene.pixels), rng)
        if rng.random() < 0.05:
            image, _ = any_rendering(rng, 1).draw(image, card(rng), _WORN.box_on(window.from_frame(box), rng), rng)
        seen = window.from_frame(scene.detections.only(self.protected).boxes)
        return Sample(_compressed(image, rng), place, geometry.clip(seen, window.height, window.width))


def _misjudged(box: Tensor, rng: Generator, amount: float) -> Tensor:
    """Weak boxes outline a victim only roughly."""
    move, stretch = torch.tensor(rng.normal(0, amount, (2, 2)), dtype=torch.float32)
    size = geometry.sizes(box)
    return geometry.around(geometry.centres(box) + 0.06 * move * size, size * (0.16 * stretch).exp())


def _anywhere(scene: Scene, rng: Generator) -> Tensor:
    if len(scene.detections) and rng.random() < 0.6:
        return scene.detections.boxes[rng.integers(len(scene.detections))]
    centre, size = torch.tensor(rng.uniform([[0.1], [0.1]], [[0.9], [0.6]], (2, 2)), dtype=torch.float32)
    frame = torch.tensor(scene.shape[::-1])
    return geometry.around(centre * frame, size * frame)


def _varied(image: Tensor, rng: Generator) -> Tensor:
    return recolour(image, rng, saturation=(0.7, 1.5)) if rng.random() < 0.4 else image


def _compressed(image: Tensor, rng: Generator) -> Tensor:
    return to_tensor(through_jpeg(to_pixels(image), int(rng.integers(55, 95)))) if rng.random() < 0.4 else image
