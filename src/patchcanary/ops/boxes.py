"""Geometry of x1, y1, x2, y2 boxes, in pixels.

Functions that are typed with `Array` take NumPy arrays or PyTorch tensors, and keep gradients. Pairwise ones take
(..., N, 4) and (..., M, 4) and give (..., N, M).
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = Any
"""A NumPy array or a PyTorch tensor. The arguments of one call must be of the same kind."""
Floats: TypeAlias = NDArray[np.floating]
Box = tuple[float, float, float, float]

_TINY = 1e-9


def array_namespace(array: Array) -> Any:
    """The array API module for this kind of array, so that one formula serves both NumPy and PyTorch."""
    # NumPy 2 follows the standard as it is, and the library's wrapper for it is slow to import.
    if isinstance(array, (np.ndarray, np.generic)):
        return np
    import array_api_compat

    return array_api_compat.array_namespace(array)


def as_box(box: Array) -> Box:
    """A (4,) array as plain numbers."""
    x1, y1, x2, y2 = box.tolist()
    return x1, y1, x2, y2


def stack(boxes: Iterable[ArrayLike]) -> Floats:
    """The boxes as one (N, 4) array, also when there are none."""
    return np.array([np.asarray(box) for box in boxes], dtype=np.float32).reshape(-1, 4)


def whole(height: float, width: float) -> Floats:
    """The box of a whole frame."""
    return np.array([0, 0, width, height], dtype=np.float32)


def sizes(boxes: Array) -> Array:
    """(..., 2) widths and heights, never negative."""
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0)


def areas(boxes: Array) -> Array:
    """(...,) areas in square pixels."""
    size = sizes(boxes)
    return size[..., 0] * size[..., 1]


def centres(boxes: Array) -> Array:
    """(..., 2) x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def around(centre: Array, size: Array | float) -> Array:
    """The boxes with these (..., 2) centres and sizes."""
    return array_namespace(centre).concat([centre - size / 2, centre + size / 2], axis=-1)


def moved(boxes: Array, right: float, down: float) -> Array:
    """The boxes, shifted by these numbers of pixels."""
    offset = array_namespace(boxes).asarray([right, down, right, down], dtype=boxes.dtype, device=boxes.device)
    return boxes + offset


def clip(boxes: Array, height: float, width: float) -> Array:
    """The part of each box that lies in a frame of this size."""
    xp = array_namespace(boxes)
    limits = xp.asarray([width, height, width, height], dtype=boxes.dtype, device=boxes.device)
    return xp.minimum(boxes.clip(min=0), limits)


def mirror(boxes: Array, width: float) -> Array:
    """The boxes in the same picture, flipped left to right."""
    corners = [width - boxes[..., 2], boxes[..., 1], width - boxes[..., 0], boxes[..., 3]]
    return array_namespace(boxes).stack(corners, axis=-1)


def shift_inside(box: Floats, height: float, width: float) -> Floats:
    """Shift a (4,) box as little as possible into the frame. On an axis where it is larger, it covers the frame."""
    size = sizes(box)
    slack = np.array([width, height], dtype=box.dtype) - size
    corner = box[:2].clip(slack.clip(max=0), slack.clip(min=0))
    return np.concatenate([corner, corner + size])


def _intersections(a: Array, b: Array) -> Array:
    xp = array_namespace(a)
    a, b = a[..., :, None, :], b[..., None, :, :]
    overlap = (xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2])).clip(min=0)
    return overlap[..., 0] * overlap[..., 1]


def iou(a: Array, b: Array) -> Array:
    """Intersection over union of each `a` with each `b`.

    >>> iou(stack([(0, 0, 2, 2)]), stack([(0, 0, 2, 1), (5, 5, 6, 6)])).tolist()
    [[0.5, 0.0]]
    """
    shared = _intersections(a, b)
    return shared / (areas(a)[..., :, None] + areas(b)[..., None, :] - shared + _TINY)


def ioa(a: Array, b: Array) -> Array:
    """Intersection over area: the share of each `a` that lies in each `b`."""
    return _intersections(a, b) / (areas(a)[..., :, None] + _TINY)


def duplicates(boxes: Array, others: Array, *, overlap: float, inside: float = np.inf) -> Array:
    """(N, M): whether a box has an IoU of `overlap` with one of `others`, or has the share `inside` within it."""
    shared, own = _intersections(boxes, others), areas(boxes)[..., :, None] + _TINY
    return (shared / (own + areas(others)[..., None, :] - shared) >= overlap) | (shared / own >= inside)


def cluster(boxes: Floats, scores: ArrayLike, *, overlap: float, inside: float = np.inf) -> list[NDArray[np.intp]]:
    """Greedy non-maximum suppression that keeps the groups: the indices of each best box and of its duplicates.

    Groups, and the members of each, come in falling order of score.

    >>> boxes = stack([(0, 0, 10, 10), (20, 0, 30, 10), (1, 0, 10, 10)])
    >>> [group.tolist() for group in cluster(boxes, [0.5, 0.7, 0.9], overlap=0.5)]
    [[2, 0], [1]]
    """
    remaining = np.argsort(-np.asarray(scores), kind="stable")
    groups = []
    while len(remaining):
        same = duplicates(boxes[remaining], boxes[remaining[:1]], overlap=overlap, inside=inside)[:, 0]
        same[0] = True  # Even an empty box, whose IoU with itself is 0.
        groups.append(remaining[same])
        remaining = remaining[~same]
    return groups


def enclosing(boxes: Floats | Sequence[Floats]) -> Floats:
    """The smallest (4,) box that holds all of these."""
    boxes = np.asarray(boxes)
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
