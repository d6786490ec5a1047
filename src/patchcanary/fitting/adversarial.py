"""Adversarial training: reusable patches that learn to pass a network while it learns to resist them."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.fitting.textures import Textures
from patchcanary.training.picture import LearnedPicture


@dataclass(frozen=True)
class Adversary:
    """How the patches learn. The defaults are for the segmenter."""

    rate: float = 0.012
    lifetimes: tuple[float, float] = (60, 400)
    """In steps, on average. A network would learn a few long-lived patches by heart, and not their kind."""
    radii: tuple[float, float] = (0.15, 0.4)
    """How far a pixel may move from its start. A patch that must still fool a detector cannot turn into plain cloth."""
    kept: int = 0
    """How many retired patches stay among the textures, where new ones may start from them."""


class AdversarialPatches(nn.Module):
    """Calling it gives `count` patches, as (count, 3, H, W). They climb the loss that the network descends."""

    starts: Tensor
    retired: Tensor

    def __init__(self, textures: Textures, count: int, rng: Generator, adversary: Adversary = Adversary()) -> None:  # noqa: B008
        super().__init__()
        drawn = torch.stack([textures.potent(rng) for _ in range(count + adversary.kept)])
        self.register_buffer("starts", drawn[:count].clone())
        self.register_buffer("retired", drawn[count:].clone())
        # The textures get views of the buffer, so they see each patch as soon as it retires.
        self.textures = textures.with_patches(list(self.retired))
        self.patches = LearnedPicture(self.starts.flatten(0, 1), coarseness=0.25)
        parameters = self.patches.parameters()
        self._optimiser = torch.optim.Adam(parameters, adversary.rate, (0.8, 0.95), eps=1e-14, maximize=True)
        self._lifetimes = np.geomspace(*adversary.lifetimes, count)
        self._radii = torch.linspace(*adversary.radii, count).view(-1, 1, 1, 1)

    def forward(self) -> Tensor:
        """The patches, with gradients."""
        return self.patches().view_as(self.starts)

    @torch.no_grad()
    def restart_some(self, rng: Generator) -> None:
        """Replace each patch whose lifetime is over."""
        current = self.patches.pixels.view_as(self.starts)
        for index in np.flatnonzero(rng.random(len(self.starts)) < 1 / self._lifetimes):
            if len(self.retired):
                self.retired[int(rng.integers(len(self.retired)))] = current[index]
            self.starts[index] = current[index] = self.textures.potent(rng)

    @torch.no_grad()
    def step(self) -> None:
        """Learn from the network's last backward pass."""
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.patches.project()
        self.patches.pixels.view_as(self.starts).clamp_(self.starts - self._radii, self.starts + self._radii)
