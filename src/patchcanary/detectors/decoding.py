"""Decoding each family's outputs into `Predictions`. It works on NumPy arrays, and on tensors with gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Array, Floats, array_namespace
from patchcanary.ops.pixels import Shape

LARGEST_RELATIVE = 2
"""Coordinates that all lie under this value are relative to the input's sides, and not in pixels."""
_LARGEST_LOG_SIZE = 10
"""Keeps the exponential of a wild output finite."""


@dataclass(frozen=True)
class Output:
    """A model's output tensors for an input of `shape`, with the class count and the anchors to decode them by."""

    tensors: Sequence[Array]
    shape: Shape
    classes: int = 0
    anchors: Sequence[float] = ()

    @property
    def first(self) -> Array:
        """The first output, which is the only one for most families."""
        return self.tensors[0]

    def constant(self, values: Sequence[float] | Floats) -> Array:
        """These numbers as an array of the outputs' kind."""
        xp = array_namespace(self.first)
        return xp.asarray(values, dtype=xp.float32, device=self.first.device)


def columns(output: Output) -> Predictions:
    """(B, 4 + classes, N): centre, size and scores. YOLOv9 may give its auxiliary branch too, before the main one."""
    found = [tensor for tensor in output.tensors if tensor.shape == output.first.shape][-1]
    centres, half_sizes = found[:, :2], found[:, 2:4] / 2
    # The corners are computed along the long axis, which is several times quicker in NumPy than by rows.
    corners = array_namespace(found).concat([centres - half_sizes, centres + half_sizes], axis=1)
    return Predictions(corners.mT, found[:, 4:].mT)


def rows(output: Output) -> Predictions:
    """(B, N, 4 + classes): centre, size and scores."""
    return Predictions(_corners(output.first), output.first[..., 4:])


def rows_with_objectness(output: Output) -> Predictions:
    """(B, N, 5 + classes): centre, size, objectness, and class scores that the objectness multiplies."""
    return Predictions(_corners(output.first), _scores(output.first))


def yolox(output: Output) -> Predictions:
    """(B, N, 5 + classes), with each box relative to its cell."""
    found = output.first
    grid = output.constant(cells_of_all_levels(output.shape)[: found.shape[1]])
    cells, strides = grid[:, :2], grid[:, 2:]
    centres, sizes = (found[..., :2] + cells) * strides, _exp(found[..., 2:4]) * strides
    return Predictions(geometry.around(centres, sizes), _scores(found))


def corners_and_scores(output: Output) -> Predictions:
    """(B, N, 4) or (B, N, 1, 4) corners, and (B, N, classes) scores."""
    boxes, scores = output.tensors[:2]
    return Predictions(boxes.reshape(len(boxes), -1, 4), scores)


def queries(output: Output) -> Predictions:
    """(B, N, 4) centres and sizes, and (B, N, classes) logits."""
    boxes, logits = output.tensors
    return Predictions(_corners(boxes), _sigmoid(logits))


def best_rows(output: Output, *, box: int = 0, score: int = 4, class_id: int = 5) -> Predictions:
    """(B, N, 6), or one image's (N, 7) or (1, 1, N, 7): a row for each box. The options are the columns' indices."""
    found = output.first
    if found.ndim != 3:
        found = found.reshape(1, -1, 7)
        # The first column is the image's index. OpenVINO ends the list with a -1 there, and junk may follow.
        found = found[:, (found[0, :, 0] < 0).cumsum(0) == 0]
    scores = scores_by_class(found[..., score], found[..., class_id], output.classes)
    return Predictions(found[..., box : box + 4], scores)


def labels_boxes_scores(output: Output) -> Predictions:
    """(B, N) classes, (B, N, 4) corners and (B, N) scores."""
    class_ids, boxes, scores = output.tensors
    return Predictions(boxes, scores_by_class(scores, class_ids, output.classes))


def counted_boxes(output: Output, *, order: Sequence[str], y_first: bool) -> Predictions:
    """One image's (1, N, 4) `boxes`, (1, N) `scores` and `class_ids`, and the `count` of valid rows, in this order."""
    tensors = dict(zip(order, output.tensors, strict=True))
    count = int(tensors["count"].item())
    boxes, scores, class_ids = (tensors[name][:, :count] for name in ("boxes", "scores", "class_ids"))
    corners = boxes[..., [1, 0, 3, 2]] if y_first else boxes
    return Predictions(corners, scores_by_class(scores, class_ids, output.classes))


def scores_by_class(scores: Array, class_ids: Array, classes: int) -> Array:
    """(..., N, classes), with each row's score in its class's column and zero elsewhere."""
    if (class_ids >= classes).any():
        raise PatchcanaryError(f"the detector gave class {class_ids.max():.0f}, which has no name: fix its names")
    columns = array_namespace(class_ids).arange(classes, device=class_ids.device)
    return (class_ids[..., None] == columns) * scores[..., None]


def region(output: Output) -> Predictions:
    """YOLOv2's (B, anchors x (5 + classes), H, W) logits. Its anchors are in cells."""
    sizes = output.constant(output.anchors).reshape(-1, 2)
    level = _anchors_last(output.first, len(sizes))
    boxes = _on_grid(_sigmoid(level[..., :2]), 32 * sizes * _exp(level[..., 2:4]), output)
    xp = array_namespace(level)
    shares = xp.exp(level[..., 5:] - xp.max(level[..., 5:], axis=-1, keepdims=True))
    scores = _sigmoid(level[..., 4:5]) * shares / xp.sum(shares, axis=-1, keepdims=True)
    return Predictions(boxes, scores.reshape(*boxes.shape[:2], -1))


def levels(output: Output, *, reach: Sequence[float], squared_sizes: bool = False) -> Predictions:
    """One output for each stride, with its three anchors among the channels or on an axis of their own.

    `reach` is Darknet's `scale_x_y` for each level, finest first. A box's size is its anchor's times the exponential
    of the output, or with `squared_sizes` (YOLOv5 and later) times the square of twice its sigmoid.
    """
    xp = array_namespace(output.first)
    # Every level is checked, because a level that is three cells wide looks as if its anchors came last.
    anchors_are_last = all(level.ndim == 5 and level.shape[3] == 3 for level in output.tensors)
    by_anchor = output.tensors if anchors_are_last else [_anchors_last(level, 3) for level in output.tensors]
    finest_first = sorted(by_anchor, key=lambda level: -level.shape[1])
    anchors = output.constant(output.anchors).reshape(len(finest_first), 3, 2)
    boxes, scores = [], []
    for level, sizes, span in zip(finest_first, anchors, reach, strict=False):
        # Some exporters leave the sigmoid to the caller. Logits of the background are far below zero.
        scores_are_logits = bool(xp.min(level[..., 4]) < 0)
        boxes_are_logits = scores_are_logits or bool(xp.min(level[..., :2]) < 0)
        box = _sigmoid(level[..., :4]) if boxes_are_logits else level[..., :4]
        gain = (2 * box[..., 2:]) ** 2 if squared_sizes else _exp(level[..., 2:4])
        boxes.append(_on_grid((box[..., :2] - 0.5) * span + 0.5, gain * sizes, output))
        scores.append(_scores(_sigmoid(level) if scores_are_logits else level).reshape(*boxes[-1].shape[:2], -1))
    return Predictions(xp.concat(boxes, axis=1), xp.concat(scores, axis=1))


@lru_cache(maxsize=16)
def cells_of_all_levels(shape: Shape) -> Floats:
    """(N, 3): the column, row and stride of each cell, from the finest level."""
    grids = [(_cells(shape[0] // stride, shape[1] // stride).reshape(-1, 2), stride) for stride in (8, 16, 32, 64)]
    return np.concatenate([np.pad(grid, ((0, 0), (0, 1)), constant_values=stride) for grid, stride in grids])


def _cells(height: int, width: int) -> Floats:
    """(H, W, 2): the column and the row of each cell."""
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).astype(np.float32)


def _on_grid(offsets: Array, sizes: Array, output: Output) -> Array:
    """(B, N, 4) boxes, from (B, H, W, anchors, 2) offsets within the cells and sizes in pixels."""
    count, height, width = offsets.shape[:3]
    centres = (offsets + output.constant(_cells(height, width))[:, :, None]) * (output.shape[0] / height)
    return geometry.around(centres, sizes).reshape(count, -1, 4)


def _anchors_last(level: Array, anchors: int) -> Array:
    """(B, H, W, anchors, values), from (B, anchors, H, W, values) or (B, anchors x values, H, W)."""
    xp = array_namespace(level)
    if level.ndim == 5:
        return xp.permute_dims(level, (0, 2, 3, 1, 4))
    return xp.permute_dims(level.reshape(len(level), anchors, -1, *level.shape[2:]), (0, 3, 4, 1, 2))


def _corners(found: Array) -> Array:
    return geometry.around(found[..., :2], found[..., 2:4])


def _scores(found: Array) -> Array:
    return found[..., 5:] * found[..., 4:5]


def _exp(values: Array) -> Array:
    return array_namespace(values).exp(values.clip(max=_LARGEST_LOG_SIZE))


def _sigmoid(logits: Array) -> Array:
    return 1 / (1 + array_namespace(logits).exp(-logits.clip(min=-80)))
