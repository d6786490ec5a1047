"""The interface between patchcanary and an object detector."""

import copy
import difflib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import cv2
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import batched_nms

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Detections, Predictions
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.packing import in_batches, predict_packed
from patchcanary.core.pixels import GREY, Pixels, to_tensor
from patchcanary.core.scenes import WEAK_FLOOR, Scene


class Detector(ABC):
    """A frozen detector. An adapter supplies `predict`; the other methods default to YOLO's rules."""

    stride = 32
    """Inputs are padded to a multiple of this."""
    fixed_shape: tuple[int, int] | None = None
    """The only height and width that `predict` takes. Smaller images are padded, or packed side by side."""
    centred = True
    """Whether padding surrounds the image, or lies to its right and below."""
    pad_value = GREY
    exportable = True
    """Whether tracing `predict` gives a graph that holds for every image."""
    runtime = "torch"
    half = False
    nms_iou: float | None = 0.7
    max_detections = 300

    def __init__(
        self,
        name: str,
        class_names: Sequence[str],
        *,
        size: int = 640,
        confidence: float = 0.25,
        device: torch.device | str = "cpu",
    ) -> None:
        self.name = name
        self.class_names = tuple(class_names)
        self.size = size
        self.confidence = confidence
        self.device = torch.device(device)

    @abstractmethod
    def predict(self, images: Tensor) -> Predictions:
        """Dense predictions for (B, 3, H, W) RGB images in 0..1 on `self.device`, differentiable if possible."""

    def proposals(self, images: Tensor) -> Predictions | None:
        """A two-stage model's class-free boxes, each with one score."""
        return None

    def with_settings(self, *, size: int | None = None, confidence: float | None = None) -> "Detector":
        """The same model at another input size or confidence."""
        if self.fixed_shape and size not in (None, self.size):
            raise PatchcanaryError(f"{self.name} takes only a size of {self.size}: export it again at {size}")
        other = copy.copy(self)
        other.size, other.confidence = size or self.size, confidence or self.confidence
        return other

    def resized_shape(self, height: int, width: int) -> tuple[int, int]:
        """A frame's longer side becomes `size`, or less if that would not fit a fixed shape."""
        tallest, widest = self.fixed_shape or (self.size, self.size)
        gain = min(tallest / height, widest / width)
        return max(round(height * gain), 1), max(round(width * gain), 1)

    def resize(self, pixels: Pixels) -> Pixels:
        """Scale a frame to its `resized_shape`, as the detector's own library does."""
        return cv2.resize(pixels, self.resized_shape(*pixels.shape[:2])[::-1], interpolation=cv2.INTER_LINEAR)

    def padded_shape(self, height: int, width: int) -> tuple[int, int]:
        return self.fixed_shape or (height + -height % self.stride, width + -width % self.stride)

    def padding(self, height: int, width: int) -> tuple[int, int]:
        """To the left of the image and above it."""
        full_height, full_width = self.padded_shape(height, width)
        return ((full_width - width) // 2, (full_height - height) // 2) if self.centred else (0, 0)

    def select(self, predictions: Predictions) -> Detections:
        """One image's detections, best first."""
        predictions = predictions.above(self.confidence)
        scores, class_ids = predictions.scores.max(-1)
        found = Detections.of(predictions.boxes, scores, class_ids, self.class_names)
        if self.nms_iou is None or len(found) < 2:
            order = found.scores.argsort(descending=True)
        else:
            order = batched_nms(found.boxes, found.scores, found.class_ids, self.nms_iou)
        return found.where(order[: self.max_detections])

    def __call__(self, images: Tensor) -> Predictions:
        """`predict` for images of any shape on any device. The answer is on the images' device."""
        if self.fixed_shape and len(images) > 1:
            return Predictions.stack(self.on_windows(list(images)))
        return self._padded(images)

    def on_windows(self, windows: Sequence[Tensor]) -> list[Predictions]:
        """For (3, H, W) images of mixed sizes: one batch for each size, or as few fixed inputs as hold them."""
        if self.fixed_shape:
            return predict_packed(self._padded, windows, self.fixed_shape)
        return in_batches(self._padded, windows)

    def _padded(self, images: Tensor) -> Predictions:
        height, width = images.shape[-2:]
        full_height, full_width = self.padded_shape(height, width)
        if height > full_height or width > full_width:
            shape = self.resized_shape(height, width)
            small = self._padded(functional.interpolate(images, shape, mode="bilinear", antialias=True))
            return Predictions(small.boxes * (height / shape[0]), small.scores)
        inputs, (left, top) = images.to(self.device), self.padding(height, width)
        if (height, width) != (full_height, full_width):
            margins = left, full_width - width - left, top, full_height - height - top
            inputs = functional.pad(inputs, margins, value=self.pad_value)
        predictions = self.predict(inputs.contiguous(memory_format=torch.channels_last))
        boxes, scores = predictions.boxes.float().to(images.device), predictions.scores.float().to(images.device)
        if not (scores.sum() + boxes.sum()).isfinite():
            raise PatchcanaryError(f"{self.name} gave scores or boxes that are not numbers: check its weights")
        return Predictions(boxes - boxes.new_tensor([left, top, left, top]) if left or top else boxes, scores)

    def look(self, pixels: Pixels) -> Scene:
        """One pass over a frame of any size."""
        return self.look_at_all([pixels])[0]

    @torch.no_grad()
    def look_at_all(self, frames: Sequence[Pixels]) -> list[Scene]:
        """Frames share a batch only with those of their own shape, so that the batch never changes their padding."""
        resized = [it if it.shape[:2] == self.resized_shape(*it.shape[:2]) else self.resize(it) for it in frames]
        answers = in_batches(self._padded, [to_tensor(pixels) for pixels in resized])
        return [self._scene(*each) for each in zip(frames, resized, answers, strict=True)]

    def _scene(self, frame: Pixels, resized: Pixels, predictions: Predictions) -> Scene:
        predictions = predictions.above(WEAK_FLOOR)
        rows, class_ids = (predictions.scores > WEAK_FLOOR).nonzero(as_tuple=True)
        weak = Detections.of(predictions.boxes[rows], predictions.scores[rows, class_ids], class_ids, self.class_names)
        found, weak = (
            part.with_boxes(geometry.clip(part.boxes, *resized.shape[:2])) for part in (self.select(predictions), weak)
        )
        return Scene(resized, found, weak, (frame.shape[0], frame.shape[1]))

    def detect(self, pixels: Pixels) -> Detections:
        """What the detector's own library returns for this frame."""
        scene = self.look(pixels)
        return scene.in_source(scene.detections)

    def class_ids(self, names: Iterable[str]) -> list[int]:
        """Match classes by name, whatever their case."""
        known = [name.casefold() for name in self.class_names]
        found = []
        for name in names:
            if name.casefold() not in known:
                close = difflib.get_close_matches(name, self.class_names, n=5, cutoff=0)
                raise PatchcanaryError(
                    f"{self.name} has no class {name!r}: name one of its own, such as {', '.join(close)}"
                )
            exact = name in self.class_names
            found.append(self.class_names.index(name) if exact else known.index(name.casefold()))
        return found

    def protected_ids(self, names: Sequence[str] = ()) -> list[int]:
        """The classes named, or `person`."""
        if not names and "person" not in map(str.casefold, self.class_names):
            examples = ", ".join(self.class_names[:5])
            raise PatchcanaryError(f"{self.name} has no class 'person': pass --protect with one such as {examples}")
        return list(dict.fromkeys(self.class_ids(names or ["person"])))
