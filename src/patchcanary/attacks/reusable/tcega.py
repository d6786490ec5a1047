"""The two stages of TC-EGA (Hu et al. 2022), with networks sized for a CPU."""

import itertools

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.attacks.reusable.sources import Source
from patchcanary.gradients.tensors import normal, toroidal_crop

_LATENT, _CELLS, _TILE = 16, 12, 8  # The channels of a latent, and the sides of a training crop and of the tile.
_LAST_NOISE = 0.5
_WIDTHS = (64, 48, 32)
_PERIOD = _TILE * 2 ** len(_WIDTHS)


def _doubling(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    """A layer that starts as a smooth enlargement. With random kernels, training settles on ignoring the latent."""
    layer, ramp = nn.ConvTranspose2d(inputs, outputs, 4, 2, 3), torch.tensor([0.25, 0.75, 0.75, 0.25])
    with torch.no_grad():
        layer.weight.copy_(torch.randn(inputs, outputs, 1, 1) * ramp * ramp[:, None] * (2 / inputs) ** 0.5)
    return layer


def _expandable_generator() -> nn.Sequential:
    """The generator. Its padding of 3 drops each output that the border touched, so the cloth can be of any size."""
    layers: list[nn.Module] = [nn.Conv2d(_LATENT, _WIDTHS[0], 1)]
    for inputs, outputs in itertools.pairwise((*_WIDTHS, 3)):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(), _doubling(inputs, outputs)]
    return nn.Sequential(*layers, nn.Sigmoid())


class _Critic(nn.Module):
    """The paper's auxiliary network, which tells whether a patch came from a given latent."""

    def __init__(self) -> None:
        super().__init__()
        self.shrink = nn.Sequential()
        for inputs, outputs in itertools.pairwise((3, *reversed(_WIDTHS))):
            self.shrink.extend([nn.Conv2d(inputs, outputs, 4, 2, 3), nn.LeakyReLU(0.2)])
        self.judge = nn.Sequential(
            *(nn.Conv2d(_WIDTHS[0] + _LATENT, 16, 1), nn.LeakyReLU(0.2), nn.Flatten()),
            *(nn.Linear(16 * _CELLS**2, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1)),
        )

    def information_loss(self, patches: Tensor, latents: Tensor) -> Tensor:
        features = self.shrink(patches)
        own, other = (self.judge(torch.cat([features, paired], 1)) for paired in (latents, latents.roll(1, 0)))
        return functional.softplus(-own).mean() + functional.softplus(other).mean()


class ExpandableGenerator(Source):
    """Stage 1 trains the generator, so that every latent gives an attack and the patch still depends on the latent.

    The paper draws each latent afresh, which takes thousands of epochs to get past stripes. Here they are noisy crops
    of one tile, and the noise grows.
    """

    rate = 0.004
    tile: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = _expandable_generator(), _Critic()
        self.register_buffer("tile", torch.randn(1, _LATENT, _TILE, _TILE))
        self.noise = 0.0

    def picture(self) -> Tensor:
        return self.generator.eval()(torch.zeros(1, _LATENT, _CELLS, _CELLS))[0]

    def draw(self, rng: Generator) -> tuple[Tensor, Tensor | float]:
        crops = torch.cat([toroidal_crop(self.tile, (_CELLS, _CELLS), rng) for _ in range(2)])
        latents = (1 - self.noise**2) ** 0.5 * crops + self.noise * normal(rng, *crops.shape)
        patches = self.generator.train()(latents)
        return patches[0, :, :_PERIOD, :_PERIOD], 0.5 * self.critic.information_loss(patches, latents)

    def project(self, spent: float) -> None:
        self.noise = _LAST_NOISE * spent


class LatentTile(Source):
    """Stage 2 freezes the generator, and trains one small latent that is repeated like a tile."""

    rate = 0.04

    def __init__(self, trained: ExpandableGenerator) -> None:
        super().__init__()
        self.generate = trained.generator.requires_grad_(False).eval().__call__
        self.tile = nn.Parameter(trained.tile.clone())

    def picture(self) -> Tensor:
        """One period of the cloth, so that copies of it join without a seam."""
        return self.generate(self.tile.repeat(1, 1, 2, 2))[0, :, :_PERIOD, :_PERIOD]

    def draw(self, rng: Generator) -> tuple[Tensor, Tensor | float]:
        return self.generate(toroidal_crop(self.tile, (_CELLS, _CELLS), rng))[0, :, :_PERIOD, :_PERIOD], 0.0

    @torch.no_grad()
    def project(self, spent: float) -> None:
        """Far from the latents that it was trained on, the generator saturates and gives no gradient."""
        self.tile.clamp_(-3, 3)
