"""From a name, a path or a loaded model to a `Detector`. An adapter and its library are imported only when needed."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from patchcanary.core.errors import PatchcanaryError, require_pytorch
from patchcanary.detectors.base import Detector
from patchcanary.detectors.conventions import Convention
from patchcanary.detectors.heads import HEAD_NAMES, NMS_FREE
from patchcanary.detectors.names import Names, for_classes, read_names
from patchcanary.detectors.runtimes import ONNXRUNTIME, RUNTIMES, TORCH, has_half, pick_device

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
    names: "str | os.PathLike[str] | Names | None" = None,
    anchors: Sequence[float] | None = None,
    convention: str | None = None,
) -> Detector:
    """Wrap a `.pt` or `.onnx` file, a Hugging Face name or folder, `torchvision:NAME`, or a loaded model.

    A loaded model is copied and left as it is. `size` is the longer side of the detector's input; a guard keeps it
    and `confidence` where they are given. CUDA is used when present, unless `device` says otherwise. `head`, `names`,
    `anchors` and `convention` are for an ONNX file that does not tell them. `head="nms-free"` also chooses that head
    of a YOLOv10 or YOLO26 checkpoint.

    >>> load_detector("facebook/detr-resnet-50", confidence=0.8).class_id("person")
    1
    """
    head = head and head.lower()
    _check_options(size, confidence, runtime, head, convention)
    if anchors and (len(anchors) % 2 or not all(0 < length < 1e5 for length in anchors)):
        raise PatchcanaryError("--anchors takes a positive width and height for each anchor")
    labels = read_names(names) if isinstance(names, str | os.PathLike) else names or ()
    is_onnx = _check_source(model) == ".onnx"
    if not is_onnx and (head not in (None, *NMS_FREE.names) or anchors or convention):
        raise PatchcanaryError("--head, --anchors and --convention describe an ONNX file: leave them out")
    runtime = runtime or (model.runtime if isinstance(model, Detector) else ONNXRUNTIME if is_onnx else TORCH)
    device = _device_for(model, None if device is None else str(device), runtime)
    if half and not has_half(device, runtime):
        log.warning("There is no half-precision arithmetic for %s on this machine, so it runs in float32", runtime)
        half = False
    if is_onnx:
        from patchcanary.detectors.onnx_file import OnnxDetector

        told: dict[str, Any] = {"head": head, "names": labels, "anchors": anchors or (), "convention": convention}
        detector: Detector = OnnxDetector(Path(model), device, runtime=runtime, half=half, **told)
    else:
        detector = model if isinstance(model, Detector) else _adapt(model, device, labels, nms_free=bool(head))
        if head and detector.nms_iou is not None:
            raise PatchcanaryError(f"{detector.name} has no NMS-free head: leave out --head")
        if labels and for_classes(labels, len(detector.class_names), detector.name) != detector.class_names:
            raise PatchcanaryError(f"{detector.name} names its own classes: leave out --names")
        if runtime != detector.runtime or (half and not detector.half):
            from patchcanary.detectors.exported import on_runtime

            detector = on_runtime(detector, runtime, half)
    return detector.with_settings(size=size, confidence=confidence)


def _check_options(
    size: int | None, confidence: float | None, runtime: str | None, head: str | None, convention: str | None
) -> None:
    if size is not None and not 64 <= size <= 4096:
        raise PatchcanaryError(f"the input size must be from 64 to 4096, not {size}")
    if confidence is not None and not 0.01 < confidence < 1:
        raise PatchcanaryError(f"the confidence must lie between 0.01 and 1, not {confidence}")
    if runtime not in (None, *RUNTIMES):
        raise PatchcanaryError(f"there is no runtime {runtime!r}: choose from {', '.join(RUNTIMES)}")
    if head not in (None, *HEAD_NAMES):
        raise PatchcanaryError(f"there is no head {head!r}: choose from {', '.join(HEAD_NAMES)}")
    if convention is not None:
        Convention().told(convention)


def _check_source(model: Any) -> str:
    """The suffix of a model that is given by name, once it is known that it can be loaded here."""
    if not isinstance(model, str | os.PathLike):
        return ""
    path = Path(model)
    suffix, is_file = path.suffix.lower(), os.path.isfile(path)  # noqa: PTH113 (Path's raises for a long name)
    if suffix in (".pt", ".onnx") and not is_file:
        raise PatchcanaryError(f"{path} does not exist: give the path of the weights, which are never downloaded")
    if suffix not in (".pt", ".onnx") and is_file:
        raise PatchcanaryError(f"cannot load {path}: give a .pt or .onnx file, or a Hugging Face name or folder")
    if suffix != ".onnx":
        require_pytorch(f"{os.fspath(model)} is not an .onnx file, so it")
    return suffix


def _device_for(model: Any, asked: str | None, runtime: str) -> str:
    if not isinstance(model, Detector):
        return pick_device(asked, runtime)
    if asked and asked.removesuffix(":0") != model.device.removesuffix(":0"):
        raise PatchcanaryError(f"{model.name} was loaded on {model.device}: load it on {asked} to run it there")
    return model.device if runtime == model.runtime else pick_device(model.device, runtime)


def _adapt(model: Any, device: str, names: Names, *, nms_free: bool) -> Detector:
    """The adapter for a PyTorch model, which is given by name or is loaded."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "ultralytics" in libraries or name.lower().endswith(".pt"):
        from patchcanary.detectors.ultralytics import UltralyticsDetector

        if name:
            return UltralyticsDetector.from_file(Path(name), device, nms_free=nms_free)
        return UltralyticsDetector.from_model(model, device, nms_free=nms_free)
    if "torchvision" in libraries or name.startswith("torchvision:"):
        from patchcanary.detectors.torchvision import FasterRcnnDetector

        if name:
            return FasterRcnnDetector.from_name(name.partition(":")[2], device)
        return FasterRcnnDetector.from_model(model, device, names)
    if "transformers" in libraries or name:
        from patchcanary.detectors.huggingface import HuggingFaceDetector

        return HuggingFaceDetector.from_name(name, device) if name else HuggingFaceDetector.from_model(model, device)
    raise PatchcanaryError(f"cannot guard a {type(model).__name__}: wrap it in a patchcanary.Detector")
