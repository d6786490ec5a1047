"""The patch segmenter of Segment and Complete (Liu et al. 2022): a U-Net with one logit per pixel."""

import copy
import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.files import ASSETS, write_atomically
from patchcanary.core.pixels import Pixels, shrink

SHIPPED_SEGMENTER = ASSETS / "segmenter.safetensors"
_LEVELS = 4


class SegmenterShape(BaseModel, frozen=True):
    """SAC's own is width 16 with no folding, on the full-size image."""

    width: int = Field(default=16, ge=2, le=64)
    size: int = Field(default=384, ge=64, le=2048)
    """Frames are scaled to this longer side."""
    fold: int = Field(default=4, ge=1, le=4)
    """Blocks of fold x fold pixels enter as channels, which divides the cost by its square and loses no detail."""


def exposure(logits: Tensor, masks: Tensor) -> Tensor:
    """For each image, how plainly the segmenter sees the patch whose opacity is in `masks`: what an attacker lowers."""
    near = functional.adaptive_max_pool2d(masks, logits.shape[1:]) > 0.1
    return (functional.softplus(logits + 2) * near).sum((1, 2)) / near.sum((1, 2)).clamp(min=1)


def _block(inputs: int, middle: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(inputs, middle, 3, padding=1, bias=False), nn.BatchNorm2d(middle), nn.ReLU(inplace=True)),
        *(nn.Conv2d(middle, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
    )


class Segmenter(nn.Module):
    def __init__(self, shape: SegmenterShape) -> None:
        super().__init__()
        self.shape = shape
        width = shape.width
        down = [3 * shape.fold**2, width, 2 * width, 4 * width, 8 * width, 8 * width]
        self.encoder = nn.ModuleList(_block(down[i], down[i + 1], down[i + 1]) for i in range(_LEVELS + 1))
        self.decoder = nn.ModuleList(_block(2 * k * width, k * width, max(k // 2, 1) * width) for k in (8, 4, 2, 1))
        self.head = nn.Conv2d(width, 1, 1)
        # Weights of both signs: after a ReLU, a head that has only one can never be sure of a patch.
        with torch.no_grad():
            self.head.weight.copy_(0.4 * (-1.0) ** torch.arange(width).view(1, -1, 1, 1))
            nn.init.constant_(self.head.bias, -1.5)  # type: ignore[arg-type]
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) images of any size to (B, H / fold, W / fold) logits, rounded up."""
        return self.cropped(self.logits(self.padded(images)), images)

    def padded(self, images: Tensor) -> Tensor:
        unit, (height, width) = self.shape.fold * 2**_LEVELS, images.shape[2:]
        return functional.pad(images.to(self.head.weight.device), (0, -width % unit, 0, -height % unit), value=0.5)

    def cropped(self, logits: Tensor, images: Tensor) -> Tensor:
        height, width = (-(-length // self.shape.fold) for length in images.shape[2:])
        return logits[:, 0, :height, :width].to(images.device)

    def logits(self, padded: Tensor) -> Tensor:
        features = functional.pixel_unshuffle(padded, self.shape.fold).contiguous(memory_format=torch.channels_last)
        features = features * 4 - 2
        skips: list[Tensor] = []
        for block in self.encoder:
            features = block(functional.max_pool2d(features, 2) if skips else features)
            skips.append(features)
        for block, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            features = block(torch.cat([skip, functional.interpolate(features, scale_factor=2, mode="bilinear")], 1))
        return self.head(features)

    def fused(self) -> "Segmenter":
        """A faster copy, for inference only, with batch norm folded into the convolutions."""
        other = copy.deepcopy(self).eval()
        blocks: list[Any] = [*other.encoder, *other.decoder]
        for block in blocks:
            for index in (0, 3):
                block[index], block[index + 1] = fuse_conv_bn_eval(block[index], block[index + 1]), nn.Identity()
        other.to(memory_format=torch.channels_last)
        return other

    def shrink(self, pixels: Pixels) -> Pixels:
        return shrink(pixels, self.shape.size)

    def tensors(self) -> dict[str, Tensor]:
        weights = {name: value.detach().cpu().contiguous() for name, value in self.state_dict().items()}
        return {name: value.half() if value.ndim == 4 else value for name, value in weights.items()}

    @classmethod
    def from_tensors(cls, shape: SegmenterShape, tensors: dict[str, Tensor]) -> "Segmenter":
        segmenter = cls(shape)
        segmenter.load_state_dict(tensors)
        return segmenter.eval()

    def save(self, path: Path) -> None:
        metadata = {"patchcanary_segmenter": self.shape.model_dump_json()}
        write_atomically(path, safetensors.torch.save(self.tensors(), metadata))

    @classmethod
    def load(cls, path: Path = SHIPPED_SEGMENTER) -> "Segmenter":
        try:
            with safetensors.safe_open(path, "pt") as file:
                shape = SegmenterShape(**json.loads(file.metadata()["patchcanary_segmenter"]))
            return cls.from_tensors(shape, safetensors.torch.load_file(path))
        except (OSError, KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise PatchcanaryError(
                f"{path} is not a segmenter: make one with `patchcanary train-segmenter` ({first_line(error)})"
            ) from error
