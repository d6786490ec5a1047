"""Running a detector's PyTorch `predict` on NumPy images."""

from typing import TYPE_CHECKING

import torch

from patchcanary.core.detections import Predictions
from patchcanary.ops.pixels import Pixels

if TYPE_CHECKING:
    from patchcanary.detectors.base import Detector


@torch.no_grad()
def infer(detector: "Detector", images: Pixels) -> Predictions:
    """From (B, H, W, 3) uint8 images to float32 tensors on the CPU."""
    # The permuted view has its channels last, which convolutions are quickest with.
    batch = torch.from_numpy(images).to(detector.device).permute(0, 3, 1, 2).float().div_(255)
    predictions = detector.predict(batch)
    return Predictions(predictions.boxes.float().cpu(), predictions.scores.float().cpu())
