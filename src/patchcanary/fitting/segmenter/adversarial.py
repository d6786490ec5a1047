"""Adversarial training: reusable patches that learn to pass the segmenter while it learns to find them."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.fitting.data.textures import Textures
from patchcanary.gradients.tensors import LearnedPicture

_RATE = 0.012
_LIFETIMES = 60, 400
"""The range of a patch's mean lifetime, in steps. The segmenter would learn long-lived patches by heart."""
_RADII = 0.15, 0.4
"""How far a pixel may move from its start. A patch that must still fool a detector cannot turn into plain cloth."""


class AdversarialPatches(nn.Module):
    """`count` patches, as (count, 3, H, W), that maximise the loss which the segmenter minimises."""

    starts: Tensor

    def __init__(self, textures: Textures, count: int, rng: Generator) -> None:
        super().__init__()
        self.textures = textures
        self.register_buffer("starts", torch.stack([textures.potent(rng) for _ in range(count)]))
        self.patches = LearnedPicture(self.starts.flatten(0, 1), coarseness=0.25)
        self._optimiser = torch.optim.Adam(self.patches.parameters(), _RATE, (0.8, 0.95), eps=1e-14, maximize=True)
        self._lifetimes = np.geomspace(*_LIFETIMES, count)
        self._radii = torch.linspace(*_RADII, count).view(-1, 1, 1, 1)

    def forward(self) -> Tensor:
        """The patches, with gradients."""
        return self.patches().view_as(self.starts)

    @torch.no_grad()
    def restart_some(self, rng: Generator) -> None:
        """Replace each patch whose lifetime is over."""
        for index in np.flatnonzero(rng.random(len(self.starts)) < 1 / self._lifetimes):
            self.starts[index] = self.patches.pixels.view_as(self.starts)[index] = self.textures.potent(rng)

    @torch.no_grad()
    def step(self) -> None:
        """Learn from the segmenter's last backward pass."""
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.patches.project()
        self.patches.pixels.view_as(self.starts).clamp_(self.starts - self._radii, self.starts + self._radii)
