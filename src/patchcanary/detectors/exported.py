"""A PyTorch detector on another runtime, in half precision, or with changed weights."""

import io
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, explained
from patchcanary.detectors.base import Detector
from patchcanary.detectors.graphs import OPSET
from patchcanary.detectors.pytorch import as_input, convolutions, with_own_networks
from patchcanary.detectors.runtimes import TORCH, Runner, runner_for
from patchcanary.detectors.weight_change import WeightChange
from patchcanary.ops.pixels import Pixels, Shape


def on_runtime(detector: Detector, runtime: str, half: bool) -> Detector:
    """A copy with another `infer`. Its `predict`, which training uses, stays in PyTorch."""
    if detector.runtime != TORCH or detector.half:
        raise PatchcanaryError(f"{detector.name} was loaded for {detector.runtime}: load it again to change that")
    moved = detector.with_settings()
    moved.runtime, moved.half = runtime, half
    if runtime != TORCH:
        run = _checked_export(detector, runtime, half)
        # As tensors, since a subclass's own `select` was written for those.
        moved.infer = lambda images: Predictions(*map(torch.from_numpy, run(images)))  # type: ignore[method-assign]
    return moved


def with_change(detector: Detector, change: WeightChange) -> Detector | None:
    """A copy on the same runtime with changed weights, or None if it lacks a layer that the change is for."""
    changed = with_own_networks(detector)
    layers = convolutions(changed)
    if (matched := change.matched([layer.weight.detach().cpu().numpy() for layer in layers])) is None:
        return None
    for index, added in matched:
        for parameter, values in ((layers[index].weight, added.weight), (layers[index].bias, added.bias)):
            if parameter is not None:
                parameter.data += torch.from_numpy(values).to(parameter)
    vars(changed).pop("infer", None)
    changed.runtime, changed.half = TORCH, False
    return on_runtime(changed, detector.runtime, detector.half)


class _Whole(nn.Module):
    """From (B, H, W, 3) uint8 images to boxes and scores, so that the runtime converts the pixels too."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.predict = detector.predict
        self.networks = nn.ModuleList(it for it in vars(detector).values() if isinstance(it, nn.Module))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.predict(as_input(images))
        return predictions.boxes, predictions.scores


def _checked_export(detector: Detector, runtime: str, half: bool) -> Runner:
    def noise(count: int, shape: Shape) -> Pixels:
        return np.random.default_rng(0).integers(0, 256, (count, *(detector.fixed_shape or shape), 3), np.uint8)

    advice = f"{detector.name} cannot be exported for {runtime}: use --runtime torch"
    if not detector.exportable:
        raise PatchcanaryError(advice)
    try:
        run = runner_for(_export(detector, noise(1, (128, 192))), runtime, detector.device, half=half)
        # A trace can freeze the example's shape into the graph and say nothing.
        other = noise(2, (160, 96))
        got, wanted = run(other)[1], detector.infer(other).to_numpy().scores
        np.testing.assert_allclose(got.max(1), wanted.max(1), atol=0.1 if half else 0.01, rtol=0)
    except PatchcanaryError:
        raise
    except Exception as error:
        raise explained(error, advice) from error
    return run


def _export(detector: Detector, example: Pixels) -> Any:
    buffer: Any = io.BytesIO()
    axes = {0: "batch"} if detector.fixed_shape else {0: "batch", 1: "height", 2: "width"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Whole(detector).eval(),
            (torch.from_numpy(example).to(detector.device),),
            buffer,
            input_names=["images"],
            dynamic_axes={"images": axes},
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())
