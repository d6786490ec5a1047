"""Differentiable pasting of one picture on another. A fourth channel is the picture's opacity."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.gradients.tensors import resize
from patchcanary.ops import boxes as geometry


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
