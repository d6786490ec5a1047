"""torchvision's Faster R-CNN."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision import models
from torchvision.models.detection import FasterRCNN, FasterRCNN_ResNet50_FPN_Weights
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, blaming
from patchcanary.detectors.base import Detector
from patchcanary.detectors.names import Names, for_classes
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels

_COCO = FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"]
_OWN_BOXES = 3
"""Each class has its own box. A proposal's best classes get a row each, and the others share the first row."""


class FasterRcnnDetector(Detector):
    """A Faster R-CNN, run stage by stage so that every proposal keeps every score."""

    stride = 1
    exportable = rows_are_cells = False

    def __init__(self, model: Any, device: str, names: Names) -> None:
        """`model` is torchvision's name for a COCO model, or a loaded one. `names` start with the background's."""
        name, network = (model, _download(model)) if isinstance(model, str) else ("Faster R-CNN", copy.deepcopy(model))
        if not isinstance(network, FasterRCNN):
            raise PatchcanaryError(f"cannot guard a {type(model).__name__}: wrap it in a function or a Detector")
        transform, heads = network.transform, network.roi_heads
        count = heads.box_predictor.cls_score.out_features
        if not names and count != len(_COCO):
            raise PatchcanaryError(f"this Faster R-CNN has {count} classes: pass their names, the background's first")
        size = min(transform.max_size, transform.min_size[-1] * 4 // 3)
        super().__init__(name, for_classes(names or _COCO, count, name), size=size, confidence=0.5, device=device)
        self.nms_iou, self.max_detections = heads.nms_thresh, heads.detections_per_img
        self.network = network.float().eval().requires_grad_(False).to(device)
        self._mark_as_defaults()

    def resize(self, pixels: Pixels) -> Pixels:
        shape = self.resized_shape(pixels.shape[0], pixels.shape[1])
        image = torch.tensor(pixels.copy(), dtype=torch.float32).permute(2, 0, 1)
        resized = functional.interpolate(image[None], shape, mode="bilinear")[0]
        return resized.round().byte().permute(1, 2, 0).contiguous().numpy()

    def predict(self, images: Tensor) -> Predictions:
        batch, features = self._features(images)
        heads = self.network.roi_heads
        proposals, _ = self.network.rpn(batch, features)
        # An image with no proposal gets a dummy one. A hidden object may leave none at all.
        proposals = [boxes if len(boxes) else boxes.new_tensor([[0, 0, 1, 1]]) for boxes in proposals]
        logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, batch.image_sizes)))
        boxes = geometry.clip(heads.box_coder.decode(deltas.float(), proposals), *images.shape[2:])
        scores = functional.pad(logits.float().softmax(-1)[:, 1:], (1, 0)) * (geometry.sizes(boxes).amin(-1) >= 0.01)
        best = scores.topk(min(_OWN_BOXES, scores.shape[1]), dim=1).indices
        owned = functional.one_hot(best, scores.shape[1])
        owned[:, 0] = 1 - owned[:, 1:].sum(1)
        rows = boxes.gather(1, best[..., None].expand(-1, -1, 4)), scores[:, None] * owned
        counts = [len(boxes) for boxes in proposals]
        return Predictions(*(pad_sequence(part.split(counts), batch_first=True).flatten(1, 2) for part in rows))

    def proposals(self, images: Tensor) -> Predictions:
        batch, features = self._features(images.to(self.device))
        rpn, maps = self.network.rpn, list(features.values())
        objectness, deltas = concat_box_prediction_layers(*rpn.head(maps))
        boxes = rpn.box_coder.decode(deltas, rpn.anchor_generator(batch, maps)).view(len(images), -1, 4)
        return Predictions(boxes.to(images.device), objectness.view(len(images), -1, 1).sigmoid().to(images.device))

    def _features(self, images: Tensor) -> tuple[ImageList, dict[str, Tensor]]:
        """The backbone's feature maps, after the model's own normalisation and padding but without its resizing."""
        transform, (height, width) = self.network.transform, images.shape[2:]
        unit = transform.size_divisible
        padded = functional.pad(transform.normalize(images), (0, -width % unit, 0, -height % unit))
        features = self.network.backbone(padded)
        features = {"0": features} if isinstance(features, Tensor) else features
        return ImageList(padded, [(height, width)] * len(images)), features


def _download(name: str) -> Any:
    if name not in (known := models.list_models(include="fasterrcnn*")):
        raise PatchcanaryError(f"torchvision has no Faster R-CNN {name!r}: choose from {', '.join(known)}")
    with blaming(f"cannot download the weights of {name}"):
        return models.get_model(name, weights="DEFAULT", progress=False)
