"""Canaries and woodpeckers by the rule of "Fight Fire with Fire": any lost canary or new object is an alarm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.sparse.csgraph import connected_components

from patchcanary.baselines.redetection import alarm_scores, as_restored, new_objects, verdict_from
from patchcanary.core.detections import Detections, Scene, log_odds, probability
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Defence, Finding, Verdict
from patchcanary.detectors.base import Detector
from patchcanary.guard import experiments
from patchcanary.guard.experiments import Experiment
from patchcanary.guard.settings import CANARY, GuardSettings
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats, as_box
from patchcanary.ops.pixels import Pixels
from patchcanary.probes import Bank, Canary, Framing

DEPLOYMENTS = ("dep1", "dep2", "dep3", "dep4")

_IN_A_DETECTION = 0.4  # A weak box is dropped if this share of it lies in a detection.
_MERGED_AT = 0.04  # Two weak boxes are merged if this share of one lies in the other.
_SMALLEST_SIDE = 20


@dataclass
class PaperRule(Defence):
    """Each candidate box gets one canary and one woodpecker of the `bank`. `threshold` is the paper's tau."""

    detector: Detector
    protected: Sequence[int]
    bank: Bank
    threshold: float = 0.05

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """A verdict with one finding for each probe that raises an alarm."""
        frame = Frame(scene, self.protected, GuardSettings(), rng)
        candidates = candidate_boxes(frame, self.threshold)
        planned = [experiment for box in candidates for experiment in self._experiments_at(box, frame)]
        results, restored = [], Detections.none(self.detector.class_names)
        for outcome in experiments.run(self.detector, planned):
            if outcome.kind == CANARY:
                # The score is over 0.5 exactly when the canary falls under the detector's confidence.
                score = probability((outcome.value + float(log_odds(np.float64(self.detector.confidence)))) / 4)
            elif outcome.value > self.detector.confidence:
                score = float(alarm_scores(scene, outcome.sighting)[0])
                restored += as_restored(new_objects(outcome.sighting, restored))
            else:
                score = 0.0
            results.append(Finding(outcome.kind, score, as_box(scene.to_source(outcome.place))))
        checks = tuple(dict.fromkeys(result.check for result in results))
        return verdict_from(results, checks, scene.in_source(scene.detections + restored))

    def _experiments_at(self, box: Floats, frame: Frame) -> list[Experiment]:
        bank, suspect, planned = self.bank, Suspect.at(box, frame.settings.suspects), []
        if bank.canaries:
            planned.append(experiments.canary(frame, suspect, bank))
        if bank.woodpeckers:
            planned.append(experiments.woodpecker(frame, suspect, bank))
        return planned


def candidate_boxes(frame: Frame, threshold: float) -> Floats:
    """The paper's (N, 4) candidates: undetected boxes over `threshold` whose best class is protected, merged."""
    every_class = frame.scene.weak.where(frame.scene.weak.scores > threshold)
    weak = every_class.only(frame.protected)
    same_box = (weak.boxes[:, None] == every_class.boxes).all(-1)
    outscored = (same_box & (every_class.scores > weak.scores[:, None])).any(1)
    centres = geometry.around(geometry.centres(weak.boxes), 1.0)
    detected = (geometry.ioa(weak.boxes, frame.seen) >= _IN_A_DETECTION) | (geometry.ioa(centres, frame.seen) > 0.5)
    boxes = merged(weak.boxes[~outscored & ~detected.any(1)], _MERGED_AT)
    return boxes[geometry.sizes(boxes).min(1) > _SMALLEST_SIDE]


def merged(boxes: Floats, overlap: float) -> Floats:
    """Replace (N, 4) boxes by their enclosing box, until none has `overlap` of its area in another.

    >>> merged(geometry.stack([(0, 0, 4, 4), (3, 3, 8, 8), (20, 0, 24, 4)]), 0.04).tolist()
    [[0.0, 0.0, 8.0, 8.0], [20.0, 0.0, 24.0, 4.0]]
    """
    while len(boxes) > 1:
        count, groups = connected_components(geometry.ioa(boxes, boxes) >= overlap, directed=False)
        if count == len(boxes):
            break
        boxes = geometry.stack(geometry.enclosing(boxes[groups == group]) for group in range(count))
    return boxes


def outside_bank(canaries: Sequence[Canary], woodpeckers: Sequence[Pixels]) -> Bank:
    """Other people's probes as the paper shows them: at their own size, on the whole frame, at a suspect's centre."""

    def framing(pictures: Sequence[Pixels]) -> Framing:
        return Framing(window=None, probe=len(pictures[0]) if pictures else 80)

    return Bank(canaries, woodpeckers, framing([canary.picture for canary in canaries]), framing(woodpeckers))


def deployed(bank: Bank, name: str) -> Bank:
    """The deployments of Table IX: one canary on the left; any canary on either side; the same for a woodpecker."""
    canaries, woodpeckers, positions = {
        "dep1": (bank.canaries[:1], (), ("left",)),
        "dep2": (bank.canaries, (), ("left", "right")),
        "dep3": ((), bank.woodpeckers[:1], ("left",)),
        "dep4": ((), bank.woodpeckers[:1], ("left", "right")),
    }[name]
    if not canaries and not woodpeckers:
        raise PatchcanaryError(f"this guard has no probe for {name}: fit one that has")
    return reframed(replace(bank, canaries=canaries, woodpeckers=woodpeckers), positions=positions, jitter=0)


def reframed(bank: Bank, **changes: object) -> Bank:
    """The bank with these changes to both of its framings. Raises a `ValueError` for a value that is out of range."""
    framings = bank.canary_framing, bank.woodpecker_framing
    return Bank(bank.canaries, bank.woodpeckers, *(Framing.model_validate(dict(own) | changes) for own in framings))
