"""Defences that filter the picture: LGS (Naseer et al. 2019), SAC (Liu et al. 2022), and two controls."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.baselines.redetection import Masking, Redetection
from patchcanary.core.detections import Detections, Scene
from patchcanary.gradients.tensors import luma, to_pixels, to_tensor
from patchcanary.ops.pixels import through_jpeg
from patchcanary.repair.fillers import Filler
from patchcanary.repair.regions import Mask, complete_shape, scale_mask
from patchcanary.repair.segmenter import Segmenter

# LGS's own values: the side and stride of a block in pixels, the mean slope of a busy one, and lambda.
_BLOCK, _STRIDE, _BUSY, _DARKENING = 15, 10, 0.1, 2.3


def smooth_gradients(image: Tensor) -> Tensor:
    """Darken the strong edges in the busy blocks of a (3, H, W) image."""
    grey = luma(image)[0]
    down, across = grey.diff(dim=0, append=grey[-1:]), grey.diff(dim=1, append=grey[:, -1:])
    slope = (down.square() + across.square() + 1e-12).sqrt()
    slope = (slope - slope.min()) / (slope.max() - slope.min() + 1e-7)
    height, width = slope.shape
    # Without the padding, the right and bottom strips would lie in no block.
    padded = functional.pad(slope[None, None], (0, _BLOCK, 0, _BLOCK), mode="replicate")
    busy = (functional.avg_pool2d(padded, _BLOCK, _STRIDE) > _BUSY).float()
    covered = functional.conv_transpose2d(busy, torch.ones(1, 1, _BLOCK, _BLOCK), stride=_STRIDE)
    in_busy_block = covered[0, 0, :height, :width] > 0
    return image * (1 - (_DARKENING * slope * in_busy_block).clamp(0, 1))


class Lgs(Redetection):
    """Local gradient smoothing."""

    def detect_again(self, scene: Scene) -> Detections:
        return self.detector.look(to_pixels(smooth_gradients(to_tensor(scene.pixels)))).detections


@dataclass
class Jpeg(Redetection):
    """A control: heavy compression."""

    quality: int = 30

    def detect_again(self, scene: Scene) -> Detections:
        return self.detector.look(through_jpeg(scene.pixels, self.quality)).detections


@dataclass
class Sac(Masking):
    """Segment and Complete, with our segmenter. It completes squares of every size, since patches here vary in size."""

    segmenter: Segmenter

    def mask(self, scene: Scene) -> Mask:
        raw = self.segmenter.on_frames([scene.pixels])[0] > 0.5
        sides = np.unique(np.geomspace(3, min(raw.shape), 14).round().astype(int)).tolist()
        return scale_mask(raw | complete_shape(raw, [(side, side) for side in sides]), scene.shape)


@dataclass
class TrueMask(Redetection):
    """A control: the most that removing the patch could do. It is told the patch's (H, W) `mask`, at any scale."""

    filler: Filler
    mask: Mask | None = None

    def detect_again(self, scene: Scene) -> Detections:
        if self.mask is None:
            return scene.detections
        return self.detector.look(self.filler(scene.pixels, scale_mask(self.mask, scene.shape))).detections
