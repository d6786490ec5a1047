"""Defences that filter the picture: LGS (Naseer et al. 2019), SAC (Liu et al. 2022), and two controls."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.baselines.redetection import Redetection
from patchcanary.core.detections import Detections
from patchcanary.core.scene import Scene
from patchcanary.ops.pixels import through_jpeg
from patchcanary.repair.completion import Mask, complete_shape
from patchcanary.repair.fillers import Blanking, Filler
from patchcanary.repair.finder import PatchFinder
from patchcanary.repair.regions import scale_mask
from patchcanary.training.tensors import to_pixels, to_tensor

_BLOCK, _STEP, _BUSY, _DARKENING = 15, 10, 0.1, 2.3


def smooth_gradients(image: Tensor) -> Tensor:
    """Darken the strong edges of busy blocks."""
    grey = (image * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(0)
    slope = (
        grey.diff(dim=0, append=grey[-1:]).square() + grey.diff(dim=1, append=grey[:, -1:]).square() + 1e-12
    ).sqrt()
    slope = (slope - slope.min()) / (slope.max() - slope.min() + 1e-7)
    height, width = slope.shape
    # Padded, or the right and bottom strips would lie in no block.
    padded = functional.pad(slope[None, None], (0, _BLOCK, 0, _BLOCK), mode="replicate")
    busy = (functional.avg_pool2d(padded, _BLOCK, _STEP) > _BUSY).float()
    covered = functional.conv_transpose2d(busy, torch.ones(1, 1, _BLOCK, _BLOCK), stride=_STEP)[0, 0, :height, :width]
    return image * (1 - (_DARKENING * slope * (covered > 0)).clamp(0, 1))


class Lgs(Redetection):
    def detect_again(self, scene: Scene) -> Detections:
        return self.detector.look(to_pixels(smooth_gradients(to_tensor(scene.pixels)))).detections


@dataclass
class Jpeg(Redetection):
    quality: int = 30

    def detect_again(self, scene: Scene) -> Detections:
        return self.detector.look(through_jpeg(scene.pixels, self.quality)).detections


@dataclass
class Sac(Redetection):
    """With our segmenter. Squares of every size, since the protocol's patches have no listed one."""

    finder: PatchFinder

    def mask(self, scene: Scene) -> Mask:
        raw = self.finder.heat(scene.pixels).numpy() > 0.5
        sides = np.unique(np.geomspace(3, min(raw.shape), 14).round().astype(int)).tolist()
        return scale_mask(raw | complete_shape(raw, [(side, side) for side in sides]), scene.shape)

    def detect_again(self, scene: Scene) -> Detections:
        mask = self.mask(scene)
        return self.detector.look(Blanking()(scene.pixels, mask)).detections if mask.any() else scene.detections


@dataclass
class TrueMask(Redetection):
    """The most that removing the patch could do. The benchmark tells it the `mask`."""

    filler: Filler
    mask: Mask | None = None

    def detect_again(self, scene: Scene) -> Detections:
        if self.mask is None:
            return scene.detections
        return self.detector.look(self.filler(scene.pixels, self.mask)).detections
