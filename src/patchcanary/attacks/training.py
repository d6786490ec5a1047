"""Training a patch on many victims."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.objectives import Objective
from patchcanary.attacks.placement import Placement
from patchcanary.attacks.printability import median_filter, non_printability, total_variation
from patchcanary.attacks.rendering import Rendering
from patchcanary.core import boxes as geometry
from patchcanary.core.chance import pick
from patchcanary.core.picture import LearnedPicture
from patchcanary.core.scenes import Victim
from patchcanary.core.training import Run, optimise
from patchcanary.core.windows import Window

ADVPATCH_TRANSFORMS = Rendering(degrees=20, corner_shift=0.04, contrast=(0.8, 1.2), brightness=0.1, noise=0.1)
_BATCH = 4
_PORTRAIT_WINDOWS = ((160, 128), (192, 128), (256, 160), (320, 224), (416, 288))


@dataclass(frozen=True)
class Attack:
    """A patch source, an objective and a rendering. The defaults are AdvPatch's."""

    source: LearnedPicture
    objective: Objective
    rendering: Rendering = ADVPATCH_TRANSFORMS
    placement: Placement = Placement(area=(0.22, 0.32), offset=0.04)  # noqa: RUF009
    smoothness: float = 2.5
    printability: float = 0.01
    rate: float = 0.03

    def patch(self) -> Tensor:
        return median_filter(self.source())

    def penalty(self, patch: Tensor) -> Tensor:
        return (self.smoothness * total_variation(patch)).clamp(min=0.1) + self.printability * non_printability(patch)


def train_patch(attack: Attack, victims: Sequence[Victim], run: Run) -> Tensor:
    """Train on windows around the victims: small and cheap at first, then as large as they are in their photos."""

    def loss_at(rng: Generator, spent: float) -> Tensor:
        largest = 1 + min(int(spent * 5), len(_PORTRAIT_WINDOWS) - 2)
        shape = _PORTRAIT_WINDOWS[rng.integers(max(largest - 2, 0), largest + 1)]
        patch = attack.patch()
        samples = [_worn(attack, patch, pick(victims, rng), shape, rng) for _ in range(_BATCH)]
        images, boxes = (torch.stack(column) for column in zip(*samples, strict=True))
        return attack.objective(images, boxes) + attack.penalty(patch)

    optimise(attack.source, loss_at, run, rate=attack.rate, after_step=attack.source.project)
    return attack.patch().detach()


def _worn(
    attack: Attack, patch: Tensor, victim: Victim, shape: tuple[int, int], rng: Generator
) -> tuple[Tensor, Tensor]:
    width, height = geometry.sizes(victim.box).tolist()
    zoom = min(shape[0] / height, shape[1] / width * 1.1, 1.5) * rng.uniform(0.75, 1.0)
    centre = geometry.centres(victim.box) + torch.tensor(rng.uniform(-8, 8, 2) / zoom, dtype=torch.float32)
    window = Window.around(centre, zoom, shape, victim.scene.shape)
    image, box = window.cut(victim.scene.pixels), geometry.clip(window.from_frame(victim.box), *shape)
    if rng.random() < 0.5:
        image, box = image.flip(2), torch.stack([shape[1] - box[2], box[1], shape[1] - box[0], box[3]])
    rendering = replace(attack.rendering, blur=0.6, feather=1.0) if rng.random() < 0.3 else attack.rendering
    return rendering.draw(image, patch, attack.placement.box_on(box, rng), rng)[0], box
