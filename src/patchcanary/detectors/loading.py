"""Making a `Detector` from a name, a path, a loaded model or a function. Libraries are imported only when needed."""

import logging
import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from patchcanary.core.errors import PatchcanaryError, require_pytorch
from patchcanary.detectors.base import Detector
from patchcanary.detectors.formats import RUNTIME_BY_SUFFIX
from patchcanary.detectors.function import FunctionDetector
from patchcanary.detectors.heads import HEAD_NAMES, NMS_FREE, Convention
from patchcanary.detectors.model_file import FileDetector
from patchcanary.detectors.names import Names, for_classes, read_names
from patchcanary.detectors.runtimes import RUNTIMES, TORCH, has_half, pick_device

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
    """Wrap a model file, a Hugging Face name or folder, `torchvision:NAME`, a loaded model, or a function.

    A file is `.pt`, `.onnx`, `.tflite` or OpenVINO's `.xml`. A loaded model is copied and left as it is. A function
    takes an (H, W, 3) uint8 RGB image, returns x1, y1, x2, y2 boxes in pixels, scores and class ids, and needs `names`.

    `size` is the longer side of the detector's input; a guard keeps it and `confidence` where they are given. CUDA is
    used when present, unless `device` says otherwise. `head`, `names`, `anchors` and `convention` are for an exported
    file that does not state them. `head="nms-free"` also chooses that head of a YOLOv10 or YOLO26 checkpoint.

    >>> load_detector("facebook/detr-resnet-50", confidence=0.8).class_id("person")
    1
    """
    head, anchors = head and head.lower(), anchors or ()
    if size is not None and not (isinstance(size, Integral) and 64 <= size <= 4096):
        raise PatchcanaryError(f"the input size must be a whole number from 64 to 4096, not {size}")
    if confidence is not None and not 0.01 < confidence < 1:
        raise PatchcanaryError(f"the confidence must lie between 0.01 and 1, not {confidence}")
    for option, value, choices in (("runtime", runtime, RUNTIMES), ("head", head, HEAD_NAMES)):
        if value not in (None, *choices):
            raise PatchcanaryError(f"there is no {option} {value!r}: choose from {', '.join(choices)}")
    if len(anchors) % 2 or not all(0 < length < 1e5 for length in anchors):
        raise PatchcanaryError("--anchors takes a positive width and height for each anchor")
    if convention is not None:
        Convention().told(convention)
    labels = () if names is None else read_names(names)
    if callable(model) and "torch" not in _libraries_of(model) and not isinstance(model, Detector):
        model = FunctionDetector(model, labels)
    if isinstance(model, FunctionDetector) and (runtime or half or head or str(device or "cpu") != "cpu"):
        raise PatchcanaryError(f"{model.name} runs its own model: leave out runtime, device, half and head")

    path = _exported_file(model)
    if not path and (head not in (None, *NMS_FREE.names) or anchors or convention):
        raise PatchcanaryError("--head, --anchors and --convention describe an exported file: leave them out")
    own_runtime = model.runtime if isinstance(model, Detector) else TORCH
    runtime = runtime or (RUNTIME_BY_SUFFIX[path.suffix.lower()] if path else own_runtime)
    device = _device_for(model, None if device is None else str(device), runtime)
    if half and not has_half(device, runtime):
        log.warning("There is no half-precision arithmetic for %s on this machine, so it runs in float32", runtime)
        half = False

    detector: Detector
    if path:
        detector = FileDetector(path, device, runtime, half, head, labels, anchors, convention)
    else:
        detector = model if isinstance(model, Detector) else _pytorch_adapter(model, device, labels, bool(head))
        if head and detector.nms_iou is not None:
            raise PatchcanaryError(f"{detector.name} has no NMS-free head: leave out --head")
        if labels and for_classes(labels, len(detector.class_names), detector.name) != detector.class_names:
            raise PatchcanaryError(f"{detector.name} names its own classes: leave out --names")
    if runtime != detector.runtime or (half and not detector.half):
        detector = detector.with_runtime(runtime, half)
    if isinstance(model, str | os.PathLike):
        listed = names if isinstance(names, str | os.PathLike) else labels and ",".join(detector.class_names)
        given = {"detector": model, "head": head, "names": listed, "convention": convention}
        detector.options = given | {"anchors": ",".join(map(str, anchors))}
    return detector.with_settings(size=size, confidence=confidence)


def _exported_file(model: Any) -> Path | None:
    """The ONNX, TFLite or OpenVINO file that `model` names, if any. Raises for a name that cannot be loaded here."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model)
    # Unlike Path's methods, these tests are false for a name that is too long to be a file's.
    if os.path.isdir(path) and len(in_folder := list(path.glob("*.xml"))) == 1:  # noqa: PTH112
        return in_folder[0]
    suffix, is_file = path.suffix.lower(), os.path.isfile(path)  # noqa: PTH113
    is_model_file = suffix in (".pt", *RUNTIME_BY_SUFFIX)
    if is_model_file and not is_file:
        raise PatchcanaryError(f"{path} does not exist: give the path of the weights, which are never downloaded")
    if is_file and not is_model_file:
        raise PatchcanaryError(f"cannot load {path}: give a .pt, .onnx, .tflite or .xml file, or a Hugging Face name")
    if suffix in RUNTIME_BY_SUFFIX:
        return path
    require_pytorch(f"{os.fspath(model)} is not an .onnx, .tflite or .xml file, so it")
    return None


def _device_for(model: Any, asked: str | None, runtime: str) -> str:
    if not isinstance(model, Detector):
        return pick_device(asked, runtime)
    if asked and asked.removesuffix(":0") != model.device.removesuffix(":0"):
        raise PatchcanaryError(f"{model.name} was loaded on {model.device}: load it on {asked} to run it there")
    return model.device if runtime == model.runtime else pick_device(model.device, runtime)


def _libraries_of(model: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(model).__mro__}


def _pytorch_adapter(model: Any, device: str, names: Names, nms_free: bool) -> Detector:
    """The adapter for a PyTorch model, which is given by name or is already loaded."""
    name, libraries = os.fspath(model) if isinstance(model, str | os.PathLike) else "", _libraries_of(model)
    if "ultralytics" in libraries or name.lower().endswith(".pt"):
        from patchcanary.detectors.ultralytics import load_yolo

        return load_yolo(name or model, device, nms_free=nms_free)
    if "torchvision" in libraries or name.startswith("torchvision:"):
        from patchcanary.detectors.torchvision import FasterRcnnDetector

        return FasterRcnnDetector(name.partition(":")[2] if name else model, device, names)
    if "transformers" in libraries or name:
        from patchcanary.detectors.huggingface import HuggingFaceDetector

        return HuggingFaceDetector(name or model, device)
    raise PatchcanaryError(f"cannot guard a {type(model).__name__}: wrap it in a function or a patchcanary.Detector")
