"""The three checks. Each sets up one experiment: a changed window, and how to read the detector's answer to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Detections, Predictions
from patchcanary.core.detector import Detector
from patchcanary.core.pasting import paste
from patchcanary.core.pixels import to_pixels, to_tensor
from patchcanary.core.scenes import Scene
from patchcanary.core.windows import Window
from patchcanary.guard.evidence import CANARY, REPAIR, WOODPECKER, Evidence
from patchcanary.guard.suspects import Suspect
from patchcanary.probes.bank import Canary
from patchcanary.probes.framing import Framing
from patchcanary.probes.presence import presence
from patchcanary.repair.fillers import Filler
from patchcanary.repair.regions import Region

REPAIR_WINDOW = 160
_DEADEST, _FAINTEST, _WIDER = 8.0, 0.03, 1.15


@dataclass(frozen=True)
class Experiment:
    image: Tensor
    read: Callable[[Predictions], Evidence]


def repair_window(suspect: Suspect, frame: tuple[int, int], side: int = REPAIR_WINDOW) -> Window:
    patch = suspect.patch.box
    extent = 3.5 * geometry.areas(patch).sqrt() if suspect.from_mask else 1.25 * geometry.sizes(suspect.box).max()
    zoom = side / min(max(float(extent), side / 1.6), max(*frame, side / 1.6))
    return Window.around(geometry.centres(patch), zoom, (side, side), frame)


@dataclass(frozen=True)
class Checks:
    """Every probe has a window to itself, so probes never cover each other."""

    detector: Detector
    protected: Sequence[int]
    scene: Scene

    def canary(self, canary: Canary, framing: Framing, suspect: Suspect, rng: Generator) -> Experiment:
        """Is a fragile object still seen, at its own place, on the suspect?"""
        window, place = framing.stage(suspect.box, self.scene.shape, rng)
        class_ids = torch.tensor([self.detector.class_names.index(canary.label)])

        def read(predictions: Predictions) -> Evidence:
            death = -float(presence(Predictions.stack([predictions]), place[None], class_ids))
            return Evidence(CANARY, min(death, _DEADEST), self._in_frame(window, place))

        return Experiment(paste(window.cut(self.scene.pixels), canary.picture, place), read)

    def woodpecker(self, picture: Tensor, framing: Framing, suspect: Suspect, rng: Generator) -> Experiment:
        """Does a protected object appear once a repairing patch is on the suspect?"""
        window, place = framing.stage(suspect.box, self.scene.shape, rng)
        return Experiment(
            paste(window.cut(self.scene.pixels), picture, place),
            lambda predictions: self._appearance(WOODPECKER, predictions, window, self._in_frame(window, place)),
        )

    def repair(
        self, suspect: Suspect, others: Sequence[Region], filler: Filler, side: int, *, again: bool
    ) -> Experiment:
        """Does a protected object appear once the patch is filled, and the `others` too?

        The second time the picture is mirrored, and a guessed patch is filled wider. A wider mask would take faces.
        """
        window = repair_window(suspect, self.scene.shape, side)
        pixels = to_pixels(window.cut(self.scene.pixels))
        in_view = (it for it in others if geometry.ioa(it.box[None], window.box[None]) > 0)
        for region in (*in_view, suspect.patch.grown(_WIDER if again and not suspect.from_mask else 1)):
            pixels = filler(pixels, region.with_box(window.from_frame(region.box)).mask((side, side)))

        def read(predictions: Predictions) -> Evidence:
            if again:
                predictions = Predictions(geometry.mirror(predictions.boxes, side), predictions.scores)
            return self._appearance(REPAIR, predictions, window, geometry.clip(suspect.patch.box, *self.scene.shape))

        return Experiment(to_tensor(pixels[:, ::-1] if again else pixels), read)

    @cached_property
    def labels(self) -> set[str]:
        return {self.detector.class_names[class_id] for class_id in self.scene.detections.class_ids.tolist()}

    @cached_property
    def _weak(self) -> Detections:
        return self.scene.weak.only(self.protected)

    def _in_frame(self, window: Window, boxes: Tensor) -> Tensor:
        return geometry.clip(window.to_frame(boxes), *self.scene.shape)

    def _appearance(self, check: str, predictions: Predictions, window: Window, changed: Tensor) -> Evidence:
        """The best protected object that holds the `changed` box and was not detected before, however faint."""
        scores, columns = predictions.scores[:, self.protected].max(1)
        if not len(rows := (scores > _FAINTEST).nonzero()[:, 0]):
            return Evidence(check, 0.0, changed)
        boxes = self._in_frame(window, geometry.clip(predictions.boxes[rows], window.height, window.width))
        found = Detections.of(
            boxes, scores[rows], torch.tensor(self.protected)[columns[rows]], self.detector.class_names
        )
        # An object no larger than the change is the probe or the filling itself, mistaken for one.
        is_new = (geometry.ioa(changed[None], boxes)[0] >= 0.45) & (geometry.ioa(boxes, changed[None])[:, 0] < 0.75)
        for class_id in found.class_ids.unique().tolist():
            before = self.scene.detections.only([class_id]).boxes.clamp(
                window.box[:2].repeat(2), window.box[2:].repeat(2)
            )
            # Someone whose upper half is detected above a picture that they hold is not hidden.
            in_part = ((geometry.iou(boxes, before) >= 0.3) & (geometry.ioa(before, boxes).T >= 0.85)).any(1)
            covered = geometry.explained(boxes, before) | (geometry.ioa(boxes, before).sum(1) >= 0.9)
            is_new &= (found.class_ids != class_id) | ~(in_part | covered)
        if not is_new.any():
            return Evidence(check, 0.0, changed)
        new = found.where((found.scores * is_new).argmax()[None])
        weak = self._weak
        same = (geometry.iou(weak.boxes, new.boxes)[:, 0] >= 0.5) & (weak.class_ids == new.class_ids)
        gain = max(float(new.scores) - max(weak.scores[same].tolist(), default=0.0), 0.0)
        if new.scores <= self.detector.confidence:
            return Evidence(check, gain, changed)
        return Evidence(check, gain, changed, new, self._disproved(new, predictions, window) if check == REPAIR else ())

    def _disproved(self, new: Detections, predictions: Predictions, window: Window) -> tuple[int, ...]:
        """Detections in the new object's place of which hardly a trace is left. A real chair would leave one."""
        before = self.scene.detections
        near = geometry.iou(before.boxes, window.to_frame(predictions.boxes)) >= 0.4
        traces = (predictions.scores.T[before.class_ids] * near).amax(1)
        in_place = geometry.iou(before.boxes, new.boxes)[:, 0] >= 0.4
        return tuple((in_place & (traces < self.detector.confidence / 4)).nonzero()[:, 0].tolist())
