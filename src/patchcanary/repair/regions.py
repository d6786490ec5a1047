"""The parts of a frame that look like a patch."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from patchcanary.repair.completion import Mask, complete_patches

_FAINTEST, _SHARE_OF_PEAK = 0.25, 0.55


@dataclass(frozen=True)
class Region:
    """One suspected patch: its mask and box in the frame, and the segmenter's mean confidence in it."""

    mask: Mask
    box: Tensor
    confidence: float

    @classmethod
    def of(cls, mask: Mask, confidence: float = 1.0) -> "Region":
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        return cls(mask, torch.tensor([left, top, left + width, top + height], dtype=torch.float32), confidence)


def find_regions(heat: Tensor, shape: tuple[int, int]) -> list[Region]:
    """From the segmenter's coarse `heat` to regions in a frame of `shape`, the surest first."""
    values = heat.numpy()
    # Each blob is cut at a share of its own peak: an unfamiliar patch scores low, and a sure one must not swell.
    count, labels = cv2.connectedComponents((values > _FAINTEST).astype(np.uint8))
    peaks = np.zeros(count)
    np.maximum.at(peaks, labels, values)
    regions = []
    for blob in complete_patches((labels > 0) & (values > _SHARE_OF_PEAK * peaks[labels])):
        # One cell wider, or the filler would spread the patch's own rim back in.
        widened = cv2.dilate(blob.astype(np.uint8), np.ones((3, 3), np.uint8))
        regions.append(Region.of(scale_mask(widened > 0, shape), float(values[blob].mean())))
    return sorted(regions, key=lambda region: -region.confidence)


def scale_mask(mask: Mask, shape: tuple[int, int]) -> Mask:
    """A pixel is in the scaled mask if any part of it was in the mask."""
    if shape[0] >= mask.shape[0]:
        return cv2.resize(mask.astype(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
    return cv2.resize(mask.astype(np.float32), shape[::-1], interpolation=cv2.INTER_AREA) > 0
