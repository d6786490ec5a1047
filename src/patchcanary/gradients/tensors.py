"""Images as (3, H, W) float tensors in 0..1, which carry gradients. A fourth channel is a picture's opacity."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.detectors.pytorch import cpu_has_half
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import GREY, Pixels, Window

_LUMA = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
_SOFTNESS = 0.3  # In log-odds.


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


def soft_maximum(odds: Tensor) -> Tensor:
    """A smooth maximum of log-odds over the last axis, so that the runners-up get a gradient too."""
    return (odds / _SOFTNESS).logsumexp(-1) * _SOFTNESS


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


def corners(box: Tensor) -> Tensor:
    """The (4, 2) corners of a (4,) box, clockwise from the top left."""
    return box[[0, 1, 2, 1, 2, 3, 0, 3]].view(4, 2)


def disc() -> Tensor:
    """The (1, H, W) opacity of a round picture."""
    axis = torch.linspace(-1, 1, 256)
    return (axis.hypot(axis[:, None]) <= 1).float()[None]


def blur(image: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of a (C, H, W) image. `sigma` is in pixels."""
    if sigma <= 0:
        return image
    reach, channels = math.ceil(2.5 * sigma), len(image)
    kernel = (-(torch.arange(-reach, reach + 1, device=image.device) ** 2) / (2 * sigma**2)).softmax(0)
    padded = functional.pad(image[None], (reach,) * 4, mode="replicate")
    rows = functional.conv2d(padded, kernel.expand(channels, 1, 1, -1), groups=channels)
    return functional.conv2d(rows, kernel[:, None].expand(channels, 1, -1, 1), groups=channels)[0]


def paste(image: Tensor, picture: Tensor, box: Tensor) -> Tensor:
    """A copy of `image` with `picture` filling `box`, rounded to whole pixels and cut at the borders."""
    x1, y1, x2, y2 = box.round().int().tolist()
    left, top, right, bottom = geometry.clip(box.round(), *image.shape[1:]).int().tolist()
    if right <= left or bottom <= top:
        return image.clone()
    part = resize(picture, y2 - y1, x2 - x1)[:, top - y1 : bottom - y1, left - x1 : right - x1]
    return _blend(image, part[:3], part[3:] if len(part) == 4 else 1.0, left, top)


def paste_warped(
    image: Tensor, picture: Tensor, quad: Tensor, *, softness: float = 0, feather: float = 0
) -> tuple[Tensor, Tensor]:
    """A copy of `image` with `picture` stretched to the corners `quad`, and its (H, W) opacity there.

    `softness` blurs the picture and `feather` its outline; both are Gaussian sigmas in the image's pixels.
    """
    margin = math.ceil(2.5 * feather) + 1
    region = torch.cat([quad.amin(0).floor() - margin, quad.amax(0).ceil() + margin])
    left, top, right, bottom = geometry.clip(region, *image.shape[1:]).int().tolist()
    coverage = image.new_zeros(image.shape[1:])
    if right <= left or bottom <= top:
        return image.clone(), coverage
    width, height = (max(round(float((quad[corner] - quad[0]).norm())), 1) for corner in (1, 3))
    picture = resize(picture, height, width)
    grid = _sampling_grid(quad, left, top, right, bottom)
    colour = functional.grid_sample(picture[None, :3], grid, padding_mode="border", align_corners=False)[0]
    outline = picture[3:] if len(picture) == 4 else torch.ones_like(picture[:1])
    opacity = blur(functional.grid_sample(outline[None].detach(), grid, align_corners=False)[0], feather)
    coverage[top:bottom, left:right] = opacity[0]
    return _blend(image, blur(colour, softness), opacity, left, top), coverage


def _sampling_grid(quad: Tensor, left: int, top: int, right: int, bottom: int) -> Tensor:
    unit = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], dtype=np.float32)
    matrix = torch.from_numpy(cv2.getPerspectiveTransform(quad.float().numpy(), unit)).float()
    y, x = torch.meshgrid(torch.arange(top, bottom) + 0.5, torch.arange(left, right) + 0.5, indexing="ij")
    points = torch.stack([x, y, torch.ones_like(x)], -1) @ matrix.T
    return (points[..., :2] / points[..., 2:]).nan_to_num(9, 9, -9)[None]


def _blend(image: Tensor, colour: Tensor, opacity: Tensor | float, left: int, top: int) -> Tensor:
    region = (slice(None), slice(top, top + colour.shape[1]), slice(left, left + colour.shape[2]))
    result = image.clone()
    result[region] = colour * opacity + image[region] * (1 - opacity)
    return result
