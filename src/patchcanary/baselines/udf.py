"""The Universal Defensive Frame (Yu et al. 2022), after its abstract: no code of its authors was at hand."""

from dataclasses import dataclass

import torch
from torch import Tensor

from patchcanary.baselines.redetection import Redetection
from patchcanary.core.detections import Detections, Predictions
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import GREY
from patchcanary.training import forward
from patchcanary.training.tensors import resize, to_tensor

_BORDER = 0.14
"""The frame's width, as a share of the detector's input."""


def grey_frame(detector: Detector) -> Tensor:
    """The (3, size, size) frame that training starts from, and the control for a trained one."""
    return torch.full((3, detector.size, detector.size), GREY / 255)


@dataclass
class Udf(Redetection):
    """The picture is shrunk into the middle of a (3, size, size) `frame`."""

    frame: Tensor

    def predict(self, image: Tensor) -> Predictions:
        """A batch of one, with gradients, for the (3, H, W) image inside the frame. Boxes are in the image's pixels."""
        (height, width), side = image.shape[1:], self.frame.shape[1]
        gain = side * (1 - 2 * _BORDER) / max(height, width)
        inner = resize(image, max(round(height * gain), 1), max(round(width * gain), 1))
        top, left = (side - inner.shape[1]) // 2, (side - inner.shape[2]) // 2
        framed = self.frame.clone()
        framed[:, top : top + inner.shape[1], left : left + inner.shape[2]] = inner
        found = forward.predict(self.detector, framed[None])
        boxes = geometry.moved(found.boxes, -left, -top) / gain
        # What the detector sees in the frame itself is no object of the picture.
        inside = geometry.ioa(boxes.detach(), torch.tensor([[[0.0, 0, width, height]]])) > 0.6
        return Predictions(boxes, found.scores * inside)

    @torch.no_grad()
    def detect_again(self, scene: Scene) -> Detections:
        """Inside the frame."""
        found = self.detector.select(self.predict(to_tensor(scene.pixels))[0])
        return found.with_boxes(geometry.clip(found.boxes, *scene.shape))
