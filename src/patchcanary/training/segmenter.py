"""The patch segmenter, after Segment and Complete (Liu et al. 2022): a U-Net with one logit for each cell."""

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
from patchcanary.ops.pixels import Pixels, shrink
from patchcanary.repair.encoder import CHANNELS, layer, make_encoder

SHIPPED_SEGMENTER = ASSETS / "segmenter.safetensors"
CELL = 4
"""The side of one output cell, in the pixels of the scaled frame."""
_COARSEST, _DECODER = 32, (64, 32, 16)


class SegmenterShape(BaseModel, frozen=True):
    size: int = Field(default=384, ge=64, le=2048)
    """Frames are scaled to this longer side."""


def exposure(logits: Tensor, masks: Tensor) -> Tensor:
    """For each image, how plainly the segmenter sees the patch whose opacity is in `masks`: what an attacker lowers."""
    near = functional.adaptive_max_pool2d(masks, logits.shape[1:]) > 0.1
    return (functional.softplus(logits + 2) * near).sum((1, 2)) / near.sum((1, 2)).clamp(min=1)


class _Merge(nn.Module):
    """A level of the decoder. Adding the skip is cheaper than stacking it."""

    def __init__(self, coarse: int, fine: int, outputs: int) -> None:
        super().__init__()
        self.coarse, self.fine = nn.Conv2d(coarse, outputs, 1, bias=False), nn.Conv2d(fine, outputs, 1)
        self.layer = layer(outputs, outputs, 3)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.layer((functional.interpolate(self.coarse(coarse), scale_factor=2) + self.fine(fine)).relu_())


class Segmenter(nn.Module):
    def __init__(self, shape: SegmenterShape) -> None:
        super().__init__()
        self.shape, self.encoder = shape, make_encoder()
        self.decoder = nn.ModuleList(map(_Merge, (CHANNELS[-1], *_DECODER), reversed(CHANNELS[:-1]), _DECODER))
        self.head = nn.Conv2d(_DECODER[-1], 1, 1)
        # Weights of both signs: after a ReLU, a head that has only one can never be sure of a patch.
        with torch.no_grad():
            self.head.weight.copy_(0.4 * (-1.0) ** torch.arange(_DECODER[-1]).view(1, -1, 1, 1))
            nn.init.constant_(self.head.bias, -1.5)  # type: ignore[arg-type]
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) images of any size to (B, H / CELL, W / CELL) logits, rounded up."""
        return self.cropped(self.logits(self.padded(images)), images)

    def padded(self, images: Tensor) -> Tensor:
        margins = 0, -images.shape[3] % _COARSEST, 0, -images.shape[2] % _COARSEST
        return functional.pad(images.to(self.head.weight.device), margins, value=0.5)

    def cropped(self, logits: Tensor, images: Tensor) -> Tensor:
        height, width = (-(-length // CELL) for length in images.shape[2:])
        return logits[:, 0, :height, :width].to(images.device)

    def logits(self, padded: Tensor) -> Tensor:
        features, skips = padded.contiguous(memory_format=torch.channels_last) * 4.4 - 2, []
        for level in self.encoder:
            skips.append(features := level(features))
        for merge, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            features = merge(features, skip)
        return self.head(features)

    def fused(self) -> "Segmenter":
        """A faster copy, for inference only, with batch norm folded into the convolutions."""
        other = copy.deepcopy(self).eval()
        modules: list[Any] = list(other.modules())
        for each in (it for it in modules if isinstance(it, nn.Sequential) and isinstance(it[0], nn.Conv2d)):
            each[0] = fuse_conv_bn_eval(*each[:2])
            del each[1]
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
