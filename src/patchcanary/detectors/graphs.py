"""ONNX graphs: reading one, and turning one into a PyTorch module for gradients."""

import importlib.util
import warnings
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from patchcanary.core.errors import PatchcanaryError, explained, first_line, import_extra
from patchcanary.detectors.weight_change import WeightChange

if TYPE_CHECKING:
    from torch import nn

Graph = Any
"""An `onnx.ModelProto`."""
OPSET = 17
"""The last that onnx2torch knows."""


@cache
def _schema() -> Any:
    """ONNX's own protobuf classes. The package around them takes longer to import than a model does to load."""
    package: Any = importlib.util.find_spec("onnx")
    spec: Any = PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read_graph(path: Path) -> Graph:
    """The graph in an ONNX file, with its weights."""
    try:
        graph = _schema().ModelProto.FromString(path.read_bytes())
        input_shape(graph)
        if any(tensor.external_data for tensor in graph.graph.initializer):
            import onnx

            onnx.load_external_data_for_model(graph, str(path.absolute().parent))
    except Exception as error:
        raise explained(error, f"{path} is damaged or is not ONNX: export it again") from error
    return graph


def inputs_of(graph: Graph) -> list[Any]:
    """The inputs that must be fed. Old exporters list the weights among them."""
    weights = {tensor.name for tensor in graph.graph.initializer}
    return [value for value in graph.graph.input if value.name not in weights]


def input_shape(graph: Graph) -> list[int | None]:
    """The first input's axes, with None where one may have any length."""
    axes = inputs_of(graph)[0].type.tensor_type.shape.dim
    return [axis.dim_value if axis.dim_value > 0 else None for axis in axes]


def input_type(graph: Graph) -> np.dtype[Any]:
    """The type of the first input's values."""
    return _type_of(inputs_of(graph)[0])


def _type_of(entry: Any) -> np.dtype[Any]:
    name = _schema().TensorProto.DataType.Name(entry.type.tensor_type.elem_type).lower()
    return np.dtype("float32" if name == "float" else name if name in np.sctypeDict else "object")


def is_quantised(graph: Graph) -> bool:
    """Whether the graph rounds values to 8-bit integers."""
    return any(node.op_type.endswith(("QuantizeLinear", "DequantizeLinear")) for node in graph.graph.node)


def fix_input(graph: Graph, entry: Any, values: Any) -> None:
    """Make one of the graph's inputs a constant."""
    array = np.asarray(values, _type_of(entry).newbyteorder("<"))
    data_type = entry.type.tensor_type.elem_type
    graph.graph.initializer.add(name=entry.name, data_type=data_type, dims=array.shape, raw_data=array.tobytes())
    graph.graph.input.remove(entry)


def with_change(graph: Graph, change: WeightChange) -> Graph | None:
    """A copy with changed weights, or None if it does not hold every layer that the change is for as plain floats."""
    from onnx import numpy_helper

    changed = type(graph)()
    changed.CopyFrom(graph)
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
    # onnx2torch cannot read a Clip that has only an upper limit.
    for node in [it for it in lowered.graph.node if it.op_type == "Clip" and it.input[1:2] == [""]]:
        node.input[1] = f"{node.output[0]}.lowest"
        lowered.graph.initializer.add(name=node.input[1], data_type=_schema().TensorProto.FLOAT, float_data=[-np.inf])
    for opset in lowered.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version > OPSET:
            opset.version = OPSET
            _axes_to_attributes(lowered)
    return lowered


def _axes_to_attributes(graph: Graph) -> None:
    """Opset 18 made the axes of a reduction an input."""
    import onnx

    constants = {tensor.name: tensor for tensor in graph.graph.initializer}
    constants |= {it.output[0]: it.attribute[0].t for it in graph.graph.node if it.op_type == "Constant"}
    for node in graph.graph.node:
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and len(node.input) > 1:
            axes = onnx.numpy_helper.to_array(constants[node.input.pop()]).tolist()
            node.attribute.append(onnx.helper.make_attribute("axes", axes))
