"""A detector that is a plain function from an image to final boxes, such as an accelerator's or a service's client."""

from collections.abc import Callable
from typing import Any

import numpy as np

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.detectors.decoding import LARGEST_RELATIVE, scores_by_class
from patchcanary.detectors.names import Names, for_classes
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape


class FunctionDetector(Detector):
    """Wraps `detect(image) -> (boxes, scores, class_ids)`.

    Every image that the function gets has a longer side of exactly `size`: small windows are packed on a sheet of that
    length. So the function detects at the image's own scale even if it letterboxes each image to `size` itself.
    """

    final_boxes_only, runtime = True, "function"
    centred = exportable = rows_are_cells = False
    nms_iou = max_detections = None

    def __init__(self, detect: Callable[[Pixels], Any], names: Names) -> None:
        name = f"{getattr(detect, '__name__', type(detect).__name__)}()"
        if not names:
            raise PatchcanaryError(f"{name} does not name its classes: use load_detector(function, names=[...])")
        super().__init__(name, for_classes(names, 0, name))
        self._detect = detect
        self._mark_as_defaults()

    def predict(self, images: Any) -> Predictions:
        raise PatchcanaryError(f"{self.name} has no gradients: train on the checkpoint that it runs")

    def infer(self, images: Pixels) -> Predictions:
        [image] = images
        # The function gets a copy, because it may draw on its image.
        boxes, scores, class_ids = self._checked(self._detect(image.copy()))
        return Predictions(boxes, scores_by_class(scores, class_ids, len(self.class_names)))[None]

    def sheet_shape(self) -> Shape:
        return self.size, self.size

    def padded_shape(self, height: int, width: int) -> Shape:
        return (self.size, min(width, self.size)) if height > width else (min(height, self.size), self.size)

    def _checked(self, returned: Any) -> tuple[Floats, Floats, Floats]:
        """The function's lists, arrays or tensors as (N, 4), (N,) and (N,) arrays, without the rows that score 0."""

        def require(is_right: Any, mistake: str) -> None:
            if not np.all(is_right):
                raise PatchcanaryError(f"{self.name} returned {mistake}")

        wanted = "return boxes (N, 4), scores (N,) and class ids (N,) as numbers, all empty if there is no detection"
        try:
            # `tolist` also reads a tensor that is on a GPU or has gradients.
            parts = [part.tolist() if hasattr(part, "tolist") else part for part in returned]
            boxes, scores, class_ids = (np.array(part, np.float32) for part in parts)
        except (TypeError, ValueError) as error:
            raise PatchcanaryError(f"{self.name} returned an unreadable {type(returned).__name__}: {wanted}") from error
        boxes = boxes if boxes.size else boxes.reshape(0, 4)
        shapes = boxes.shape, scores.shape, class_ids.shape
        require(shapes == ((scores.size, 4), (scores.size,), (scores.size,)), f"the shapes {shapes}: {wanted}")
        require(np.isfinite(np.column_stack([boxes, scores, class_ids])), "NaN or infinity: return finite numbers")
        require((scores >= 0) & (scores <= 1), "a score outside 0..1: return probabilities, and then class ids")
        require(class_ids % 1 == 0, "a fractional class id: return the scores, and then the class ids")
        boxes, scores, class_ids = (part[scores > 0] for part in (boxes, scores, class_ids))
        require(class_ids >= 0, "a negative class id: return indices of `names`")
        require(boxes[:, 2:] >= boxes[:, :2], "a box with a negative side: return corners, as x1, y1, x2, y2")
        require(not len(boxes) or boxes.max() > LARGEST_RELATIVE, "boxes in 0..1: scale them to the image's pixels")
        return boxes, scores, class_ids
