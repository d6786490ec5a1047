"""Where a patch's pixels come from: free pixels, TC-EGA (Hu et al. 2022) sized for a CPU, or a picture generator."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.pytorch import as_module
from patchcanary.detectors.runtimes import input_shape, read_graph
from patchcanary.gradients.loop import Budget, Run, Workspace, optimise
from patchcanary.gradients.tensors import LearnedPicture, normal, seeded, to_tensor, toroidal_crop
from patchcanary.media.sources import Photo, digest_of, load_photos
from patchcanary.ops import pixels as images
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.sampling import pick

_LEVELS = torch.tensor([14, 104, 194]) / 255
_PALETTE = torch.cat([torch.cartesian_prod(_LEVELS, _LEVELS, _LEVELS), torch.tensor([[59], [149]]).repeat(1, 3) / 255])
_DULL_COLOURS = torch.tensor([[28, 30, 26], [96, 72, 50], [84, 112, 66], [198, 186, 152]]) / 255
"""Camouflage has only these colours: near black, brown, olive and sand."""

_LATENT, _CELLS, _TILE = 16, 12, 8  # The channels of a latent, and the sides of a training crop and of the tile.
_LAST_NOISE = 0.5
_WIDTHS = (64, 48, 32)
_PERIOD = _TILE * 2 ** len(_WIDTHS)

_LATENT_SHAPE, _PICTURE_SIDE = (1, 6, 8, 8), 64
_BATCH = 16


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
        """Apply the source's own limits after a step. `optimise` has already brought its pictures into 0..1."""


class FreePixels(Source):
    """AdvPatch (Thys et al. 2019): every pixel is trained, from a (3, H, W) `start`."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.pixels = LearnedPicture(start)

    def picture(self) -> Tensor:
        return median_filter(self.pixels())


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


def _doubling(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    """A layer that starts as a smooth enlargement. With random kernels, training settles on ignoring the latent."""
    # The padding of 3 drops each output that the border touched, so the cloth can be of any size.
    layer, ramp = nn.ConvTranspose2d(inputs, outputs, 4, 2, 3), torch.tensor([0.25, 0.75, 0.75, 0.25])
    with torch.no_grad():
        layer.weight.copy_(torch.randn(inputs, outputs, 1, 1) * ramp * ramp[:, None] * (2 / inputs) ** 0.5)
    return layer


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
        layers: list[nn.Module] = [nn.Conv2d(_LATENT, _WIDTHS[0], 1)]
        for inputs, outputs in itertools.pairwise((*_WIDTHS, 3)):
            layers += [nn.BatchNorm2d(inputs), nn.ReLU(), _doubling(inputs, outputs)]
        self.generator, self.critic = nn.Sequential(*layers, nn.Sigmoid()), _Critic()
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
        """Keep the tile near the training latents. Far from them, the generator saturates and gives no gradient."""
        self.tile.clamp_(-3, 3)


def _decoder() -> nn.Sequential:
    layers: list[nn.Module] = [nn.Conv2d(_LATENT_SHAPE[1], 64, 3, padding=1), nn.SiLU()]
    for inputs, outputs in ((64, 48), (48, 24)):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(24, 12, 3, padding=1), nn.PixelShuffle(2), nn.Tanh())


def crop_of(photo: Pixels, rng: Generator) -> Pixels:
    """A random square of a photo, scaled to the size of the small generator's pictures."""
    extent = max(round(min(photo.shape[:2]) * rng.uniform(0.2, 0.8)), 1)
    top, left = (rng.integers(length - extent + 1) for length in photo.shape[:2])
    return images.resize(photo[top : top + extent, left : left + extent], _PICTURE_SIDE, _PICTURE_SIDE)


def make_generator(
    data: Sequence[str | Path], out: Path, budget: Budget, seed: int = 0, progress: Progress = no_progress
) -> None:
    """Train a small generator on crops of the pictures in `data`, and write it to `out`."""
    if out.suffix != ".safetensors":
        raise PatchcanaryError(f"{out} must end in .safetensors")
    if out.exists():
        load_generator(out, np.random.default_rng(0))  # This raises for any other file, which must be kept.
    photos = load_photos(data, lambda pixels: images.shrink(pixels, 256))
    if not photos:
        raise PatchcanaryError("there is no usable picture: give a folder of pictures")
    workspace = Workspace(out, (digest_of(photos), budget, seed), seed, progress)
    decoder = _train_decoder(photos, workspace.run("Training the generator", budget))
    write_atomically(out, safetensors.torch.save(decoder.state_dict(), {"patchcanary_generator": "1"}))
    workspace.clear()


def _train_decoder(photos: Sequence[Photo], run: Run) -> nn.Module:
    """Train a variational autoencoder, and return its decoder."""
    with seeded(run.seed):
        decoder = _decoder()
        encoder = nn.Sequential(
            *(nn.Conv2d(3, 24, 4, 2, 1), nn.SiLU(), nn.Conv2d(24, 48, 4, 2, 1), nn.SiLU()),
            *(nn.Conv2d(48, 64, 4, 2, 1), nn.SiLU(), nn.Conv2d(64, 2 * _LATENT_SHAPE[1], 3, padding=1)),
        )

    def loss_at(rng: Generator, spent: float) -> Tensor:
        pictures = torch.stack([to_tensor(crop_of(pick(photos, rng).pixels, rng)) for _ in range(_BATCH)]) * 2 - 1
        mean, log_spread = encoder(pictures).chunk(2, 1)
        made = decoder(mean + log_spread.exp() * normal(rng, *mean.shape))
        divergence = (mean.square() + (2 * log_spread).exp() - 2 * log_spread - 1).mean() / 2
        edges = sum(functional.l1_loss(made.diff(dim=axis), pictures.diff(dim=axis)) for axis in (2, 3))
        return functional.l1_loss(made, pictures) + edges + 0.01 * divergence

    optimise(nn.ModuleList([encoder, decoder]), loss_at, run, rate=3e-3)
    return decoder


def load_generator(path: Path, rng: Generator) -> tuple[nn.Module, Tensor]:
    """A module from one latent to a (1, 3, H, W) picture in -1..1, and a random latent for it."""
    advice = "give an ONNX generator, or make one with `patchcanary attack train-generator`"
    if path.suffix.lower() == ".onnx":
        graph = read_graph(path)
        module, latent = as_module(graph), normal(rng, *(length or 1 for length in input_shape(graph)))
    else:
        module, latent = _decoder(), normal(rng, *_LATENT_SHAPE)
        try:
            module.load_state_dict(safetensors.torch.load_file(path))
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise PatchcanaryError(f"{path} is not a generator: {advice} ({first_line(error)})") from error
    picture = module(latent)
    if not isinstance(picture, Tensor) or picture.ndim != 4 or picture.shape[1] != 3:
        raise PatchcanaryError(f"{path} does not turn a latent into one (1, 3, H, W) picture: {advice}")
    return module, latent
