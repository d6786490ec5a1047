"""The Universal Defensive Frame (Yu et al. 2022), after its abstract: no code of its authors was at hand."""

from dataclasses import dataclass

import torch
from torch import Tensor

from patchcanary.baselines.redetection import Redetection
from patchcanary.core.detections import Detections, Predictions, Scene
from patchcanary.detectors.base import Detector
from patchcanary.gradients import forward
from patchcanary.gradients.tensors import resize, to_pixels, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Array, Floats
from patchcanary.ops.pixels import GREY, fitted_shape

_BORDER = 0.14  # The frame's width, as a share of the detector's input.
_INSIDE = 0.6  # A box with less than this share in the picture lies on the frame, and is ignored.


def grey_frame(detector: Detector) -> Tensor:
    """The (3, size, size) frame that training starts from, and the control for a trained one."""
    return torch.full((3, detector.size, detector.size), GREY / 255)


@dataclass
class Udf(Redetection):
    """UDF, which shrinks the picture into the middle of a (3, size, size) `frame`."""

    frame: Tensor

    def predict(self, image: Tensor) -> Predictions:
        """Predictions with gradients for a framed (3, H, W) image, as a batch of one, in the image's own pixels."""
        framed, place = self._framed(image)
        found = forward.predict(self.detector, framed[None])
        inside = geometry.ioa(found.boxes.detach(), torch.tensor(place)[None, None]) > _INSIDE
        return Predictions(_from_frame(found.boxes, place, image.shape[2]), found.scores * inside)

    @torch.no_grad()
    def detect_again(self, scene: Scene) -> Detections:
        framed, place = self._framed(to_tensor(scene.pixels))
        seen = self.detector.look(to_pixels(framed))
        # A frame that was trained at another size is scaled on its way in.
        found = seen.in_source(seen.detections)
        found = found.where(geometry.ioa(found.boxes, place[None])[:, 0] > _INSIDE)
        return found.with_boxes(geometry.clip(_from_frame(found.boxes, place, scene.shape[1]), *scene.shape))

    def _framed(self, image: Tensor) -> tuple[Tensor, Floats]:
        """The frame with the image in it, and the image's (4,) box there."""
        side = self.frame.shape[1]
        height, width = fitted_shape(image.shape[1], image.shape[2], round(side * (1 - 2 * _BORDER)))
        top, left = (side - height) // 2, (side - width) // 2
        framed = self.frame.clone()
        framed[:, top : top + height, left : left + width] = resize(image, height, width)
        return framed, geometry.moved(geometry.whole(height, width), left, top)


def _from_frame(boxes: Array, place: Floats, width: int) -> Array:
    """Convert boxes from the frame's pixels to those of the picture, which has this `width` and lies at `place`."""
    left, top, right, _ = place.tolist()
    return geometry.moved(boxes, -left, -top) * (width / (right - left))
