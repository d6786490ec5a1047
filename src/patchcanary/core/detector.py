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
from patchcanary.core.pixels import GREY, Pixels, fitted_shape, to_tensor
from patchcanary.core.scenes import WEAK_FLOOR, Scene


class Detector(ABC):
    """A frozen detector. An adapter supplies `predict`; the other methods default to YOLO's rules."""

    stride = 32
    """Inputs are padded to a multiple of this."""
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

    def with_settings(self, *, size: int | None = None, confidence: float | None = None) -> "Detector":
        """The same model at another input size or confidence."""
        other = copy.copy(self)
        other.size, other.confidence = size or self.size, confidence or self.confidence
        return other

    def resize(self, pixels: Pixels) -> Pixels:
        """Scale a frame so that its longer side is `size`."""
        height, width = fitted_shape(pixels.shape[0], pixels.shape[1], self.size)
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)

    def select(self, predictions: Predictions) -> Detections:
        """One image's detections, best first."""
        scores, class_ids = predictions.scores.max(-1)
        found = Detections.of(predictions.boxes, scores, class_ids, self.class_names).where(scores > self.confidence)
        if self.nms_iou is None:
            order = found.scores.argsort(descending=True)
        else:
            order = batched_nms(found.boxes, found.scores, found.class_ids, self.nms_iou)
        return found.where(order[: self.max_detections])

    def __call__(self, images: Tensor) -> Predictions:
        """`predict` for images of any shape on any device. The answer is on the images' device."""
        extra_height, extra_width = -images.shape[-2] % self.stride, -images.shape[-1] % self.stride
        left, top = extra_width // 2, extra_height // 2
        inputs = images.to(self.device)
        if extra_width or extra_height:
            inputs = functional.pad(inputs, (left, extra_width - left, top, extra_height - top), value=GREY)
        predictions = self.predict(inputs.contiguous(memory_format=torch.channels_last))
        if not (predictions.scores.sum() + predictions.boxes.sum()).isfinite():
            raise PatchcanaryError(f"{self.name} gave scores or boxes that are not numbers: check its weights")
        boxes = predictions.boxes.to(images.device)
        return Predictions(boxes - boxes.new_tensor([left, top, left, top]), predictions.scores.to(images.device))

    @torch.no_grad()
    def look(self, pixels: Pixels) -> Scene:
        """One pass over a frame of any size."""
        resized = pixels if max(pixels.shape[:2]) == self.size else self.resize(pixels)
        predictions = self(to_tensor(resized)[None])[0]
        found = self.select(predictions)
        rows, class_ids = (predictions.scores > WEAK_FLOOR).nonzero(as_tuple=True)
        weak = Detections.of(predictions.boxes[rows], predictions.scores[rows, class_ids], class_ids, self.class_names)
        found, weak = (part.with_boxes(geometry.clip(part.boxes, *resized.shape[:2])) for part in (found, weak))
        return Scene(resized, found, weak, (pixels.shape[0], pixels.shape[1]))

    def detect(self, pixels: Pixels) -> Detections:
        """What the detector's own library returns for this frame."""
        scene = self.look(pixels)
        return scene.detections.with_boxes(scene.to_source(scene.detections.boxes))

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
