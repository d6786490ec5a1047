"""A detector's predictions with gradients, padded and packed as the guard will run it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.core.detections import Predictions
from patchcanary.detectors.base import Detector
from patchcanary.gradients.tensors import in_bfloat16
from patchcanary.ops import boxes as geometry
from patchcanary.ops.packing import pack
from patchcanary.ops.pixels import GREY, Shape


def predict(detector: Detector, images: Tensor) -> Predictions:
    """Predictions for (B, 3, H, W) images of any shape on any device, as float32 on the images' device."""
    if detector.fixed_shape and len(images) > 1:
        return predict_packed(detector, list(images), detector.fixed_shape)
    height, width = images.shape[-2:]
    full_height, full_width = detector.padded_shape(height, width)
    if height > full_height or width > full_width:
        shape = detector.resized_shape(height, width)
        small = predict(detector, functional.interpolate(images, shape, mode="bilinear", antialias=True))
        zoom = small.boxes.new_tensor([width / shape[1], height / shape[0]] * 2)
        return Predictions(small.boxes * zoom, small.scores)
    left, top = detector.padding(height, width)
    margins = left, full_width - width - left, top, full_height - height - top
    inputs = functional.pad(images.to(detector.device), margins, value=detector.pad_value / 255)
    with in_bfloat16(detector.device, wanted=detector.half):
        found = detector.predict(inputs.contiguous(memory_format=torch.channels_last))
    boxes, scores = (part.float().to(images.device) for part in (found.boxes, found.scores))
    return Predictions(geometry.moved(boxes, -left, -top), scores)


def predict_packed(detector: Detector, images: Sequence[Tensor], canvas: Shape) -> Predictions:
    """Predictions for (3, H, W) images, which are packed side by side into inputs of the shape `canvas`."""
    answers = {}
    for tiles in pack([(image.shape[1], image.shape[2]) for image in images], canvas):
        if len(tiles) == 1:
            [index] = tiles
            answers[index] = predict(detector, images[index][None])[0]
            continue
        sheet = images[0].new_full((3, *canvas), GREY / 255)
        for index, (left, top, right, bottom) in tiles.items():
            sheet[:, top:bottom, left:right] = images[index]
        found = predict(detector, sheet[None])[0]
        answers |= {index: found.on_tile(tile) for index, tile in tiles.items()}
    return stack([answers[index] for index in range(len(images))])


def stack(images: Sequence[Predictions]) -> Predictions:
    """One batch from the predictions of single images, padded with empty rows to the same length."""
    length = max(1, *(len(image.boxes) for image in images))

    def padded(parts: list[Tensor]) -> Tensor:
        return torch.stack([functional.pad(rows, (0, 0, 0, length - len(rows))) for rows in parts])

    return Predictions(padded([image.boxes for image in images]), padded([image.scores for image in images]))
