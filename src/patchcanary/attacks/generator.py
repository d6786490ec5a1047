"""Generators for the Naturalistic attack: the user's own, or a small one trained here from pictures."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.attacks.sources import normal
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.files import write_atomically
from patchcanary.detectors.graphs import as_module, input_shape, read_graph
from patchcanary.training.loop import Run, optimise
from patchcanary.training.tensors import resize, seeded

SIDE = 64
_LATENT = (1, 6, 8, 8)
_BATCH = 16


def _decoder() -> nn.Sequential:
    layers: list[nn.Module] = [nn.Conv2d(_LATENT[1], 64, 3, padding=1), nn.SiLU()]
    for inputs, outputs in ((64, 48), (48, 24)):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(24, 12, 3, padding=1), nn.PixelShuffle(2), nn.Tanh())


def train_generator(draw_picture: Callable[[Generator], Tensor], run: Run, out: Path) -> None:
    """The decoder of a variational autoencoder."""
    with seeded(run.seed):
        decoder = _decoder()
        encoder = nn.Sequential(
            *(nn.Conv2d(3, 24, 4, 2, 1), nn.SiLU(), nn.Conv2d(24, 48, 4, 2, 1), nn.SiLU()),
            *(nn.Conv2d(48, 64, 4, 2, 1), nn.SiLU(), nn.Conv2d(64, 2 * _LATENT[1], 3, padding=1)),
        )

    def loss_at(rng: Generator, spent: float) -> Tensor:
        pictures = torch.stack([resize(draw_picture(rng), SIDE, SIDE) for _ in range(_BATCH)]) * 2 - 1
        mean, log_spread = encoder(pictures).chunk(2, 1)
        made = decoder(mean + log_spread.exp() * normal(rng, *mean.shape))
        divergence = (mean.square() + (2 * log_spread).exp() - 2 * log_spread - 1).mean() / 2
        edges = sum(functional.l1_loss(made.diff(dim=axis), pictures.diff(dim=axis)) for axis in (2, 3))
        return functional.l1_loss(made, pictures) + edges + 0.01 * divergence

    optimise(nn.ModuleList([encoder, decoder]), loss_at, run, rate=3e-3)
    write_atomically(out, safetensors.torch.save(decoder.state_dict(), {"patchcanary_generator": "1"}))


def load_generator(path: Path, rng: np.random.Generator) -> tuple[nn.Module, Tensor]:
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
