"""Reading the three formats of model file: ONNX, TFLite and OpenVINO IR."""

import ast
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchcanary.core.errors import PatchcanaryError, blaming, import_extra
from patchcanary.core.files import read_text
from patchcanary.detectors import runtimes
from patchcanary.detectors.names import Names, read_names

RUNTIME_BY_SUFFIX = {".onnx": runtimes.ONNXRUNTIME, ".tflite": "litert", ".xml": runtimes.OPENVINO}


@dataclass(frozen=True)
class Network:
    """A model file that is ready to run, with the facts that the file states."""

    run: runtimes.Runner
    input_shape: Sequence[int | None]
    """None for an axis of any length."""
    input_type: np.dtype[Any]
    metadata: Mapping[str, Any]
    """Under Ultralytics' keys, such as `names`, `imgsz` and `stride`."""
    quantised: bool
    has_nms: bool
    graph: runtimes.Graph = None
    """Only an ONNX file has a graph here. Gradients and a hardened copy need one."""

    @property
    def names(self) -> Names:
        """The class names in the metadata, if it has any."""
        names = self.metadata.get("names")
        return read_names(names) if isinstance(names, dict | list | tuple) else ()

    def largest(self, key: str, default: int) -> int:
        """A number in the metadata, or the largest of a list of numbers."""
        value = self.metadata.get(key)
        return int(np.max(value)) if isinstance(value, int | float | list | tuple) else default


def read_network(path: Path, runtime: str, device: str, half: bool) -> Network:
    """Load a model file. Only an ONNX file has a choice of runtime and device."""
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return _read_onnx(path, runtime, device, half)
    if runtime != RUNTIME_BY_SUFFIX[suffix]:
        raise PatchcanaryError(f"{path.name} runs only in {RUNTIME_BY_SUFFIX[suffix]}: leave out --runtime")
    return _read_tflite(path) if suffix == ".tflite" else _read_openvino(path, half)


def _read_onnx(path: Path, runtime: str, device: str, half: bool) -> Network:
    graph = runtimes.read_graph(path)
    shape = runtimes.input_shape(graph)
    images, *other_inputs = runtimes.inputs_of(graph)
    for entry in other_inputs:
        # D-FINE scales its boxes to the width and height in this input.
        if entry.name != "orig_target_sizes" or None in shape[2:]:
            raise PatchcanaryError(f"{path.name} needs the input {entry.name!r} too: wrap it in a function")
        runtimes.fix_input(graph, entry, [shape[:1:-1]])
    metadata = {entry.key: _literal(entry.value) for entry in graph.metadata_props}
    has_nms = any("NonMaxSuppression" in node.op_type or "NMS" in node.op_type for node in graph.graph.node)
    run = runtimes.runner_for(graph, runtime, device, half=half)
    return Network(run, shape, runtimes.type_of(images), metadata, runtimes.is_quantised(graph), has_nms, graph)


def _read_openvino(path: Path, half: bool) -> Network:
    with blaming(f"{path} is damaged or is not OpenVINO IR: export it again, and keep its .bin file beside it"):
        model, yaml = runtimes.openvino_core().read_model(path), import_extra("yaml", "openvino")
        images, metadata_file = model.input(), path.with_name("metadata.yaml")
        metadata = yaml.safe_load(read_text(metadata_file)) if metadata_file.exists() else {}
        shape = [axis.get_length() if axis.is_static else None for axis in images.partial_shape]
        operators = {operator.get_type_name() for operator in model.get_ops()}
        has_nms = any(name.startswith("NonMaxSuppression") for name in operators)
        run, input_type = runtimes.openvino_runner(model, half), images.element_type.to_dtype()
        return Network(run, shape, input_type, dict(metadata), "FakeQuantize" in operators, has_nms)


def _read_tflite(path: Path) -> Network:
    litert, threads = import_extra("ai_edge_litert.interpreter", "tflite"), runtimes.thread_count() or os.cpu_count()
    with blaming(f"{path} is damaged, or needs an accelerator such as a Coral: wrap such a model in a function"):
        interpreter = litert.Interpreter(model_content=path.read_bytes(), num_threads=threads)
        interpreter.allocate_tensors()
        [images], outputs = interpreter.get_input_details(), interpreter.get_output_details()
    # A uint8 input takes the pixels as they are. A signed one takes quantised floats.
    takes_integers = np.issubdtype(images["dtype"], np.signedinteger)

    def run(batch: NDArray[Any]) -> list[NDArray[Any]]:
        if takes_integers:
            (scale, zero_point), limits = images["quantization"], np.iinfo(images["dtype"])
            batch = (batch / scale + zero_point).round().clip(limits.min, limits.max).astype(images["dtype"])
        interpreter.set_tensor(images["index"], batch)
        interpreter.invoke()
        results = ((interpreter.get_tensor(output["index"]), *output["quantization"]) for output in outputs)
        return [(values - np.float32(zero_point)) * scale if scale else values for values, scale, zero_point in results]

    metadata = _tflite_metadata(path)
    quantised = any(tensor["quantization_parameters"]["scales"].size for tensor in interpreter.get_tensor_details())
    input_type = np.dtype(np.float32 if takes_integers else images["dtype"])
    has_nms = bool(metadata.get("args", {}).get("nms"))
    return Network(run, images["shape"].tolist(), input_type, metadata, quantised, has_nms)


def _tflite_metadata(path: Path) -> dict[str, Any]:
    """The zip archive at the end of the file holds Ultralytics' metadata, or TensorFlow's label map."""
    with suppress(zipfile.BadZipFile, IndexError, SyntaxError, ValueError), zipfile.ZipFile(path) as archive:
        text = archive.read(archive.namelist()[0]).decode()
        if text.startswith("{"):  # Ultralytics wrote a Python literal before it wrote JSON.
            return ast.literal_eval(text) if text.startswith("{'") else json.loads(text)
        return {"names": text.strip().splitlines()}
    return {}


def _literal(text: str) -> Any:
    """Ultralytics writes each value as a Python literal. Other text is returned as it is."""
    with suppress(SyntaxError, TypeError, ValueError):
        return ast.literal_eval(text)
    return text
