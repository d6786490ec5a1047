"""ONNX graphs: reading them, changing their weights, and running them in ONNX Runtime, OpenVINO or PyTorch."""

import copy
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from patchcanary.core.errors import PatchcanaryError, blaming, import_extra, require_pytorch
from patchcanary.detectors.weight_change import WeightChange

Graph = Any
"""An `onnx.ModelProto`."""
TORCH, ONNXRUNTIME, OPENVINO = RUNTIMES = ("torch", "onnxruntime", "openvino")
Runner = Callable[[NDArray[Any]], Sequence[NDArray[Any]]]
"""A function from a batch, of the type that the model takes, to all the model's outputs."""

_CUDA_PROVIDER = "CUDAExecutionProvider"
_OPENVINO_KERNELS = 1000
"""How many prepared kernels OpenVINO keeps. Each new shape adds some, and its own limit takes gigabytes."""

log = logging.getLogger(__name__)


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


def runner_for(graph: Graph, runtime: str, device: str, *, half: bool = False) -> Runner:
    """Prepare an ONNX graph that has one input to run on a device from `pick_device`."""
    if runtime == TORCH:
        from patchcanary.detectors.pytorch import Differentiable

        return Differentiable(graph, device, half).on_arrays
    with blaming(f"{runtime} cannot run this model: try another --runtime"):
        if runtime == ONNXRUNTIME:
            return _onnxruntime_runner(graph, device, half)
        # With its own integer kernels, OpenVINO finds nothing in the int8 ONNX files that Ultralytics writes.
        settings = {"LP_TRANSFORMS_MODE": False} if is_quantised(graph) else {}
        return openvino_runner(openvino_core().read_model(graph.SerializeToString()), half, **settings)


def pick_device(name: str | None, runtime: str) -> str:
    """The device of this name, if the runtime can use it. The default is CUDA where it works, or else the CPU."""
    if runtime == TORCH:
        require_pytorch("--runtime torch")
        from patchcanary.detectors import pytorch

        return pytorch.pick_device(name)
    if name is None:
        return "cuda" if runtime == ONNXRUNTIME and _onnxruntime_has_cuda() else "cpu"
    if name == "cpu":
        return name
    if runtime != ONNXRUNTIME or not re.fullmatch(r"cuda(:\d+)?", name):
        raise PatchcanaryError(f"{runtime} cannot use the device {name!r}: try --device cpu, or another --runtime")
    if not _onnxruntime_has_cuda():
        raise _no_cuda(name)
    return name


def has_half(device: str, runtime: str) -> bool:
    """Whether the hardware has half precision. Where it would only be emulated, it is many times slower."""
    if device.startswith("cuda"):
        return True
    if runtime == TORCH:
        from patchcanary.detectors import pytorch

        return pytorch.cpu_has_half()
    return runtime == OPENVINO and "BF16" in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def thread_count() -> int:
    """OMP_NUM_THREADS, or the cores that an affinity or a container's quota leaves, or 0 for a runtime's own choice."""
    stated = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if stated.isdecimal() and int(stated):
        return int(stated)
    allowed = cv2.getNumberOfCPUs()
    return allowed if allowed < (os.cpu_count() or 1) else 0


@cache
def _onnxruntime() -> Any:
    # ONNX Runtime sends telemetry as it starts, unless the variable is set. The call covers Windows' own tracing.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


@cache
def _onnxruntime_has_cuda() -> bool:
    """Whether a trivial graph runs on CUDA. The provider is listed even where the GPU or its libraries are missing."""
    if _CUDA_PROVIDER not in _onnxruntime().get_available_providers():
        return False
    from onnx import parser

    # CUDA's libraries from pip are not on the loader's path. Complaints about them must not mix with the results.
    with redirect_stdout(io.StringIO()) as complaints:
        _onnxruntime().preload_dlls()
    log.debug("Loaded CUDA's libraries. %s", complaints.getvalue())
    graph = parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Abs(x)}')
    try:
        runner_for(graph, ONNXRUNTIME, "cuda")
    except PatchcanaryError:
        return False
    return True


def _no_cuda(device: str) -> PatchcanaryError:
    return PatchcanaryError(
        f"ONNX Runtime cannot use {device}: install onnxruntime-gpu in place of onnxruntime, or pass --device cpu"
    )


def _onnxruntime_runner(graph: Graph, device: str, half: bool) -> Runner:
    options = _onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(), 3
    # Idle threads must leave the cores to the guard's other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # ONNX Runtime would keep a memory plan for every shape that it sees, and the guard's batches have many.
    options.enable_mem_pattern = False
    providers: list[Any] = ["CPUExecutionProvider"]
    if device != "cpu":
        # By default, cuDNN would time every algorithm anew for each of those shapes.
        cuda = {"device_id": int(device.partition(":")[2] or 0), "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, (_CUDA_PROVIDER, cuda))
    if half:
        from onnxruntime.transformers.float16 import convert_float_to_float16

        graph = convert_float_to_float16(graph, keep_io_types=True)
    # With its fallback, a session whose GPU fails prints to standard output and moves to the CPU.
    session = _onnxruntime().InferenceSession(graph.SerializeToString(), options, providers, enable_fallback=0)
    if device != "cpu" and _CUDA_PROVIDER not in session.get_providers():
        raise _no_cuda(device)
    name = session.get_inputs()[0].name
    return lambda batch: session.run(None, {name: batch})


@cache
def openvino_core() -> Any:
    """OpenVINO's `Core` object."""
    # Importing OpenVINO sends telemetry, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_extra("openvino", "openvino").Core()


def openvino_runner(model: Any, half: bool, **settings: Any) -> Runner:
    """Compile an `openvino.Model` for the CPU, with these further settings."""
    settings |= {
        # By default, OpenVINO would choose bfloat16 on a CPU that has it.
        "INFERENCE_PRECISION_HINT": "bf16" if half else "f32",
        "INFERENCE_NUM_THREADS": thread_count(),
        "ENABLE_CPU_PINNING": False,
        "PERFORMANCE_HINT": "LATENCY",
        "CPU_RUNTIME_CACHE_CAPACITY": _OPENVINO_KERNELS,
    }
    request = openvino_core().compile_model(model, "CPU", settings).create_infer_request()

    def run(batch: NDArray[Any]) -> Sequence[NDArray[Any]]:
        return request.infer([batch], share_inputs=True).to_tuple()

    def run_one_by_one(batch: NDArray[Any]) -> Sequence[NDArray[Any]]:
        results = [run(image[None]) for image in batch]
        return results[0] if len(batch) == 1 else [np.concatenate(parts) for parts in zip(*results, strict=True)]

    # Every length of batch would be another shape, with kernels and memory of its own.
    return run_one_by_one if model.input(0).partial_shape[0].is_dynamic else run
