"""The parts of a frame that look like a patch."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from pydantic import BaseModel, Field

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Shape, shape_of
from patchcanary.ops.windows import Window
from patchcanary.repair.completion import Mask, complete_patches


class MaskSettings(BaseModel, frozen=True, extra="forbid"):
    """How the segmenter's map of patch probability becomes masks."""

    faintest: float = Field(default=0.2, gt=0, lt=1)
    """Cells above this probability form blobs."""
    share_of_peak: float = Field(default=0.65, gt=0, lt=1)
    """A blob is cut at this share of its own peak: an unfamiliar patch scores low, and a sure one must not swell."""
    fewest_cells: int = Field(default=4, ge=1)
    lowest: float = Field(default=0.3, gt=0, lt=1)
    """A mask's least mean probability. Less tells nothing, so fooling the segmenter gains an attacker little."""
    sure: float = Field(default=0.6, gt=0, lt=1)
    """A mask above this is examined even on a detected object, and is filled whenever its neighbour is."""
    same_attack: float = Field(default=0.12, ge=0, le=1)
    """A wearer's other sure masks are removed too if their probability is within this of the best one's."""
    core: float = Field(default=0.8, gt=0, le=1)
    """The share of a patch's side over which its probability is read. Its rim may be off, or only a guess."""


@dataclass(frozen=True)
class Region:
    """A part of a frame: its (4,) box, and its outline as a coarse mask that spans the box.

    `probability` is the segmenter's mean belief in it, or 0 for one that it did not find.
    """

    box: Floats
    outline: Mask
    probability: float = 0.0

    @classmethod
    def filling(cls, box: Floats) -> "Region":
        """The whole of a box."""
        return cls(box, np.ones((1, 1), bool))

    def grown(self, factor: float) -> "Region":
        """Scaled about its centre."""
        return self.with_box(geometry.around(geometry.centres(self.box), geometry.sizes(self.box) * factor))

    def with_box(self, box: Floats) -> "Region":
        """The same outline over another box."""
        return replace(self, box=box)

    def within(self, box: Floats) -> "Region":
        """The part of it that lies in a (4,) box, to the nearest cell of its outline. They must overlap."""
        cells = np.tile(self.outline.shape[::-1], 2)
        corner, cell = self.box[[0, 1, 0, 1]], np.tile(geometry.sizes(self.box), 2) / cells
        left, top, right, bottom = ((box - corner) / cell).round().clip(0, cells).astype(int).tolist()
        left, top = min(left, cells[0] - 1), min(top, cells[1] - 1)
        right, bottom = max(right, left + 1), max(bottom, top + 1)
        part = (corner + cell * [left, top, right, bottom]).astype(np.float32)
        return Region(part, self.outline[top:bottom, left:right], self.probability)

    def seen_in(self, window: Window) -> Mask:
        """Its mask in a window of the frame."""
        outline = self.outline[:, ::-1] if window.mirrored else self.outline
        return Region(window.from_frame(self.box), outline).mask(window.shape)

    def out_of(self, window: Window) -> "Region":
        """A region of a window, as a region of the frame."""
        outline = self.outline[:, ::-1] if window.mirrored else self.outline
        return Region(window.to_frame(self.box), outline, self.probability)

    def mask(self, shape: Shape) -> Mask:
        """Its (H, W) mask in a frame of this shape."""
        x1, y1, x2, y2 = self.box.tolist()
        x_step, y_step = (x2 - x1) / self.outline.shape[1], (y2 - y1) / self.outline.shape[0]
        to_frame = np.array([[x_step, 0, x1 + (x_step - 1) / 2], [0, y_step, y1 + (y_step - 1) / 2]])
        return cv2.warpAffine(self.outline.astype(np.uint8), to_frame, shape[::-1], flags=cv2.INTER_NEAREST) > 0


def find_regions(probabilities: Floats, shape: Shape, settings: MaskSettings) -> list[Region]:
    """From the segmenter's coarse map to regions in a picture of `shape`, surest first."""
    count, labels, blobs, _ = cv2.connectedComponentsWithStats((probabilities > settings.faintest).astype(np.uint8))
    cell = np.array([shape[1] / probabilities.shape[1], shape[0] / probabilities.shape[0]] * 2)
    found = []
    for label in range(1, count):
        left, top, width, height, area = blobs[label].tolist()
        if area < settings.fewest_cells:
            continue
        part = np.s_[top : top + height, left : left + width]
        own = probabilities[part] * (labels[part] == label)
        if own.max() <= settings.lowest:
            continue
        for blob in complete_patches(own > settings.share_of_peak * own.max(), settings.fewest_cells):
            x, y, across, down = cv2.boundingRect(blob.astype(np.uint8))
            # Half a cell wider, or the filler would spread the patch's own rim back in.
            doubled = np.pad(blob[y : y + down, x : x + across].repeat(2, 0).repeat(2, 1), 1).astype(np.uint8)
            outline = cv2.dilate(doubled, np.ones((3, 3), np.uint8)) > 0
            box = (np.array([x - 0.5, y - 0.5, x + across + 0.5, y + down + 0.5]) + [left, top] * 2) * cell
            found.append(Region(box.astype(np.float32), outline, float(probabilities[part][blob].mean())))
    return sorted(
        (region for region in found if region.probability > settings.lowest), key=lambda region: -region.probability
    )


def mean_probability(probabilities: Floats, region: Region, window: Window) -> float:
    """The mean of the segmenter's map over a region of the frame, where the map spans this window."""
    rows, columns = shape_of(probabilities)
    inside = probabilities[region.seen_in(replace(window, height=rows, width=columns))]
    return float(inside.mean()) if inside.size else 0.0


def scale_mask(mask: Mask, shape: Shape) -> Mask:
    """A pixel is in the scaled mask if any part of it was in the mask."""
    if shape[0] >= mask.shape[0]:
        return cv2.resize(mask.astype(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
    return cv2.resize(mask.astype(np.float32), shape[::-1], interpolation=cv2.INTER_AREA) > 0
