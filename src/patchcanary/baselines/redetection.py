"""How a defence that only changes the picture becomes an alarm: a protected object appears that was not there."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.core.defence import Defence
from patchcanary.core.detections import Detections
from patchcanary.core.scene import Scene
from patchcanary.core.verdict import Finding, Verdict
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import as_box


@dataclass
class Redetection(Defence):
    detector: Detector
    protected: Sequence[int]

    @abstractmethod
    def detect_again(self, scene: Scene) -> Detections:
        """What the detector finds behind this defence, in the scene's pixels."""

    @torch.no_grad()
    def judge(self, scene: Scene, rng: Generator, suspects: Tensor | None = None) -> Verdict:
        found = self.detect_again(scene).only(self.protected)
        # By class, or a false "dog" would explain away the person under it.
        known = [
            geometry.explained(it[None], scene.detections.only([class_id]).boxes)
            for it, class_id in zip(found.boxes, found.class_ids.tolist(), strict=True)
        ]
        new = found.where(~torch.tensor([bool(it) for it in known], dtype=torch.bool))
        return verdict_on(type(self).__name__.lower(), scene, new)


def verdict_on(check: str, scene: Scene, new: Detections) -> Verdict:
    """The score grows with the new objects' gain, so that a ROC can find the defence's best threshold."""
    weak = scene.weak.only(new.class_ids.tolist())
    before = torch.cat([(geometry.iou(new.boxes, weak.boxes) >= 0.5) * weak.scores, torch.zeros(len(new), 1)], 1)
    scores = (0.501 + 0.499 * (new.scores - before.amax(1)).clamp(min=0)).tolist()
    detections = scene.detections + replace(new, restored=torch.ones(len(new), dtype=torch.bool))
    return Verdict(
        status="attacked" if len(new) else "clean",
        score=max(scores, default=0.0),
        checks=(check,),
        detections=scene.in_source(detections),
        findings=tuple(
            Finding(check, it, as_box(box)) for it, box in zip(scores, scene.to_source(new.boxes), strict=True)
        ),
    )
