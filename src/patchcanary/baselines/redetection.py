"""How a defence that only changes the picture becomes an alarm: a protected object appears that was not there."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator

from patchcanary.core.defence import Defence
from patchcanary.core.detections import Detections
from patchcanary.core.scene import Scene
from patchcanary.core.verdict import Finding, Verdict
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats, as_box

_SAME_OBJECT, _PART_OF_IT = 0.45, 0.8
"""A box with this IoU with a detection, or with this share of itself inside it, is not new."""


@dataclass
class Redetection(Defence):
    """A subclass supplies `detect_again`. `protected` are class ids."""

    detector: Detector
    protected: Sequence[int]

    @abstractmethod
    def detect_again(self, scene: Scene) -> Detections:
        """What the detector finds behind this defence, in the scene's pixels."""

    @torch.no_grad()
    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """Attacked if a protected object is new, which is then restored."""
        new = new_objects(self.detect_again(scene).only(self.protected), scene.detections)
        return verdict_on(type(self).__name__.lower(), scene, new)


class NoDefence(Defence):
    """The bare detector, as a control."""

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """Always clean."""
        return Verdict("clean", 0.0, detections=scene.in_source(scene.detections))


def new_objects(found: Detections, known: Detections) -> Detections:
    """Those that no known object of their own class explains. A false "dog" must not excuse the person under it."""
    overlapping = geometry.duplicates(found.boxes, known.boxes, overlap=_SAME_OBJECT, inside=_PART_OF_IT)
    same_class = found.class_ids[:, None] == known.class_ids
    return found.where(~(overlapping & same_class).any(1))


def alarm_scores(scene: Scene, new: Detections) -> Floats:
    """(N,) scores over 0.5 that grow with each new object's gain, so that a ROC can find the best threshold."""
    weak = scene.weak.only(new.class_ids.tolist())
    same_place = geometry.iou(new.boxes, weak.boxes) >= 0.5
    before = (same_place * weak.scores).max(1, initial=0)
    return 0.501 + 0.499 * (new.scores - before).clip(min=0)


def as_restored(new: Detections) -> Detections:
    """The same objects, marked as brought back by the defence."""
    return replace(new, restored=np.ones(len(new), bool))


def verdict_on(check: str, scene: Scene, new: Detections) -> Verdict:
    """One finding on each new object, which is in the scene's pixels."""
    scores, boxes = alarm_scores(scene, new).tolist(), scene.to_source(new.boxes)
    findings = [Finding(check, score, as_box(box)) for score, box in zip(scores, boxes, strict=True)]
    return verdict_from(findings, (check,), scene.in_source(scene.detections + as_restored(new)))


def verdict_from(results: Sequence[Finding], checks: tuple[str, ...], detections: Detections) -> Verdict:
    """The results that score over 0.5 are the alarms. All boxes are in the source's pixels."""
    findings = tuple(it for it in results if it.score > 0.5)
    score = max((it.score for it in results), default=0.0)
    return Verdict("attacked" if findings else "clean", score, checks, detections, findings)
