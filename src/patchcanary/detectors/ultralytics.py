"""Ultralytics YOLO checkpoints."""

import copy
import os
import shutil
import tempfile
from collections.abc import Callable
from operator import methodcaller
from pathlib import Path
from typing import Any

import cv2
import torch
from torch import Tensor

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, blaming, import_extra
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels

# Ultralytics reads these as it is imported: no analytics, no run-time installs, no chatter on standard output.
_QUIET = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


class UltralyticsDetector(Detector):
    """A YOLO detection model, at the size that it was trained at. `nms_free` chooses between YOLO26's two heads."""

    def __init__(self, name: str, network: Any, settings: dict[str, Any], device: str, *, nms_free: bool) -> None:
        if type(getattr(network, "model", [None])[-1]).__name__ not in ("Detect", "v10Detect"):
            raise PatchcanaryError(f"{name} is not a YOLO detection model: give one that is")
        names = [network.names[index] for index in range(len(network.names))]
        size = settings.get("imgsz") or 640
        super().__init__(name, names, size=size if isinstance(size, int) else max(size), device=device)
        # A model that has only one of the heads keeps it, whichever is asked for.
        network.end2end = nms_free
        if network.end2end:
            self.nms_iou, self.multi_label = None, True
        self.stride = max(int(network.stride.max()), 32)
        network = network.float().eval().fuse(verbose=False).requires_grad_(False)
        self.network = network.to(device, memory_format=torch.channels_last)
        # A cached anchor grid would be frozen into an export, or come from inference mode and block gradients.
        self.network.model[-1].dynamic = True
        # The NMS-free head would keep only its best rows. Its boxes are corners already.
        self.network.model[-1].postprocess = methodcaller("transpose", 1, 2)
        self._mark_as_defaults()

    def predict(self, images: Tensor) -> Predictions:
        rows = self.network(images)[0].transpose(1, 2)
        boxes = rows[..., :4] if self.nms_iou is None else geometry.around(rows[..., :2], rows[..., 2:4])
        return Predictions(boxes, rows[..., 4:])


def load_yolo(model: Any, device: str, *, nms_free: bool) -> Detector:
    """The adapter for a checkpoint's path, or for a copy of a loaded model with the settings of its `overrides`."""
    if isinstance(model, str):
        return UltralyticsDetector(Path(model).name, *_read_checkpoint(Path(model)), device, nms_free=nms_free)
    network = copy.deepcopy(model.model if hasattr(model, "predictor") else model)
    name, overrides = Path(getattr(network, "pt_path", None) or "YOLO").name, getattr(model, "overrides", {})
    detector = UltralyticsDetector(name, network, overrides, device, nms_free=nms_free or _runs_nms_free(model))
    detector.nms_iou = detector.nms_iou and overrides.get("iou", detector.nms_iou)
    detector.max_detections = overrides.get("max_det", detector.max_detections)
    # Loading a checkpoint copies its training size into the overrides, so only another size is the user's choice.
    trained = (getattr(model, "ckpt", None) or {}).get("train_args") or {}
    resized = overrides.get("imgsz") not in (None, trained.get("imgsz", 640))
    return detector.with_settings(size=detector.size if resized else None, confidence=overrides.get("conf"))


def _runs_nms_free(model: Any) -> bool:
    """Whether the model's next call would use the NMS-free head. A predictor keeps the `nms` that it last had."""
    if not hasattr(model, "predictor"):
        return bool(getattr(model, "end2end", False))
    if model.overrides.get("end2end") is not None:  # The deprecated spelling of `nms=False`.
        return bool(model.overrides["end2end"])
    return model.overrides.get("nms", model.predictor.args.nms if model.predictor else None) is False


def _read_checkpoint(path: Path) -> tuple[Any, dict[str, Any]]:
    """The network and its training settings, read without running any code from the file."""
    for variable, value in _QUIET.items():
        os.environ.setdefault(variable, value)
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    tasks = import_extra("ultralytics.nn.tasks", "ultralytics")
    # Ultralytics gets a copy, because it rewrites some paths and then downloads or deletes the file that they name.
    with blaming("cannot use the temporary folder: set TMPDIR"), tempfile.TemporaryDirectory() as folder:
        try:
            copied = shutil.copyfile(path, Path(folder, "model.pt"))
        except OSError as error:
            advice = "check that the file can be read, and free some space there or set TMPDIR"
            raise PatchcanaryError(f"cannot copy {path} to the temporary folder ({error.strerror}): {advice}") from None
        with blaming(f"{path} is damaged or is not a plain Ultralytics checkpoint: save it again"):
            checkpoint, _ = tasks.torch_safe_load(copied, safe_only=True)
            return checkpoint.get("ema") or checkpoint["model"], checkpoint.get("train_args") or {}


def library_predictor(path: Path, *, nms_free: bool = False) -> Callable[[Pixels], object]:
    """Ultralytics' own prediction on the CPU, to time the guard against."""
    network, settings = _read_checkpoint(path)
    options = {"imgsz": settings.get("imgsz") or 640, "conf": 0.25, "rect": True, "device": "cpu", "save": False}
    threads = torch.get_num_threads()
    predictor = import_extra("ultralytics.models.yolo.detect", "ultralytics").DetectionPredictor(
        overrides=options | {"mode": "predict", "batch": 1, "verbose": False, "nms": False if nms_free else None}
    )
    predictor.setup_model(network.float(), verbose=False)
    # The predictor has set a thread count of its own.
    torch.set_num_threads(threads)
    return lambda pixels: predictor(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
