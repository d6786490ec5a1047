"""Geometry of x1, y1, x2, y2 boxes. Pairwise functions take (N, 4) and (M, 4) and give (N, M)."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_TINY = 1e-9


def stack(boxes: Iterable[Tensor | Sequence[float]]) -> Tensor:
    """(N, 4), also for none."""
    return torch.cat([torch.zeros(0, 4), *(torch.as_tensor(box, dtype=torch.float32)[None] for box in boxes)])


def sizes(boxes: Tensor) -> Tensor:
    """Widths and heights."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)


def areas(boxes: Tensor) -> Tensor:
    return sizes(boxes).prod(-1)


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def around(centre: Tensor, size: Tensor | float) -> Tensor:
    """The boxes with these centres and sizes."""
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def clip(boxes: Tensor, height: float, width: float) -> Tensor:
    return boxes.clamp(min=0).minimum(boxes.new_tensor([width, height, width, height]))


def mirror(boxes: Tensor, width: float) -> Tensor:
    """The boxes in the same picture, flipped left to right."""
    return torch.stack([width - boxes[..., 2], boxes[..., 1], width - boxes[..., 0], boxes[..., 3]], -1)


def shift_inside(box: Tensor, height: float, width: float) -> Tensor:
    """Move a box the least way into the frame. Along an axis where it cannot fit, it comes to cover the frame."""
    slack = box.new_tensor([width, height]) - sizes(box)
    corner = box[:2].clamp(slack.clamp(max=0), slack.clamp(min=0))
    return torch.cat([corner, corner + sizes(box)])


def _intersections(a: Tensor, b: Tensor) -> Tensor:
    a, b = a[..., :, None, :], b[..., None, :, :]
    return (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(-1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    shared = _intersections(a, b)
    return shared / (areas(a)[..., :, None] + areas(b)[..., None, :] - shared + _TINY)


def ioa(a: Tensor, b: Tensor) -> Tensor:
    """The share of each `a` that lies in each `b`."""
    return _intersections(a, b) / (areas(a)[..., :, None] + _TINY)


def explained(boxes: Tensor, seen: Tensor) -> Tensor:
    """Which boxes are just another outline, or a part, of an object that is already detected."""
    return ((iou(boxes, seen) >= 0.45) | (ioa(boxes, seen) >= 0.8)).any(1)


def enclosing(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :2].amin(0), boxes[:, 2:].amax(0)])


def merge(boxes: Tensor, scores: Tensor, overlap: float) -> tuple[Tensor, Tensor]:
    """Replace boxes by their enclosing box and best score, until none has `overlap` of its area in another."""
    while len(boxes) > 1:
        shares = ioa(boxes, boxes).fill_diagonal_(0)
        group = shares.maximum(shares.T) >= overlap
        if not group.any():
            break
        first = int(group.any(1).nonzero()[0])
        members = group[first]
        members[first] = True
        boxes = torch.cat([enclosing(boxes[members])[None], boxes[~members]])
        scores = torch.cat([scores[members].max()[None], scores[~members]])
    return boxes, scores
