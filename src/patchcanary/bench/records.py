"""What each defence did on each image."""

from collections.abc import Sequence

from pydantic import BaseModel

from patchcanary.bench.cases import Case
from patchcanary.bench.contenders import Family
from patchcanary.core import boxes as geometry
from patchcanary.core.pixels import Pixels
from patchcanary.core.verdict import Verdict
from patchcanary.evaluation.protocol import HIDDEN_IOU, RESTORED_IOU, Trial, is_on
from patchcanary.guard.evidence import Evidence
from patchcanary.guard.examiner import Examiner
from patchcanary.repair.completion import Mask
from patchcanary.repair.fillers import Blanking, Filler, Inpainting


class Judgement(BaseModel):
    alarm: bool
    caught: bool = False
    """An alarm with a finding on the victim."""
    restored: bool = False
    recovered: bool = False
    """Some check saw the victim again, whether or not the threshold was passed."""
    invented: int = 0
    """Restored boxes on nothing that the clean photo had. On a harmless image, every restored box."""
    cues: dict[str, float] = {}
    """Each check's strongest first cue: on the victim in an attack, anywhere otherwise."""


class Record(BaseModel):
    photo: str
    kind: str
    rendering: str
    placement: str
    outcome: str | None
    judgements: dict[str, list[Judgement]] = {}
    """By defence, one for each draw."""
    confidences: dict[str, float] = {}


def record_case(case: Case, photo: str, families: Sequence[Family], draws: int, seed: Sequence[int]) -> Record:
    outcome = case.trial.outcome if case.trial else None
    record = Record(photo=photo, kind=case.kind, rendering=case.rendering, placement=case.placement, outcome=outcome)
    for family in families:
        if case.is_judged and (case.is_main or not family.is_comparison):
            for draw in range(draws if case.is_main and family.is_random else 1):
                for name, verdict, evidence in family.judge(case.scene, [*seed, draw]):
                    judgement = _judgement(None if case.is_harmless else case.trial, verdict, evidence)
                    record.judgements.setdefault(name, []).append(judgement)
    return record


def confidences(trial: Trial, examiner: Examiner) -> dict[str, float]:
    """The victim's score in the whole frame after each way of removing the patch, without a threshold."""

    def score(pixels: Pixels) -> float:
        return trial.victim.confidence_in(examiner.detector.look(pixels).weak, RESTORED_IOU)

    def filled(filler: Filler, masks: Sequence[Mask]) -> Pixels:
        pixels = trial.scene.pixels
        for mask in masks:
            pixels = filler(pixels, mask)
        return pixels

    masks = {"our masks": [it.mask for it in examiner.regions(trial.scene)], "true mask": [trial.mask.numpy()]}
    fillers = {filler.name: filler for filler in (Blanking(), Inpainting(), examiner.filler)}
    return {
        "clean": trial.victim.confidence_in(trial.victim.scene.weak, RESTORED_IOU),
        "attacked": trial.victim.confidence_in(trial.scene.weak, RESTORED_IOU),
        **{f"{name}, {whose}": score(filled(fillers[name], masks[whose])) for whose in masks for name in fillers},
    }


def _judgement(attack: Trial | None, verdict: Verdict, evidence: Sequence[Evidence]) -> Judgement:
    restored = verdict.detections.where(verdict.detections.restored)
    relevant = [it for it in evidence if attack is None or is_on(attack.victim, it.box)]
    cues = {it.check: round(it.cues[0], 3) for it in sorted(relevant, key=lambda it: it.cues[0])}
    if attack is None:
        return Judgement(alarm=verdict.attacked, invented=len(restored), cues=cues)
    victim = attack.victim
    real = victim.scene.detections
    matches = (geometry.iou(restored.boxes, real.boxes) >= HIDDEN_IOU) & (restored.class_ids[:, None] == real.class_ids)
    return Judgement(
        alarm=verdict.attacked,
        caught=any(is_on(victim, finding.box) for finding in verdict.findings),
        restored=victim.confidence_in(verdict.detections, RESTORED_IOU) > 0,
        recovered=any(victim.confidence_in(it.appeared, RESTORED_IOU) > 0 for it in evidence),
        invented=int((~matches.any(1)).sum()),
        cues=cues,
    )
