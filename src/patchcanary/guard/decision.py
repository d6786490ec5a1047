"""From weighed evidence to a verdict, with the hidden objects put back."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import torch
from scipy.special import expit

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Detections, as_box
from patchcanary.core.pixels import Pixels
from patchcanary.core.verdict import Finding, Verdict
from patchcanary.guard.calibration import Calibration
from patchcanary.guard.evidence import REPAIR, Evidence, Examination, Fill
from patchcanary.guard.suspects import explained
from patchcanary.repair.regions import scale_mask


def decide(examination: Examination, checks: tuple[str, ...], calibration: Calibration, threshold: float) -> Verdict:
    scene = examination.scene
    weighed = calibration.weigh(examination.evidence, checks)
    evidence, scores = [it for _, it in weighed], [float(expit(odds - threshold)) for odds, _ in weighed]
    alarms = [it for it, score in zip(evidence, scores, strict=True) if score > 0.5]
    detections = _with_restored(scene.detections, evidence, alarms)
    fills = _patches_among(examination.fills, alarms, detections) if alarms and REPAIR in checks else []
    return Verdict(
        status="attacked" if alarms else "clean",
        score=max(scores, default=0.0),
        checks=checks,
        detections=detections.with_boxes(scene.to_source(detections.boxes)),
        findings=tuple(
            Finding(it.check, score, as_box(scene.to_source(it.box))) for it, score in zip(alarms, scores, strict=False)
        ),
        suspects_skipped=examination.suspects_skipped,
        make_repaired=partial(_apply_fills, fills) if fills else None,
    )


def _with_restored(detections: Detections, evidence: Sequence[Evidence], alarms: Sequence[Evidence]) -> Detections:
    """Add what appeared at the place of an alarm, once each, and drop the wrong classes that it had been given."""
    if not alarms:
        return detections
    places = torch.stack([alarm.box for alarm in alarms])
    kept = torch.ones(len(detections), dtype=torch.bool)
    restored = Detections.none(detections.class_names)
    for it in evidence:
        new = it.appeared
        if not len(new) or geometry.ioa(places, new.boxes).max() < 0.5:
            continue
        kept[list(it.disproved)] = False
        same_patch = geometry.ioa(it.box[None], restored.boxes)[0] >= 0.8
        if not explained(new.boxes, restored.boxes) and not same_patch.any():
            restored += replace(new, restored=torch.tensor([True]))
    return detections.where(kept) + restored


def _patches_among(fills: Sequence[Fill], alarms: Sequence[Evidence], detections: Detections) -> list[Fill]:
    """The segmenter also marks harmless things, so only masks at an alarm or on a restored object are taken out."""
    places = torch.stack([alarm.box for alarm in alarms])
    restored = detections.boxes[detections.restored]
    return [
        fill
        for fill in fills
        for patch in [fill.region.box[None]]
        if geometry.ioa(places, patch).max() >= 0.3 or (geometry.ioa(patch, restored) >= 0.8).any()
    ]


def _apply_fills(fills: Sequence[Fill], source: Pixels) -> Pixels:
    shape = source.shape[0], source.shape[1]
    result = source.copy()
    for fill in fills:
        np.copyto(result, cv2.resize(fill.pixels, shape[::-1]), where=scale_mask(fill.region.mask, shape)[..., None])
    return result
