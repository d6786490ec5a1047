"""ONNX graphs: reading one, making one from a PyTorch module, and turning one back into a module for gradients."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from patchcanary.core.errors import PatchcanaryError, first_line, import_extra

Graph = Any
"""An `onnx.ModelProto`."""
_OPSET = 17
"""The last that onnx2torch knows."""


def read_graph(path: Path) -> Graph:
    onnx = import_extra("onnx", "onnx")
    if not path.is_file():
        raise PatchcanaryError(f"{path} does not exist: give the path of the ONNX file")
    try:
        graph = onnx.load(path, format="protobuf")
        input_shape(graph)
    except Exception as error:
        raise PatchcanaryError(f"{path} is damaged or is not ONNX: export it again ({first_line(error)})") from error
    return graph


def first_input(graph: Graph) -> Any:
    # Old exporters list the weights among the inputs.
    weights = {tensor.name for tensor in graph.graph.initializer}
    return next(value for value in graph.graph.input if value.name not in weights)


def input_shape(graph: Graph) -> list[int | None]:
    """None where an axis may have any length."""
    return [axis.dim_value if axis.dim_value > 0 else None for axis in first_input(graph).type.tensor_type.shape.dim]


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any], owner: nn.Module) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, images: Tensor) -> Any:
        return self.function(images)


def export(function: Callable[[Tensor], Any], owner: nn.Module, example: Tensor, *, any_size: bool = True) -> Graph:
    """The graph of `function`, whose weights are `owner`'s, for batches of any length."""
    onnx = import_extra("onnx", "onnx")
    buffer: Any = io.BytesIO()
    axes = {"images": {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        module = _Function(function, owner).eval()
        torch.onnx.export(
            module,
            (example,),
            buffer,
            input_names=["images"],
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def as_module(graph: Graph) -> nn.Module:
    onnx2torch = import_extra("onnx2torch", "onnx")
    try:
        with warnings.catch_warnings(action="ignore"):
            return onnx2torch.convert(_lowered(graph)).eval().requires_grad_(False)
    except Exception as error:
        raise PatchcanaryError(
            f"this ONNX graph cannot be differentiated or run in PyTorch ({first_line(error)}): "
            "fit or attack the checkpoint that it came from, whose guard serves the export too"
        ) from error


def _lowered(graph: Graph) -> Graph:
    """A copy that onnx2torch can read. The operators of detectors have only gained options since opset 17."""
    lowered = type(graph)()
    lowered.CopyFrom(graph)
    # PyTorch's exporter stores equal weights once, and passes them on through Identity nodes.
    weights = {tensor.name: tensor for tensor in lowered.graph.initializer}
    for node in [it for it in lowered.graph.node if it.op_type == "Identity" and it.input[0] in weights]:
        lowered.graph.initializer.add().CopyFrom(weights[node.input[0]])
        lowered.graph.initializer[-1].name = node.output[0]
        lowered.graph.node.remove(node)
    for opset in lowered.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version > _OPSET:
            opset.version = _OPSET
            constants = {tensor.name: tensor for tensor in lowered.graph.initializer}
            constants |= {it.output[0]: it.attribute[0].t for it in lowered.graph.node if it.op_type == "Constant"}
            for node in lowered.graph.node:
                if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and len(node.input) > 1:
                    onnx = import_extra("onnx", "onnx")
                    axes = onnx.numpy_helper.to_array(constants[node.input.pop()]).tolist()
                    node.attribute.append(onnx.helper.make_attribute("axes", axes))
    return lowered
