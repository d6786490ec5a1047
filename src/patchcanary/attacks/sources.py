"""Where a patch's pixels come from."""

import math

import torch
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.attacks.printability import median_filter
from patchcanary.training.picture import LearnedPicture


class Source(nn.Module):
    """Its parameters are what an attack trains."""

    rate = 0.03

    def picture(self) -> Tensor:
        """The finished (3, H, W) patch."""
        raise NotImplementedError

    def draw(self, rng: Generator) -> tuple[Tensor, Tensor | float]:
        """A patch to train on, and a loss of the source's own."""
        return self.picture(), 0.0

    def project(self, spent: float) -> None:
        """Bring the parameters back within their limits after a step."""


class FreePixels(Source):
    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.pixels = LearnedPicture(start)

    def picture(self) -> Tensor:
        return median_filter(self.pixels())

    def project(self, spent: float) -> None:
        self.pixels.project()


class Torus(FreePixels):
    """A tile of which any piece attacks, wherever it is cut from the cloth: TC-EGA with no generator."""

    def draw(self, rng: Generator) -> tuple[Tensor, Tensor | float]:
        tile = self.picture()
        return toroidal_crop(tile, tile.shape[1], rng), 0.0


class NearPicture(FreePixels):
    """UPC's semantic constraint: the pixels end within 0.15 of a natural picture."""

    def __init__(self, reference: Tensor) -> None:
        super().__init__(reference)
        self.reference = reference

    @torch.no_grad()
    def project(self, spent: float) -> None:
        super().project(spent)
        reach = 0.15 + 0.85 * math.exp(-8 * spent)
        self.pixels.pixels.clamp_(self.reference - reach, self.reference + reach)


class BoundedLatent(Source):
    """Naturalistic (Hu et al. 2021): only the latent of a frozen generator moves, and no further than `bound`."""

    rate = 0.12

    def __init__(self, generate: nn.Module, start: Tensor, bound: float) -> None:
        super().__init__()
        # Kept out of the module tree, so that it is neither trained nor checkpointed.
        self.generate, self.bound = generate.requires_grad_(False).eval().__call__, bound
        self.latent = nn.Parameter(start.clamp(-bound, bound))

    def picture(self) -> Tensor:
        return ((self.generate(self.latent)[0] + 1) / 2).clamp(0, 1)

    @torch.no_grad()
    def project(self, spent: float) -> None:
        self.latent.clamp_(-self.bound, self.bound)


def toroidal_crop(tile: Tensor, side: int, rng: Generator) -> Tensor:
    """A square from a random place in the endless repetition of `tile`, which it may exceed."""
    rows, columns = ((int(rng.integers(length)) + torch.arange(side)) % length for length in tile.shape[-2:])
    return tile[..., rows, :][..., columns]


def normal(rng: Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape)).float()
