"""What is known of one suspect, and the features that the scoring reads from it."""

import math
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from patchcanary.core.detections import Detections
from patchcanary.guard.experiments import CONTROL, COPY, COVER, FILL, LOOK, PLAIN, REPAINT, SEARCH, Outcome
from patchcanary.guard.settings import CANARY, CHECKS, REPAIR, WOODPECKER
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Window
from patchcanary.repair.regions import mean_probability

Features = dict[str, float]

ROUNDS = 3
_LEAST_SCORE, _GREATEST_SCORE = 0.02, 0.92
_SIGHTED = 0.25
"""From this score on, an object counts as found. What is measured on a fainter one counts in proportion."""
_DRESSED_RANGE = 5
_VOTES = {SEARCH: 3, COPY: 3, FILL: 3, LOOK: 2, CONTROL: 2, COVER: 0.5, WOODPECKER: 0.3}
"""The weight of each kind of sighting in the outline. A woodpecker pulls the box to itself, and paint draws its own."""


def level(score: float) -> float:
    """The log-odds of a score that is clipped to 0.02..0.92, shifted so that 0.02 gives 0."""
    score = min(max(score, _LEAST_SCORE), _GREATEST_SCORE)
    return math.log(score / (1 - score)) - math.log(_LEAST_SCORE / (1 - _LEAST_SCORE))


@dataclass(eq=False)
class Evidence:
    """One suspect's outcomes, and the object that they agree on."""

    frame: Frame
    suspect: Suspect
    index: int = 0
    """Its place among the frame's suspects."""
    outcomes: list[Outcome] = field(default_factory=list)
    sighting: Detections = field(default_factory=Detections.none)
    """The one object that the experiments agree on, with its best score; or none."""
    crop_probability: float = 0.0
    """The segmenter's mean belief in the patch, in a crop around it."""
    history: list[Features] = field(default_factory=list)
    """The features as they were after each round."""
    pixels_shown: int = 0
    """The area of all its windows, which is about what it has cost."""

    def add(self, outcomes: list[Outcome]) -> None:
        """Take in a round's outcomes."""
        self.outcomes += outcomes
        self.sighting = self._agreed_sighting()

    def values(self, *kinds: str) -> list[float]:
        """The values of the outcomes of these kinds."""
        return [outcome.value for outcome in self.outcomes if outcome.kind in kinds]

    @property
    def box(self) -> Floats:
        """The (4,) box of the sighting, or else of the suspect."""
        return self.sighting.boxes[0] if len(self.sighting) else self.suspect.box

    def own_score(self) -> float:
        """The score that the detector's own pass gave to this object. A caller's pass omits it, but a control tells."""
        weak = self.frame.weak
        same = geometry.iou(weak.boxes, self.box[None])[:, 0] >= self.frame.settings.overlaps.voters
        controls = [] if self.frame.scene.given is None else self.values(CONTROL)
        return max([float(weak.scores[same].max(initial=0)), *controls])

    def canary_loss(self) -> float:
        """The canaries' mean lost log-odds. With none tried, they count as healthy."""
        healthy, dead = self.frame.settings.causes.canary_loss
        return fmean([min(max(value, healthy), dead) for value in self.values(CANARY)] or [healthy])

    def signs(self) -> tuple[str, ...]:
        """The checks that saw something. With none there is no alarm: the segmenter alone never raises one."""
        settings = self.frame.settings.causes
        clear = self.own_score() + settings.clear_gain
        saw = {
            CANARY: self.canary_loss() > settings.canary_lost,
            WOODPECKER: any(value > clear for value in self.values(WOODPECKER)),
            REPAIR: any(value > clear for value in self.values(SEARCH, COPY, COVER, LOOK, FILL)),
        }
        return tuple(check for check in CHECKS if saw[check])

    def features(self) -> Features:
        """What the scoring weighs. An experiment that was not run gives 0."""
        return self._of_detectors() | self._of_appearance() | self._of_place()

    def _mean_level(self, *kinds: str) -> float:
        return fmean([level(value) for value in self.values(*kinds)] or [0.0])

    def _of_detectors(self) -> Features:
        """How surely the object is seen in each way, and what each way gains over the detector's own view."""
        own, control = level(self.own_score()), self._mean_level(CONTROL)
        # Paint can invent a person, so its gain counts only as far as the object was found without it.
        found = min(max(self.values(SEARCH, COPY, COVER, LOOK, CONTROL), default=0) / _SIGHTED, 1)
        return {
            "own": own,
            "control": control if self.values(CONTROL) else own,
            "found": found,
            "copy": self._mean_level(SEARCH, COPY),
            "cover": self._mean_level(COVER),
            "look": self._mean_level(LOOK),
            "plain": self._mean_level(PLAIN),
            "best_look": level(max(self.values(LOOK, FILL), default=0)),
            "own_scale_gain": max(self._mean_level(COPY) - control, 0) if self.values(CONTROL) else 0,
            "repaint_gain": found * max(self._mean_level(REPAINT) - control, 0),
            "silhouette_gain": max(self._mean_level(REPAINT) - control, 0) * bool(self.suspect.silhouette),
            "fill_gain": found * max(self._mean_level(FILL) - control, 0),
            "woodpecker": max(self._mean_level(WOODPECKER) - own, 0),
        }

    def _of_appearance(self) -> Features:
        """What the canaries, the copy and the segmenter make of its texture."""
        frame, settings = self.frame, self.frame.settings
        dressed = [
            (np.clip(outcome.dressed, -_DRESSED_RANGE, _DRESSED_RANGE) + _DRESSED_RANGE)
            * min(outcome.value / _SIGHTED, 1)
            for outcome in self.outcomes
            if outcome.kind in (SEARCH, COPY)
        ]
        in_frame = self.crop_probability or self.suspect.patch.probability
        if frame.patch_map is not None:
            everything = Window(geometry.whole(*frame.scene.shape), *frame.scene.shape)
            in_frame = mean_probability(frame.patch_map, self.suspect.patch.grown(settings.masks.core), everything)
        return {
            "canary_loss": self.canary_loss() - settings.causes.canary_loss[0],
            "dressed": fmean(dressed or [0.0]),
            "patch_probability": max(in_frame - settings.masks.lowest, 0.0),
            "patch_likeness": in_frame * bool(len(self.sighting)),
            "crop_probability": max(self.crop_probability - settings.masks.lowest, 0.0),
        }

    def _of_place(self) -> Features:
        """The features of its place, since detectors honestly miss what is small, crowded or cut by the border."""
        frame, box = self.frame, self.box
        width, height = geometry.sizes(box).clip(min=1).tolist()
        borders = np.abs(box - geometry.whole(*frame.scene.shape)) < 0.01 * max(frame.scene.shape)
        # Little people in a patch are no crowd.
        in_patch = geometry.ioa(frame.seen, self.suspect.patch.box[None])[:, 0] >= frame.settings.overlaps.part
        return {
            "size": math.log(min(max(width, height), 320) / 100),
            "tallness": math.log(min(max(height / width, 1), 3)),
            "uncovered": 1 - frame.share_in_detection(self.suspect.patch.box),
            "crowded": min(float(geometry.ioa(box[None], frame.seen[~in_patch]).sum()), 1.0),
            "at_border": float(borders.mean()),
        }

    def _agreed_sighting(self) -> Detections:
        """The mean of the sightings around the one that has most support from the others, with their best score."""
        voters = [outcome for outcome in self.outcomes if len(outcome.sighting) and outcome.kind in _VOTES]
        if len(voters) < 2:
            return voters[0].sighting if voters else Detections.none()
        boxes = np.concatenate([voter.sighting.boxes for voter in voters])
        votes = np.array([voter.value * _VOTES[voter.kind] for voter in voters])
        overlaps = geometry.iou(boxes, boxes)
        agreeing = overlaps[(overlaps @ votes).argmax()] >= self.frame.settings.overlaps.voters
        best = voters[int(np.argmax([voter.value for voter in voters] * agreeing))]
        return best.sighting.with_boxes(np.average(boxes, axis=0, weights=votes * agreeing + 1e-9)[None])
