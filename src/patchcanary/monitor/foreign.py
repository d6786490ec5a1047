"""The detections that a caller already has, from Ultralytics, supervision or patchcanary itself."""

from dataclasses import replace
from typing import Any

import numpy as np

from patchcanary.core.detections import Detections
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.ops.pixels import Shape


def as_detections(given: Any, detector: Detector, shape: Shape) -> Detections:
    """A caller's detections of one frame of `shape`, with their track ids if they have any."""
    if isinstance(given, list) and len(given) == 1:
        [given] = given
    if isinstance(given, Detections):
        found, labels = given, [detection.label for detection in given]
    elif hasattr(given, "xyxy"):
        found, labels = _from_supervision(given)
    elif hasattr(given, "orig_shape"):
        found, labels = _from_ultralytics(given, shape)
    else:
        raise PatchcanaryError(
            "detections must be one frame's Ultralytics result, supervision.Detections or patchcanary.Detections, "
            f"not {type(given).__name__}"
        )
    if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
        raise PatchcanaryError("the detections have boxes or scores that are not numbers")
    _require_same_classes(found.class_ids.tolist(), labels, detector)
    return replace(found, class_names=detector.class_names)


def _from_supervision(given: Any) -> tuple[Detections, list[str]]:
    if given.class_id is None and len(given):
        raise PatchcanaryError("the detections have no class_id, so the guard cannot tell which are protected")
    scores = np.ones(len(given)) if given.confidence is None else given.confidence
    found = Detections.of(given.xyxy, scores, given.class_id if len(given) else [], ())
    return replace(found, track_ids=given.tracker_id), list(given.data.get("class_name", ()))


def _from_ultralytics(result: Any, shape: Shape) -> tuple[Detections, list[str]]:
    if result.boxes is None:
        raise PatchcanaryError("the Ultralytics result has no upright boxes: use a detection model")
    if tuple(result.orig_shape) != shape:
        raise PatchcanaryError(f"the result is of a {result.orig_shape} picture, and the frame is {shape}")
    boxes = result.boxes.cpu().numpy()
    found = replace(Detections.of(boxes.xyxy, boxes.conf, boxes.cls, ()), track_ids=boxes.id)
    return found, [result.names[class_id] for class_id in found.class_ids.tolist()]


def _require_same_classes(class_ids: list[int], labels: list[str], detector: Detector) -> None:
    """With another model's class ids, the guard would take the wrong objects for the protected ones."""
    advice = "load the guard with the model that made the detections"
    for class_id in class_ids:
        if not 0 <= class_id < len(detector.class_names):
            raise PatchcanaryError(f"{detector.name} has no class {class_id}: {advice}")
    for class_id, label in zip(class_ids, labels, strict=False):
        if (own := detector.class_names[class_id]).casefold() != label.casefold():
            raise PatchcanaryError(f"class {class_id} is {own!r} for {detector.name}, and not {str(label)!r}: {advice}")
