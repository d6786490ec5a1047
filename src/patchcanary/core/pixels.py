"""The two forms of an image: `Pixels` (H, W, 3) uint8 at the edges, a (3, H, W) float tensor in 0..1 inside."""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Pixels = NDArray[np.uint8]

GREY = 114 / 255


def to_tensor(pixels: Pixels) -> Tensor:
    return torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1).div_(255)


def to_pixels(image: Tensor) -> Pixels:
    return image.detach().mul(255).round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().cpu().numpy()


def resize(image: Tensor, height: int, width: int) -> Tensor:
    """Antialiased and differentiable."""
    if image.shape[-2:] == (height, width):
        return image
    return functional.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def fitted_shape(height: int, width: int, longer_side: int) -> tuple[int, int]:
    gain = longer_side / max(height, width)
    return max(round(height * gain), 1), max(round(width * gain), 1)


def scale(pixels: Pixels, height: int, width: int) -> Tensor:
    """As a (3, H, W) uint8 tensor. Antialiased as `resize` is, and several times faster for staying in bytes."""
    return resize(torch.from_numpy(np.require(pixels, requirements=["C", "W"])).permute(2, 0, 1), height, width)


def shrink(pixels: Pixels, longer_side: int) -> Pixels:
    shape = fitted_shape(pixels.shape[0], pixels.shape[1], longer_side)
    return scale(pixels, *shape).permute(1, 2, 0).contiguous().numpy()


def through_jpeg(pixels: Pixels, quality: int) -> Pixels:
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.cvtColor(cv2.imdecode(encoded, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
