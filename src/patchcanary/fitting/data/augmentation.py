"""Random changes to (3, H, W) images in 0..1. The segmenter and the probes are trained with the same ones."""

import math

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2 import functional as transforms

from patchcanary.gradients.tensors import to_pixels, to_tensor
from patchcanary.ops.pixels import through_jpeg

MONOCHROME_SHARE = 0.2


def log_uniform(rng: Generator, low: float, high: float) -> float:
    """A factor between `low` and `high` that is uniform in its logarithm."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def smooth_noise(rng: Generator, channels: int, cells: int, side: int) -> Tensor:
    """(channels, side, side) noise of about unit spread, which changes `cells` times from edge to edge."""
    values = torch.from_numpy(rng.standard_normal((1, channels, cells, cells), dtype=np.float32))
    return functional.interpolate(values, (side, side), mode="bilinear")[0]


def recolour(image: Tensor, rng: Generator, saturation: tuple[float, float] = (0.25, 1.15)) -> Tensor:
    """The image with random hues, contrast and tint, and its saturation scaled by a factor in this range."""
    channels = np.eye(3)[rng.permutation(3)] if rng.random() < 0.65 else np.eye(3)
    mix = 1 / 3 + (channels - 1 / 3) * rng.uniform(*saturation)
    mix = (mix + rng.normal(0, 0.04, (3, 3))) * log_uniform(rng, 0.75, 1.25)
    offset = 0.5 - 0.5 * mix.sum(1) + rng.normal(0, 0.05)
    # One matrix product does it all, several times faster than a chain of colour jitters.
    mixed = torch.addmm(image.new_tensor(offset)[:, None], image.new_tensor(mix), image.flatten(1))
    return mixed.clamp_(0, 1).view(image.shape)


def warp(square: Tensor, rng: Generator, amount: float = 0.12) -> Tensor:
    """The square, distorted smoothly as cloth is. A point moves by up to about `amount` of half the side."""
    moves = smooth_noise(rng, 2, int(rng.integers(3, 9)), square.shape[1]) * amount * rng.uniform(0.2, 1)
    axis = torch.linspace(-1, 1, square.shape[1])
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1) + moves.permute(1, 2, 0)
    return functional.grid_sample(square[None], grid[None], padding_mode="reflection", align_corners=True)[0]


def as_printed(square: Tensor, rng: Generator) -> Tensor:
    """The square as a print: dull, unevenly lit or with glare, and often within a white margin."""
    side = square.shape[1]
    ink = transforms.adjust_saturation(square, rng.uniform(0.4, 1))
    ink = torch.lerp(torch.tensor(rng.uniform(0.3, 0.75)), ink, rng.uniform(0.45, 0.9))
    glare = (smooth_noise(rng, 1, 3, side) * rng.uniform(0, 0.25)).clamp(-0.3, 0.5)
    ink = torch.lerp(ink, torch.ones(1), glare).clamp(0, 1)
    if rng.random() < 0.5:
        return ink
    margins = (side * rng.uniform(0.01, 0.1, 4)).round().astype(int).tolist()
    return functional.pad(ink, margins, value=rng.uniform(0.7, 1))


def photograph(image: Tensor, rng: Generator) -> Tensor:
    """The image as a random camera gives it: soft, dark, grainy, compressed, or monochrome as by night.

    Gradients pass straight through, since compression has none.
    """
    seen = image.detach()
    is_night = rng.random() < MONOCHROME_SHARE
    if is_night:
        seen = transforms.rgb_to_grayscale(seen) * rng.uniform(0.55, 1.1)
    elif rng.random() < 0.12:
        seen = seen * log_uniform(rng, 0.35, 1)
    if rng.random() < 0.25:
        seen = transforms.gaussian_blur(seen, [5, 5], [log_uniform(rng, 0.45, 1.4)])
    if rng.random() < 0.3:
        seen = torch.lerp(seen, seen.square(), rng.uniform(-0.7, 0.7))
    if rng.random() < (0.8 if is_night else 0.15):
        grain = torch.from_numpy(rng.standard_normal((1, *seen.shape[1:]), dtype=np.float32))
        seen = seen + grain * log_uniform(rng, 0.005, 0.04)
    seen = seen.clamp(0, 1).expand(3, -1, -1)
    if rng.random() < 0.45:
        seen = to_tensor(through_jpeg(to_pixels(seen), int(rng.integers(40, 95))))
    return image + (seen - image.detach()) if image.requires_grad else seen
