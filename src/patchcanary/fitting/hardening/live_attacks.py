"""The attacks that are trained against the hardened copy while it learns: one garment and one patch."""

import torch
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.attacks.reusable.sources import total_variation
from patchcanary.fitting.data.textures import SIDE, Textures
from patchcanary.gradients.tensors import LearnedPicture, resize

_LIVE_SIDE, _RATE, _SMOOTHNESS = 64, 0.03, 1.5
_GARMENT_SHARE = 0.6
_RETIRED = 32
_STEPS_BETWEEN_COPIES, _LIFETIME = 40, 400
"""The mean number of an attack's own steps between snapshots of it, and between restarts. Without restarts, the
hardened copy would learn one attack by heart."""


class LiveAttacks(nn.Module):
    """The two attacks in training. Snapshots of them join the `textures`, so that the copy does not forget them."""

    retired: Tensor

    def __init__(self, textures: Textures, rng: Generator) -> None:
        super().__init__()
        self.register_buffer("retired", torch.stack([textures.potent(rng) for _ in range(_RETIRED)]))
        # The textures get views of the buffer, so they have each attack as soon as it retires.
        self.textures = textures.with_patches(list(self.retired))
        self.live = nn.ModuleList(LearnedPicture(self._start(rng)) for _ in range(2))
        self._optimiser = torch.optim.Adam(self.live.parameters(), _RATE, (0.9, 0.99))
        self._drawn = 0
        self._gradients: tuple[Tensor, ...] = ()

    def draw(self, rng: Generator) -> tuple[Tensor, bool]:
        """This step's (3, h, w) live attack, with gradients, and whether it is the garment."""
        is_garment = rng.random() < _GARMENT_SHARE
        self._drawn = int(is_garment)
        picture = self.live[self._drawn]
        with torch.no_grad():
            if rng.random() < 1 / _STEPS_BETWEEN_COPIES:
                self.retired[int(rng.integers(_RETIRED))] = resize(picture(), SIDE, SIDE)
            if rng.random() < 1 / _LIFETIME:
                picture.get_parameter("pixels").copy_(self._start(rng))
        return picture(), is_garment

    def learn(self, exposure: Tensor) -> None:
        """Keep the gradient of the drawn attack's own loss, for `step`."""
        picture = self.live[self._drawn]
        loss = exposure + _SMOOTHNESS * total_variation(picture())
        self._gradients = torch.autograd.grad(loss, list(picture.parameters()), retain_graph=True)

    def step(self) -> None:
        """Update the drawn attack with the gradient that `learn` kept."""
        picture = self.live[self._drawn]
        assert isinstance(picture, LearnedPicture)
        self._optimiser.zero_grad()
        for parameter, gradient in zip(picture.parameters(), self._gradients, strict=True):
            parameter.grad = gradient
        self._optimiser.step()
        picture.project()

    def _start(self, rng: Generator) -> Tensor:
        texture = self.textures.potent(rng) if rng.random() < 0.75 else self.textures.naturalistic(rng)
        return resize(texture, _LIVE_SIDE, _LIVE_SIDE)
