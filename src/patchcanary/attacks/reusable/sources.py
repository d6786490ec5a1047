"""Where a patch's pixels come from, and AdvPatch's terms that keep them smooth and printable."""

import math

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.gradients.tensors import LearnedPicture, toroidal_crop

_LEVELS = torch.tensor([14, 104, 194]) / 255
_PALETTE = torch.cat([torch.cartesian_prod(_LEVELS, _LEVELS, _LEVELS), torch.tensor([[59], [149]]).repeat(1, 3) / 255])
_DULL_COLOURS = torch.tensor([[28, 30, 26], [96, 72, 50], [84, 112, 66], [198, 186, 152]]) / 255
"""Camouflage has only these colours: near black, brown, olive and sand."""


def total_variation(patch: Tensor) -> Tensor:
    """The summed differences between neighbouring pixels of a (3, H, W) patch, divided by 3HW."""
    return (patch.diff(dim=1).abs().sum() + patch.diff(dim=2).abs().sum()) / patch.numel()


def non_printability(patch: Tensor) -> Tensor:
    """The summed distances from each pixel to the nearest colour of a printer's muted palette, divided by 3HW."""
    distances = ((patch.flatten(1).T[:, None] - _PALETTE).square().sum(-1) + 1e-6).sqrt()
    return distances.amin(1).sum() / patch.numel()


def median_filter(patch: Tensor) -> Tensor:
    """AdvPatch's 7 x 7 filter at its 300 pixels, in proportion at other sizes."""
    reach = int(3.5 * min(patch.shape[1:]) / 300)
    if reach == 0:
        return patch
    padded = functional.pad(patch[None], (reach,) * 4, mode="reflect")[0]
    return padded.unfold(1, 2 * reach + 1, 1).unfold(2, 2 * reach + 1, 1).flatten(3).median(-1).values


class Source(nn.Module):
    """A module whose parameters make a patch. An attack trains them at the learning rate `rate`."""

    rate = 0.03

    def picture(self) -> Tensor:
        """The finished (3, H, W) patch."""
        raise NotImplementedError

    def draw(self, rng: Generator) -> tuple[Tensor, Tensor | float]:
        """A patch for one training step, and any loss that the source adds."""
        return self.picture(), 0.0

    def project(self, spent: float) -> None:
        """Bring the parameters back within their limits after a step."""


class FreePixels(Source):
    """AdvPatch (Thys et al. 2019): every pixel is trained, from a (3, H, W) `start`."""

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
        return toroidal_crop(tile, (tile.shape[1], tile.shape[2]), rng), 0.0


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


class Camouflage(Source):
    """Blots of a few dull colours. Each pixel takes the colour that it scores highest, and the scores are trained."""

    rate = 0.05

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        distances = (start - _DULL_COLOURS[:, :, None, None]).norm(dim=1)
        self.scores = LearnedPicture((-4 * distances).softmax(0), coarseness=0.8)

    def picture(self) -> Tensor:
        soft = (6 * self.scores()).softmax(0)
        hard = (soft == soft.amax(0)).float()
        # The colours are pure, and the gradient is that of their blend.
        weights = hard / hard.sum(0) + soft - soft.detach()
        return torch.einsum("khw,kc->chw", weights, _DULL_COLOURS)

    def project(self, spent: float) -> None:
        self.scores.project()


class BoundedLatent(Source):
    """Naturalistic (Hu et al. 2021): only the latent of a frozen generator moves, and no further than `bound`."""

    rate = 0.12

    def __init__(self, generate: nn.Module, start: Tensor, bound: float) -> None:
        super().__init__()
        # Storing only the method keeps the generator out of the module tree, so it is neither trained nor saved.
        self.generate, self.bound = generate.requires_grad_(False).eval().__call__, bound
        self.latent = nn.Parameter(start.clamp(-bound, bound))

    def picture(self) -> Tensor:
        return ((self.generate(self.latent)[0] + 1) / 2).clamp(0, 1)

    @torch.no_grad()
    def project(self, spent: float) -> None:
        self.latent.clamp_(-self.bound, self.bound)
