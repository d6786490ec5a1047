"""Asking a defence for a verdict while a patch is trained, and seeing what it shows the detector meanwhile."""

from dataclasses import dataclass, replace

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.objectives import Worn
from patchcanary.core.defence import Defence
from patchcanary.core.detections import Predictions
from patchcanary.core.scene import WEAK_FLOOR, Scene
from patchcanary.core.verdict import Verdict
from patchcanary.detectors.base import LISTENER, Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import GREY, Pixels
from patchcanary.protocol.trials import HIDDEN_IOU
from patchcanary.training.tensors import resize, to_pixels


@dataclass(frozen=True)
class Query:
    """One (3, H, W) frame of the detector's size, with gradients; its (B, 4) victims and (1, H, W) patch opacity."""

    image: Tensor
    victims: Floats
    mask: Tensor

    @classmethod
    def of(cls, worn: Worn, detector: Detector) -> "Query":
        """The batch side by side. A defence takes frames, and would enlarge a training window that came alone."""
        height, width = worn.shape
        sheet = torch.cat([torch.cat(list(it), -1) for it in (worn.images, worn.masks[:, None])])
        victims = geometry.stack(geometry.moved(box, at * width, 0) for at, box in enumerate(worn.victims.numpy()))
        if detector.resized_shape(*sheet.shape[1:])[1] > sheet.shape[2]:
            margins = 0, (detector.fixed_shape or (0, detector.size))[1] - sheet.shape[2]
            sheet = torch.cat(
                [functional.pad(sheet[:3], margins, value=GREY / 255), functional.pad(sheet[3:], margins)]
            )
        sheet = resize(sheet, *detector.resized_shape(*sheet.shape[1:]))
        return cls(sheet[:3], victims * sheet.shape[1] / height, sheet[3:].detach())

    def look(self, detector: Detector) -> Scene:
        """The detector's pass over it, as if the victims were hidden already."""
        return without_victims(detector.look(to_pixels(self.image)), self.victims)


@dataclass(frozen=True)
class Shown:
    """An (H, W, 3) picture that a defence handed to a detector, and the answer, as a batch of one."""

    detector: Detector
    pixels: Pixels
    predictions: Predictions


def without_victims(scene: Scene, victims: Floats) -> Scene:
    """The scene with no detection on the (B, 4) victims. A defence does its work only where someone is missed."""
    on_victim = (geometry.iou(scene.detections.boxes, victims) >= HIDDEN_IOU).any(1)
    return replace(scene, detections=scene.detections.where(~on_victim))


def record(defence: Defence, scene: Scene, rng: Generator) -> tuple[Verdict, list[Shown]]:
    """The defence's verdict, and every picture that it showed to a detector with the scene's classes on the way."""
    shown = []

    def note(detector: Detector, images: Pixels, predictions: Predictions) -> None:
        for index, pixels in enumerate(images if detector.class_names == scene.weak.class_names else ()):
            rows = predictions[index].above(WEAK_FLOOR)
            answer = Predictions(torch.as_tensor(rows.boxes), torch.as_tensor(rows.scores))
            shown.append(Shown(detector, pixels.copy(), answer[None]))

    token = LISTENER.set(note)
    try:
        return defence.judge(scene, rng), shown
    finally:
        LISTENER.reset(token)
