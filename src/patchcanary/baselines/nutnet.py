"""NutNet (Lin et al. 2024): grey out what an autoencoder of clean blocks cannot reconstruct."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.baselines.redetection import Masking
from patchcanary.core.detections import Detections, Scene
from patchcanary.core.files import ASSETS
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels, fitted_shape, resize, shape_of
from patchcanary.repair.fillers import Filler
from patchcanary.repair.regions import Mask, Region, scale_mask

if TYPE_CHECKING:
    from patchcanary.attacks.objectives import Worn

SHIPPED_NUTNET = ASSETS / "nutnet.safetensors"
SIDE, BLOCK = 416, 13
"""In pixels: the longer side of the picture that the autoencoder reads, and the side of a block of it."""


class Autoencoder(nn.Sequential):
    """From (N, 3, BLOCK, BLOCK) blocks in -1..1 to their reconstructions."""

    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU()),
            *(nn.Conv2d(8, 16, 4, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3), nn.ReLU()),
            *(nn.ConvTranspose2d(32, 16, 3), nn.ReLU()),
            *(nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1), nn.ReLU()),
            *(nn.ConvTranspose2d(8, 3, 3, stride=2), nn.Tanh()),
        )

    @classmethod
    def shipped(cls) -> "Autoencoder":
        """The autoencoder with the weights that `scripts/make_nutnet.py` trained."""
        autoencoder = cls()
        autoencoder.load_state_dict(safetensors.torch.load_file(SHIPPED_NUTNET))
        return autoencoder.requires_grad_(False)

    def errors(self, blocks: Pixels) -> Tensor:
        """(N, 3, BLOCK, BLOCK) differences between (N, BLOCK, BLOCK, 3) blocks and their reconstructions, in -2..2."""
        scaled = torch.from_numpy(blocks).permute(0, 3, 1, 2) / 127.5 - 1
        return self(scaled) - scaled


def blocks_of(pixels: Pixels) -> Pixels:
    """The (rows, columns, BLOCK, BLOCK, channels) blocks of a picture whose sides are multiples of `BLOCK`."""
    height, width, channels = pixels.shape
    return pixels.reshape(height // BLOCK, BLOCK, width // BLOCK, BLOCK, channels).swapaxes(1, 2)


class Greying(Filler):
    """NutNet's filler, which paints middle grey."""

    name = "grey"

    def paint(self, pixels: Pixels, mask: Mask) -> Pixels:
        return np.full_like(pixels, 128)


@dataclass
class NutNet(Masking):
    """NutNet. Its thresholds were chosen on development photos, with patches that the autoencoder never saw."""

    filler = Greying()
    autoencoder: Autoencoder = field(default_factory=Autoencoder.shipped, init=False)
    block_error: float = 0.1
    """A block is suspect above this mean squared error."""
    pixel_error: float = 0.35
    """A pixel of a suspect block is greyed out above this absolute error, summed over its channels."""
    least_greyed: float = 0.02
    """A new object raises an alarm if this share of its box was greyed out."""

    def mask(self, scene: Scene) -> Mask:
        rows, columns = fitted_shape(*scene.shape, SIDE // BLOCK)
        small = resize(scene.pixels, rows * BLOCK, columns * BLOCK)
        errors = self.autoencoder.errors(blocks_of(small).reshape(-1, BLOCK, BLOCK, 3))
        is_suspect = errors.square().mean((1, 2, 3)) > self.block_error
        greyed = np.zeros((rows * columns, BLOCK, BLOCK), bool)
        greyed[is_suspect.numpy()] = errors[is_suspect].abs().sum(1) > self.pixel_error
        as_picture = greyed.reshape(rows, columns, BLOCK, BLOCK).swapaxes(1, 2).reshape(shape_of(small))
        return scale_mask(as_picture, scene.shape)

    def raises_alarm(self, new: Detections, mask: Mask) -> NDArray[np.bool_]:
        """A new object with nothing greyed out on it is only a score that wavers around the detector's confidence."""
        greyed = np.array([mask[Region.filling(box).mask(shape_of(mask))].sum() for box in new.boxes])
        return greyed >= self.least_greyed * geometry.areas(new.boxes)

    def evasion_loss(self, worn: "Worn") -> Tensor:
        """The loss of an attacker who knows the defence. It is near 0 when no block of the patch is suspect."""
        shape = [BLOCK * max(round(side * SIDE / BLOCK / self.detector.size), 1) for side in worn.shape]
        with_masks = torch.cat([2 * worn.images - 1, worn.masks[:, None]], 1)
        small = functional.interpolate(with_masks, shape, mode="bilinear", antialias=True)
        blocks = functional.unfold(small, BLOCK, stride=BLOCK).transpose(1, 2).reshape(-1, 4, BLOCK, BLOCK)
        covered = blocks[:, 3].detach().mean((1, 2))
        on_patch, weights = blocks[covered > 0, :3], covered[covered > 0]
        errors = (self.autoencoder(on_patch) - on_patch).square().mean((1, 2, 3))
        # The loss is on a log scale, since a suspect block's error is many times the threshold.
        excess = functional.softplus((errors / self.block_error + 1e-3).log(), beta=4)
        return (excess * weights).sum() / weights.sum().clamp(min=1)
