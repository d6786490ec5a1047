"""From weighed evidence to a verdict, with the hidden objects put back."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.special import expit

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Detections, as_box
from patchcanary.core.verdict import Finding, Lead, Verdict
from patchcanary.guard.evidence import REPAIR, Evidence, Examination, Inquiry
from patchcanary.guard.lineup import FAR_SURER
from patchcanary.guard.rule import Rule
from patchcanary.repair.fillers import Filler
from patchcanary.repair.regions import Region
from patchcanary.repair.removal import Removal

_PART_OF = 0.8


def decide(examination: Examination, rule: Rule, filler: Filler) -> Verdict:
    scene, checks, weighed = examination.scene, rule.checks, rule.weigh(examination)
    alarms = [(float(expit(odds)), inquiry) for odds, inquiry in weighed if odds > 0]
    alarms = [(score, it) for score, it in alarms if not _rides_along(it, [other for _, other in alarms])]
    detections = _with_restored(scene.detections, [it for _, it in weighed], [it for _, it in alarms])
    patches = _patches([it for _, it in alarms]) if REPAIR in checks else []
    return Verdict(
        status="attacked" if alarms else "clean",
        score=float(expit(weighed[0][0])) if weighed else 0.0,
        checks=checks,
        detections=scene.in_source(detections),
        findings=tuple(
            Finding(check, score, as_box(scene.to_source(_strongest(inquiry.of(check)).box)))
            for score, inquiry in alarms
            for check in inquiry.positive
        ),
        suspects_skipped=examination.suspects_skipped,
        leads=tuple(Lead(as_box(scene.to_source(_wearer(it))), odds, it.positive) for odds, it in weighed),
        removal=Removal([it.with_box(scene.to_source(it.box)) for it in patches], filler) if patches else None,
    )


def _rides_along(inquiry: Inquiry, alarms: Sequence[Inquiry]) -> bool:
    """A fragile patch fails in any window, so a fainter mask on its wearer seems to bring the wearer back too."""
    surer = (it for it in alarms if it.suspect.from_mask and it.heat > inquiry.heat + FAR_SURER)
    wearers = geometry.stack(_wearer(it) for it in surer)
    own = _wearer(inquiry)[None]
    # A small window shows only a part of the wearer.
    same = geometry.iou(own, wearers).ge(0.5) | geometry.ioa(own, wearers).ge(_PART_OF)
    return inquiry.suspect.from_mask and bool(same.any())


def _strongest(evidence: Sequence[Evidence]) -> Evidence:
    return max(evidence, key=lambda it: it.value)


def _sightings(inquiries: Sequence[Inquiry]) -> list[Evidence]:
    seen = (it for inquiry in inquiries for it in inquiry.evidence.values() if len(it.appeared))
    return sorted(seen, key=lambda it: -float(it.appeared.scores))


def _wearer(inquiry: Inquiry) -> torch.Tensor:
    return next((it.appeared.boxes[0] for it in _sightings([inquiry])), inquiry.suspect.box)


def _with_restored(detections: Detections, inquiries: Sequence[Inquiry], alarms: Sequence[Inquiry]) -> Detections:
    """Add what appeared at the place of an alarm, once each, and drop the wrong classes that it had been given."""
    if not alarms:
        return detections
    places = geometry.stack(alarm.suspect.patch.box for alarm in alarms)
    sightings = [it for it in _sightings(inquiries) if geometry.ioa(places, it.appeared.boxes).max() >= 0.5]
    boxes = geometry.stack(it.appeared.boxes[0] for it in sightings)
    # The box that agrees most with the other sightings goes first.
    support = (geometry.iou(boxes, boxes) * torch.tensor([float(it.appeared.scores) for it in sightings])).sum(1)
    kept, restored = torch.ones(len(detections), dtype=torch.bool), Detections.none(detections.class_names)
    for it in (sightings[index] for index in support.argsort(descending=True)):
        kept[list(it.disproved)] = False
        same_patch = geometry.ioa(it.box[None], restored.boxes)[0] >= 0.7
        if not geometry.explained(it.appeared.boxes, restored.boxes) and not same_patch.any():
            restored += replace(it.appeared, restored=torch.tensor([True]))
    return detections.where(kept) + restored


def _patches(alarms: Sequence[Inquiry]) -> list[Region]:
    """The masks at an alarm. A guessed patch is taken out only where its filling worked and no mask is near."""
    patches = [it.suspect.patch for it in alarms if it.suspect.from_mask]
    for it in alarms:
        near = geometry.ioa(geometry.stack(patch.box for patch in patches), it.suspect.box[None]) >= 0.4
        if not it.suspect.from_mask and REPAIR in it.positive and not near.any():
            patches.append(it.suspect.patch)
    return patches
