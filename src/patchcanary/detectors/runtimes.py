"""Running an ONNX graph in ONNX Runtime, OpenVINO or PyTorch."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from patchcanary.core.errors import PatchcanaryError, first_line, import_extra
from patchcanary.detectors.graphs import Graph, as_module, first_input

TORCH, ONNXRUNTIME, OPENVINO = RUNTIMES = ("torch", "onnxruntime", "openvino")
Runner = Callable[[Tensor], list[Tensor]]
_SPECIAL_SHAPES, _USUAL_FROM = 10, 12
_FLOAT16 = 10
"""ONNX's number for it."""


def has_half(device: torch.device, runtime: str) -> bool:
    """Where it would only be emulated, half precision is many times slower."""
    if runtime == ONNXRUNTIME:
        providers = import_extra("onnxruntime", "onnx").get_available_providers()
        return device.type == "cuda" and "CUDAExecutionProvider" in providers
    on_gpu = device.type == "cuda" and runtime == TORCH
    return on_gpu or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def precision(device: torch.device, half: bool) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.float16 if device.type == "cuda" else torch.bfloat16, enabled=half)


def runner_for(graph: Graph, runtime: str, device: torch.device, *, half: bool = False) -> Runner:
    """From a float32 batch to the graph's outputs as float32."""
    if runtime == TORCH:
        return _in_torch(as_module(graph).float().to(device), device, half)
    try:
        run = _in_onnxruntime(graph, device, half) if runtime == ONNXRUNTIME else _in_openvino(graph, half)
    except PatchcanaryError:
        raise
    except Exception as error:
        raise PatchcanaryError(
            f"{runtime} cannot run this model ({first_line(error)}): try another --runtime"
        ) from error
    return lambda batch: list(run(batch))


def _in_torch(module: nn.Module, device: torch.device, half: bool) -> Runner:
    def run(batch: Tensor) -> list[Tensor]:
        # onnx2torch indexes in a way that PyTorch warns of.
        with precision(device, half), warnings.catch_warnings(action="ignore", category=UserWarning):
            outputs = module(batch.to(device))
        return [it.float() for it in ([outputs] if isinstance(outputs, Tensor) else outputs)]

    return run


def _in_onnxruntime(graph: Graph, device: torch.device, half: bool) -> Callable[[Any], Any]:
    onnxruntime = import_extra("onnxruntime", "onnx")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Idle threads must leave the cores to the guard's other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A plan is kept for every shape that was ever seen, and the guard's batches have many.
    options.enable_mem_pattern = False
    providers: list[Any] = ["CPUExecutionProvider"]
    if str(device).startswith("cuda") and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        if half:
            convert = import_extra("onnxruntime.transformers.float16", "onnx").convert_float_to_float16
            graph = convert(graph, keep_io_types=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=providers)
    name = first_input(graph).name
    return lambda batch: session.run(None, {name: batch})


def _in_openvino(graph: Graph, half: bool) -> Callable[[Any], Any]:
    # Importing OpenVINO reports to its makers, unless it cannot find the package that does so.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    core = import_extra("openvino", "openvino").Core()
    settings = {
        # Left alone, it would choose bfloat16 on a CPU that has it.
        "INFERENCE_PRECISION_HINT": "bf16" if half else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
        "PERFORMANCE_HINT": "LATENCY",
    }
    model, seen = core.read_model(graph.SerializeToString()), Counter[tuple[int, ...]]()
    general = core.compile_model(model, "CPU", settings).create_infer_request()
    special: dict[tuple[int, ...], Any] = {}

    def run(batch: Any) -> Any:
        """A graph of free shape is planned anew whenever the shape changes, so the usual shapes get their own."""
        shape = (1, *batch.shape[1:])
        if model.is_dynamic() and shape not in special and len(special) < _SPECIAL_SHAPES:
            seen[shape] += len(batch)
            if seen[shape] >= _USUAL_FROM:
                fixed = model.clone()
                fixed.reshape(list(shape))
                special[shape] = core.compile_model(fixed, "CPU", settings).create_infer_request()
        if shape not in special:
            return general.infer([batch], share_inputs=True).to_tuple()
        each = [special[shape].infer([image[None]], share_inputs=True).to_tuple() for image in batch]
        return each[0] if len(each) == 1 else [np.concatenate(part) for part in zip(*each, strict=True)]

    return run
