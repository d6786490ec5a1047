"""The interface between patchcanary and an object detector."""

import copy
import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from patchcanary.core.detections import WEAK_FLOOR, Detections, Predictions, Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.runtimes import TORCH
from patchcanary.detectors.weight_change import WeightChange
from patchcanary.ops import boxes as geometry
from patchcanary.ops.packing import in_batches, pack
from patchcanary.ops.pixels import GREY, Pixels, Shape, fitted_shape, pad, resize, shape_of

if TYPE_CHECKING:
    from torch import Tensor, device

LISTENER: ContextVar[Callable[["Detector", Pixels, Predictions], None] | None] = ContextVar("listener", default=None)
"""A callback that gets every (B, H, W, 3) batch that any detector runs on, and the predictions. Attacks set it."""


class Detector(ABC):
    """A frozen detector. A subclass supplies `predict`, in PyTorch; the other methods default to YOLO's rules.

    `size` is the longer side of its input in pixels, and `confidence` the score above which a box is a detection.
    """

    final_boxes_only = False
    """Whether the model applies its own threshold and NMS. It then has no gradients, probes or hardened copy."""
    stride = 32
    """Inputs are padded to a multiple of this."""
    fixed_shape: Shape | None = None
    """The only height and width that the model takes. Smaller images are padded, or packed side by side."""
    unscaled_up_to: int | None = None
    """If set, a frame keeps its own scale in place of `size`, unless its longer side is over this."""
    stretches = False
    """Whether a frame is scaled to the input's shape, whatever its own aspect ratio."""
    centred = True
    """Whether padding surrounds the image, or lies to its right and below."""
    pad_value = GREY
    exportable = True
    """Whether tracing `predict` gives a graph that is valid for every image."""
    rows_are_cells = True
    """Whether each row of predictions belongs to a fixed grid cell. Training a hardened copy needs that."""
    runtime = TORCH
    half = False
    nms_iou: float | None = 0.7
    """The IoU above which the weaker of two boxes of one class is dropped. None for a model that needs no NMS."""
    multi_label = False
    """Whether one box may be a detection of several classes."""
    max_detections: int | None = 300
    quantised = False
    """Whether the model computes in 8-bit integers, whose noise swamps the faint scores of a guard's fingerprint."""
    defaults: Mapping[str, float] = {}
    """The size and confidence, where the user did not choose them. A guard file may replace only these."""
    options: Mapping[str, object] = {}
    """The command-line options that load this model again. Empty for a model that was given as a Python object."""

    def __init__(
        self,
        name: str,
        class_names: Sequence[str],
        *,
        size: int = 640,
        confidence: float = 0.25,
        device: "device | str" = "cpu",
    ) -> None:
        self.name, self.class_names = name, tuple(class_names)
        self.size, self.confidence, self.device = size, confidence, str(device)

    @abstractmethod
    def predict(self, images: "Tensor") -> Predictions:
        """Dense predictions for (B, 3, H, W) RGB images in 0..1 on `self.device`, differentiable if possible."""

    def infer(self, images: Pixels) -> Predictions:
        """`predict` for (B, H, W, 3) uint8 images, with its result on the CPU. Other runtimes replace this method."""
        from patchcanary.detectors import pytorch

        return pytorch.infer(self.predict, images, self.device, self.half)

    def infer_above(self, images: Pixels, floor: float) -> Predictions:
        """`infer`, but free to save time by leaving out rows that score under `floor` in every image."""
        return self.infer(images)

    def proposals(self, images: "Tensor") -> Predictions | None:
        """A two-stage model's region proposals, each with one objectness score. None for other models."""
        return None

    def with_settings(self, *, size: int | None = None, confidence: float | None = None) -> "Detector":
        """The same model at another input size or confidence."""
        if self.fixed_shape and size not in (None, self.size):
            raise PatchcanaryError(f"{self.name} takes only a size of {self.size}: export it again at {size}")
        other = copy.copy(self)
        other.size, other.confidence = size or self.size, confidence or self.confidence
        given = {"size": size, "confidence": confidence}
        other.defaults = {name: value for name, value in self.defaults.items() if given[name] is None}
        return other

    def with_defaults(self, *, size: int, confidence: float) -> "Detector":
        """The same model at this size and confidence, except for a value that the user chose or the input fixes."""
        other = copy.copy(self)
        offered = {"size": self.size if self.fixed_shape else size, "confidence": confidence}
        # An attribute that no longer has its default was assigned by the user.
        other.defaults = {name: offered[name] for name, value in self.defaults.items() if getattr(self, name) == value}
        vars(other).update(other.defaults)
        return other

    def with_runtime(self, runtime: str, half: bool) -> "Detector":
        """The same PyTorch model with `infer` on another runtime or in half precision. `predict` stays in PyTorch."""
        if self.runtime != TORCH or self.half:
            raise PatchcanaryError(f"{self.name} was loaded for {self.runtime}: load it again to change that")
        other = copy.copy(self)
        other.runtime, other.half = runtime, half
        if runtime != TORCH:
            from patchcanary.detectors.exporting import exported_infer

            other.infer = exported_infer(self, runtime, half)  # type: ignore[method-assign, assignment]
        return other

    def with_change(self, change: WeightChange) -> "Detector | None":
        """A copy on the same runtime with changed weights, or None if the model lacks a layer of the change."""
        from patchcanary.detectors import pytorch

        if (changed := pytorch.with_change(self, change)) is None:
            return None
        vars(changed).pop("infer", None)
        changed.runtime, changed.half = TORCH, False
        return changed.with_runtime(self.runtime, self.half)

    def _mark_as_defaults(self) -> None:
        self.defaults = {"size": self.size, "confidence": self.confidence}

    def resized_shape(self, height: int, width: int) -> Shape:
        """The shape that a frame is scaled to: its longer side becomes `size`, or less to fit a fixed shape."""
        if self.unscaled_up_to:
            return fitted_shape(height, width, min(max(height, width), self.unscaled_up_to))
        return self._shape_for_input(height, width)

    def _shape_for_input(self, height: int, width: int) -> Shape:
        if self.stretches:
            return self.padded_shape(self.size, self.size)
        tallest, widest = self.fixed_shape or (self.size, self.size)
        gain = min(tallest / height, widest / width)
        return max(round(height * gain), 1), max(round(width * gain), 1)

    def resize(self, pixels: Pixels) -> Pixels:
        """Scale a frame to its `resized_shape`, as the detector's own library does."""
        return cv2.resize(pixels, self.resized_shape(*pixels.shape[:2])[::-1], interpolation=cv2.INTER_LINEAR)

    def padded_shape(self, height: int, width: int) -> Shape:
        """The shape of the model's input for an image of this shape."""
        return self.fixed_shape or (height + -height % self.stride, width + -width % self.stride)

    def padding(self, height: int, width: int) -> tuple[int, int]:
        """The pixels of padding to the left of the image and above it."""
        full_height, full_width = self.padded_shape(height, width)
        return ((full_width - width) // 2, (full_height - height) // 2) if self.centred else (0, 0)

    def sheet_shape(self) -> Shape | None:
        """The largest sheet that small windows are packed on. None for a model that takes each at its own size."""
        return self.fixed_shape

    def select(self, predictions: Predictions) -> Detections:
        """One image's detections after threshold and NMS, best first. `predictions` are `infer`'s kind of arrays."""
        predictions = predictions.to_numpy()
        rows, class_ids = _scores_above(predictions.scores, self.confidence)
        if not self.multi_label:
            is_best = class_ids == predictions.scores[rows].argmax(-1)
            rows, class_ids = rows[is_best], class_ids[is_best]
        scores = predictions.scores[rows, class_ids]
        found = Detections.of(predictions.boxes[rows], scores, class_ids, self.class_names)
        if self.nms_iou is None or len(found) < 2:
            order = np.argsort(-scores, kind="stable")
        else:
            rectangles = np.concatenate([found.boxes[:, :2], geometry.sizes(found.boxes)], axis=1, dtype=float)
            order = cv2.dnn.NMSBoxesBatched(rectangles, scores, class_ids.astype(np.int32), 0, self.nms_iou)
        return found.where(order[: self.max_detections])

    def look(self, pixels: Pixels) -> Scene:
        """Run the model once on an (H, W, 3) uint8 frame of any size."""
        return self.look_at_all([pixels])[0]

    def look_at_all(self, frames: Sequence[Pixels]) -> list[Scene]:
        """`look` for several frames. Only frames of one shape share a batch, so a batch never changes the padding."""
        resized = [
            frame if shape_of(frame) == self.resized_shape(*shape_of(frame)) else self.resize(frame) for frame in frames
        ]
        predictions = self._infer_each(resized, floor=WEAK_FLOOR)
        return [self._scene(*parts) for parts in zip(frames, resized, predictions, strict=True)]

    def detect(self, pixels: Pixels) -> Detections:
        """The detections that the detector's own library gives for this frame, in the frame's pixels."""
        return self.look(pixels).reported

    def on_windows(self, windows: Sequence[Pixels]) -> list[Predictions]:
        """NumPy predictions for images that are not rescaled. They run in batches, or side by side on sheets."""
        if not (sheet_shape := self.sheet_shape()):
            return [found.to_numpy() for found in self._infer_each(windows)]
        by_window = {}
        for tiles in pack([shape_of(window) for window in windows], sheet_shape):
            if len(tiles) == 1:
                [index] = tiles
                by_window[index] = self._infer_padded(windows[index][None])[0].to_numpy()
                continue
            _, _, used_width, used_height = map(max, *tiles.values())
            sheet = np.full((*self.padded_shape(used_height, used_width), 3), GREY, np.uint8)
            for index, (left, top, right, bottom) in tiles.items():
                sheet[top:bottom, left:right] = windows[index]
            found = self._infer_padded(sheet[None])[0].to_numpy()
            by_window |= {index: found.on_tile(tile) for index, tile in tiles.items()}
        return [by_window[index] for index in range(len(windows))]

    def _infer_each(self, images: Sequence[Pixels], floor: float = 0) -> list[Predictions]:
        # Final boxes cannot share a batch, because their number differs from image to image.
        if self.final_boxes_only:
            return [self._infer_padded(image[None])[0] for image in images]
        return in_batches(partial(self._infer_padded, floor=floor), images)

    def _infer_padded(self, images: Pixels, floor: float = 0) -> Predictions:
        """Pad a batch to the model's input, or shrink one that is too large. Boxes come in the batch's own pixels."""
        height, width = images.shape[1:3]
        full = self.padded_shape(height, width)
        if height > full[0] or width > full[1]:
            # A model that stretches frames must not enlarge the side that fits.
            shape = tuple(map(min, self._shape_for_input(height, width), (height, width)))
            small = self._infer_padded(np.stack([resize(image, *shape) for image in images]))
            gains = np.array([width / shape[1], height / shape[0]] * 2, np.float32)
            return Predictions(np.asarray(small.boxes) * gains, np.asarray(small.scores))
        left, top = self.padding(height, width)
        padded = images
        if (height, width) != full:
            padded = np.stack([pad(image, full, left, top, self.pad_value) for image in images])
        predictions = self.infer_above(padded, floor) if floor else self.infer(padded)
        # One NaN or infinity makes the maximum non-finite, and a maximum is quicker to find than a sum.
        if not all(np.isfinite(np.asarray(part).max(initial=0)) for part in (predictions.boxes, predictions.scores)):
            raise PatchcanaryError(f"{self.name} gave scores or boxes that are not numbers: check its weights")
        if left or top:
            predictions = Predictions(geometry.moved(predictions.boxes, -left, -top), predictions.scores)
        if listener := LISTENER.get():
            listener(self, images, predictions)
        return predictions

    def _scene(self, frame: Pixels, resized: Pixels, predictions: Predictions) -> Scene:
        predictions = predictions.above(WEAK_FLOOR)
        found = self.select(predictions)
        predictions = predictions.to_numpy()
        rows, class_ids = _scores_above(predictions.scores, WEAK_FLOOR)
        weak = Detections.of(predictions.boxes[rows], predictions.scores[rows, class_ids], class_ids, self.class_names)
        found, weak = (part.with_boxes(geometry.clip(part.boxes, *shape_of(resized))) for part in (found, weak))
        return Scene(resized, found, weak, frame)

    def class_id(self, name: str) -> int:
        """The id of the first class with this name."""
        return self.class_ids([name])[0]

    def class_ids(self, names: Iterable[str]) -> list[int]:
        """The ids of all classes with one of these names, in upper or lower case. Several ids may share a name."""
        found = []
        for name in names:
            ids = [index for index, known in enumerate(self.class_names) if known.casefold() == name.casefold()]
            if not ids:
                similar = ", ".join(difflib.get_close_matches(name, self.class_names, n=5, cutoff=0))
                raise PatchcanaryError(f"{self.name} has no class {name!r}: name one of its own, such as {similar}")
            found += sorted(ids, key=lambda index: self.class_names[index] != name)
        return list(dict.fromkeys(found))

    def protected_ids(self, names: Sequence[str] = ()) -> list[int]:
        """The ids of the classes to guard: those named, or else `person`."""
        if not names and "person" not in map(str.casefold, self.class_names):
            examples = ", ".join(self.class_names[:5])
            raise PatchcanaryError(f"{self.name} has no class 'person': pass --protect with one such as {examples}")
        return self.class_ids(names or ["person"])


def _scores_above(scores: geometry.Floats, floor: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows and columns of the (N, classes) scores above `floor`. Several times quicker than `np.nonzero`."""
    return np.divmod(np.flatnonzero(scores > floor), scores.shape[1])
