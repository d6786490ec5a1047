"""Ultralytics YOLO checkpoints."""

import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import torch
from torch import Tensor

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, explained, import_extra
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels

# Read when Ultralytics is imported: no analytics, no run-time installs, no chatter on standard output.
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
        # A cached grid would be frozen into an export, and one made by `predict` cannot carry gradients.
        self.network.model[-1].dynamic = True
        # The NMS-free head would keep only its best rows, and it gives corners.
        self.network.model[-1].postprocess = _all_rows
        self._note_defaults()

    @classmethod
    def from_file(cls, path: Path, device: str, *, nms_free: bool = False) -> "UltralyticsDetector":
        """From a checkpoint, which is read without running any code from it."""
        return cls(path.name, *_read_checkpoint(path), device, nms_free=nms_free)

    @classmethod
    def from_model(cls, model: Any, device: str, *, nms_free: bool = False) -> Detector:
        """From a copy of a loaded model, with its head and the `conf`, `imgsz`, `iou` and `max_det` of `overrides`."""
        network = model.model if hasattr(model, "predictor") else model
        name = Path(getattr(network, "pt_path", None) or "YOLO").name
        overrides = getattr(model, "overrides", {})
        detector = cls(name, copy.deepcopy(network), overrides, device, nms_free=nms_free or _runs_nms_free(model))
        detector.nms_iou = detector.nms_iou and overrides.get("iou", detector.nms_iou)
        detector.max_detections = overrides.get("max_det", detector.max_detections)
        # Loading a checkpoint copies its training size among the overrides.
        trained = (getattr(model, "ckpt", None) or {}).get("train_args") or {}
        resized = overrides.get("imgsz") not in (None, trained.get("imgsz", 640))
        return detector.with_settings(size=detector.size if resized else None, confidence=overrides.get("conf"))

    def predict(self, images: Tensor) -> Predictions:
        rows = self.network(images)[0].transpose(1, 2)
        boxes = rows[..., :4] if self.nms_iou is None else geometry.around(rows[..., :2], rows[..., 2:4])
        return Predictions(boxes, rows[..., 4:])


def _runs_nms_free(model: Any) -> bool:
    """Whether the model's next call would use the NMS-free head. A predictor keeps the `nms` that it last had."""
    if not hasattr(model, "predictor"):
        return bool(getattr(model, "end2end", False))
    if model.overrides.get("end2end") is not None:  # The deprecated spelling of `nms=False`.
        return bool(model.overrides["end2end"])
    return model.overrides.get("nms", model.predictor.args.nms if model.predictor else None) is False


def _all_rows(rows: Tensor) -> Tensor:
    return rows.transpose(1, 2)


def _read_checkpoint(path: Path) -> tuple[Any, dict[str, Any]]:
    for variable, value in _QUIET.items():
        os.environ.setdefault(variable, value)
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    tasks = import_extra("ultralytics.nn.tasks", "ultralytics")
    # From a copy: Ultralytics rewrites some paths, and then downloads or deletes the file that they name.
    with _temporary_copy(path) as copied:
        try:
            checkpoint, _ = tasks.torch_safe_load(copied, safe_only=True)
            network = checkpoint.get("ema") or checkpoint["model"]
        except Exception as error:
            guess = f"{path} is damaged or is not a plain Ultralytics checkpoint: save it again"
            raise explained(error, guess) from error
    return network, checkpoint.get("train_args") or {}


@contextmanager
def _temporary_copy(path: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield shutil.copyfile(path, Path(folder, "model.pt"))
    except OSError as error:
        raise PatchcanaryError(
            f"cannot copy {path} to the temporary folder ({error.strerror}): "
            "check that the file can be read, and free some space there or set TMPDIR"
        ) from error


def library_predictor(path: Path, *, nms_free: bool = False) -> Callable[[Pixels], object]:
    """Ultralytics' own prediction on the CPU, to time the guard against."""
    network, settings = _read_checkpoint(path)
    options = {"imgsz": settings.get("imgsz") or 640, "conf": 0.25, "rect": True, "device": "cpu", "save": False}
    threads = torch.get_num_threads()
    predictor = import_extra("ultralytics.models.yolo.detect", "ultralytics").DetectionPredictor(
        overrides=options | {"mode": "predict", "batch": 1, "verbose": False, "nms": False if nms_free else None}
    )
    predictor.setup_model(network.float(), verbose=False)
    # It sets a thread count of its own.
    torch.set_num_threads(threads)
    return lambda pixels: predictor(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
