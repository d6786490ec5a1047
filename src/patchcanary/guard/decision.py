"""From each suspect's evidence to a judgement, and from those to a verdict with the hidden objects put back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from patchcanary.core.detections import Detections, probability
from patchcanary.core.verdict import Candidate, Finding, Verdict
from patchcanary.guard.evidence import Evidence
from patchcanary.guard.experiments import FILL, LOOK, on_wearer
from patchcanary.guard.scoring import Rule
from patchcanary.guard.settings import CANARY, REPAIR, WOODPECKER
from patchcanary.guard.suspects import Frame
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats, as_box
from patchcanary.repair.fillers import Filler, Removal
from patchcanary.repair.regions import Region


@dataclass(frozen=True)
class Judgement:
    """The answers to both questions for one suspect. Boxes are in the scene's pixels."""

    box: Floats
    sighting: Detections
    """The object in that box, or none if no experiment brought one out."""
    presence: float
    """Is something there? The probability that the sighting is a real object."""
    odds: float
    """Does its look hide it? The log-odds of an attack, over the threshold."""
    signs: tuple[str, ...]
    """The checks that saw something."""
    patch: Region
    removable: tuple[Region, ...] = ()
    """What to fill in the repaired picture."""
    disproved: frozenset[int] = frozenset()
    """The classes that the patch made the detector see on its wearer."""

    @classmethod
    def of(cls, evidence: Evidence, rule: Rule) -> "Judgement":
        """Weigh a suspect's evidence."""
        disproved = frozenset[int]().union(*(outcome.disproved for outcome in evidence.outcomes))
        answers = rule.presence(evidence), rule.odds(evidence), rule.signs(evidence)
        return cls(evidence.box, evidence.sighting, *answers, evidence.suspect.patch, _removable(evidence), disproved)

    @property
    def is_alarm(self) -> bool:
        """Whether it is over the threshold, with a sign from some check."""
        return self.odds > 0 and bool(self.signs)

    def moved_to(self, box: Floats) -> "Judgement":
        """The same judgement in a later frame, where the object has this (4,) box."""
        zoom = np.tile(geometry.sizes(box) / geometry.sizes(self.box).clip(min=1), 2)

        def moved(region: Region) -> Region:
            return region.with_box((region.box - self.box[[0, 1, 0, 1]]) * zoom + box[[0, 1, 0, 1]])

        sighting = self.sighting.with_boxes(np.tile(box, (len(self.sighting), 1)))
        return replace(
            self, box=box, sighting=sighting, patch=moved(self.patch), removable=tuple(map(moved, self.removable))
        )


def decide(frame: Frame, judgements: Sequence[Judgement], checks: Sequence[str], filler: Filler) -> Verdict:
    """The frame's verdict. An object that an attack hides is restored, and any other that was found is `missed`."""
    scene, least_presence = frame.scene, frame.settings.looks.missed_presence
    signed = sorted((judgement for judgement in judgements if judgement.signs), key=lambda judgement: -judgement.odds)
    alarms = _one_for_each_wearer([judgement for judgement in signed if judgement.is_alarm], frame)
    is_kept, wearers = ~_is_disproved(frame, alarms), _wearers(frame, alarms)
    present = sorted(
        (judgement for judgement in judgements if judgement.presence > least_presence),
        key=lambda judgement: -judgement.presence,
    )
    patches = [patch.with_box(scene.to_source(patch.box)) for alarm in alarms for patch in alarm.removable]
    return Verdict(
        status="attacked" if alarms else "clean",
        score=probability(signed[0].odds) if signed else 0.0,
        checks=tuple(checks),
        detections=scene.reported.where(is_kept) + scene.in_source(wearers),
        missed=scene.in_source(_missed(frame, present, scene.detections.where(is_kept) + wearers)),
        findings=tuple(_finding(frame, alarm) for alarm in alarms),
        candidates=tuple(
            Candidate(as_box(scene.to_source(judgement.box)), judgement.odds, judgement.signs) for judgement in signed
        ),
        removal=Removal(patches, filler) if patches and REPAIR in checks else None,
    )


def _one_for_each_wearer(alarms: Sequence[Judgement], frame: Frame) -> list[Judgement]:
    """One alarm for each wearer, with the surest large outline. Their upper half or legs are no second wearer."""
    overlaps, boxes = frame.settings.overlaps, geometry.stack(alarm.box for alarm in alarms)
    patches = geometry.stack(alarm.patch.box for alarm in alarms)
    is_sighted = np.array([len(alarm.sighting) > 0 for alarm in alarms], bool)
    is_same = geometry.duplicates(boxes, boxes, overlap=overlaps.same, inside=overlaps.part)
    is_same |= geometry.duplicates(patches, patches, overlap=overlaps.same, inside=overlaps.part)
    # The box of an alarm with no sighting is only a guess, so its patch tells whom it is on.
    is_same |= ~is_sighted[:, None] & (geometry.ioa(patches, boxes) >= overlaps.worn)
    merit = [alarm.presence * np.sqrt(geometry.areas(alarm.box)) for alarm in alarms]
    kept: dict[int, float] = {}
    for index in np.argsort(np.negative(merit), kind="stable").tolist():
        wearer = next((other for other in kept if is_same[index, other] or is_same[other, index]), index)
        kept[wearer] = max(kept.get(wearer, 0.0), alarms[index].odds)
    return [replace(alarms[index], odds=odds) for index, odds in sorted(kept.items(), key=lambda pair: -pair[1])]


def _finding(frame: Frame, alarm: Judgement) -> Finding:
    check = next(check for check in (REPAIR, WOODPECKER, CANARY) if check in alarm.signs)
    patch = frame.scene.to_source(geometry.clip(alarm.patch.box, *frame.scene.shape))
    return Finding(check, probability(alarm.odds), as_box(patch))


def _is_disproved(frame: Frame, alarms: Sequence[Judgement]) -> NDArray[np.bool_]:
    """(N,): which of the detector's own objects were a patch's doing, since a repair left no trace of them."""
    detections = frame.scene.detections
    is_disproved = np.zeros(len(detections), bool)
    for alarm in alarms:
        is_on_wearer = on_wearer(frame, detections.boxes, alarm.box, alarm.patch.box)
        is_disproved |= detections.is_of(list(alarm.disproved)) & is_on_wearer
    return is_disproved


def _wearers(frame: Frame, alarms: Sequence[Judgement]) -> Detections:
    """The sighted wearer of each alarm, marked as restored."""
    wearers = (replace(alarm.sighting, restored=np.array([True])) for alarm in alarms if len(alarm.sighting))
    return sum(wearers, Detections.none(frame.scene.detections.class_names))


def _missed(frame: Frame, present: Sequence[Judgement], reported: Detections) -> Detections:
    """The sightings of these objects that are not yet among the `reported` ones, even in part."""
    overlaps = frame.settings.overlaps
    missed = Detections.none(reported.class_names)
    for judgement in present:
        known = (reported + missed).only(frame.protected).boxes
        is_known = geometry.duplicates(judgement.box[None], known, overlap=overlaps.partly_seen, inside=overlaps.part)
        if not is_known.any():
            missed += judgement.sighting
    return missed


def _removable(evidence: Evidence) -> tuple[Region, ...]:
    """The wearer's patch, and other masks on them that are about as sure.

    A guessed patch is filled only if a second look or the filling revealed the wearer.
    """
    frame, patch, settings = evidence.frame, evidence.suspect.patch, evidence.frame.settings
    if not evidence.suspect.has_mask:
        is_revealed = max(evidence.values(LOOK, FILL), default=0) > evidence.own_score() + settings.causes.clear_gain
        return (patch,) if is_revealed else ()
    least = max(patch.probability - settings.masks.same_attack, settings.masks.sure)
    others = [mask for mask in frame.masks_beside(patch) if mask.probability > least]
    inside = geometry.ioa(geometry.stack(mask.box for mask in others), evidence.box[None])[:, 0]
    return patch, *(mask for mask, share in zip(others, inside, strict=True) if share >= settings.overlaps.part)
