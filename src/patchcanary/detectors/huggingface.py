"""Hugging Face detectors of the DETR kind: DETR and YOLOS with softmax scores, RT-DETR and others with sigmoid ones."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, blaming
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels

_SINGLE_LABEL_FAMILIES = ("detr", "yolos", "table-transformer")


class HuggingFaceDetector(Detector):
    """A transformers model for object detection, with its processor's normalisation and size."""

    stride = 1
    nms_iou = None
    rows_are_cells = False

    def __init__(self, model: Any, device: str) -> None:
        """`model` is a name on the hub, a folder, or a loaded model, which is copied."""
        network = _load(model) if isinstance(model, str) else copy.deepcopy(model)
        name, config = network.name_or_path or "DETR", network.config
        if not type(network).__name__.endswith("ForObjectDetection") or hasattr(config, "text_config"):
            raise PatchcanaryError(f"{name} is a {type(network).__name__}: give a detector with fixed classes")
        names = [config.id2label[index] for index in range(config.num_labels)]
        super().__init__(name, names, confidence=0.5, device=device)
        self.network = network.float().eval().requires_grad_(False).to(device, memory_format=torch.channels_last)
        processor = _processor_of(network)
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
        self.mean, self.std = torch.tensor([mean, std], device=device).view(2, 3, 1, 1)
        if (size := dict(processor.size)).get("height"):
            # RT-DETR stretches every frame to one shape, and a small window would have fewer cells than it has queries.
            self.fixed_shape = size["height"], size["width"]
            self.size, self.stretches = max(self.fixed_shape), True
        self.multi_label = config.model_type not in _SINGLE_LABEL_FAMILIES
        self._antialias = config.model_type != "rf_detr"  # Only RF-DETR's processor resizes without it.
        self._mark_as_defaults()

    def resize(self, pixels: Pixels) -> Pixels:
        shape = self.resized_shape(pixels.shape[0], pixels.shape[1])
        planes = torch.from_numpy(pixels.copy()).permute(2, 0, 1)
        image = transforms.resize(planes, list(shape), antialias=self._antialias)
        return image.permute(1, 2, 0).contiguous().numpy()

    def predict(self, images: Tensor) -> Predictions:
        output = self.network(pixel_values=(images - self.mean) / self.std)
        relative, logits = output.pred_boxes.float(), output.logits.float()
        boxes = torch.stack([relative[..., axis] * images.shape[3 - axis % 2] for axis in range(4)], -1)
        # A softmax has one more column, for "no object".
        scores = logits.softmax(-1)[..., :-1] if logits.shape[-1] > len(self.class_names) else logits.sigmoid()
        return Predictions(geometry.around(boxes[..., :2], boxes[..., 2:]), scores)


def _load(name: str) -> Any:
    from transformers import AutoModelForObjectDetection

    with blaming(f"cannot load {name!r}: give a model file, or a Hugging Face name or folder"), _quiet_loading():
        network, report = AutoModelForObjectDetection.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
    if report["missing_keys"]:
        raise PatchcanaryError(f"{name} lacks some of its weights: give a trained object detector")
    return network


def _processor_of(network: Any) -> Any:
    """The image processor that was saved with the model, or else its family's default."""
    from transformers import AutoImageProcessor
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

    with _quiet_loading():
        if network.name_or_path:
            with suppress(OSError):
                return AutoImageProcessor.from_pretrained(network.name_or_path, trust_remote_code=False)
        family = type(network.config)
        if family not in IMAGE_PROCESSOR_MAPPING:
            raise PatchcanaryError(f"a {type(network).__name__} needs its image processor: save both in one folder")
        return next(kind for kind in IMAGE_PROCESSOR_MAPPING[family].values() if kind)()


@contextmanager
def _quiet_loading() -> Iterator[None]:
    """Hide the load report: DETR's checkpoint has harmless spare keys, and `_load` checks for missing ones."""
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
