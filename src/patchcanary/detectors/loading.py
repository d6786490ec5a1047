"""From a name, a path or a loaded model to a `Detector`."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.detectors.base import Detector
from patchcanary.detectors.exported import on_runtime
from patchcanary.detectors.huggingface import HuggingFaceDetector
from patchcanary.detectors.names import read_names
from patchcanary.detectors.onnx_file import OnnxDetector
from patchcanary.detectors.runtimes import ONNXRUNTIME, RUNTIMES, TORCH, has_half
from patchcanary.detectors.torchvision import FasterRcnnDetector
from patchcanary.detectors.ultralytics import UltralyticsDetector

DEFAULT_DETECTOR = "facebook/detr-resnet-50"

log = logging.getLogger(__name__)


def load_detector(
    model: Any = DEFAULT_DETECTOR,
    *,
    device: str | None = None,
    runtime: str | None = None,
    half: bool = False,
    size: int | None = None,
    confidence: float | None = None,
    head: str | None = None,
    names: str | Sequence[str] | None = None,
    anchors: Sequence[float] | None = None,
) -> Detector:
    """Wrap a `.pt` or `.onnx` file, a Hugging Face name or folder, `torchvision:NAME`, or a loaded model.

    A loaded model is copied and left as it is. `size` is the longer side of the detector's input. CUDA is used when
    present, unless `device` says otherwise. `head` and `anchors` are for an ONNX file that does not tell them.
    """
    if size is not None and not 64 <= size <= 4096:
        raise PatchcanaryError(f"the input size must be from 64 to 4096, not {size}")
    if confidence is not None and not 0.01 < confidence < 1:
        raise PatchcanaryError(f"the confidence must lie between 0.01 and 1, not {confidence}")
    if runtime not in (None, *RUNTIMES):
        raise PatchcanaryError(f"there is no runtime {runtime!r}: choose from {', '.join(RUNTIMES)}")
    is_onnx = isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx"
    labels = read_names(os.fspath(names)) if isinstance(names, str | os.PathLike) else names or ()
    where = model.device if isinstance(model, Detector) else pick_device(device)
    runtime = runtime or (model.runtime if isinstance(model, Detector) else ONNXRUNTIME if is_onnx else TORCH)
    if half and not has_half(where, runtime):
        log.warning("There is no half-precision arithmetic for %s on this machine, so it runs in float32", runtime)
        half = False
    if is_onnx:
        detector: Detector = OnnxDetector(
            Path(model), where, runtime=runtime, half=half, head=head, names=labels, anchors=anchors or ()
        )
    elif head or anchors:
        raise PatchcanaryError("--head and --anchors describe an ONNX file: leave them out")
    else:
        detector = model if isinstance(model, Detector) else _adapt(model, where, labels)
        if labels and tuple(labels) != detector.class_names:
            raise PatchcanaryError(f"{detector.name} names its own classes: leave out --names")
        detector = on_runtime(detector, runtime, half or detector.half)
    return detector.with_settings(size=size, confidence=confidence)


def pick_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PatchcanaryError(f"device {name!r} cannot be used ({first_line(error)}): try --device cpu") from error
    return device


def _adapt(model: Any, device: torch.device, names: Sequence[str]) -> Detector:
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if path.suffix.lower() == ".pt":
            return UltralyticsDetector.from_file(path, device)
        if os.fspath(model).startswith("torchvision:"):
            return FasterRcnnDetector.from_name(os.fspath(model).partition(":")[2], device)
        if path.is_file():
            raise PatchcanaryError(f"cannot load {path}: give a .pt or .onnx file, or a Hugging Face name or folder")
        return HuggingFaceDetector.from_name(os.fspath(model), device)
    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "ultralytics" in libraries:
        return UltralyticsDetector.from_model(model, device)
    if "transformers" in libraries:
        return HuggingFaceDetector.from_model(model, device)
    if "torchvision" in libraries:
        return FasterRcnnDetector.from_model(model, device, names)
    raise PatchcanaryError(f"cannot guard a {type(model).__name__}: wrap it in a patchcanary.Detector")
