"""The patch segmenter, after Segment and Complete (Liu et al. 2022), as an ONNX graph that needs no PyTorch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.files import ASSETS, write_atomically
from patchcanary.detectors.runtimes import ONNXRUNTIME, OPENVINO, fix_input, read_graph, runner_for
from patchcanary.ops.boxes import Floats
from patchcanary.ops.packing import in_batches
from patchcanary.ops.pixels import Pixels, pad, shrink

SHIPPED_SEGMENTER = ASSETS / "segmenter.safetensors"
SEGMENTER_GRAPH = ASSETS / "segmenter.onnx"
"""The network with no weights. Its inputs after the first are the weights, by the names that they are stored under."""
CELL = 4
"""The side of one output cell, in input pixels."""
STRIDE, PAD_VALUE = 32, 128
"""Inputs are padded to a multiple of the stride, on the right and below."""


@dataclass(frozen=True)
class SegmenterWeights:
    """What a guard file or a segmenter file holds. Frames are scaled to a longer side of `size` pixels."""

    arrays: dict[str, NDArray[Any]]
    size: int = 384

    @classmethod
    def load(cls, path: Path = SHIPPED_SEGMENTER) -> "SegmenterWeights":
        """Read a file from `train-segmenter`."""
        try:
            with safetensors.safe_open(path, "np") as file:
                size = json.loads(file.metadata()["patchcanary_segmenter"])["size"]
            return cls(safetensors.numpy.load_file(path), size)
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise PatchcanaryError(
                f"{path} is not a segmenter: make one with `patchcanary train-segmenter` ({first_line(error)})"
            ) from error

    def save(self, path: Path) -> None:
        """Write the file that `load` reads."""
        metadata = {"patchcanary_segmenter": json.dumps({"size": self.size})}
        write_atomically(path, safetensors.numpy.save(self.arrays, metadata))


class Segmenter:
    """Gives the probability that each cell of an image is part of a patch.

    It runs on the CPU: in OpenVINO where the detector's `runtime` is that, and otherwise in ONNX Runtime.
    """

    def __init__(self, weights: SegmenterWeights, runtime: str = ONNXRUNTIME) -> None:
        self.weights, graph = weights, read_graph(SEGMENTER_GRAPH)
        for entry in graph.graph.input[1:]:
            if entry.name not in weights.arrays:
                raise PatchcanaryError(f"the segmenter has no weights for {entry.name}: train it again")
            fix_input(graph, entry, weights.arrays[entry.name])
        self._run = runner_for(graph, OPENVINO if runtime == OPENVINO else ONNXRUNTIME, "cpu")

    def on_frames(self, frames: Sequence[Pixels]) -> list[Floats]:
        """For each frame, a coarse (rows, columns) map that spans it."""
        return self.on_windows([shrink(pixels, self.weights.size) for pixels in frames])

    def on_windows(self, images: Sequence[Pixels]) -> list[Floats]:
        """The same for images that are taken at their own size, with one value for each `CELL` x `CELL` pixels."""
        return in_batches(self._on_batch, images)

    def _on_batch(self, images: Pixels) -> Floats:
        height, width = images.shape[1:3]
        shape = height + -height % STRIDE, width + -width % STRIDE
        [maps] = self._run(np.stack([pad(image, shape, value=PAD_VALUE) for image in images]))
        if np.isnan(maps).any():
            raise PatchcanaryError("the segmenter gave values that are not numbers: fit the guard again")
        return maps[:, : -(-height // CELL), : -(-width // CELL)]
