"""PyTorch as a runtime, for a detector's `predict` or for an ONNX graph, and changes to a detector's networks."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import blaming, import_extra
from patchcanary.detectors.weight_change import WeightChange
from patchcanary.ops.pixels import Pixels

OPSET = 17
"""The newest opset that onnx2torch can read."""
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

    def __init__(self, graph: Any, device: str, half: bool = False) -> None:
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


def as_module(graph: Any) -> nn.Module:
    """An ONNX graph as a frozen PyTorch module."""
    onnx2torch = import_extra("onnx2torch", "onnx")
    advice = "this ONNX graph cannot be differentiated or run in PyTorch: use the checkpoint that it came from"
    with blaming(advice), warnings.catch_warnings(action="ignore"):
        return onnx2torch.convert(_lowered(graph)).eval().requires_grad_(False)


def _lowered(graph: Any) -> Any:
    """A copy of an ONNX graph that onnx2torch can read. Detectors' operators have only gained options since `OPSET`."""
    from onnx import TensorProto

    lowered = copy.deepcopy(graph)
    # PyTorch's exporter stores equal weights once, and passes them on through Identity nodes.
    weights = {tensor.name: tensor for tensor in lowered.graph.initializer}
    for node in [node for node in lowered.graph.node if node.op_type == "Identity" and node.input[0] in weights]:
        lowered.graph.initializer.add().CopyFrom(weights[node.input[0]])
        lowered.graph.initializer[-1].name = node.output[0]
        lowered.graph.node.remove(node)
    # onnx2torch cannot read a Clip that has only an upper limit.
    for node in [node for node in lowered.graph.node if node.op_type == "Clip" and node.input[1:2] == [""]]:
        node.input[1] = f"{node.output[0]}.lowest"
        lowered.graph.initializer.add(name=node.input[1], data_type=TensorProto.FLOAT, float_data=[-np.inf])
    for opset in lowered.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version > OPSET:
            opset.version = OPSET
            _axes_to_attributes(lowered)
    return lowered


def _axes_to_attributes(graph: Any) -> None:
    """Turn the axes of each reduction back into an attribute. Opset 18 made them an input."""
    import onnx

    constants = {tensor.name: tensor for tensor in graph.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.graph.node if node.op_type == "Constant"}
    for node in graph.graph.node:
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and len(node.input) > 1:
            axes = onnx.numpy_helper.to_array(constants[node.input.pop()]).tolist()
            node.attribute.append(onnx.helper.make_attribute("axes", axes))
