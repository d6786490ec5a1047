"""Images as (3, H, W) float tensors in 0..1, which carry gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.detectors.pytorch import cpu_has_half
from patchcanary.ops.pixels import GREY, Pixels
from patchcanary.ops.windows import Window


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


def in_bfloat16(device: torch.device | str, *, wanted: bool) -> AbstractContextManager[None]:
    """Mixed precision, where the hardware makes it faster. Gradients would underflow in float16."""
    kind = torch.device(device).type
    is_fast = cpu_has_half() if kind == "cpu" else kind == "cuda" and torch.cuda.is_bf16_supported(False)
    return torch.autocast(kind, torch.bfloat16) if wanted and is_fast else nullcontext()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For a network's first weights. The caller's own random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        yield


class LearnedPicture(nn.Module):
    """Free pixels plus coarser layers, so that a step also moves large shapes, which survive printing and distance.

    A fourth channel, the opacity, is learned like the others.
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
