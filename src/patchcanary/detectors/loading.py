"""From a name, a path or a loaded model to a `Detector`."""

import os
from pathlib import Path
from typing import Any

import torch

from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.detectors.huggingface import HuggingFaceDetector
from patchcanary.detectors.ultralytics import UltralyticsDetector

DEFAULT_DETECTOR = "facebook/detr-resnet-50"


def load_detector(
    model: Any = DEFAULT_DETECTOR,
    *,
    device: str | None = None,
    size: int | None = None,
    confidence: float | None = None,
) -> Detector:
    """Wrap a `.pt` file, a Hugging Face name or folder, or a loaded model, which is copied and left as it is.

    `size` is the longer side of the detector's input. CUDA is used when present, unless `device` says otherwise.
    """
    if size is not None and not 64 <= size <= 4096:
        raise PatchcanaryError(f"the input size must be from 64 to 4096, not {size}")
    if confidence is not None and not 0.01 < confidence < 1:
        raise PatchcanaryError(f"the confidence must lie between 0.01 and 1, not {confidence}")
    detector = model if isinstance(model, Detector) else _adapt(model, pick_device(device))
    return detector.with_settings(size=size, confidence=confidence)


def pick_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PatchcanaryError(f"device {name!r} cannot be used ({first_line(error)}): try --device cpu") from error
    return device


def _adapt(model: Any, device: torch.device) -> Detector:
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if path.suffix.lower() == ".pt":
            return UltralyticsDetector.from_file(path, device)
        if path.is_file() or path.suffix.lower() == ".onnx":
            raise PatchcanaryError(f"cannot load {path}: give an Ultralytics .pt file or a Hugging Face name or folder")
        return HuggingFaceDetector.from_name(os.fspath(model), device)
    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "ultralytics" in libraries:
        return UltralyticsDetector.from_model(model, device)
    if "transformers" in libraries:
        return HuggingFaceDetector.from_model(model, device)
    raise PatchcanaryError(f"cannot guard a {type(model).__name__}: wrap it in a patchcanary.Detector")
