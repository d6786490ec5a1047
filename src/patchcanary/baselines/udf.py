"""The Universal Defensive Frame (Yu et al. 2022), after its abstract: no code of its authors was at hand."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.attacks.objectives import visibility
from patchcanary.attacks.placement import CENTRED
from patchcanary.attacks.rendering import SHARP
from patchcanary.baselines.redetection import Redetection
from patchcanary.core.detections import Detections, Predictions, log_odds
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import GREY
from patchcanary.ops.sampling import pick
from patchcanary.probes.presence import presence
from patchcanary.training.loop import Run, optimise
from patchcanary.training.picture import LearnedPicture
from patchcanary.training.tensors import resize, to_tensor
from patchcanary.training.victims import Victim

_BORDER = 0.14
"""The frame's width, as a share of the detector's input."""
_STEPS_IN_A_TURN = 10


def grey_frame(detector: Detector) -> Tensor:
    return torch.full((3, detector.size, detector.size), GREY)


@dataclass
class Udf(Redetection):
    frame: Tensor

    def predict(self, image: Tensor) -> Predictions:
        """For the (3, H, W) image inside the frame, with boxes in the image's own pixels."""
        (height, width), side = image.shape[1:], self.frame.shape[1]
        gain = side * (1 - 2 * _BORDER) / max(height, width)
        inner = resize(image, max(round(height * gain), 1), max(round(width * gain), 1))
        top, left = (side - inner.shape[1]) // 2, (side - inner.shape[2]) // 2
        framed = self.frame.clone()
        framed[:, top : top + inner.shape[1], left : left + inner.shape[2]] = inner
        found = self.detector(framed[None])
        boxes = (found.boxes - torch.tensor([left, top] * 2)) / gain
        # What the detector sees in the frame itself is no object of the picture.
        inside = geometry.ioa(boxes.detach(), torch.tensor([[[0.0, 0, width, height]]])) > 0.6
        return Predictions(boxes, found.scores * inside)

    def detect_again(self, scene: Scene) -> Detections:
        found = self.detector.select(self.predict(to_tensor(scene.pixels))[0])
        return found.with_boxes(geometry.clip(found.boxes, *scene.shape))


def train_frame(
    detector: Detector, protected: Sequence[int], victims: Sequence[Victim], patches: Sequence[Tensor], run: Run
) -> Tensor:
    """A patch attacks the framed picture and the frame shields it, in turns."""
    frame, rival = LearnedPicture(grey_frame(detector)), LearnedPicture(patches[0][:3])
    plain, step = Udf(detector, protected, grey_frame(detector)), 0
    answers: dict[int, Detections] = {}

    def loss_at(rng: Generator, spent: float) -> Tensor:
        nonlocal step
        step += 1
        victim, attacking = pick(victims, rng), step // _STEPS_IN_A_TURN % 3 == 2
        image = to_tensor(victim.scene.pixels)
        patch = rival() if attacking else pick([rival().detach(), *patches], rng)
        worn = SHARP.draw(image, patch, CENTRED.box_on(victim.box, rng), rng)[0]
        if attacking:
            found = Udf(detector, protected, frame().detach()).predict(worn)
            return visibility(found, victim.box[None], protected, detector.confidence)
        if id(victim.scene) not in answers:
            with torch.no_grad():
                answers[id(victim.scene)] = detector.select(plain.predict(image)[0]).only(protected)
        clean = answers[id(victim.scene)]
        found = Udf(detector, protected, frame()).predict(worn if rng.random() < 0.75 else image)
        # By box and not by row, since the rows of two passes need not be the same objects.
        each = Predictions(found.boxes.expand(len(clean), -1, -1), found.scores.expand(len(clean), -1, -1))
        missing = functional.softplus(1 - presence(each, clean.boxes, clean.class_ids, softness=0.3)).sum()
        new = ~geometry.explained(found.boxes[0].detach(), torch.cat([clean.boxes, victim.box[None]]))
        invented = log_odds(found.scores[0][:, list(protected)].amax(1)).where(new, -30.0).max()
        return missing + functional.softplus(invented + 1)

    def project(spent: float) -> None:
        frame.project()
        rival.project()

    optimise(nn.ModuleList([frame, rival]), loss_at, run, rate=0.03, after_step=project)
    return frame().detach()
