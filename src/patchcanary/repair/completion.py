"""SAC's shape completion: from a ragged mask to the whole of each patch."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

TOLERANCES = 1 - 0.9 * 0.7 ** np.arange(15)
_SIDE_SHARES = (1.0, 0.9, 0.8, 0.65)
_MAX_GROWTH = 3
"""A blob that would grow by more, such as a slanted band, is no rectangle and is left as it is."""


def complete_shape(mask: Mask, shapes: Iterable[tuple[int, int]]) -> Mask:
    """The union of all rectangles of these heights and widths that are near to the mask.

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
