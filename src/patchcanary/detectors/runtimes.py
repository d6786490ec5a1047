"""Running an ONNX graph in ONNX Runtime, OpenVINO or PyTorch, on NumPy arrays."""

import io
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from patchcanary.core.errors import PatchcanaryError, explained, import_extra, require_pytorch
from patchcanary.detectors.graphs import is_quantised

TORCH, ONNXRUNTIME, OPENVINO = RUNTIMES = ("torch", "onnxruntime", "openvino")
Runner = Callable[[NDArray[Any]], Sequence[NDArray[Any]]]
"""From a batch, of the type that the graph takes, to all the graph's outputs."""

_CUDA_PROVIDER = "CUDAExecutionProvider"
_OPENVINO_KERNELS = 1000
"""How many prepared kernels OpenVINO keeps. Each new shape adds some, and its own limit takes gigabytes."""

log = logging.getLogger(__name__)


def runner_for(graph: Any, runtime: str, device: str, *, half: bool = False) -> Runner:
    """Prepare an `onnx.ModelProto` that has one input to run on a device from `pick_device`."""
    if runtime == TORCH:
        from patchcanary.detectors import pytorch

        return pytorch.runner_for(graph, device, half)
    try:
        return _in_onnxruntime(graph, device, half) if runtime == ONNXRUNTIME else _in_openvino(graph, half)
    except PatchcanaryError:
        raise
    except Exception as error:
        raise explained(error, f"{runtime} cannot run this model: try another --runtime") from error


def pick_device(name: str | None, runtime: str) -> str:
    """The device of this name, if the runtime can use it. With no name, CUDA where it works and else the CPU."""
    if runtime == TORCH:
        require_pytorch("--runtime torch")
        from patchcanary.detectors import pytorch

        return pytorch.pick_device(name)
    if name is None:
        return "cuda" if runtime == ONNXRUNTIME and _onnxruntime_has_cuda() else "cpu"
    if name == "cpu":
        return name
    if runtime == OPENVINO or not re.fullmatch(r"cuda(:\d+)?", name):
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
    return runtime == OPENVINO and "BF16" in _openvino().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def thread_count() -> int:
    """OMP_NUM_THREADS, or the cores that an affinity or a container's quota leaves, or 0 for a runtime's own choice."""
    stated = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if stated.isdecimal() and int(stated):
        return int(stated)
    allowed = cv2.getNumberOfCPUs()
    return allowed if allowed < (os.cpu_count() or 1) else 0


@cache
def _onnxruntime() -> Any:
    # It reports to its makers as it starts, unless the variable is set. The call covers Windows' own tracing.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


@cache
def _onnxruntime_has_cuda() -> bool:
    """The provider is listed even where its libraries or the GPU are missing, so an empty graph is tried on it."""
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


def _in_onnxruntime(graph: Any, device: str, half: bool) -> Runner:
    options = _onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(), 3
    # Idle threads must leave the cores to the guard's other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A plan is kept for every shape that was ever seen, and the guard's batches have many.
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
def _openvino() -> Any:
    # Importing OpenVINO reports to its makers, unless it cannot find the package that does so.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_extra("openvino", "openvino").Core()


def _in_openvino(graph: Any, half: bool) -> Runner:
    settings = {
        # Left alone, it would choose bfloat16 on a CPU that has it.
        "INFERENCE_PRECISION_HINT": "bf16" if half else "f32",
        "INFERENCE_NUM_THREADS": thread_count(),
        "ENABLE_CPU_PINNING": False,
        "PERFORMANCE_HINT": "LATENCY",
        "CPU_RUNTIME_CACHE_CAPACITY": _OPENVINO_KERNELS,
    }
    if is_quantised(graph):
        # With its own integer kernels, OpenVINO finds nothing in the int8 files that Ultralytics writes.
        settings["LP_TRANSFORMS_MODE"] = False
    model = _openvino().read_model(graph.SerializeToString())
    request = _openvino().compile_model(model, "CPU", settings).create_infer_request()

    def run(batch: NDArray[Any]) -> Sequence[NDArray[Any]]:
        return request.infer([batch], share_inputs=True).to_tuple()

    def run_one_by_one(batch: NDArray[Any]) -> Sequence[NDArray[Any]]:
        each = [run(image[None]) for image in batch]
        return each[0] if len(each) == 1 else [np.concatenate(part) for part in zip(*each, strict=True)]

    # Every length of batch would be another shape, with kernels and memory of its own.
    return run_one_by_one if model.input(0).partial_shape[0].is_dynamic else run
