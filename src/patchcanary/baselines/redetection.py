"""What rivals and a user's own defence build on: an alarm on objects that a changed picture shows, and training."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from patchcanary.core.detections import Detections, Scene
from patchcanary.core.verdict import Defence, Finding, Verdict
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Run
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats, as_box
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import Victim
from patchcanary.repair.fillers import Blanking, Filler, Removal
from patchcanary.repair.regions import Mask, Region

_SAME_OBJECT, _PART_OF_OBJECT = 0.45, 0.8
"""A box with this IoU with a detection, or with this share of itself inside it, is not new."""

Weights = Mapping[str, Tensor]


@dataclass
class Redetection(Defence):
    """A defence that changes the picture and detects again. `protected` are the ids of the classes that it guards."""

    detector: Detector
    protected: Sequence[int]

    @abstractmethod
    def detect_again(self, scene: Scene) -> Detections:
        """What the detector finds behind this defence, in the scene's pixels."""

    @torch.no_grad()
    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """The verdict is `attacked` if a new protected object appears, and that object is restored."""
        new = new_objects(self.detect_again(scene).only(self.protected), scene.detections)
        return verdict_on(type(self).__name__.lower(), scene, new)


class Masking(Redetection):
    """A defence that finds a mask of the patch, and detects again with that mask filled."""

    filler: ClassVar[Filler] = Blanking()

    @abstractmethod
    def mask(self, scene: Scene) -> Mask:
        """The (H, W) mask of what the defence takes for a patch, in the scene's pixels."""

    def raises_alarm(self, new: Detections, mask: Mask) -> NDArray[np.bool_]:
        """Which of the objects that appear behind the mask raise an alarm. By default, all do."""
        return np.ones(len(new), bool)

    def detect_again(self, scene: Scene, mask: Mask | None = None) -> Detections:
        mask = self.mask(scene) if mask is None else mask
        return self.detector.look(self.filler(scene.pixels, mask)).detections if mask.any() else scene.detections

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """As `Redetection.judge`, and the verdict also tells what was masked."""
        mask = self.mask(scene)
        new = new_objects(self.detect_again(scene, mask).only(self.protected), scene.detections)
        verdict = verdict_on(type(self).__name__.lower(), scene, new.where(self.raises_alarm(new, mask)))
        return replace(verdict, removal=Removal([Region(geometry.whole(*scene.source_shape), mask)], self.filler))


class NoDefence(Defence):
    """The bare detector, as a control."""

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        return Verdict("clean", 0.0, detections=scene.in_source(scene.detections))


def new_objects(found: Detections, known: Detections) -> Detections:
    """The objects that no known one of their own class explains. A false "dog" must not hide the person under it."""
    overlapping = geometry.duplicates(found.boxes, known.boxes, overlap=_SAME_OBJECT, inside=_PART_OF_OBJECT)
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
    """A verdict with one finding on each new object. Their boxes are given in the scene's pixels."""
    scores, boxes = alarm_scores(scene, new).tolist(), scene.to_source(new.boxes)
    findings = [Finding(check, score, as_box(box)) for score, box in zip(scores, boxes, strict=True)]
    return verdict_from(findings, (check,), scene.in_source(scene.detections + as_restored(new)))


def verdict_from(results: Sequence[Finding], checks: tuple[str, ...], detections: Detections) -> Verdict:
    """A verdict whose findings are the results that score over 0.5. All boxes are in the source's pixels."""
    findings = tuple(result for result in results if result.score > 0.5)
    score = max((result.score for result in results), default=0.0)
    return Verdict("attacked" if findings else "clean", score, checks, detections, findings)


@dataclass(frozen=True)
class Training:
    """The material that a defence may learn from. It holds no test photo."""

    scenes: Sequence[Scene]
    """The clean training photos, with the detector's pass over each."""
    victims: Sequence[Victim]
    """The clear, large objects of the protected classes in them. There is at least one."""
    patches: Sequence[Pixels]
    """The shipped attack patches, each (h, w, 3)."""
    run: Run
    """The `seed` and the `budget.seconds` to train with. `gradients.loop.optimise` keeps to both."""


@runtime_checkable
class Trainable(Protocol):
    """A defence that is trained once. Each process then makes its own copy, and gives it the weights."""

    def train_weights(self, training: Training) -> Weights:
        """Train, and return everything that was learned as named tensors."""

    def load_weights(self, weights: Weights) -> None:
        """Load what `train_weights` returned. The tensors are on the CPU."""
