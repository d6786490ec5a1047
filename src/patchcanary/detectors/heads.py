"""The output layouts of the detector families, and how to tell them apart."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors import decoding
from patchcanary.detectors.conventions import BYTES, IMAGENET, Convention
from patchcanary.detectors.decoding import Output

_V2_ANCHORS = (0.57273, 0.677385, 1.87446, 2.06253, 3.33843, 5.47434, 7.88282, 3.52778, 9.77052, 9.16828)
_V3_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
_V4_ANCHORS = (12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401)
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (16,))


@dataclass(frozen=True)
class Head:
    """One layout of outputs, with the habits of the family that gives it."""

    names: tuple[str, ...]
    """What `--head` calls it. A family that is exported in several layouts has a head for each."""
    classes: Callable[[Output], int | None]
    """How many classes this layout would mean; 0 if it does not tell, None if it cannot be this layout."""
    decode: Callable[[Output], Predictions]
    nms_iou: float | None = 0.45
    anchors: Sequence[float] = ()
    """COCO's, where the graph leaves them to the reader."""
    convention: Convention = field(default_factory=Convention)
    """The family's usual one."""
    placing: Literal["centre", "corner", "stretch"] = "centre"
    """How a frame is fitted to the input: padded around, padded to the right and below, or not padded."""
    confidence: float = 0.25
    multi_label: bool = False


def _along(output: Output, *, axis: int, per_cell: int, extra: int) -> int | None:
    """The classes, if this axis of the first output lists the cells and the other has `extra` more values."""
    found, (height, width) = output.first, output.shape
    cells = {sum((height // stride) * (width // stride) for stride in strides) for strides in _STRIDES}
    fits = found.ndim == 3 and found.shape[axis] / per_cell in cells and found.shape[3 - axis] > extra
    return found.shape[3 - axis] - extra if fits else None


def _anchor_free(output: Output, *, kind: str) -> int | None:
    """Three layouts share one shape, and differ in their values."""
    classes = _along(output, axis=1, per_cell=1, extra=5)
    if classes is None:
        return None
    found = output.first[0]
    finest = min((output.shape[0] // 8) * (output.shape[1] // 8), len(found))
    # Centres that are decoded in the graph move across the picture with their cells. Offsets from a cell do not.
    with np.errstate(invalid="ignore"):
        decoded = np.corrcoef(found[:finest, 0], decoding.cells_of_all_levels(output.shape)[:finest, 0])[0, 1] > 0.7
    seen = "no objectness" if found[:, 4].min() > 0.99 else "decoded" if decoded else "offsets"
    return classes if seen == kind else None


def _pair(output: Output, *, boxes: tuple[int, ...], logits: bool = False) -> int | None:
    """The classes, if there is one output of boxes that each have this shape, and one of scores or of logits."""
    if len(output.tensors) < 2 or output.first.shape[2:] != boxes or output.tensors[1].ndim != 3:
        return None
    scores = output.tensors[1]
    return scores.shape[2] if scores.shape[1] == output.first.shape[1] and (scores.min() < -1) == logits else None


def _levels(output: Output, *, anchor_axis: int | None = None, count: tuple[int, ...] = (2, 3)) -> int | None:
    """The classes, if each output is a level: with three anchors on this axis of five, or else among its channels."""
    found = output.tensors
    if len(found) not in count or any(it.ndim != (5 if anchor_axis else 4) for it in found):
        return None
    if anchor_axis:
        return found[0].shape[4] - 5 if all(it.shape[anchor_axis] == 3 for it in found) else None
    channels = found[0].shape[1]
    fits = channels % 3 == 0 and channels > 15 and all(it.shape[1] == channels for it in found)
    return channels // 3 - 5 if fits else None


def _region(output: Output) -> int | None:
    anchors, cells = len(output.anchors or _V2_ANCHORS) // 2, (output.shape[0] // 32, output.shape[1] // 32)
    fits = len(output.tensors) == 1 and output.first.shape[2:] == cells and output.first.shape[1] % anchors == 0
    return output.first.shape[1] // anchors - 5 if fits else None


def _best_rows(output: Output) -> int | None:
    found = output.first
    return 0 if found.ndim == 3 and found.shape[2] == 6 and (found[..., 5] % 1 == 0).all() else None


def _labels_boxes_scores(output: Output) -> int | None:
    return 0 if [it.shape[2:] for it in output.tensors] == [(), (4,), ()] else None


_YOLOX = Convention(bgr=True, pixels=BYTES)
_V8_NAMES = ("yolov8", "yolov9", "yolo11")
_YOLOV9_NMS_IOU = 0.45
_v3_levels = partial(decoding.levels, reach=(1, 1, 1))
_v4_levels = partial(decoding.levels, reach=(1.2, 1.1, 1.05))
_v4_tiny_levels = partial(decoding.levels, reach=(1.05, 1.05))
_v7_levels = partial(decoding.levels, reach=(2, 2, 2), squared_sizes=True)

NMS_FREE = Head(("nms-free", "yolov10", "yolo26"), _best_rows, decoding.best_rows, None)
HEADS = (
    Head(_V8_NAMES, partial(_along, axis=2, per_cell=1, extra=4), decoding.columns, 0.7),
    Head(_V8_NAMES, partial(_along, axis=1, per_cell=1, extra=4), decoding.rows, 0.7),
    Head(("yolov5", "yolor", "yolov7"), partial(_along, axis=1, per_cell=3, extra=5), decoding.rows_with_objectness),
    Head(("yolov6",), partial(_anchor_free, kind="no objectness"), decoding.rows_with_objectness),
    Head(("yolox",), partial(_anchor_free, kind="offsets"), decoding.yolox, convention=_YOLOX, placing="corner"),
    Head(
        ("yolox",),
        partial(_anchor_free, kind="decoded"),
        decoding.rows_with_objectness,
        convention=_YOLOX,
        placing="corner",
    ),
    Head(("yolov2",), _region, decoding.region, anchors=_V2_ANCHORS, placing="stretch"),
    Head(("yolov3",), _levels, _v3_levels, anchors=_V3_ANCHORS, placing="stretch"),
    Head(("yolov4",), partial(_levels, count=(3,)), _v4_levels, anchors=_V4_ANCHORS, placing="stretch"),
    Head(("yolov4",), partial(_levels, count=(2,)), _v4_tiny_levels, anchors=_V4_ANCHORS, placing="stretch"),
    Head(("yolov4",), partial(_levels, anchor_axis=3), _v4_levels, anchors=_V4_ANCHORS),
    Head(("yolov4",), partial(_pair, boxes=(1, 4)), decoding.corners_and_scores, placing="stretch"),
    *(
        Head(names, partial(_levels, anchor_axis=axis, count=(3,)), _v7_levels, anchors=anchors)
        for names, anchors in ((("yolov7",), _V4_ANCHORS), (("yolov7-tiny", "yolov5"), _V3_ANCHORS))
        for axis in (None, 1)
    ),
    Head(("yolo-nas",), partial(_pair, boxes=(4,)), decoding.corners_and_scores, 0.7),
    Head(
        ("rf-detr",),
        partial(_pair, boxes=(4,), logits=True),
        decoding.queries,
        None,
        convention=Convention(pixels=IMAGENET),
        placing="stretch",
        confidence=0.5,
        multi_label=True,
    ),
    Head(
        ("d-fine", "rt-detr"),
        _labels_boxes_scores,
        decoding.labels_boxes_scores,
        None,
        placing="stretch",
        confidence=0.4,
    ),
    NMS_FREE,
)
HEAD_NAMES = tuple(dict.fromkeys(name for head in HEADS for name in head.names))


def nms_iou_of(head: Head, output: Output, *, stated: str | None, noted: Collection[str]) -> float | None:
    """The head's overlap, but for YOLOv9 from its authors' own code, which shares YOLOv8's layout.

    That code gives two branches or notes just `stride` and `names` in the metadata. Ultralytics notes a `task`.
    """
    has_two_branches = sum(tensor.shape == output.first.shape for tensor in output.tensors) > 1
    is_yolov9 = stated == "yolov9" if stated else has_two_branches or set(noted) == {"stride", "names"}
    return _YOLOV9_NMS_IOU if head.names == _V8_NAMES and is_yolov9 and "task" not in noted else head.nms_iou


def recognise(name: str, output: Output, *, stated: str | None, classes: int) -> Head:
    """The head that gives this output, for the file `name`, which is thought to have this many classes."""
    shapes = ", ".join(str(it.shape) for it in output.tensors)
    fitting = [head for head in HEADS if head.classes(output) is not None and (not stated or stated in head.names)]
    if not fitting and stated:
        raise PatchcanaryError(f"{name} gives {shapes}, which is not the output of a {stated} head")
    if not fitting:
        raise PatchcanaryError(f"{name} gives {shapes}, which is no known head: wrap it in a Detector")
    # YOLOv8's layout is seldom turned on its side, so that is believed only where the count of classes says so.
    usual = [head for head in fitting if head.decode is not decoding.rows]
    fitting = [head for head in fitting if head.classes(output) in (0, classes)] or usual or fitting
    # Six columns could as well be another model's, or the end of a graph with its own threshold.
    if not stated and (len(fitting) > 1 or fitting == [NMS_FREE]):
        choices = " or ".join(head.names[0] for head in fitting)
        raise PatchcanaryError(f"{name} gives {shapes}, which is ambiguous: pass --head {choices}")
    return fitting[0]
