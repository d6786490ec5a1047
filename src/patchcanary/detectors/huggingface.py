"""Hugging Face DETR."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Predictions
from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.pixels import Pixels, fitted_shape

_IMAGENET_MEAN, _IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class HuggingFaceDetector(Detector):
    stride = 1
    nms_iou = None

    def __init__(self, name: str, network: Any, device: torch.device) -> None:
        config = network.config
        if type(network).__name__ != "DetrForObjectDetection":
            raise PatchcanaryError(f"{name} is a {type(network).__name__}: give a DETR object detector")
        names = [config.id2label[index] for index in range(config.num_labels)]
        super().__init__(name, names, confidence=0.5, device=device)
        self.network = network.float().eval().requires_grad_(False).to(device, memory_format=torch.channels_last)

    @classmethod
    def from_name(cls, name: str, device: torch.device) -> "HuggingFaceDetector":
        from transformers import AutoModelForObjectDetection

        try:
            with _quiet_loading():
                network, report = AutoModelForObjectDetection.from_pretrained(
                    name, trust_remote_code=False, output_loading_info=True
                )
        except (OSError, ValueError) as error:
            raise PatchcanaryError(
                f"cannot load {name!r}: give a .pt file, or a Hugging Face name or folder ({first_line(error)})"
            ) from error
        if report["missing_keys"]:
            raise PatchcanaryError(f"{name} lacks some of its weights: give a trained DETR object detector")
        return cls(name, network, device)

    @classmethod
    def from_model(cls, model: Any, device: torch.device) -> "HuggingFaceDetector":
        return cls(model.name_or_path or "DETR", copy.deepcopy(model), device)

    def resize(self, pixels: Pixels) -> Pixels:
        shape = fitted_shape(pixels.shape[0], pixels.shape[1], self.size)
        image = transforms.resize(torch.from_numpy(pixels.copy()).permute(2, 0, 1), list(shape), antialias=True)
        return image.permute(1, 2, 0).contiguous().numpy()

    def predict(self, images: Tensor) -> Predictions:
        output = self.network(pixel_values=transforms.normalize(images, _IMAGENET_MEAN, _IMAGENET_STD))
        boxes = output.pred_boxes * images.new_tensor([images.shape[-1], images.shape[-2]] * 2)
        # The last column is "no object".
        return Predictions(geometry.around(boxes[..., :2], boxes[..., 2:]), output.logits.softmax(-1)[..., :-1])


@contextmanager
def _quiet_loading() -> Iterator[None]:
    """Hide the load report: DETR's checkpoint has harmless spare keys, and missing ones are checked above."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
