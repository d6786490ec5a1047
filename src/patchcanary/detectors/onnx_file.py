"""A detector that was exported to ONNX."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.detectors.base import Detector
from patchcanary.detectors.graphs import Graph, input_shape, read_graph
from patchcanary.detectors.heads import HEADS, SAME_AS, Output
from patchcanary.detectors.names import COCO
from patchcanary.detectors.runtimes import TORCH, Runner, runner_for
from patchcanary.ops.pixels import GREY

_STRETCHED = ("yolov2", "yolov4")
"""Darknet scales a frame to its input with no padding."""


class OnnxDetector(Detector):
    family = ""

    def __init__(
        self,
        path: Path,
        device: torch.device,
        *,
        runtime: str,
        half: bool = False,
        head: str | None = None,
        names: Sequence[str] = (),
        anchors: Sequence[float] = (),
    ) -> None:
        super().__init__(path.name, (), device=device)
        self.graph, self.runtime, self.half = read_graph(path), runtime, half
        notes = {entry.key: entry.value for entry in self.graph.metadata_props}
        _refuse_what_cannot_be_guarded(self.name, self.graph, notes)
        self._read_input(notes)
        self.run = runner_for(self.graph, runtime, device, half=half)
        shape = self.padded_shape(self.size, self.size)
        output = Output(self._outputs(self.run, torch.full((1, 3, *shape), GREY)), shape, anchors=anchors)
        self.family = self._recognise(output, head, notes)
        self.head = HEADS[self.family]
        self.class_names = self._names(self.head.classes(output) or 0, names or _noted_names(notes))
        if (
            self.head.anchors
            and output.first.shape[2:] != (1, 4)
            and not anchors
            and len(self.class_names) != len(COCO)
        ):
            raise PatchcanaryError(f"{self.name} does not hold its anchors: give them with --anchors W,H,W,H,...")
        self.layout = replace(output, classes=len(self.class_names), anchors=anchors or self.head.anchors)
        self.nms_iou, self.centred = self.head.nms_iou, self.family != "yolox"
        try:
            self.head.decode(self.layout)
        except RuntimeError as error:
            raise PatchcanaryError(f"the names or anchors do not fit {self.name} ({first_line(error)})") from error

    def predict(self, images: Tensor) -> Predictions:
        if self.family == "yolox":
            images = images.flip(1) * 255
        outputs = self._outputs(self._with_gradients if images.requires_grad else self.run, images)
        return self.head.decode(replace(self.layout, tensors=outputs, shape=(images.shape[2], images.shape[3])))

    def resized_shape(self, height: int, width: int) -> tuple[int, int]:
        if self.family in _STRETCHED and self.layout.first.ndim != 5:
            return self.padded_shape(self.size, self.size)
        return super().resized_shape(height, width)

    def padded_shape(self, height: int, width: int) -> tuple[int, int]:
        shape = super().padded_shape(height, width)
        # An NMS-free graph takes its best 300 cells, and fails on an input that has fewer.
        if self.family == "nms-free" and shape[0] * shape[1] * (1 / 8**2 + 1 / 16**2 + 1 / 32**2) < 300:
            return super().padded_shape(max(height, 128), max(width, 128))
        return shape

    @cached_property
    def _with_gradients(self) -> Runner:
        run = runner_for(self.graph, TORCH, self.device)
        trial = torch.full((1, 3, *self.layout.shape), GREY, requires_grad=True)
        advice = "fit or attack the checkpoint that it came from, whose guard serves the export too"
        try:
            differentiable = self._outputs(run, trial)[0].requires_grad
        except Exception as error:
            raise PatchcanaryError(f"{self.name} cannot be differentiated ({first_line(error)}): {advice}") from error
        if not differentiable:
            raise PatchcanaryError(f"{self.name} cannot be differentiated: {advice}")
        return run

    def _outputs(self, run: Runner, images: Tensor) -> list[Tensor]:
        images = images.permute(0, 2, 3, 1) if self.channels_last else images
        if self.batch in (None, len(images)):
            return run(images)
        filled = torch.cat([images, images[:1].expand(-len(images) % self.batch, -1, -1, -1)])
        parts = zip(*(run(chunk) for chunk in filled.split(self.batch)), strict=True)
        return [torch.cat(part)[: len(images)] for part in parts]

    def _read_input(self, notes: dict[str, str]) -> None:
        axes = input_shape(self.graph)
        if len(axes) != 4 or 3 not in (axes[1], axes[3]):
            raise PatchcanaryError(f"{self.name} takes an input of shape {axes}, not colour images: give a detector")
        self.batch, self.channels_last = axes[0], axes[1] != 3
        height, width = axes[1:3] if self.channels_last else axes[2:]
        self.fixed_shape = (height, width) if height and width else None
        self.size = max(self.fixed_shape or ast.literal_eval(notes.get("imgsz", "[640]")))
        self.stride = max(int(notes.get("stride", 32)), 32)

    def _recognise(self, output: Output, named: str | None, notes: dict[str, str]) -> str:
        shapes = ", ".join(str(tuple(it.shape)) for it in output.tensors)
        fitting = [family for family, head in HEADS.items() if head.classes(output) is not None]
        if named:
            family = SAME_AS.get(named.lower(), named.lower())
            if family not in HEADS:
                raise PatchcanaryError(f"there is no head {named!r}: choose from {', '.join([*HEADS, *SAME_AS])}")
            if family not in fitting:
                raise PatchcanaryError(f"{self.name} gives {shapes}, which is not the output of a {named} head")
            return family
        if "nms-free" in fitting and notes.get("end2end") == "True":
            return "nms-free"
        if not fitting:
            raise PatchcanaryError(f"{self.name} gives {shapes}, which is no known head: wrap it in a Detector")
        # Six columns could as well be another model's, or the end of a graph with its own threshold.
        if len(fitting) > 1 or fitting == ["nms-free"]:
            raise PatchcanaryError(
                f"{self.name} gives {shapes}, which is ambiguous: pass --head {' or '.join(fitting)}"
            )
        return fitting[0]

    def _names(self, count: int, names: Sequence[str]) -> tuple[str, ...]:
        if not names and count != len(COCO):
            raise PatchcanaryError(f"{self.name} does not name its classes: pass --names FILE, with one on each line")
        if names and count not in (0, len(names)):
            raise PatchcanaryError(f"{self.name} has {count} classes, and {len(names)} names were given: fix --names")
        return tuple(names or COCO)


def _noted_names(notes: dict[str, str]) -> list[str]:
    names = ast.literal_eval(notes.get("names", "[]"))
    return [
        str(name) for name in ([names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names)
    ]


def _refuse_what_cannot_be_guarded(name: str, graph: Graph, notes: dict[str, str]) -> None:
    if any("NonMaxSuppression" in node.op_type or "NMS" in node.op_type for node in graph.graph.node):
        raise PatchcanaryError(
            f"{name} has NMS built in, which drops the weak boxes that the guard needs: "
            "export it without, as in `yolo export model=MODEL.pt format=onnx dynamic=True`"
        )
    if notes.get("task", "detect") != "detect" or "RTDETR" in notes.get("head", ""):
        raise PatchcanaryError(f"{name} is not a YOLO detection model: give one that is")
