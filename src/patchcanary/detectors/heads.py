"""The input conventions and output layouts of the detector families, and how to tell them apart."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors import decoding
from patchcanary.detectors.decoding import Output
from patchcanary.detectors.formats import Network
from patchcanary.ops.boxes import Array, array_namespace

UNIT, BYTES, IMAGENET, SIGNED = "0..1", "0..255", "imagenet", "-1..1"
RANGES = {
    UNIT: ((0, 0, 0), (255, 255, 255)),
    BYTES: ((0, 0, 0), (1, 1, 1)),
    IMAGENET: ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    SIGNED: ((127.5, 127.5, 127.5), (127.5, 127.5, 127.5)),
}
"""For each range, the offsets that are subtracted from RGB values in 0..255, and the divisors that follow."""

_WORDS: dict[str, tuple[str, Any]] = {
    "rgb": ("bgr", False),
    "bgr": ("bgr", True),
    **{name: ("pixels", name) for name in RANGES},
    "pixel-boxes": ("relative_boxes", False),
    "relative-boxes": ("relative_boxes", True),
}
_V2_ANCHORS = (0.57273, 0.677385, 1.87446, 2.06253, 3.33843, 5.47434, 7.88282, 3.52778, 9.77052, 9.16828)
_V3_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
_V4_ANCHORS = (12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401)
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (16,))


@dataclass(frozen=True)
class Convention:
    """The pixels that a model takes, and whether its boxes are relative (in 0..1) or in pixels.

    >>> str(Convention().told("bgr, 0..255"))
    'bgr,0..255,pixel-boxes'
    """

    bgr: bool = False
    pixels: str = UNIT
    relative_boxes: bool = False

    def __str__(self) -> str:
        return ",".join(word for word, (field, value) in _WORDS.items() if getattr(self, field) == value)

    def told(self, text: str) -> "Convention":
        """This convention, with the changes that the words of `--convention` state."""
        stated: dict[str, Any] = {}
        for word in text.lower().replace(",", " ").split() or [""]:
            if word not in _WORDS:
                raise PatchcanaryError(f"--convention takes words from {', '.join(_WORDS)}, not {word!r}")
            field, value = _WORDS[word]
            if stated.setdefault(field, value) != value:
                raise PatchcanaryError(f"--convention {text} contradicts itself: leave out {word} or its opposite")
        return replace(self, **stated)

    def prepare(self, planes: Array) -> Array:
        """The model's input, from (B, 3, H, W) RGB values in 0..255, as a NumPy array or a tensor."""
        xp = array_namespace(planes)
        offset, divisor = xp.asarray(RANGES[self.pixels], dtype=xp.float32, device=planes.device)
        if self.pixels in (IMAGENET, SIGNED):
            planes = planes - offset[:, None, None]
        if self.pixels != BYTES:
            planes = planes * (1 / divisor[:, None, None])
        return xp.flip(planes, axis=1) if self.bgr else planes


@dataclass(frozen=True)
class Head:
    """One layout of outputs, with the pre- and post-processing that its family uses."""

    names: tuple[str, ...]
    """The values of `--head` that choose this layout. A family with several layouts has a head for each."""
    classes: Callable[[Output], int | None]
    """Gives an output's class count: 0 if the layout does not show it, and None if the output has another layout."""
    decode: Callable[[Output], Predictions]
    nms_iou: float | None = 0.45
    anchors: Sequence[float] = ()
    """The anchors of the family's COCO model, for a layout that needs anchors to be decoded."""
    convention: Convention = field(default_factory=Convention)
    placing: Literal["centre", "corner", "stretch"] = "centre"
    """How a frame is fitted to the input: padded around, padded to the right and below, or not padded."""
    confidence: float = 0.25
    multi_label: bool = False
    final: bool = False
    """Whether the boxes have been through the model's own threshold and NMS."""
    skips_background: bool = False
    """Whether class 0 is the second row of a label map that starts with the background."""


def _along(output: Output, *, axis: int, per_cell: int, extra: int) -> int | None:
    """The class count, if `axis` of the first output lists the grid cells and the other has `extra` more values."""
    found, (height, width) = output.first, output.shape
    cells = {sum((height // stride) * (width // stride) for stride in strides) for strides in _STRIDES}
    fits = found.ndim == 3 and found.shape[axis] / per_cell in cells and found.shape[3 - axis] > extra
    return found.shape[3 - axis] - extra if fits else None


def _anchor_free(output: Output, *, kind: str) -> int | None:
    """The class count, if the output is of this `kind`. Three layouts have one shape, and differ in their values."""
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
    """The class count, if one output has boxes of the shape `boxes` and the next has scores or `logits`."""
    if len(output.tensors) < 2 or output.first.shape[2:] != boxes or output.tensors[1].ndim != 3:
        return None
    scores = output.tensors[1]
    return scores.shape[2] if scores.shape[1] == output.first.shape[1] and (scores.min() < -1) == logits else None


def _levels(output: Output, *, anchor_axis: int | None = None, count: tuple[int, ...] = (2, 3)) -> int | None:
    """The class count, if each output is a level with three anchors on `anchor_axis`, or else among its channels."""
    found = output.tensors
    if len(found) not in count or any(level.ndim != (5 if anchor_axis else 4) for level in found):
        return None
    if anchor_axis:
        return found[0].shape[4] - 5 if all(level.shape[anchor_axis] == 3 for level in found) else None
    channels = found[0].shape[1]
    fits = channels % 3 == 0 and channels > 15 and all(level.shape[1] == channels for level in found)
    return channels // 3 - 5 if fits else None


def _region(output: Output) -> int | None:
    anchors, cells = len(output.anchors or _V2_ANCHORS) // 2, (output.shape[0] // 32, output.shape[1] // 32)
    fits = len(output.tensors) == 1 and output.first.shape[2:] == cells and output.first.shape[1] % anchors == 0
    return output.first.shape[1] // anchors - 5 if fits else None


def _best_rows(output: Output, *, axes: int = 3, columns: int = 6, class_id: int = 5) -> int | None:
    """0 (an unknown class count) if the first output has this shape, and whole numbers in the column `class_id`."""
    found = output.first
    return 0 if (found.ndim, found.shape[-1]) == (axes, columns) and (found[..., class_id] % 1 == 0).all() else None


def _three_lists(output: Output) -> int | None:
    return 0 if [tensor.shape[2:] for tensor in output.tensors] == [(), (4,), ()] else None


def _final_rows(name: str, *, axes: int, box: int, score: int, class_id: int, **traits: Any) -> Head:
    """The head of a model that lists its final boxes in seven columns, with the image's index first."""
    classes = partial(_best_rows, axes=axes, columns=7, class_id=class_id)
    decode = partial(decoding.best_rows, box=box, score=score, class_id=class_id)
    return Head((name,), classes, decode, None, final=True, **traits)


def _final_tensors(name: str, order: tuple[str, ...], *, y_first: bool, **traits: Any) -> Head:
    """The head of a model that gives its final boxes, scores, class ids and their count as four outputs."""
    axes = {"boxes": 3, "scores": 2, "class_ids": 2, "count": 1 if y_first else 2}

    def classes(output: Output) -> int | None:
        return 0 if [tensor.ndim for tensor in output.tensors] == [axes[name] for name in order] else None

    decode = partial(decoding.counted_boxes, order=order, y_first=y_first)
    return Head((name,), classes, decode, None, final=True, **traits)


_BGR_BYTES = Convention(bgr=True, pixels=BYTES)
_YOLOX: dict[str, Any] = {"convention": _BGR_BYTES, "placing": "corner"}
_SSD: dict[str, Any] = {"placing": "stretch", "confidence": 0.5}
_TFLITE_SSD: dict[str, Any] = _SSD | {"convention": Convention(pixels=SIGNED), "skips_background": True}
_RF_DETR: dict[str, Any] = {"convention": Convention(pixels=IMAGENET), "confidence": 0.5, "multi_label": True}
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
    Head(("yolox",), partial(_anchor_free, kind="offsets"), decoding.yolox, **_YOLOX),
    Head(("yolox",), partial(_anchor_free, kind="decoded"), decoding.rows_with_objectness, **_YOLOX),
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
    Head(("rf-detr",), partial(_pair, boxes=(4,), logits=True), decoding.queries, None, placing="stretch", **_RF_DETR),
    Head(("d-fine", "rt-detr"), _three_lists, decoding.labels_boxes_scores, None, placing="stretch", confidence=0.4),
    NMS_FREE,
    Head(("nms",), _best_rows, decoding.best_rows, None, final=True),
    _final_rows("yolo-nas", axes=2, box=1, score=5, class_id=6, convention=_BGR_BYTES),
    _final_rows("yolov7", axes=2, box=1, score=6, class_id=5),
    _final_rows("ssd", axes=4, box=3, score=2, class_id=1, convention=_BGR_BYTES, **_SSD),
    _final_tensors("yolo-nas", ("count", "boxes", "scores", "class_ids"), y_first=False),
    # TensorFlow 1 and 2 order the outputs differently.
    _final_tensors("ssd", ("boxes", "class_ids", "scores", "count"), y_first=True, **_TFLITE_SSD),
    _final_tensors("ssd", ("scores", "boxes", "count", "class_ids"), y_first=True, **_TFLITE_SSD),
)
HEAD_NAMES = tuple(dict.fromkeys(name for head in HEADS for name in head.names))


def nms_iou_of(head: Head, output: Output, *, stated: str | None, metadata: Collection[str]) -> float | None:
    """The IoU for NMS. YOLOv9 shares YOLOv8's layout, but its authors' own code uses a lower IoU.

    Their exports have two branches, or only `stride` and `names` as metadata. Ultralytics' exports have a `task`.
    """
    has_two_branches = sum(tensor.shape == output.first.shape for tensor in output.tensors) > 1
    is_yolov9 = stated == "yolov9" if stated else has_two_branches or set(metadata) == {"stride", "names"}
    return _YOLOV9_NMS_IOU if head.names == _V8_NAMES and is_yolov9 and "task" not in metadata else head.nms_iou


def recognise(name: str, output: Output, network: Network, *, stated: str | None, classes: int) -> Head:
    """The head that gives this output. `stated` is the user's `--head`, and `classes` the expected class count."""
    shapes = ", ".join(str(tensor.shape) for tensor in output.tensors)
    fitting = [head for head in HEADS if (head.final or not network.has_nms) and head.classes(output) is not None]
    if not stated and NMS_FREE in fitting and network.metadata.get("end2end") is True:
        return NMS_FREE
    fitting = [head for head in fitting if not stated or stated in head.names]
    if not fitting and stated:
        raise PatchcanaryError(f"{name} gives {shapes}, which is not the output of a {stated} head")
    if not fitting:
        raise PatchcanaryError(f"{name} gives {shapes}, which is no known head: wrap it in a function or a Detector")
    # YOLOv8's layout is seldom transposed, so that head is chosen only if the class count agrees with it.
    usual = [head for head in fitting if head.decode is not decoding.rows]
    fitting = [head for head in fitting if head.classes(output) in (0, classes)] or usual or fitting
    if not stated and len(fitting) > 1:
        choices = " or ".join(head.names[0] for head in fitting)
        raise PatchcanaryError(f"{name} gives {shapes}, which is ambiguous: pass --head {choices}")
    return fitting[0]
