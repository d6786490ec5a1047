"""The patch segmenter of Segment and Complete (Liu et al. 2022): a U-Net with one logit per pixel."""

import json
from pathlib import Path

import cv2
import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.files import ASSETS, write_atomically
from patchcanary.core.pixels import Pixels, fitted_shape, to_tensor

SHIPPED_SEGMENTER = ASSETS / "segmenter.safetensors"
_LEVELS = 4


class SegmenterShape(BaseModel, frozen=True):
    """SAC's own is width 16 with no folding, on the full-size image."""

    width: int = Field(default=8, ge=2, le=64)
    size: int = Field(default=320, ge=64, le=2048)
    """Frames are scaled to this longer side."""
    fold: int = Field(default=2, ge=1, le=4)
    """Blocks of fold x fold pixels enter as channels, which divides the cost by its square and loses no detail."""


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
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) images of any size to (B, H / fold, W / fold) logits, rounded up."""
        fold, (height, width) = self.shape.fold, images.shape[2:]
        unit = fold * 2**_LEVELS
        padded = functional.pad(images.to(self.head.weight.device) * 4 - 2, (0, -width % unit, 0, -height % unit))
        features = functional.pixel_unshuffle(padded, fold).contiguous(memory_format=torch.channels_last)
        skips: list[Tensor] = []
        for block in self.encoder:
            features = block(functional.max_pool2d(features, 2) if skips else features)
            skips.append(features)
        for block, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            features = block(torch.cat([skip, functional.interpolate(features, scale_factor=2, mode="bilinear")], 1))
        return self.head(features)[:, 0, : -(-height // fold), : -(-width // fold)].to(images.device)

    def shrink(self, pixels: Pixels) -> Pixels:
        height, width = fitted_shape(pixels.shape[0], pixels.shape[1], self.shape.size)
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)

    @torch.no_grad()
    def heat(self, pixels: Pixels) -> Tensor:
        """The probability of "patch" on a coarse grid that spans the frame."""
        logits = self(to_tensor(self.shrink(pixels))[None])[0]
        if logits.isnan().any():
            raise PatchcanaryError("the segmenter gave values that are not numbers: fit the guard again")
        return logits.sigmoid()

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
