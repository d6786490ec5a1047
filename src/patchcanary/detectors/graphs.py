"""ONNX graphs: reading them, changing their weights, and converting them to PyTorch modules for gradients."""

import copy
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from patchcanary.core.errors import blaming, import_extra
from patchcanary.detectors.weight_change import WeightChange

if TYPE_CHECKING:
    from torch import nn

Graph = Any
"""An `onnx.ModelProto`."""
OPSET = 17
"""The newest opset that onnx2torch can read."""


def read_graph(path: Path) -> Graph:
    """The graph in an ONNX file, with its weights."""
    import onnx

    with blaming(f"{path} is damaged or is not ONNX: export it again"):
        graph = onnx.load_from_string(path.read_bytes())
        onnx.load_external_data_for_model(graph, str(path.absolute().parent))
        input_shape(graph)
    return graph


def inputs_of(graph: Graph) -> list[Any]:
    """The inputs that must be fed. Old exporters list the weights among them."""
    weights = {tensor.name for tensor in graph.graph.initializer}
    return [value for value in graph.graph.input if value.name not in weights]


def input_shape(graph: Graph) -> list[int | None]:
    """The first input's axes, with None where one may have any length."""
    axes = inputs_of(graph)[0].type.tensor_type.shape.dim
    return [axis.dim_value if axis.dim_value > 0 else None for axis in axes]


def type_of(entry: Any) -> np.dtype[Any]:
    """The NumPy type of one of the graph's inputs."""
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type)


def is_quantised(graph: Graph) -> bool:
    """Whether the graph rounds values to 8-bit integers."""
    return any(node.op_type.endswith(("QuantizeLinear", "DequantizeLinear")) for node in graph.graph.node)


def fix_input(graph: Graph, entry: Any, values: Any) -> None:
    """Make one of the graph's inputs a constant."""
    from onnx import numpy_helper

    graph.graph.initializer.append(numpy_helper.from_array(np.asarray(values, type_of(entry)), entry.name))
    graph.graph.input.remove(entry)


def with_change(graph: Graph, change: WeightChange) -> Graph | None:
    """A copy with changed weights, or None if a layer of the change is missing or is not stored as floats."""
    from onnx import numpy_helper

    changed = copy.deepcopy(graph)
    stored = {tensor.name: tensor for tensor in changed.graph.initializer}
    parameters = (node.input[1:] for node in changed.graph.node if node.op_type == "Conv")
    layers = [[stored[name] for name in names] for names in parameters if set(names) <= stored.keys()]
    if (matched := change.matched([numpy_helper.to_array(layer[0]) for layer in layers])) is None:
        return None
    for index, added in matched:
        for tensor, values in zip(layers[index], (added.weight, added.bias), strict=False):
            original = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array((original + values).astype(original.dtype), tensor.name))
    return changed


def as_module(graph: Graph) -> "nn.Module":
    """The graph as a frozen PyTorch module."""
    onnx2torch = import_extra("onnx2torch", "onnx")
    advice = "this ONNX graph cannot be differentiated or run in PyTorch: use the checkpoint that it came from"
    with blaming(advice), warnings.catch_warnings(action="ignore"):
        return onnx2torch.convert(_lowered(graph)).eval().requires_grad_(False)


def _lowered(graph: Graph) -> Graph:
    """A copy that onnx2torch can read. The operators of detectors have only gained options since opset 17."""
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


def _axes_to_attributes(graph: Graph) -> None:
    """Turn the axes of each reduction back into an attribute. Opset 18 made them an input."""
    import onnx

    constants = {tensor.name: tensor for tensor in graph.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.graph.node if node.op_type == "Constant"}
    for node in graph.graph.node:
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and len(node.input) > 1:
            axes = onnx.numpy_helper.to_array(constants[node.input.pop()]).tolist()
            node.attribute.append(onnx.helper.make_attribute("axes", axes))
