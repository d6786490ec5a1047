"""Random changes to whole batches of pictures, on whichever device they are."""

import math
from collections.abc import Callable

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from patchcanary.ops import boxes as geometry

_TO_LUMA_AND_CHROMA = torch.tensor([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
_NEGLIGIBLE = 20
"""Exponents stop here, since denormal numbers are slow on a CPU."""


class Dice:
    """Random tensors that are made on the device, so that a GPU never waits for them."""

    def __init__(self, rng: Generator, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(int(rng.integers(2**63)))

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self._generator)

    def factor(self, low: float, high: float, *shape: int) -> Tensor:
        """Uniform in its logarithm."""
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def normal(self, spread: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).normal_(0, spread, generator=self._generator)

    def coin(self, odds: float, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < odds

    def indices(self, length: int, count: int) -> Tensor:
        return torch.randint(length, (count,), device=self.device, generator=self._generator)

    def some(self, length: int, share: float) -> Tensor:
        """The indices of that share of a batch."""
        return self.uniform(0, 1, length).argsort()[: math.ceil(share * length)]

    def weighted(self, weights: Tensor, count: int) -> Tensor:
        return torch.multinomial(weights, count, replacement=True, generator=self._generator)

    def field(self, count: int, channels: int, side: int) -> Tensor:
        """Smooth noise of about unit spread."""
        return functional.interpolate(self.normal(1, count, channels, 6, 6), side, mode="bilinear")


def unit_grid(side: int, device: torch.device) -> Tensor:
    """(side, side, 2): each pixel's x and y, from -1 to 1."""
    axis = (torch.arange(side, device=device) + 0.5) * 2 / side - 1
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)


def recoloured(images: Tensor, dice: Dice, odds: float, saturation: tuple[float, float]) -> Tensor:
    """With these `odds`, in colours that the photo never had."""
    count, same = len(images), torch.eye(3, device=dice.device)
    shuffle = same[dice.uniform(0, 1, count, 3).argsort(1)].where(dice.coin(0.6, count, 1, 1), same)
    mix = torch.lerp(torch.full_like(shuffle, 1 / 3), shuffle, dice.uniform(*saturation, count, 1, 1))
    mix = (mix + dice.normal(0.06, count, 3, 3)) * dice.factor(0.7, 1.35, count, 1, 1)
    chosen = dice.coin(odds, count, 1, 1)
    mixed = mix.where(chosen, same) @ (images.flatten(2) - 0.5) + 0.5 + chosen * dice.normal(0.06, count, 1, 1)
    return mixed.clamp(0, 1).view_as(images)


def blurred(squares: Tensor, sigmas: Tensor) -> Tensor:
    axis = torch.arange(squares.shape[-1], device=squares.device)
    kernels = (-((axis - axis[:, None]) ** 2) / (2 * sigmas.view(-1, 1, 1, 1) ** 2)).clamp(min=-_NEGLIGIBLE).softmax(-1)
    return kernels @ squares @ kernels.mT


def photographed(images: Tensor, dice: Dice) -> Tensor:
    """Some softer or sharper, some darker, some grainy, and some compressed much as JPEG does it."""

    def focus(some: Tensor) -> Tensor:
        kernel = some.new_tensor([1, 2, 1]) / 4
        soft = functional.conv2d(
            functional.pad(some, (1,) * 4, "replicate"), kernel.outer(kernel).expand(3, 1, 3, 3), groups=3
        )
        return torch.lerp(some, soft, dice.uniform(-0.8, 1, len(some), 1, 1, 1))

    changes: list[tuple[float, Callable[[Tensor], Tensor]]] = [
        (0.4, focus),
        (0.12, lambda some: blurred(some, dice.factor(0.7, 1.8, len(some)))),
        (0.4, lambda some: torch.lerp(some, some.square(), dice.uniform(-0.7, 0.7, len(some), 1, 1, 1))),
        (0.12, lambda some: some * dice.factor(0.35, 1, len(some), 1, 1, 1)),
        (0.2, lambda some: some + dice.normal(1, *some.shape) * dice.factor(0.003, 0.025, len(some), 1, 1, 1)),
        (0.4, lambda some: _quantised(some, dice.factor(0.005, 0.03, len(some), 1, 1))),
    ]
    images = images.clone()
    for share, change in changes:
        chosen = dice.some(len(images), share)
        images[chosen] = change(images[chosen])
    return images.clamp_(0, 1)


def _quantised(images: Tensor, coarseness: Tensor) -> Tensor:
    axis, colours = torch.arange(8.0, device=images.device), _TO_LUMA_AND_CHROMA.to(images.device)
    cosines = functional.normalize((math.pi / 8 * axis[:, None] * (axis + 0.5)).cos())
    basis = torch.kron(colours, torch.kron(cosines, cosines))
    steps = torch.cat([weight * (1 + (axis + axis[:, None]) / 2).flatten() for weight in (1, 2, 2)]) * coarseness
    blocks = functional.pixel_unshuffle(images, 8)
    rounded = (blocks.flatten(2).mT @ basis.T / steps).round() * steps
    return functional.pixel_shuffle((rounded @ torch.linalg.inv_ex(basis).inverse.T).mT.reshape(blocks.shape), 8)


def cropped(images: Tensor, centres: Tensor, reach: Tensor, side: int, warp: Tensor | float = 0) -> Tensor:
    """Squares that `reach` this far from their `centres`, both as (N, 2) shares of the images' side."""
    points = (unit_grid(side, images.device) + warp) * reach[:, None, None] + centres[:, None, None]
    return functional.grid_sample(images, points * 2 - 1, padding_mode="reflection", align_corners=False)


def pasted(images: Tensor, textures: Tensor, boxes: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
    """Each square image with its texture at its box, from a sharp paste to a dull, skewed print; and the opacity."""
    count, side = len(images), images.shape[-1]
    each, printed = (count, 1, 1, 1), dice.coin(0.7, count, 1, 1, 1)
    left, top = geometry.centres(boxes).T.reshape(2, *each)
    half_width, half_height = geometry.sizes(boxes).clamp(min=1).T.reshape(2, *each) / 2
    axis, half = torch.arange(side, device=dice.device) + 0.5, (half_width + half_height) / 2
    x, y = (axis - left) / half_width, (axis[:, None] - top) / half_height

    angle = printed * dice.uniform(-0.45, 0.45, *each) * dice.uniform(0, 1, *each) ** 3
    shear_x, shear_y, tilt_x, tilt_y = printed * dice.normal(0.045, 4, *each)
    depth = (1 + tilt_x * x + tilt_y * y).clamp_(min=0.3)
    u = (x * angle.cos() + y * (shear_x + angle.sin())) / depth
    v = (y * angle.cos() + x * (shear_y - angle.sin())) / depth
    radius, odd = u.abs().maximum(v.abs()), dice.some(count, 0.2)
    ragged = dice.field(len(odd), 1, side) * dice.uniform(0, 0.2, len(odd), 1, 1, 1)
    radius[odd] = u[odd].hypot(v[odd]).where(dice.coin(0.6, len(odd), 1, 1, 1), radius[odd]) + ragged
    feather = dice.factor(0.4, 1.8, *each).where(printed, 0.4)
    opacity = ((1 - radius) * (1.7 * half / feather)).clamp_(min=-_NEGLIGIBLE).sigmoid_()

    sigmas = dice.factor(0.3, 1.0, *each).where(printed, 0.3) * textures.shape[-1] / (2 * half)
    dulled = (textures - 0.5) * dice.uniform(0.6, 1.05, *each) + 0.5 + dice.normal(0.04, *each)
    textures = blurred(dulled.clamp(0, 1).where(printed, textures), sigmas)
    points = torch.cat([u, v], 1).permute(0, 2, 3, 1)
    colour = functional.grid_sample(textures, points, padding_mode="border", align_corners=False)
    return torch.lerp(images, colour, opacity), opacity[:, 0]
