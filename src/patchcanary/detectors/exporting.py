"""Exporting a PyTorch detector to ONNX in memory, to run it in ONNX Runtime or OpenVINO."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, blaming
from patchcanary.detectors.pytorch import OPSET, as_input, networks_of
from patchcanary.detectors.runtimes import Graph, runner_for
from patchcanary.ops.pixels import Pixels, Shape


def exported_infer(detector: Any, runtime: str, half: bool) -> Callable[[Pixels], Predictions]:
    """A replacement for a `Detector`'s `infer` that runs in `runtime`, and is checked against the original."""

    def noise(count: int, shape: Shape) -> Pixels:
        return np.random.default_rng(0).integers(0, 256, (count, *(detector.fixed_shape or shape), 3), np.uint8)

    advice = f"{detector.name} cannot be exported for {runtime}: use --runtime torch"
    if not detector.exportable:
        raise PatchcanaryError(advice)
    with blaming(advice):
        run = runner_for(_export(detector, noise(1, (128, 192))), runtime, detector.device, half=half)
        # A trace can silently freeze the example's shape into the graph, so the check uses another shape.
        images = noise(2, (160, 96))
        exported_scores, own_scores = run(images)[1], detector.infer(images).to_numpy().scores
        np.testing.assert_allclose(exported_scores.max(1), own_scores.max(1), atol=0.1 if half else 0.01, rtol=0)
    # The result is tensors, because a subclass's own `select` was written for those.
    return lambda images: Predictions(*map(torch.from_numpy, run(images)))


class _FromPixels(nn.Module):
    """A detector's `predict` on (B, H, W, 3) uint8 images, so that the runtime converts the pixels too."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.predict, self.networks = detector.predict, nn.ModuleDict(networks_of(detector))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.predict(as_input(images))
        return predictions.boxes, predictions.scores


def _export(detector: Any, example: Pixels) -> Graph:
    buffer: Any = io.BytesIO()
    axes = {0: "batch"} if detector.fixed_shape else {0: "batch", 1: "height", 2: "width"}
    options: dict[str, Any] = {"input_names": ["images"], "dynamic_axes": {"images": axes}, "opset_version": OPSET}
    inputs = (torch.from_numpy(example).to(detector.device),)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(_FromPixels(detector).eval(), inputs, buffer, dynamo=False, **options)
    return onnx.load_from_string(buffer.getvalue())
