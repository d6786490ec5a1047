"""The parts of a frame that look like a patch."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.repair.completion import Mask, complete_patches

_FAINTEST, _SHARE_OF_PEAK = 0.2, 0.5
_FEWEST_CELLS = 4


@dataclass(frozen=True)
class Region:
    """One suspected patch: its box in the frame, and its outline as a coarse mask that spans the box."""

    box: Tensor
    outline: Mask

    @classmethod
    def filling(cls, box: Tensor) -> "Region":
        return cls(box, np.ones((1, 1), bool))

    def grown(self, factor: float) -> "Region":
        return Region(geometry.around(geometry.centres(self.box), geometry.sizes(self.box) * factor), self.outline)

    def with_box(self, box: Tensor) -> "Region":
        return Region(box, self.outline)

    def mask(self, shape: tuple[int, int]) -> Mask:
        x1, y1, x2, y2 = self.box.tolist()
        x_step, y_step = (x2 - x1) / self.outline.shape[1], (y2 - y1) / self.outline.shape[0]
        to_frame = np.array([[x_step, 0, x1 + (x_step - 1) / 2], [0, y_step, y1 + (y_step - 1) / 2]])
        return cv2.warpAffine(self.outline.astype(np.uint8), to_frame, shape[::-1], flags=cv2.INTER_NEAREST) > 0


def find_regions(heat: Tensor, shape: tuple[int, int]) -> list[tuple[Region, float]]:
    """From the segmenter's coarse `heat` to regions in a frame of `shape`, with its confidence, surest first."""
    values = heat.numpy()
    count, labels, blobs, _ = cv2.connectedComponentsWithStats((values > _FAINTEST).astype(np.uint8))
    cell = np.array([shape[1] / values.shape[1], shape[0] / values.shape[0]] * 2)
    found = []
    for label in range(1, count):
        left, top, width, height, area = blobs[label].tolist()
        if area < _FEWEST_CELLS:
            continue
        part = np.s_[top : top + height, left : left + width]
        own = values[part] * (labels[part] == label)
        # Cut at a share of its own peak: an unfamiliar patch scores low, and a sure one must not swell.
        for blob in complete_patches(own > _SHARE_OF_PEAK * own.max(), _FEWEST_CELLS):
            x, y, across, down = cv2.boundingRect(blob.astype(np.uint8))
            # Half a cell wider, or the filler would spread the patch's own rim back in.
            doubled = np.pad(blob[y : y + down, x : x + across].repeat(2, 0).repeat(2, 1), 1).astype(np.uint8)
            box = (np.array([x - 0.5, y - 0.5, x + across + 0.5, y + down + 0.5]) + [left, top] * 2) * cell
            region = Region(torch.from_numpy(box).float(), cv2.dilate(doubled, np.ones((3, 3), np.uint8)) > 0)
            found.append((region, float(values[part][blob].mean())))
    return sorted(found, key=lambda each: -each[1])


def scale_mask(mask: Mask, shape: tuple[int, int]) -> Mask:
    """A pixel is in the scaled mask if any part of it was in the mask."""
    if shape[0] >= mask.shape[0]:
        return cv2.resize(mask.astype(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
    return cv2.resize(mask.astype(np.float32), shape[::-1], interpolation=cv2.INTER_AREA) > 0
