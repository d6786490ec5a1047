"""PyTorch as a runtime, for a detector's `predict` or for an ONNX graph, and changes to a detector's networks."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import blaming
from patchcanary.detectors.graphs import Graph, as_module
from patchcanary.detectors.weight_change import WeightChange
from patchcanary.ops.pixels import Pixels

AnyDetector = TypeVar("AnyDetector")


@torch.no_grad()
def infer(predict: Callable[[Tensor], Predictions], images: Pixels, device: str, half: bool) -> Predictions:
    """Run `predict` on (B, H, W, 3) uint8 images. The result is float32 tensors on the CPU."""
    with _precision(device, half):
        predictions = predict(as_input(torch.from_numpy(images).to(device)))
    return Predictions(predictions.boxes.float().cpu(), predictions.scores.float().cpu())


def as_input(images: Tensor) -> Tensor:
    """Convert (B, H, W, 3) uint8 images to (B, 3, H, W) floats in 0..1."""
    # The permuted view has its channels last in memory, which is quickest for convolutions.
    return images.permute(0, 3, 1, 2).float().div_(255)


def pick_device(name: str | None) -> str:
    """The device of this name, tested by using it. The default is CUDA where it is present."""
    with blaming(f"device {name!r} cannot be used: try --device cpu"):
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    return str(device)


def cpu_has_half() -> bool:
    """Whether this CPU has bfloat16 arithmetic."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def networks_of(detector: object) -> dict[str, nn.Module]:
    """The attributes of a detector that are PyTorch modules, by name."""
    return {name: value for name, value in vars(detector).items() if isinstance(value, nn.Module)}


def with_own_networks(detector: AnyDetector) -> AnyDetector:
    """A copy of a detector that shares no weights with it, and so can be trained or changed."""
    other = copy.copy(detector)
    vars(other).update(copy.deepcopy(networks_of(detector)))
    return other


def convolutions(detector: object) -> list[nn.Conv2d]:
    """The convolutions of a detector's networks, except those with one output channel, which only decode boxes."""
    layers = nn.ModuleDict(networks_of(detector)).modules()
    return [layer for layer in layers if isinstance(layer, nn.Conv2d) and layer.out_channels > 1]


def with_change(detector: AnyDetector, change: WeightChange) -> AnyDetector | None:
    """A copy of a detector with changed weights, or None if it lacks a layer of the change."""
    changed = with_own_networks(detector)
    layers = convolutions(changed)
    if (matched := change.matched([layer.weight.detach().cpu().numpy() for layer in layers])) is None:
        return None
    for index, added in matched:
        for parameter, values in ((layers[index].weight, added.weight), (layers[index].bias, added.bias)):
            if parameter is not None:
                parameter.data += torch.from_numpy(values).to(parameter)
    return changed


class Differentiable(nn.Module):
    """An ONNX graph as a function from a tensor to all its outputs, in float32."""

    def __init__(self, graph: Graph, device: str, half: bool = False) -> None:
        super().__init__()
        self.converted, self.device, self.is_half = as_module(graph).float().to(device), device, half

    def forward(self, batch: Tensor) -> list[Tensor]:
        # onnx2torch indexes in a way that PyTorch warns of.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            outputs = self.converted(batch.to(self.device).float())
        return [output.float() for output in ([outputs] if isinstance(outputs, Tensor) else outputs)]

    @torch.no_grad()
    def on_arrays(self, batch: Any) -> list[Any]:
        """The outputs for a NumPy batch, as NumPy arrays."""
        with _precision(self.device, self.is_half):
            return [output.cpu().numpy() for output in self(torch.from_numpy(batch))]


def _precision(device: str, half: bool) -> AbstractContextManager[Any]:
    kind = torch.device(device).type
    return torch.autocast(kind, torch.float16 if kind == "cuda" else torch.bfloat16, enabled=half)
