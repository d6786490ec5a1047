"""Ultralytics YOLOv8 and YOLO11."""

import copy
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Predictions
from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError, first_line, import_extra

# Read when Ultralytics is imported: no analytics, no run-time installs, no chatter on standard output.
_QUIET = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


class UltralyticsDetector(Detector):
    def __init__(self, name: str, network: Any, settings: dict[str, Any], device: torch.device) -> None:
        if type(getattr(network, "model", [None])[-1]).__name__ != "Detect" or getattr(network, "end2end", False):
            raise PatchcanaryError(f"{name} is not a YOLOv8 or YOLO11 style detection model: give one that is")
        names = [network.names[index] for index in range(len(network.names))]
        size = settings.get("imgsz") or 640
        super().__init__(name, names, size=size if isinstance(size, int) else max(size), device=device)
        self.stride = max(int(network.stride.max()), 32)
        network = network.float().eval().fuse(verbose=False).requires_grad_(False)
        self.network = network.to(device, memory_format=torch.channels_last)
        # The head caches its grid by input shape, and a cache made by `predict` cannot carry gradients.
        self.network.model[-1].shape = None

    @classmethod
    def from_file(cls, path: Path, device: torch.device) -> "UltralyticsDetector":
        if not path.is_file():
            raise PatchcanaryError(f"{path} does not exist: give the path of the weights, which are never downloaded")
        for variable, value in _QUIET.items():
            os.environ.setdefault(variable, value)
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
        tasks = import_extra("ultralytics.nn.tasks", "ultralytics")
        try:
            # From a copy: Ultralytics rewrites some paths, and then downloads or deletes the file that they name.
            with tempfile.TemporaryDirectory() as folder:
                checkpoint, _ = tasks.torch_safe_load(shutil.copyfile(path, Path(folder, "model.pt")), safe_only=True)
            network = checkpoint.get("ema") or checkpoint["model"]
        except Exception as error:
            raise PatchcanaryError(
                f"{path} is damaged or is not a plain Ultralytics checkpoint: save it again ({first_line(error)})"
            ) from error
        return cls(path.name, network, checkpoint.get("train_args") or {}, device)

    @classmethod
    def from_model(cls, model: Any, device: torch.device) -> "UltralyticsDetector":
        network = model.model if hasattr(model, "predictor") else model
        name = Path(getattr(network, "pt_path", None) or "YOLO").name
        return cls(name, copy.deepcopy(network), getattr(model, "overrides", {}), device)

    def predict(self, images: Tensor) -> Predictions:
        rows = self.network(images)[0].transpose(1, 2)
        return Predictions(geometry.around(rows[..., :2], rows[..., 2:4]), rows[..., 4:])
