"""A detector that was exported to ONNX. Only its `predict`, for training, needs PyTorch."""

import ast
import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.detectors import decoding, graphs, proof
from patchcanary.detectors.base import Detector
from patchcanary.detectors.conventions import BYTES, Convention
from patchcanary.detectors.decoding import Output
from patchcanary.detectors.heads import NMS_FREE, nms_iou_of, recognise
from patchcanary.detectors.names import COCO, COCO_BY_ID, Names, for_classes
from patchcanary.detectors.runtimes import runner_for
from patchcanary.detectors.weight_change import WeightChange
from patchcanary.ops import boxes as geometry
from patchcanary.ops.arrays import array_namespace
from patchcanary.ops.boxes import Array
from patchcanary.ops.pixels import GREY, Pixels, Shape

if TYPE_CHECKING:
    from torch import Tensor

_TRIAL_SIDE = 256
_LARGEST_SHARE = 2
"""Boxes whose centres all lie under this are shares of the input's sides, and not pixels."""


class OnnxDetector(Detector):
    """An ONNX file whose head is recognised from its outputs."""

    def __init__(
        self,
        path: Path,
        device: str,
        *,
        runtime: str,
        half: bool = False,
        head: str | None = None,
        names: Names = (),
        anchors: Sequence[float] = (),
        convention: str | None = None,
    ) -> None:
        super().__init__(path.name, (), device=device)
        self.graph, self.runtime, self.half = graphs.read_graph(path), runtime, half
        notes = {entry.key: entry.value for entry in self.graph.metadata_props}
        _refuse_what_cannot_be_guarded(self.name, self.graph, notes)
        self._read_input(notes)
        self.quantised = graphs.is_quantised(self.graph)
        self.run = runner_for(self.graph, runtime, device, half=half)
        self.convention = Convention(pixels=BYTES) if self.dtype == np.uint8 else Convention()
        shape = self.fixed_shape or (_TRIAL_SIDE, _TRIAL_SIDE)
        output = Output(self._outputs(np.full((1, *shape, 3), GREY, np.uint8)), shape, anchors=anchors)
        stated_head = head or ("nms-free" if notes.get("end2end") == "True" and NMS_FREE.classes(output) == 0 else None)
        self._read_output(output, stated_head, names or _noted(notes, "names", ()))
        self.nms_iou = nms_iou_of(self.head, output, stated=head, noted=notes)
        self.convention = proof.working_convention(self) if convention is None else self.convention.told(convention)
        if self.dtype == np.uint8 and self.convention.pixels != BYTES:
            raise PatchcanaryError(f"{self.name} takes uint8 pixels, which are 0..255: fix --convention")
        self._note_defaults()

    def infer(self, images: Pixels) -> Predictions:
        return self._decode(self._outputs(images), images.shape[1:3])

    def infer_above(self, images: Pixels, floor: float) -> Predictions:
        outputs = self._outputs(images)
        if self.head.decode is decoding.rows_with_objectness:
            # No score exceeds its row's objectness. A NaN fails the comparison, so it stays and is reported.
            hopeless = (outputs[0][..., 4] <= floor).all(0)
            outputs = [outputs[0][:, ~hopeless]]
        return self._decode(outputs, images.shape[1:3])

    def predict(self, images: "Tensor") -> Predictions:
        import torch

        if images.requires_grad:
            outputs = self._through(self._with_gradients, 255 * images)
        else:
            arrays = self._through(self._run_arrays, (255 * images).cpu().numpy())
            outputs = [torch.from_numpy(it).to(images.device) for it in arrays]
        return self._decode(outputs, images.shape[2:])

    def with_change(self, change: WeightChange) -> Detector | None:
        if (graph := graphs.with_change(self.graph, change)) is None:
            return None
        changed = copy.copy(self)
        vars(changed).pop("_with_gradients", None)
        changed.graph, changed.run = graph, runner_for(graph, self.runtime, self.device, half=self.half)
        return changed

    def resized_shape(self, height: int, width: int) -> Shape:
        if self.head.placing == "stretch":
            return self.padded_shape(self.size, self.size)
        return super().resized_shape(height, width)

    def padded_shape(self, height: int, width: int) -> Shape:
        shape = super().padded_shape(height, width)
        # An NMS-free graph takes its best 300 cells, and fails on an input that has fewer.
        if self.head is NMS_FREE and shape[0] * shape[1] * (1 / 8**2 + 1 / 16**2 + 1 / 32**2) < 300:
            return super().padded_shape(max(height, 128), max(width, 128))
        return shape

    def _decode(self, outputs: Sequence[Array], shape: Sequence[int]) -> Predictions:
        output = Output(outputs, (shape[0], shape[1]), len(self.class_names), self.anchors)
        found = self.head.decode(output)
        return Predictions(output.in_pixels(found.boxes), found.scores) if self.convention.relative_boxes else found

    def _outputs(self, images: Pixels) -> list[Array]:
        planes = images.transpose(0, 3, 1, 2)
        # Bytes are quicker to reorder than the floats that they become.
        return self._through(self._run_arrays, planes if self.channels_last else np.ascontiguousarray(planes))

    def _through(self, run: Callable[[Array], list[Array]], planes: Array) -> list[Array]:
        """The graph's outputs for (B, 3, H, W) RGB values in 0..255, however many images it takes at once."""
        xp = array_namespace(planes)
        inputs = self.convention.prepare(planes)
        inputs = xp.permute_dims(inputs, (0, 2, 3, 1)) if self.channels_last else inputs
        if self.batch in (None, len(inputs)):
            return run(inputs)
        filled = xp.concat([inputs, *[inputs[:1]] * (-len(inputs) % self.batch)])
        chunks = [run(filled[start : start + self.batch]) for start in range(0, len(filled), self.batch)]
        return [xp.concat(parts)[: len(inputs)] for parts in zip(*chunks, strict=True)]

    def _run_arrays(self, inputs: Array) -> list[Array]:
        if self.dtype == np.uint8 and inputs.dtype != np.uint8:
            inputs = inputs.round()
        return [np.asarray(it, np.float32) for it in self.run(np.ascontiguousarray(inputs, self.dtype))]

    @cached_property
    def _with_gradients(self) -> Callable[["Tensor"], list["Tensor"]]:
        import torch

        from patchcanary.detectors.pytorch import Differentiable

        run, shape = Differentiable(self.graph, self.device), self.fixed_shape or (_TRIAL_SIDE, _TRIAL_SIDE)
        trial = torch.full((1, 3, *shape), float(GREY), requires_grad=True)
        advice = "fit or attack the checkpoint that it came from, whose guard serves the export too"
        try:
            has_gradients = self._decode(self._through(run, trial), shape).scores.requires_grad
        except Exception as error:
            raise PatchcanaryError(f"{self.name} cannot be differentiated ({first_line(error)}): {advice}") from error
        if not has_gradients:
            raise PatchcanaryError(f"{self.name} cannot be differentiated: {advice}")
        return run

    def _read_input(self, notes: dict[str, str]) -> None:
        axes, self.dtype = graphs.input_shape(self.graph), graphs.input_type(self.graph)
        if len(axes) != 4 or 3 not in (axes[1], axes[3]):
            raise PatchcanaryError(f"{self.name} takes an input of shape {axes}, not colour images: give a detector")
        if self.dtype.kind != "f" and self.dtype != np.uint8:
            raise PatchcanaryError(f"{self.name} takes {self.dtype} pixels: export it with a float or a uint8 input")
        self.batch, self.channels_last = axes[0], axes[1] != 3
        height, width = axes[1:3] if self.channels_last else axes[2:]
        self.fixed_shape = (height, width) if height and width else None
        self.size = int(np.max(self.fixed_shape or _noted(notes, "imgsz", 640)))
        self.stride = max(int(np.max(_noted(notes, "stride", 32))), 32)
        for entry in graphs.inputs_of(self.graph)[1:]:
            # D-FINE scales its boxes to the width and height that it is told.
            if entry.name != "orig_target_sizes" or not self.fixed_shape:
                raise PatchcanaryError(f"{self.name} needs the input {entry.name!r} too: wrap it in a Detector")
            graphs.fix_input(self.graph, entry, [self.fixed_shape[::-1]])

    def _read_output(self, output: Output, stated_head: str | None, names: Names) -> None:
        self.head = recognise(self.name, output, stated=stated_head, classes=len(names or COCO))
        count = self.head.classes(output) or 0
        if not (names := names or {len(it): it for it in (COCO, COCO_BY_ID)}.get(count, ())):
            raise PatchcanaryError(f"{self.name} does not name its classes: pass --names FILE, with one on each line")
        self.class_names = for_classes(names, count, self.name)
        if self.head.anchors and not output.anchors and (count != len(COCO) or len(output.tensors) == 2):
            raise PatchcanaryError(f"{self.name} does not hold its anchors: give them with --anchors W,H,W,H,...")
        self.anchors = output.anchors or self.head.anchors
        self.centred = self.head.placing != "corner"
        self.rows_are_cells = self.head.nms_iou is not None and not self.quantised
        self.confidence, self.multi_label = self.head.confidence, self.head.multi_label
        try:
            boxes = self._decode(output.tensors, output.shape).boxes
        except ValueError as error:
            raise PatchcanaryError(f"the anchors do not fit {self.name} ({first_line(error)})") from error
        pixels = BYTES if self.dtype == np.uint8 else self.head.convention.pixels
        relative = bool(geometry.centres(boxes).max() < _LARGEST_SHARE)
        self.convention = replace(self.head.convention, pixels=pixels, relative_boxes=relative)


def _noted(notes: dict[str, str], key: str, default: Any) -> Any:
    """A value of the metadata, which Ultralytics writes as Python does. Other exporters' text is passed over."""
    try:
        value = ast.literal_eval(notes[key])
        if key == "names" and isinstance(value, dict):
            return {int(index): str(name) for index, name in value.items()}
        return [str(name) for name in value] if key == "names" else value
    except (KeyError, SyntaxError, TypeError, ValueError):
        return default


def _refuse_what_cannot_be_guarded(name: str, graph: graphs.Graph, notes: dict[str, str]) -> None:
    if any("NonMaxSuppression" in node.op_type or "NMS" in node.op_type for node in graph.graph.node):
        raise PatchcanaryError(
            f"{name} has NMS built in, which drops the weak boxes that the guard needs: "
            "export it without, as in `yolo export model=MODEL.pt format=onnx dynamic=True`, "
            "or with `postprocessing=False` for YOLO-NAS"
        )
    if notes.get("task", "detect") != "detect" or "RTDETR" in notes.get("head", ""):
        raise PatchcanaryError(f"{name} is not a YOLO detection model: give one that is")
