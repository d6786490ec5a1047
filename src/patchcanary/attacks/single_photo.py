"""Fitting a patch to one photo and one place."""

import math

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.training import Attack
from patchcanary.core.pasting import paste
from patchcanary.core.pixels import to_tensor
from patchcanary.core.scenes import Victim
from patchcanary.core.training import Run, optimise


def refine_patch(attack: Attack, victim: Victim, place: Tensor, run: Run, *, good_enough: float) -> Tensor:
    """The best patch met before the budget is spent or the objective falls to `good_enough`."""
    image = to_tensor(victim.scene.pixels)
    lowest, best = math.inf, attack.patch().detach()

    def loss_at(rng: Generator, spent: float) -> Tensor:
        nonlocal lowest, best
        patch = attack.patch()
        loss = attack.objective(paste(image, patch, place)[None], victim.box[None])
        if loss.item() < lowest:
            lowest, best = loss.item(), patch.detach().clone()
        return loss + attack.penalty(patch)

    optimise(
        attack.source,
        loss_at,
        run,
        rate=attack.rate,
        after_step=attack.source.project,
        until=lambda: lowest <= good_enough,
    )
    return torch.round(best * 255) / 255
