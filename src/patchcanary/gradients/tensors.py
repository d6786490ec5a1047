"""Images as (3, H, W) float tensors in 0..1, which carry gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.detectors.pytorch import cpu_has_half
from patchcanary.ops.pixels import GREY, Pixels, Window

_LUMA = torch.tensor([0.299, 0.587, 0.114])[:, None, None]


def to_tensor(pixels: Pixels) -> Tensor:
    """From (H, W, C) uint8 to (C, H, W) in 0..1."""
    return torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1).div_(255)


def to_pixels(image: Tensor) -> Pixels:
    """From (C, H, W) in 0..1 to (H, W, C) uint8."""
    return image.detach().mul(255).round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().cpu().numpy()


def resize(image: Tensor, height: int, width: int) -> Tensor:
    """Scale a (C, H, W) image, with antialiasing."""
    if image.shape[-2:] == (height, width):
        return image
    return functional.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def cut(window: Window, image: Tensor, beyond: float = GREY / 255) -> Tensor:
    """`Window.cut` for a (C, H, W) image. Where the window reaches past the image, it has the value `beyond`."""
    (x1, y1, x2, y2), (left, top, right, bottom) = window.overlap((image.shape[1], image.shape[2]))
    part = resize(image[:, y1:y2, x1:x2], bottom - top, right - left)
    view = functional.pad(part, (left, window.width - right, top, window.height - bottom), value=beyond)
    return view.flip(2) if window.mirrored else view


def luma(image: Tensor) -> Tensor:
    """The (1, H, W) brightness of a (3, H, W) image."""
    return (image * _LUMA).sum(0, keepdim=True)


def toroidal_crop(tile: Tensor, shape: tuple[int, int], rng: Generator) -> Tensor:
    """A random crop of this `shape` from the endless repetition of a (..., H, W) tile, which may be smaller."""
    for axis, length in zip((-2, -1), shape, strict=True):
        period = tile.shape[axis]
        tile = tile.index_select(axis, (int(rng.integers(period)) + torch.arange(length)) % period)
    return tile


def normal(rng: Generator, *shape: int) -> Tensor:
    """Standard normal values of this shape."""
    return torch.from_numpy(rng.standard_normal(shape)).float()


def straight_through(exact: Pixels, smooth: Tensor) -> Tensor:
    """A tensor with the values of `exact` and the gradient of `smooth`."""
    return to_tensor(exact) + smooth - smooth.detach()


def in_bfloat16(device: torch.device | str, *, wanted: bool) -> AbstractContextManager[None]:
    """Mixed precision, where the hardware makes it faster. Gradients would underflow in float16."""
    kind = torch.device(device).type
    is_fast = cpu_has_half() if kind == "cpu" else kind == "cuda" and torch.cuda.is_bf16_supported(False)
    return torch.autocast(kind, torch.bfloat16) if wanted and is_fast else nullcontext()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed PyTorch while a network's initial weights are drawn, then restore the caller's random state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        yield


class LearnedPicture(nn.Module):
    """A picture that is learned by gradient descent: an attack patch, a canary or a woodpecker.

    Coarse layers under the pixels let a step move large shapes too, which survive printing and distance.
    """

    def __init__(self, start: Tensor, coarseness: float = 0.4) -> None:
        super().__init__()
        self.coarseness = coarseness
        channels, height, width = start.shape
        self.pixels = nn.Parameter(start.clone())
        self.coarse = nn.ParameterList(
            torch.zeros(channels, -(-height // cell), -(-width // cell)) for cell in (2, 4, 8)
        )

    def forward(self) -> Tensor:
        height, width = self.pixels.shape[1:]
        return self.pixels + sum(self.coarseness * resize(layer, height, width) for layer in self.coarse)

    @torch.no_grad()
    def project(self) -> None:
        """Fold the last step into the pixels and bring them back into 0..1."""
        self.pixels.copy_(self().clamp(0, 1))
        for layer in self.coarse:
            layer.zero_()
