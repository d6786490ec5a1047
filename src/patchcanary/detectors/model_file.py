"""A detector in an ONNX, TFLite or OpenVINO file. Only its `predict`, for training, needs PyTorch."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, blaming
from patchcanary.core.files import ASSETS
from patchcanary.detectors import decoding, runtimes
from patchcanary.detectors.base import Detector
from patchcanary.detectors.decoding import LARGEST_RELATIVE, Output
from patchcanary.detectors.formats import Network, read_network
from patchcanary.detectors.heads import BYTES, NMS_FREE, UNIT, Convention, nms_iou_of, recognise
from patchcanary.detectors.names import COCO, COCO_BY_ID, Names, for_classes, without_background
from patchcanary.detectors.weight_change import WeightChange
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Array, array_namespace
from patchcanary.ops.pixels import GREY, Pixels, Shape, paste, resize

if TYPE_CHECKING:
    from torch import Tensor

_TRIAL_SHAPE = 256, 256
_PORTRAIT_BOXES = geometry.stack([(4, 32, 168, 224), (172, 80, 254, 176)])
_LEAST_SCORE, _LEAST_IOU = 0.25, 0.5
_LEAST_REACTION = 30
"""In pixels. The test picture moves some box of a YOLO by over 150, but by about 10 if it is 255 times too faint."""

log = logging.getLogger(__name__)


class FileDetector(Detector):
    """A model file. Its head and its input convention are recognised by running it on a test picture."""

    convention: Convention

    def __init__(
        self,
        path: Path,
        device: str,
        runtime: str,
        half: bool,
        head: str | None,
        names: Names,
        anchors: Sequence[float],
        convention: str | None,
    ) -> None:
        super().__init__(path.name, (), device=device)
        network = read_network(path, runtime, device, half)
        if network.metadata.get("task", "detect") != "detect" or "RTDETR" in str(network.metadata.get("head")):
            raise PatchcanaryError(f"{self.name} is not a YOLO detection model: give one that is")
        self.run, self.graph, self.quantised = network.run, network.graph, network.quantised
        self.runtime, self.half = runtime, half
        self._read_input(network)
        shape = self.fixed_shape or _TRIAL_SHAPE
        output = Output(self._outputs(resize(_trial_picture(), *shape)[None]), shape, anchors=anchors)
        self._read_output(output, network, head, names or network.names)
        self.convention = self._working_convention() if convention is None else self.convention.told(convention)
        if self.dtype == np.uint8 and self.convention.pixels != BYTES:
            raise PatchcanaryError(f"{self.name} takes uint8 pixels, which are 0..255: fix --convention")
        self._mark_as_defaults()

    def infer(self, images: Pixels) -> Predictions:
        return self._decode(self._outputs(images), images.shape[1:3])

    def infer_above(self, images: Pixels, floor: float) -> Predictions:
        outputs = self._outputs(images)
        if self.head.decode is decoding.rows_with_objectness:
            # No score exceeds its row's objectness. A NaN fails the comparison, so it stays and is reported.
            is_too_faint = (outputs[0][..., 4] <= floor).all(0)
            outputs = [outputs[0][:, ~is_too_faint]]
        return self._decode(outputs, images.shape[1:3])

    def predict(self, images: "Tensor") -> Predictions:
        import torch

        if images.requires_grad:
            outputs = self._run_batches(self._differentiable, 255 * images)
        else:
            arrays = self._run_batches(self._run_arrays, (255 * images).cpu().numpy())
            outputs = [torch.from_numpy(array).to(images.device) for array in arrays]
        return self._decode(outputs, images.shape[2:])

    def with_change(self, change: WeightChange) -> Detector | None:
        if self.graph is None or (graph := runtimes.with_change(self.graph, change)) is None:
            return None
        changed = copy.copy(self)
        vars(changed).pop("_differentiable", None)
        changed.graph, changed.run = graph, runtimes.runner_for(graph, self.runtime, self.device, half=self.half)
        return changed

    def padded_shape(self, height: int, width: int) -> Shape:
        shape = super().padded_shape(height, width)
        # An NMS-free graph takes its best 300 cells, and fails on an input that has fewer.
        if self.head is NMS_FREE and shape[0] * shape[1] * (1 / 8**2 + 1 / 16**2 + 1 / 32**2) < 300:
            return super().padded_shape(max(height, 128), max(width, 128))
        return shape

    def _decode(self, outputs: Sequence[Array], shape: Sequence[int]) -> Predictions:
        output = Output(outputs, (shape[0], shape[1]), len(self.class_names), self.anchors)
        found = self.head.decode(output)
        # The test picture may have given no final boxes, so their unit is read from each result.
        relative = self.convention.relative_boxes or (self.final_boxes_only and (found.boxes < LARGEST_RELATIVE).all())
        return Predictions(found.boxes * output.constant(output.shape[::-1] * 2), found.scores) if relative else found

    def _outputs(self, images: Pixels) -> list[Array]:
        planes = images.transpose(0, 3, 1, 2)
        # Bytes are quicker to reorder than the floats that they become.
        return self._run_batches(self._run_arrays, planes if self.channels_last else np.ascontiguousarray(planes))

    def _run_batches(self, run: Callable[[Array], list[Array]], planes: Array) -> list[Array]:
        """The outputs for (B, 3, H, W) RGB values in 0..255, split or filled up to the file's batch size."""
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
        return [np.asarray(output, np.float32) for output in self.run(np.ascontiguousarray(inputs, self.dtype))]

    @cached_property
    def _differentiable(self) -> Callable[["Tensor"], list["Tensor"]]:
        import torch

        from patchcanary.detectors.pytorch import Differentiable

        advice = f"{self.name} cannot be differentiated: fit or attack the checkpoint that it came from"
        if self.graph is None or self.final_boxes_only:
            raise PatchcanaryError(advice)
        with blaming(advice):
            run, shape = Differentiable(self.graph, self.device), self.fixed_shape or _TRIAL_SHAPE
            trial = torch.full((1, 3, *shape), float(GREY), requires_grad=True)
            if not self._decode(self._run_batches(run, trial), shape).scores.requires_grad:
                raise PatchcanaryError(advice)
        return run

    def _read_input(self, network: Network) -> None:
        axes, self.dtype = network.input_shape, network.input_type
        if len(axes) != 4 or (axes[1] not in (3, None) and axes[3] != 3):
            raise PatchcanaryError(f"{self.name} takes an input of shape {axes}, not colour images: give a detector")
        if self.dtype.kind != "f" and self.dtype != np.uint8:
            raise PatchcanaryError(f"{self.name} takes {self.dtype} pixels: export it with a float or a uint8 input")
        self.batch, self.channels_last = axes[0], axes[1] != 3 and axes[3] == 3
        height, width = axes[1:3] if self.channels_last else axes[2:]
        self.fixed_shape = (height, width) if height and width else None
        self.size = max(self.fixed_shape or [network.largest("imgsz", default=640)])
        self.stride = max(network.largest("stride", default=32), 32)
        self.convention = Convention(pixels=BYTES if self.dtype == np.uint8 else UNIT)

    def _read_output(self, output: Output, network: Network, stated_head: str | None, names: Names) -> None:
        head = self.head = recognise(self.name, output, network, stated=stated_head, classes=len(names or COCO))
        if head.final and self.batch not in (None, 1):
            raise PatchcanaryError(f"{self.name} has NMS built in and a batch of {self.batch}: export it with batch=1")
        count = head.classes(output) or 0
        if not (names := names or {len(COCO): COCO, len(COCO_BY_ID): COCO_BY_ID}.get(count, ())):
            raise PatchcanaryError(f"{self.name} does not name its classes: pass --names FILE, with one on each line")
        self.class_names = for_classes(without_background(names) if head.skips_background else names, count, self.name)
        if head.anchors and not output.anchors and (count != len(COCO) or len(output.tensors) == 2):
            raise PatchcanaryError(f"{self.name} does not hold its anchors: give them with --anchors W,H,W,H,...")
        self.anchors = output.anchors or head.anchors
        self.centred, self.stretches = head.placing != "corner", head.placing == "stretch"
        self.confidence, self.multi_label, self.final_boxes_only = head.confidence, head.multi_label, head.final
        self.nms_iou = nms_iou_of(head, output, stated=stated_head, metadata=network.metadata)
        self.rows_are_cells = self.nms_iou is not None and not self.quantised
        with blaming(f"the anchors do not fit {self.name}"):
            boxes = self._decode(output.tensors, output.shape).boxes
        relative = not head.final and bool(geometry.centres(boxes).max() < LARGEST_RELATIVE)
        pixels = BYTES if self.dtype == np.uint8 else head.convention.pixels
        self.convention = replace(head.convention, pixels=pixels, relative_boxes=relative)

    def _working_convention(self) -> Convention:
        """The family's convention, or the same with the other range of pixels if only that passes the test picture.

        With the wrong range the model would find nothing, and every frame would be called clean.
        """
        usual, trial = self.convention, copy.copy(self)
        other = replace(usual, pixels=UNIT if usual.pixels == BYTES else BYTES)
        knows_people = "person" in map(str.casefold, self.class_names)
        for convention in [usual] if self.dtype == np.uint8 else [usual, other]:
            trial.convention = convention
            if _sees_person(trial) if knows_people else _reacts_to_picture(trial):
                if convention != usual:
                    log.info("%s works only with --convention %s, so that is used", self.name, convention)
                return convention
        if knows_people:
            raise PatchcanaryError(
                f"{self.name} does not see the person in a test photo, so it would call every frame clean: check "
                f"--names and --head, or state its input and skip this test with --convention, such as {usual}"
            )
        return usual


def _trial_picture() -> Pixels:
    """The US Navy's public-domain portrait of Grace Hopper, large and small on a grey square."""
    portrait = cv2.imdecode(np.fromfile(ASSETS / "person.jpg", np.uint8), cv2.IMREAD_COLOR)
    picture = np.full((256, 256, 3), GREY, np.uint8)
    for box in _PORTRAIT_BOXES:
        picture = paste(picture, cv2.cvtColor(portrait, cv2.COLOR_BGR2RGB), box)
    return picture


def _sees_person(detector: Detector) -> bool:
    """Whether the detector finds a person at one of the portrait's places in the test picture."""
    [found] = detector.on_windows([_trial_picture()])
    is_person = found.scores[:, detector.class_ids(["person"])].max(-1) > _LEAST_SCORE
    return bool((geometry.iou(found.boxes[is_person], _PORTRAIT_BOXES) > _LEAST_IOU).any())


def _reacts_to_picture(detector: Detector) -> bool:
    """Whether the test picture moves the raw boxes from where a blank picture leaves them. Final boxes cannot tell."""
    if detector.final_boxes_only:
        return False
    picture = _trial_picture()
    [shown], [blank] = detector.on_windows([picture]), detector.on_windows([np.full_like(picture, GREY)])
    return bool(np.abs(shown.boxes - blank.boxes).max() > _LEAST_REACTION)
