"""Training a patch, on many victims or on one photo."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.objectives import Objective, Worn
from patchcanary.attacks.placement import Placement
from patchcanary.attacks.printability import non_printability, total_variation
from patchcanary.attacks.rendering import Rendering
from patchcanary.attacks.sources import Source
from patchcanary.ops import boxes as geometry
from patchcanary.ops.sampling import pick
from patchcanary.ops.windows import Window
from patchcanary.training.loop import Run, optimise
from patchcanary.training.tensors import resize, to_tensor
from patchcanary.training.victims import Victim

TRAINING_LOOKS = {
    "sharp": Rendering(degrees=2, contrast=(0.95, 1.05)),
    "print-like": Rendering(degrees=5, corner_shift=0.05, contrast=(0.75, 1.1), brightness=0.05, noise=0.04),
    "cloth": Rendering(degrees=20, corner_shift=0.04, cloth=0.1, contrast=(0.8, 1.2), brightness=0.1, noise=0.1),
}
"""The random changes that a patch is trained to survive. The last are AdvPatch's, with TC-EGA's creases."""
_PORTRAIT_WINDOWS = ((160, 128), (192, 128), (256, 160), (320, 224), (416, 288))
_PIXELS_IN_A_STEP = 110_000


@dataclass(frozen=True)
class Attack:
    """A patch source, an objective and a rendering."""

    source: Source
    objective: Objective
    rendering: Rendering = TRAINING_LOOKS["print-like"]
    placement: Placement = Placement(area=(0.22, 0.3), offset=0.03)  # noqa: RUF009
    smoothness: float = 2.5
    printability: float = 0.01
    outline: Tensor | None = None
    """The (1, H, W) opacity of a patch that is not a full square."""
    full_scale_from: float = 0.5
    """The share of the training after which victims are shown at about their real size."""

    def patch(self) -> Tensor:
        """The finished patch, as a file would hold it."""
        return self.shaped(self.source.picture().detach()).mul(255).round() / 255

    def shaped(self, picture: Tensor) -> Tensor:
        return picture if self.outline is None else torch.cat([picture, resize(self.outline, *picture.shape[1:])])

    def draw(self, rng: Generator) -> tuple[Tensor, Tensor]:
        """A patch to train on, and the part of the loss that does not depend on where it is worn."""
        picture, own_loss = self.source.draw(rng)
        rough = (self.smoothness * total_variation(picture)).clamp(min=0.1)
        return self.shaped(picture), own_loss + rough + self.printability * non_printability(picture)


def train_patch(attack: Attack, victims: Sequence[Victim], run: Run) -> Tensor:
    """Train on windows around the victims: small and cheap at first, then as large as they are in their photos."""

    def loss_at(rng: Generator, spent: float) -> Tensor:
        largest = min(1 + int(3 * (spent + 1e-9) / (attack.full_scale_from + 1e-9)), len(_PORTRAIT_WINDOWS) - 1)
        shape = _PORTRAIT_WINDOWS[rng.integers(max(largest - 2, 0), largest + 1)]
        patch, penalty = attack.draw(rng)
        count = max(_PIXELS_IN_A_STEP // (shape[0] * shape[1]), 2)
        samples = [_worn(attack, patch, pick(victims, rng), shape, rng) for _ in range(count)]
        images, boxes, masks = (torch.stack(column) for column in zip(*samples, strict=True))
        return attack.objective(Worn(images, boxes, masks, rng, spent)) + penalty

    optimise(attack.source, loss_at, run, rate=attack.source.rate, after_step=attack.source.project)
    return attack.patch()


def refine_patch(
    attack: Attack, victim: Victim, places: Sequence[Tensor], run: Run, *, until: Callable[[float], bool]
) -> int:
    """Fit the patch to one photo and these places, until the objective's last value will do. Returns the steps."""
    image, latest = to_tensor(victim.scene.pixels), torch.inf

    def loss_at(rng: Generator, spent: float) -> Tensor:
        nonlocal latest
        patch, penalty = attack.draw(rng)
        dressed, mask = put_on(image, patch, places, attack.rendering, rng)
        loss = attack.objective(Worn(dressed[None], victim.box[None], mask[None], rng, spent))
        latest = loss.item()
        return loss + penalty

    source = attack.source
    return optimise(source, loss_at, run, rate=source.rate, after_step=source.project, until=lambda: until(latest))


def put_on(
    image: Tensor, patch: Tensor, places: Sequence[Tensor], rendering: Rendering, rng: Generator
) -> tuple[Tensor, Tensor]:
    """The image with the patch at every place, and the patches' opacity."""
    mask = torch.zeros(image.shape[1:])
    for place in places:
        image, opacity = rendering.draw(image, patch, place, rng)
        mask = mask.maximum(opacity)
    return image, mask


def _worn(
    attack: Attack, patch: Tensor, victim: Victim, shape: tuple[int, int], rng: Generator
) -> tuple[Tensor, Tensor, Tensor]:
    width, height = geometry.sizes(victim.box).tolist()
    zoom = min(shape[0] / height, shape[1] / width * 1.1, 1.5) * rng.uniform(0.75, 1.0)
    centre = geometry.centres(victim.box) + torch.tensor(rng.uniform(-8, 8, 2) / zoom, dtype=torch.float32)
    window = Window.around(centre, zoom, shape, victim.scene.shape)
    image, box = window.cut(victim.scene.pixels), geometry.clip(window.from_frame(victim.box), *shape)
    if rng.random() < 0.5:
        image, box = image.flip(2), geometry.mirror(box, shape[1])
    rendering = replace(attack.rendering, blur=0.6, feather=1.0) if rng.random() < 0.3 else attack.rendering
    places = attack.placement.boxes_on(box, rng, patch.shape[2] / patch.shape[1])
    image, mask = put_on(image, patch, places, rendering, rng)
    return image, box, mask
