"""Regions of a frame: patches, from the segmenter's map and SAC's shape completion, and silhouettes, from GrabCut."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, Window, shape_of

Mask = NDArray[np.bool_]

TOLERANCES = 1 - 0.9 * 0.7 ** np.arange(15)
_SIDE_SHARES = (1.0, 0.9, 0.8, 0.65)
_MAX_GROWTH = 3
"""A blob that would grow by more, such as a slanted band, is no rectangle and is left as it is."""
_GRABCUT_SIDE, _GRABCUT_MARGIN = 80, 1.4
"""GrabCut works on a square of this many pixels, which spans this many times the box."""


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
    likely = (region for region in found if region.probability > settings.lowest)
    return sorted(likely, key=lambda region: -region.probability)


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


def complete_shape(mask: Mask, shapes: Iterable[tuple[int, int]]) -> Mask:
    """SAC's shape completion: the union of all rectangles of these heights and widths that are near to the mask.

    A rectangle is near when its Hamming distance to the mask, over its own area, is under the first of `TOLERANCES`
    that any rectangle meets. If none meets any, the result is empty.
    """
    total = int(mask.sum())
    distances = {
        (height, width): (height * width + total - 2 * _window_sums(mask, height, width)) / (height * width)
        for height, width in shapes
        if height <= mask.shape[0] and width <= mask.shape[1]
    }
    nearest = min((distance.min() for distance in distances.values()), default=np.inf)
    completed = np.zeros_like(mask)
    for tolerance in TOLERANCES[nearest < TOLERANCES][:1]:
        for (height, width), distance in distances.items():
            if (accepted := distance < tolerance).any():
                padded = np.pad(accepted, ((height - 1,) * 2, (width - 1,) * 2))
                completed |= _window_sums(padded, height, width) > 0
    return completed


def complete_patches(mask: Mask, min_area: int = 16) -> Iterator[Mask]:
    """One completed mask per patch.

    Each blob is completed alone, since no one rectangle is near to two distant patches. Its rectangles take their
    sides from the blob, and the blob is kept, so a patch need not be square.
    """
    bridged = cv2.dilate(mask.astype(np.uint8), np.ones((3, 3), np.uint8))
    count, labels = cv2.connectedComponents(bridged)
    for label in np.flatnonzero(np.bincount(labels[mask], minlength=count) >= max(min_area, 1)):
        blob = mask & (labels == label)
        left, top, width, height = cv2.boundingRect(blob.astype(np.uint8))
        shapes = {(max(round(height * a), 1), max(round(width * b), 1)) for a in _SIDE_SHARES for b in _SIDE_SHARES}
        region = np.s_[top : top + height, left : left + width]
        completed = complete_shape(blob[region], shapes)
        if completed.sum() <= _MAX_GROWTH * blob.sum():
            blob[region] |= completed
        yield blob


def _window_sums(mask: Mask, height: int, width: int) -> NDArray[np.int32]:
    sums = cv2.integral(mask.astype(np.uint8))
    return sums[height:, width:] - sums[:-height, width:] - sums[height:, :-width] + sums[:-height, :-width]


def silhouette_in(pixels: Pixels, box: Floats) -> Region:
    """GrabCut's guess at the object in a (4,) box of an (H, W, 3) picture. Its middle always counts as the object."""
    surroundings = geometry.around(geometry.centres(box), geometry.sizes(box).clip(min=2) * _GRABCUT_MARGIN)
    window = Window(surroundings.round(), _GRABCUT_SIDE, _GRABCUT_SIDE)
    labels = np.full((_GRABCUT_SIDE, _GRABCUT_SIDE), cv2.GC_BGD, np.uint8)
    labels[Region.filling(box).seen_in(window)] = cv2.GC_PR_BGD
    for shares, label in (((0.85, 1.0), cv2.GC_PR_FGD), ((0.25, 0.6), cv2.GC_FGD)):
        axes = [int(share * _GRABCUT_SIDE / _GRABCUT_MARGIN / 2) for share in shares]
        cv2.ellipse(labels, (_GRABCUT_SIDE // 2,) * 2, axes, 0, 0, 360, label, cv2.FILLED)
    cv2.setRNGSeed(0)  # GrabCut starts from k-means, and a seeded guard must repeat.
    cv2.grabCut(window.cut(pixels), labels, None, None, None, 2, cv2.GC_INIT_WITH_MASK)
    is_object = np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD)).astype(np.uint8)
    return Region(window.box, cv2.medianBlur(is_object, 5) > 0)
