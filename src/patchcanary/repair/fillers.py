"""What goes where the patch was."""

from abc import ABC, abstractmethod

import cv2
import numpy as np

from patchcanary.ops.pixels import Pixels, fitted_shape
from patchcanary.repair.completion import Mask
from patchcanary.repair.regions import scale_mask


class Filler(ABC):
    """Call it with an image and a mask. A subclass paints; this class sees to it that nothing else changes."""

    name: str
    context = 0.25
    """How much of the surroundings `paint` sees on each side, as a share of the hole's longer side."""

    @abstractmethod
    def paint(self, pixels: Pixels, mask: Mask) -> Pixels:
        """A picture of any size that spans `pixels`, of which only the masked part is used."""

    def __call__(self, pixels: Pixels, mask: Mask) -> Pixels:
        result = pixels.copy()
        if not mask.any():
            return result
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
        margin = round(self.context * max(width, height)) + 2
        crop = np.s_[max(top - margin, 0) : top + height + margin, max(left - margin, 0) : left + width + margin]
        painted = cv2.resize(self.paint(pixels[crop], mask[crop]), mask[crop].shape[::-1])
        np.copyto(result[crop], painted, where=mask[crop][..., None])
        return result


class Blanking(Filler):
    """SAC's own: black."""

    name = "blank"

    def paint(self, pixels: Pixels, mask: Mask) -> Pixels:
        return np.zeros_like(pixels)


class Inpainting(Filler):
    """Continues the isophotes into the hole (Bertalmio et al. 2001)."""

    name = "inpaint"
    # The result is smooth, so a small copy gives it as well, at a cost that does not grow with the patch.
    _working_side = 48

    def paint(self, pixels: Pixels, mask: Mask) -> Pixels:
        shape = fitted_shape(mask.shape[0], mask.shape[1], min(self._working_side, max(mask.shape)))
        hole = scale_mask(mask, shape)
        if hole.all():
            return np.full_like(pixels, 114)
        small = cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)
        small[hole] = 114
        return cv2.inpaint(small, hole.astype(np.uint8), 3, cv2.INPAINT_NS)
