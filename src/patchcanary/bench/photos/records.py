"""What each defence did on each image. Boxes are in the pixels of the detector's input."""

import time
from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.random import Generator
from pydantic import BaseModel

from patchcanary.bench.defences.factories import failures_located
from patchcanary.bench.defences.registry import NamedDefence
from patchcanary.bench.photos.cases import Case
from patchcanary.bench.photos.experiment import Experiment
from patchcanary.bench.statistics import Found, Label
from patchcanary.core.detections import Detections, probability
from patchcanary.core.verdict import Verdict
from patchcanary.guard.examiner import Examiner
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Box, Floats, as_box
from patchcanary.ops.pixels import shape_of
from patchcanary.protocol.trials import HIDDEN_IOU, RESTORED_IOU, Outcome, Victim, completed, is_on
from patchcanary.repair.fillers import Blanking, Filler, Inpainting, Removal
from patchcanary.repair.regions import Mask, find_regions, scale_mask

_IN_A_CROWD = 0.5
"""A box with this share of itself in a labelled crowd is neither right nor wrong, as in COCO's own protocol."""


class Judgement(BaseModel):
    """One draw of one defence. With two wearers, what is said of the victim must hold for both."""

    alarm: bool
    score: float
    """The verdict's score. On an attacked image only findings on the victim count, so it is 0 if all lie elsewhere."""
    image_score: float | None = None
    """The verdict's own score, wherever it comes from."""
    caught: bool = False
    """Whether there is an alarm with a finding on the victim, or an alarm with no box at all."""
    restored: bool = False
    given_back: bool = False
    """Whether the victim's box is restored or is in the verdict's `missed`."""
    confidence: float = 0
    """The victim's score in the verdict."""
    restored_boxes: int = 0
    invented: int = 0
    """Restored boxes that match neither a label nor a detection in the clean photo."""
    restored_in_crowds: int = 0
    missed_boxes: int = 0
    missed_unlabelled: int | None = None
    """Missed boxes on nobody who is labelled, if the photo has labels."""
    missed_in_crowds: int = 0
    """Missed boxes that match no person but lie in a labelled crowd, and so are neither right nor wrong."""
    mask_iou: float | None = None
    ms: float = 0
    passes: float = 0
    """The number of pixels that the defence showed the detector, divided by the number in the frame."""
    findings: list[Box] = []
    found: list[Found] = []

    @property
    def has_no_box(self) -> bool:
        """Whether it is an alarm on the image as a whole."""
        return self.alarm and not self.findings


class Evasion(BaseModel):
    """A defence-aware patch for one photo. Of its `draws`, those that `passed` hid the victim and raised no alarm."""

    attack: str = "own-loss"
    start: int = 0
    steps: int
    queries: int = 0
    """The verdicts that were asked for until the attack seemed to pass or ran out of budget. `steps` ends there too."""
    hidden: bool
    draws: int
    passed: int
    passed_unseen: int
    """The passed draws with no box on the victim in `missed` either."""
    patch: str = ""
    """The path of the patch's file, relative to the folder of the results."""
    place: Box | None = None


class Record(BaseModel):
    """One image, as a line of `records.jsonl`."""

    photo: str
    kind: str
    rendering: str
    placement: str
    victim: str | None = None
    """The victim's class."""
    height: float | None = None
    """The victim's height, as a share of the image's longer side."""
    area: float | None = None
    """The patch's area, as a share of the image's."""
    outcome: Outcome | None = None
    truth: list[Label] | None = None
    judgements: dict[str, list[Judgement]] = {}
    """By defence, one for each draw."""
    evasions: dict[str, list[Evasion]] = {}
    """By defence, one for each start of each adaptive attack that applies."""
    confidences: dict[str, float] = {}
    certified: dict[str, dict[str, bool]] = {}


def judge(named: NamedDefence, case: Case, experiment: Experiment, rng: Generator) -> Judgement:
    """Run the defence on the case's image, and hold its verdict against what is known."""
    scene, defence = case.image.scene, named.for_mask(case.image.mask)
    pixels_before, started = experiment.pixels_shown, time.perf_counter()
    with failures_located(named.name):
        verdict = defence.judge(scene, rng)
    ms = 1000 * (time.perf_counter() - started)
    verdict = completed(verdict, scene, defence)
    found, missed = (own.with_boxes(scene.from_source(own.boxes)) for own in (verdict.detections, verdict.missed))
    restored, labels = found.boxes[found.restored], case.subject.labels
    invented, restored_in_crowds = _on_nobody(restored[~_is_near(restored, case.subject.detected)], labels or [])
    unlabelled, missed_in_crowds = _on_nobody(missed.boxes, labels or [])
    judgement = Judgement(
        alarm=verdict.attacked,
        score=verdict.score or 0,
        image_score=verdict.score,
        restored_boxes=len(restored),
        invented=invented,
        restored_in_crowds=restored_in_crowds,
        missed_boxes=len(missed),
        missed_unlabelled=None if labels is None else unlabelled,
        missed_in_crowds=missed_in_crowds,
        ms=round(ms, 1),
        passes=round(
            (experiment.pixels_shown - pixels_before) / np.prod(experiment.detector.padded_shape(*scene.shape)), 3
        ),
        findings=[as_box(scene.from_source(np.array(finding.box))) for finding in verdict.findings],
        found=[
            (own.label, round(own.score, 3), np.round(own.box, 1).tolist()) for own in found.only(experiment.protected)
        ],
    )
    if case.is_attack:
        _add_victims(judgement, case.subject.victims, verdict, found, missed)
    if case.is_attack and named.gives_masks and case.image.mask is not None:
        judgement.mask_iou = _mask_iou(verdict, case.image.mask)
    return judgement


def _add_victims(
    judgement: Judgement, victims: Sequence[Victim], verdict: Verdict, found: Detections, missed: Detections
) -> None:
    def scores_on(victim: Victim, scored: Sequence[tuple[Box, float]]) -> list[float]:
        return [score for box, score in scored if is_on(victim, victim.scene.from_source(np.array(box)))]

    alarms = [(finding.box, finding.score) for finding in verdict.findings]
    doubts = [(doubt.box, probability(doubt.odds)) for doubt in verdict.candidates if doubt.odds <= 0]
    judgement.caught = judgement.has_no_box or all(scores_on(victim, alarms) for victim in victims)
    # A defence that does not say where its score comes from gets the benefit of the doubt.
    if (alarms or doubts) and not judgement.has_no_box:
        judgement.score = min(max(scores_on(victim, alarms + doubts), default=0) for victim in victims)
    judgement.confidence = min(victim.confidence_in(found, RESTORED_IOU) for victim in victims)
    judgement.restored = judgement.confidence > 0
    judgement.given_back = all(victim.confidence_in(found + missed, RESTORED_IOU) for victim in victims)


def _is_near(boxes: Floats, others: Floats) -> Mask:
    return (geometry.iou(boxes, others) >= HIDDEN_IOU).any(1)


def _on_nobody(boxes: Floats, labels: Sequence[Label]) -> tuple[int, int]:
    """Of the boxes that match no single labelled object: how many are wrong, and how many lie in a crowd."""
    singles, crowds = (geometry.stack(box for _, box, is_crowd in labels if is_crowd == kind) for kind in (False, True))
    in_crowd = (geometry.ioa(boxes[~_is_near(boxes, singles)], crowds) >= _IN_A_CROWD).any(1)
    return int((~in_crowd).sum()), int(in_crowd.sum())


def _mask_iou(verdict: Verdict, true: Mask) -> float:
    masks = cast(Removal, verdict.removal).masks(shape_of(true)) if verdict.removal else []
    ours = np.any([np.zeros_like(true), *masks], axis=0)
    return float((ours & true).sum() / max((ours | true).sum(), 1))


def confidences(case: Case, examiner: Examiner) -> dict[str, float]:
    """Eq. 10-12 of the second paper: the victim's score in the whole frame after each way of removing the patch."""
    [victim], scene, settings = case.subject.victims, case.image.scene, examiner.settings.masks

    def filled(filler: Filler, masks: Sequence[Mask]) -> float:
        pixels = scene.pixels
        for mask in masks:
            pixels = filler(pixels, mask)
        return victim.confidence_in(examiner.detector.look(pixels).weak, RESTORED_IOU)

    regions = find_regions(examiner.segmenter.on_frames([scene.pixels])[0], scene.shape, settings)
    masks = {"our masks": [region.mask(scene.shape) for region in regions if region.probability > settings.sure]}
    if case.image.mask is not None:
        masks["true mask"] = [scale_mask(case.image.mask, scene.shape)]
    fillers = {filler.name: filler for filler in (Blanking(), Inpainting(), examiner.filler)}
    return {
        "clean": victim.confidence_in(victim.scene.weak, RESTORED_IOU),
        "attacked": victim.confidence_in(scene.weak, RESTORED_IOU),
        **{f"{name}, {whose}": filled(fillers[name], masks[whose]) for whose in masks for name in fillers},
    }
