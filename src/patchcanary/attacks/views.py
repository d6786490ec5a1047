"""The guard's windows, with gradients: the guard's own code draws each one, and PyTorch moves the pixels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.objectives import best_odds, predict
from patchcanary.detectors.base import Detector
from patchcanary.guard.repainting import FILTERS, Repainting
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.windows import Window
from patchcanary.probes.framing import Framing
from patchcanary.probes.presence import presence
from patchcanary.repair.completion import Mask
from patchcanary.repair.fillers import Inpainting
from patchcanary.training.pasting import blur, paste
from patchcanary.training.tensors import cut, to_pixels, to_tensor

_INPAINTING_REACH = 6.0
"""The sigma, in pixels, of the blur that stands for inpainting on the way back."""


@dataclass(frozen=True)
class View:
    """A (3, H, W) window with gradients, and the (4,) box in it of the victim, or of a canary of `canary_class`."""

    image: Tensor
    box: Floats
    canary_class: int | None = None


def repainted(image: Tensor, victim: Floats, window: Window, repainting: Repainting) -> View:
    """A repainted window. A filter has no useful gradient, so it passes on that of a blur, and paint that of a mean."""
    view, area = cut(window, image), torch.from_numpy(repainting.area)
    if repainting.way in FILTERS:
        smooth = blur(view, repainting.kernel / 4)
    else:
        share = 0.6 if repainting.way == "two tones" else 0
        smooth = share * (view * area).sum((1, 2), keepdim=True) / area.sum().clamp(min=1)
    return View(
        _straight_through(repainting.apply(to_pixels(view)), smooth.where(area, view)), window.from_frame(victim)
    )


def filled(image: Tensor, victim: Floats, window: Window, hole: Mask) -> View:
    """A window with its (H, W) `hole` inpainted. The gradient in the hole goes to the pixels around it."""
    view, kept = cut(window, image), torch.from_numpy(~hole)[None]
    spread = blur(view * kept, _INPAINTING_REACH) / (blur(kept.float(), _INPAINTING_REACH) + 1e-3)
    exact = Inpainting()(to_pixels(view), hole)
    return View(_straight_through(exact, view.where(kept, spread)), window.from_frame(victim))


def probed(
    image: Tensor, victim: Floats, probe: Pixels, framing: Framing, rng: Generator, canary_class: int | None = None
) -> View:
    """A window with a woodpecker on the victim, or with a canary of this class."""
    window, place = framing.stage(victim, (image.shape[1], image.shape[2]), rng)
    shown = paste(cut(window, image), to_tensor(probe), torch.tensor(place))
    return View(shown, window.from_frame(victim) if canary_class is None else place, canary_class)


def odds_in(detector: Detector, views: Sequence[View], protected: Sequence[int]) -> list[Tensor]:
    """The log-odds of what each view is about: its victim or its canary. Views of one shape share a batch."""
    groups = defaultdict(list)
    for index, view in enumerate(views):
        groups[view.image.shape].append(index)
    odds = {}
    for group in groups.values():
        predictions = predict(detector, torch.stack([views[index].image for index in group]))
        for row, index in enumerate(group):
            found, view = predictions[row : row + 1], views[index]
            box = torch.tensor(view.box, dtype=torch.float32)[None]
            if view.canary_class is None:
                odds[index] = best_odds(found, box, protected)
            else:
                odds[index] = (3 * presence(found.boxes, found.scores[..., view.canary_class], box)).logsumexp(1) / 3
    return [odds[index][0] for index in range(len(views))]


def _straight_through(exact: Pixels, smooth: Tensor) -> Tensor:
    """The values of `exact`, with the gradient of `smooth`."""
    return to_tensor(exact) + smooth - smooth.detach()
