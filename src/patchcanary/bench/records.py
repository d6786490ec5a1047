"""What each defence did on each image."""

import time
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import expit

from patchcanary.baselines.filters import Sac, TrueMask
from patchcanary.bench.cases import HARMLESS, Case
from patchcanary.core.defence import Defence
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Verdict
from patchcanary.evaluation.precision import Found, Truth
from patchcanary.evaluation.protocol import HIDDEN_IOU, RESTORED_IOU, is_on
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.guard import Guard
from patchcanary.guard.lineup import SURE_MASK, masks_in
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.repair.completion import Mask
from patchcanary.repair.fillers import Blanking, Filler, Inpainting
from patchcanary.repair.removal import Removal


class Judgement(BaseModel):
    alarm: bool
    score: float
    """In an attack, 0 if its only findings are not on the victim."""
    caught: bool = False
    """An alarm with a finding on the victim."""
    restored: bool = False
    confidence: float = 0
    """The victim's score in the verdict."""
    invented: int = 0
    """Restored boxes on nothing that the clean photo had. On a harmless image, every restored box."""
    mask_iou: float | None = None
    ms: float = 0
    passes: float = 0
    """The pixels that the defence showed the detector, over the frame's."""
    findings: list[tuple[float, float, float, float]] = []
    found: list[Found] = []


class Evasion(BaseModel):
    """A defence-aware patch for one photo."""

    steps: int
    hidden: bool
    draws: int
    passed: int


class Record(BaseModel):
    photo: str
    kind: str
    rendering: str
    placement: str
    victim: str | None = None
    """Its class."""
    outcome: str | None = None
    truth: list[Truth] | None = None
    judgements: dict[str, list[Judgement]] = {}
    """By defence, one for each draw."""
    evasions: dict[str, list[Evasion]] = {}
    """By defence, one for each start."""
    confidences: dict[str, float] = {}
    certified: dict[str, dict[str, bool]] = {}


def judge(defence: Defence, case: Case, protected: Sequence[int], seed: Sequence[int], meter: list[int]) -> Judgement:
    scene, mask = case.scene, None if case.drawn[1] is None else case.drawn[1].numpy()
    if isinstance(defence, TrueMask):
        defence.mask = mask
    before, started = meter[0], time.perf_counter()
    verdict = defence.judge(scene, np.random.default_rng(seed))
    ms = 1000 * (time.perf_counter() - started)
    if not isinstance(verdict, Verdict) or verdict.score is None:
        raise PatchcanaryError(f"{type(defence).__name__}.judge must give a Verdict with a score")
    height, width = case.detector.padded_shape(*scene.shape)
    found, restored = verdict.detections.only(protected), verdict.detections.where(verdict.detections.restored)
    judgement = Judgement(
        alarm=verdict.attacked,
        score=verdict.score,
        invented=len(restored),
        ms=round(ms, 1),
        passes=round((meter[0] - before) / (height * width), 3),
        findings=[finding.box for finding in verdict.findings],
        found=[(it.label, round(it.score, 3), [round(value, 1) for value in it.box]) for it in found],
    )
    if (victim := case.victim) is None or case.kind in HARMLESS:
        return judgement
    real = victim.scene.detections
    matches = (geometry.iou(restored.boxes, real.boxes) >= HIDDEN_IOU) & (restored.class_ids[:, None] == real.class_ids)
    on_victim = [finding.score for finding in verdict.findings if is_on(victim, finding.box)]
    judgement.caught, judgement.invented = bool(on_victim), int((~matches.any(1)).sum())
    if isinstance(defence, Guard):
        on_victim += [
            float(expit(lead.odds)) for lead in verdict.candidates if lead.odds <= 0 and is_on(victim, lead.box)
        ]
    # A rival with no alarm has not said where its score comes from, and gets the benefit of the doubt.
    judgement.score = max(on_victim, default=0.0) if verdict.attacked or isinstance(defence, Guard) else verdict.score
    judgement.confidence = victim.confidence_in(verdict.detections, RESTORED_IOU)
    judgement.restored = judgement.confidence > 0
    if mask is not None and isinstance(defence, Guard | Sac):
        removed = verdict.removal.masks(scene.shape) if isinstance(verdict.removal, Removal) else []
        ours = defence.mask(scene) if isinstance(defence, Sac) else np.any([mask & False, *removed], axis=0)
        judgement.mask_iou = float((ours & mask).sum() / max((ours | mask).sum(), 1))
    return judgement


def confidences(case: Case, examiner: Examiner) -> dict[str, float]:
    """Eq. 10-12 of the second paper: the victim's score in the whole frame after each way of removing the patch."""
    victim, scene, mask = case.victim, case.scene, case.drawn[1]
    assert victim is not None

    def filled(filler: Filler, masks: Sequence[Mask]) -> float:
        pixels: Pixels = scene.pixels
        for each in masks:
            pixels = filler(pixels, each)
        return victim.confidence_in(examiner.detector.look(pixels).weak, RESTORED_IOU)

    found = masks_in(scene, examiner.finder.heat(scene.pixels))
    masks = {"our masks": [it.patch.mask(scene.shape) for it in found if it.weight > SURE_MASK]}
    masks |= {} if mask is None else {"true mask": [mask.numpy()]}
    fillers = {filler.name: filler for filler in (Blanking(), Inpainting(), examiner.filler)}
    return {
        "clean": victim.confidence_in(victim.scene.weak, RESTORED_IOU),
        "attacked": victim.confidence_in(scene.weak, RESTORED_IOU),
        **{f"{name}, {whose}": filled(fillers[name], masks[whose]) for whose in masks for name in fillers},
    }
