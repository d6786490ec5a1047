"""Training a reusable patch on many victims."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.objectives import Objective, Worn
from patchcanary.attacks.reusable.sources import Source, non_printability, total_variation
from patchcanary.attacks.wearing.garment import Garment
from patchcanary.attacks.wearing.placement import Wearing
from patchcanary.attacks.wearing.rendering import Rendering
from patchcanary.gradients.loop import Run, optimise
from patchcanary.gradients.tensors import resize, to_pixels, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels, Shape, Window
from patchcanary.protocol.victims import Victim
from patchcanary.repair.regions import Mask, Region

_PIXELS_IN_A_STEP, _MOST_IN_A_STEP = 110_000, 8  # The limits of a batch, in pixels and in windows.
_CHEAP_HEIGHT, _GREATEST_HEIGHT = 160, 400
"""By default, training starts on victims of at most the first height in pixels, and ends at the second at most."""
_MOST_ZOOM = 1.5
_OUT_OF_FOCUS_SHARE = 0.3  # In this share of the windows, the patch is blurred.


@dataclass(frozen=True)
class Attack:
    """Everything that training needs: a patch source, an objective, a rendering and the weights of two penalties."""

    source: Source
    objective: Objective
    rendering: Rendering
    placement: Wearing
    smoothness: float
    printability: float
    outline: Tensor | None = None
    """The (1, H, W) opacity of a patch that is not a full square."""
    heights: tuple[float, float] | None = None
    """The range of the victims' heights in training, in the detector's pixels. By default, about their own."""
    full_scale_from: float = 0.5
    """The share of the training after which the whole of that range is used. Small victims are cheaper."""

    def patch(self) -> Pixels:
        """The finished (h, w, 3 or 4) patch."""
        return to_pixels(self._shaped(self.source.picture().detach()))

    def draw(self, rng: Generator) -> tuple[Tensor, Tensor]:
        """A (3 or 4, h, w) patch to train on, and the part of the loss that does not depend on where it is worn."""
        picture, own_loss = self.source.draw(rng)
        roughness = (self.smoothness * total_variation(picture)).clamp(min=0.1)
        return self._shaped(picture), own_loss + roughness + self.printability * non_printability(picture)

    def _shaped(self, picture: Tensor) -> Tensor:
        return picture if self.outline is None else torch.cat([picture, resize(self.outline, *picture.shape[1:])])


def train_patch(attack: Attack, victims: Sequence[Victim], run: Run, clothes: Sequence[Mask | None] = ()) -> Pixels:
    """Train a reusable patch on windows around the victims. For a garment, `clothes` may give each one's mask."""
    shortest, tallest = attack.heights or _usual_heights(victims)

    def loss_at(rng: Generator, spent: float) -> Tensor:
        grown = min(spent / attack.full_scale_from, 1) if attack.full_scale_from else 1
        height = shortest * (tallest / shortest) ** rng.uniform(0, grown)
        shape = 32 * math.ceil(1.1 * height / 32), 32 * math.ceil(0.7 * height / 32)
        count = min(max(_PIXELS_IN_A_STEP // (shape[0] * shape[1]), 2), _MOST_IN_A_STEP)
        patch, penalty = attack.draw(rng)
        samples = []
        for index in rng.integers(len(victims), size=count):
            window = _window_on(victims[index], height, shape, rng)
            samples.append(_worn_in(window, attack, patch, victims[index], clothes[index] if clothes else None, rng))
        images, boxes, masks = (torch.stack(column) for column in zip(*samples, strict=True))
        return attack.objective(Worn(images, boxes, masks, rng, spent)) + penalty

    optimise(attack.source, loss_at, run, rate=attack.source.rate, after_step=attack.source.project)
    return attack.patch()


def _usual_heights(victims: Sequence[Victim]) -> tuple[float, float]:
    short, tall = np.percentile([victim.box[3] - victim.box[1] for victim in victims], [10, 90])
    return min(short, _CHEAP_HEIGHT), min(tall, _GREATEST_HEIGHT)


def _window_on(victim: Victim, height: float, shape: Shape, rng: Generator) -> Window:
    """A window of `shape` in which the victim is about `height` pixels tall, or less if they are wide."""
    own_width, own_height = geometry.sizes(victim.box).tolist()
    zoom = min(height / own_height, 1.1 * shape[1] / own_width, _MOST_ZOOM) * rng.uniform(0.9, 1.1)
    centre = geometry.centres(victim.box) + rng.uniform(-8, 8, 2) / zoom
    return Window.around(centre, zoom, shape, victim.scene.shape, mirrored=rng.random() < 0.5)


def _worn_in(
    window: Window, attack: Attack, patch: Tensor, victim: Victim, clothes: Mask | None, rng: Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """The window's image with the patch on, the victim's box in it, and the patch's opacity."""
    box = geometry.clip(window.from_frame(victim.box), *window.shape)
    rendering, placement = attack.rendering, attack.placement
    if rng.random() < _OUT_OF_FOCUS_SHARE:
        rendering = replace(rendering, blur=0.6, feather=1.0)
    if clothes is not None and isinstance(placement, Garment):
        placement = replace(placement, clothes=Region(geometry.whole(*victim.scene.shape), clothes).seen_in(window))
    image, mask = placement.draw(to_tensor(victim.scene.cut(window)), patch, box, rendering, rng)
    return rendering.filmed(image, rng), torch.tensor(box), mask
