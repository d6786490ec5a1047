"""torchvision's Faster R-CNN."""

import copy
from collections.abc import Sequence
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
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.detectors.base import Detector
from patchcanary.detectors.names import Names, for_classes
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels

_COCO = FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"]
_OWN_BOXES = 3
"""Each class has a box of its own. A proposal's best few get a row each, and the rest share the best one's."""


class FasterRcnnDetector(Detector):
    """A Faster R-CNN, run stage by stage so that every proposal keeps every score."""

    stride = 1
    exportable = rows_are_cells = False

    def __init__(self, name: str, network: Any, names: Sequence[str], device: str) -> None:
        transform, heads = network.transform, network.roi_heads
        size = min(transform.max_size, transform.min_size[-1] * 4 // 3)
        super().__init__(name, names, size=size, confidence=0.5, device=device)
        self.nms_iou, self.max_detections = heads.nms_thresh, heads.detections_per_img
        self.network = network.float().eval().requires_grad_(False).to(device)
        self._note_defaults()

    @classmethod
    def from_name(cls, name: str, device: str) -> "FasterRcnnDetector":
        """One of torchvision's models, with its COCO weights."""
        if name not in (known := models.list_models(include="fasterrcnn*")):
            raise PatchcanaryError(f"torchvision has no Faster R-CNN {name!r}: choose from {', '.join(known)}")
        try:
            network = models.get_model(name, weights="DEFAULT", progress=False)
        except (OSError, RuntimeError) as error:
            raise PatchcanaryError(f"cannot download the weights of {name} ({first_line(error)})") from error
        return cls(name, network, _COCO, device)

    @classmethod
    def from_model(cls, model: Any, device: str, names: Names) -> "FasterRcnnDetector":
        """From a copy of a loaded model. `names` begin with the background's."""
        if not isinstance(model, FasterRCNN):
            raise PatchcanaryError(f"cannot guard a {type(model).__name__}: wrap it in a patchcanary.Detector")
        count = model.roi_heads.box_predictor.cls_score.out_features
        if not names and count != len(_COCO):
            raise PatchcanaryError(f"this Faster R-CNN has {count} classes: pass their names, the background's first")
        return cls(
            "Faster R-CNN", copy.deepcopy(model), for_classes(names or _COCO, count, "this Faster R-CNN"), device
        )

    def resize(self, pixels: Pixels) -> Pixels:
        shape = self.resized_shape(pixels.shape[0], pixels.shape[1])
        image = torch.tensor(pixels.copy(), dtype=torch.float32).permute(2, 0, 1)
        resized = functional.interpolate(image[None], shape, mode="bilinear")[0]
        return resized.round().byte().permute(1, 2, 0).contiguous().numpy()

    def predict(self, images: Tensor) -> Predictions:
        batch, features = self._features(images)
        heads = self.network.roi_heads
        proposals, _ = self.network.rpn(batch, features)
        # One that is always there, since a hidden object may leave no proposal at all.
        proposals = [it if len(it) else it.new_tensor([[0, 0, 1, 1]]) for it in proposals]
        logits, moves = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, batch.image_sizes)))
        boxes = geometry.clip(heads.box_coder.decode(moves.float(), proposals), *images.shape[2:])
        scores = functional.pad(logits.float().softmax(-1)[:, 1:], (1, 0)) * (geometry.sizes(boxes).amin(-1) >= 0.01)
        best = scores.topk(min(_OWN_BOXES, scores.shape[1]), dim=1).indices
        owned = functional.one_hot(best, scores.shape[1])
        owned[:, 0] = 1 - owned[:, 1:].sum(1)
        rows = boxes.gather(1, best[..., None].expand(-1, -1, 4)), scores[:, None] * owned
        counts = [len(each) for each in proposals]
        return Predictions(*(pad_sequence(it.split(counts), batch_first=True).flatten(1, 2) for it in rows))

    def proposals(self, images: Tensor) -> Predictions:
        batch, features = self._features(images.to(self.device))
        rpn, maps = self.network.rpn, list(features.values())
        objectness, moves = concat_box_prediction_layers(*rpn.head(maps))
        boxes = rpn.box_coder.decode(moves, rpn.anchor_generator(batch, maps)).view(len(images), -1, 4)
        return Predictions(boxes.to(images.device), objectness.view(len(images), -1, 1).sigmoid().to(images.device))

    def _features(self, images: Tensor) -> tuple[ImageList, dict[str, Tensor]]:
        """The model's own transform, less its resizing."""
        transform, (height, width) = self.network.transform, images.shape[2:]
        unit = transform.size_divisible
        padded = functional.pad(transform.normalize(images), (0, -width % unit, 0, -height % unit))
        features = self.network.backbone(padded)
        features = {"0": features} if isinstance(features, Tensor) else features
        return ImageList(padded, [(height, width)] * len(images)), features
