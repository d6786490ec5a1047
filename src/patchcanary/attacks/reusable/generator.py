"""Generators for the Naturalistic attack: the user's own, or a small one trained here from pictures."""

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
from patchcanary.gradients.loop import Budget, Run, optimise
from patchcanary.gradients.tensors import normal, seeded, to_tensor
from patchcanary.gradients.workspace import Workspace
from patchcanary.media.sources import Photo, digest_of, load_photos
from patchcanary.ops import pixels as images
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.sampling import pick

_LATENT = (1, 6, 8, 8)
_BATCH = 16


def _decoder() -> nn.Sequential:
    layers: list[nn.Module] = [nn.Conv2d(_LATENT[1], 64, 3, padding=1), nn.SiLU()]
    for inputs, outputs in ((64, 48), (48, 24)):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(24, 12, 3, padding=1), nn.PixelShuffle(2), nn.Tanh())


def crop_of(photo: Pixels, rng: Generator, side: int = 64) -> Pixels:
    """A random square of a photo, scaled to this side. The default is the side of the small generator's pictures."""
    extent = max(round(min(photo.shape[:2]) * rng.uniform(0.2, 0.8)), 1)
    top, left = (rng.integers(length - extent + 1) for length in photo.shape[:2])
    return images.resize(photo[top : top + extent, left : left + extent], side, side)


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
            *(nn.Conv2d(48, 64, 4, 2, 1), nn.SiLU(), nn.Conv2d(64, 2 * _LATENT[1], 3, padding=1)),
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
        module, latent = _decoder(), normal(rng, *_LATENT)
        try:
            module.load_state_dict(safetensors.torch.load_file(path))
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise PatchcanaryError(f"{path} is not a generator: {advice} ({first_line(error)})") from error
    picture = module(latent)
    if not isinstance(picture, Tensor) or picture.ndim != 4 or picture.shape[1] != 3:
        raise PatchcanaryError(f"{path} does not turn a latent into one (1, 3, H, W) picture: {advice}")
    return module, latent
