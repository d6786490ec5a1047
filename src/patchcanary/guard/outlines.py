"""Moving a suspect to where the experiments found it, and finding the patch on it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from patchcanary.guard.evidence import Evidence
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Window
from patchcanary.repair.regions import Region, find_regions, mean_probability

_SAME_OUTLINE, _SURE_STRENGTH = 0.6, 0.5
"""The IoU at which a silhouette fits a sighting, and the strength from which a suspect's box is trusted."""
_BOARD = 1.2
"""A patch may stick out of its wearer's box, up to this many times the side of the guessed one."""


def recentred(evidence: Evidence) -> Suspect:
    """The suspect at the box where it was sighted, with the mask that it most likely wears, if any."""
    frame, suspect = evidence.frame, evidence.suspect
    if not len(evidence.sighting) or _is_part(evidence):
        return suspect
    # What moves may be only a part of the object, or take in its neighbours.
    fits = suspect.silhouette and geometry.iou(suspect.silhouette.box[None], evidence.box[None]) >= _SAME_OUTLINE
    guessed = Suspect.at(evidence.box, frame.settings.suspects, suspect.silhouette if fits else None)
    masks = masks_on(evidence.box, [suspect.patch] * suspect.has_mask + frame.masks, frame)
    return replace(guessed, patch=masks[0]) if masks else guessed


def _is_part(evidence: Evidence) -> bool:
    """Whether only a part of a sure suspect was sighted, as is common with a patch across the waist."""
    known, sighted, part = evidence.suspect.box, evidence.box, evidence.frame.settings.overlaps.part
    if evidence.suspect.strength < _SURE_STRENGTH or evidence.suspect.has_mask:
        return False
    is_smaller = geometry.areas(sighted) < part * geometry.areas(known)
    return bool(is_smaller and geometry.ioa(sighted[None], known[None]) >= part)


def masks_on(wearer: Floats, masks: Sequence[Region], frame: Frame) -> list[Region]:
    """The masks on a wearer's (4,) box, the likeliest patch first: sure, large and near the middle.

    Each is cut to what the wearer could carry, since a mask may run on into a neighbour's patch or a busy background.
    """
    if not masks:
        return []
    middle, overlaps = Suspect.at(wearer, frame.settings.suspects).patch.box, frame.settings.overlaps
    reach = geometry.enclosing([wearer, geometry.around(geometry.centres(middle), geometry.sizes(middle) * _BOARD)])
    boxes = geometry.stack(mask.box for mask in masks)
    is_worn = geometry.ioa(boxes, wearer[None])[:, 0] >= overlaps.worn
    fills_middle = geometry.ioa(middle[None], boxes)[0] >= overlaps.worn
    worn = [mask.within(reach) for mask, is_on in zip(masks, is_worn | fills_middle, strict=True) if is_on]
    centrality = geometry.iou(geometry.stack(mask.box for mask in worn), middle[None])[:, 0]
    likelihoods = np.array([mask.probability for mask in worn]) * centrality
    return [worn[index] for index in np.argsort(-likelihoods, kind="stable") if likelihoods[index] > 0]


def with_patch_from_crop(evidence: Evidence, window: Window, crop_map: Floats) -> tuple[Suspect, float]:
    """The suspect, with the crop's mask in place of a guessed patch, and the crop's mean probability on its patch."""
    frame, suspect, settings = evidence.frame, evidence.suspect, evidence.frame.settings
    if not suspect.has_mask:
        found = [mask.out_of(window) for mask in find_regions(crop_map, window.shape, settings.masks)]
        for mask in masks_on(suspect.box, found, frame):
            is_large = geometry.iou(mask.box[None], suspect.patch.box[None]) > settings.overlaps.partly_seen
            if is_large and mask.probability > settings.masks.sure:
                suspect = replace(suspect, patch=mask)
                break
    return suspect, mean_probability(crop_map, suspect.patch.grown(settings.masks.core), window)
