"""The output layouts of the YOLO families, and how to tell them apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.core.detections import Predictions
from patchcanary.ops import boxes as geometry

Shape = tuple[int, int]

_V2_ANCHORS = (0.57273, 0.677385, 1.87446, 2.06253, 3.33843, 5.47434, 7.88282, 3.52778, 9.77052, 9.16828)
_V4_ANCHORS = (12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401)
_V4_REACH = (1.2, 1.1, 1.05)


@dataclass(frozen=True)
class Output:
    """What a graph gave for an input of `shape`, and what is needed to read it."""

    tensors: Sequence[Tensor]
    shape: Shape
    classes: int = 0
    anchors: Sequence[float] = ()

    @property
    def first(self) -> Tensor:
        return self.tensors[0]


@dataclass(frozen=True)
class Head:
    classes: Callable[[Output], int | None]
    """How many classes this layout would mean; 0 if it does not tell, None if it cannot be this layout."""
    decode: Callable[[Output], Predictions]
    nms_iou: float | None
    anchors: Sequence[float] = ()
    """COCO's, where the graph leaves them to the reader."""


def cell_counts(shape: Shape) -> set[int]:
    """The cells of all levels together, for each usual set of strides."""
    levels = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
    return {sum((shape[0] // stride) * (shape[1] // stride) for stride in strides) for strides in levels}


def _channels_first(output: Output) -> Predictions:
    rows = output.first.transpose(1, 2)
    return Predictions(geometry.around(rows[..., :2], rows[..., 2:4]), rows[..., 4:])


def _with_objectness(output: Output) -> Predictions:
    rows = output.first
    return Predictions(geometry.around(rows[..., :2], rows[..., 2:4]), rows[..., 5:] * rows[..., 4:5])


def _yolox(output: Output) -> Predictions:
    rows, (height, width) = output.first, output.shape
    # An export may decode inside the graph. Offsets stay within a few cells, and pixels do not.
    if rows[..., 0].mean() > width / 4:
        return _with_objectness(output)
    levels = [(_cells(height // step, width // step, rows).flatten(0, 1), step) for step in (8, 16, 32, 64)]
    cells = torch.cat([grid for grid, _ in levels])[: rows.shape[1]]
    strides = torch.cat([grid.new_full((len(grid), 1), step) for grid, step in levels])[: rows.shape[1]]
    boxes = geometry.around((rows[..., :2] + cells) * strides, rows[..., 2:4].clamp(max=10).exp() * strides)
    return Predictions(boxes, rows[..., 5:] * rows[..., 4:5])


def _yolov4(output: Output) -> Predictions:
    """Either normalised corners with their scores, or one (B, H, W, 3, 5 + classes) tensor a level."""
    if output.first.ndim == 4:
        return Predictions(output.first[:, :, 0] * output.first.new_tensor(output.shape[::-1] * 2), output.tensors[1])
    boxes, scores = [], []
    levels = sorted(output.tensors, key=lambda level: -level.shape[1])
    anchors = output.first.new_tensor(output.anchors).view(len(levels), 3, 2)
    for level, sizes, reach in zip(levels, anchors, _V4_REACH, strict=False):
        offsets = (level[..., :2].sigmoid() - 0.5) * reach + 0.5
        centres = (
            (offsets + _cells(level.shape[1], level.shape[2], level)[:, :, None]) * output.shape[0] / level.shape[1]
        )
        boxes.append(geometry.around(centres, level[..., 2:4].clamp(max=10).exp() * sizes).flatten(1, 3))
        scores.append((level[..., 5:] * level[..., 4:5]).flatten(1, 3))
    return Predictions(torch.cat(boxes, 1), torch.cat(scores, 1))


def _region(output: Output) -> Predictions:
    sizes = output.first.new_tensor(output.anchors).view(-1, 2)
    cells = output.first.unflatten(1, (len(sizes), -1)).permute(0, 3, 4, 1, 2)
    centres = cells[..., :2].sigmoid() + _cells(cells.shape[1], cells.shape[2], cells)[:, :, None]
    boxes = 32 * geometry.around(centres, cells[..., 2:4].clamp(max=10).exp() * sizes)
    return Predictions(boxes.flatten(1, 3), (cells[..., 5:].softmax(-1) * cells[..., 4:5].sigmoid()).flatten(1, 3))


def _best_rows(output: Output) -> Predictions:
    rows = output.first
    return Predictions(rows[..., :4], functional.one_hot(rows[..., 5].long(), output.classes) * rows[..., 4:5])


def _cells(height: int, width: int, like: Tensor) -> Tensor:
    """(H, W, 2): the column and the row of each cell."""
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), -1).to(like)


def _rows_fit(output: Output, axis: int, per_cell: int, extra: int) -> int | None:
    rows = output.first
    fits = rows.ndim == 3 and rows.shape[axis] / per_cell in cell_counts(output.shape) and rows.shape[3 - axis] > extra
    return rows.shape[3 - axis] - extra if fits else None


def _yolov4_classes(output: Output) -> int | None:
    if len(output.tensors) == 2 and output.first.shape[2:] == (1, 4):
        return output.tensors[1].shape[2]
    return output.first.shape[4] - 5 if all(it.ndim == 5 and it.shape[3] == 3 for it in output.tensors) else None


def _region_classes(output: Output) -> int | None:
    anchors, cells = len(output.anchors or _V2_ANCHORS) // 2, (output.shape[0] // 32, output.shape[1] // 32)
    fits = output.first.shape[2:] == cells and output.first.shape[1] % anchors == 0
    return output.first.shape[1] // anchors - 5 if fits else None


def _best_rows_classes(output: Output) -> int | None:
    rows = output.first
    return 0 if rows.ndim == 3 and rows.shape[2] == 6 and torch.equal(rows[..., 5], rows[..., 5].round()) else None


HEADS = {
    "yolov8": Head(lambda output: _rows_fit(output, 2, 1, 4), _channels_first, 0.7),
    "yolov5": Head(lambda output: _rows_fit(output, 1, 3, 5), _with_objectness, 0.45),
    "yolox": Head(lambda output: _rows_fit(output, 1, 1, 5), _yolox, 0.45),
    "yolov4": Head(_yolov4_classes, _yolov4, 0.45, _V4_ANCHORS),
    "yolov2": Head(_region_classes, _region, 0.45, _V2_ANCHORS),
    "nms-free": Head(_best_rows_classes, _best_rows, None),
}
SAME_AS = {"yolo11": "yolov8", "yolor": "yolov5", "yolov7": "yolov5", "yolov10": "nms-free", "yolo26": "nms-free"}
