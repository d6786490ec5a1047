"""Places where an object may be hidden. Any one source of suspects is enough."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from patchcanary.core.detections import Detections, Predictions, Scene
from patchcanary.guard.hardened import dressed_odds
from patchcanary.guard.settings import GuardSettings, SuspectSettings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Shape, Window
from patchcanary.repair.regions import Region, find_regions


@dataclass(frozen=True)
class Suspect:
    """An object that may be hidden, and the patch that may hide it. One of them is guessed from the other."""

    box: Floats
    patch: Region
    silhouette: Region | None = None
    """Its outline, where a camera has seen it move."""
    strength: float = 1.0
    """How sure its source is, in 0..1. A camera examines the stronger suspects sooner."""

    @classmethod
    def at(
        cls, box: Floats, settings: SuspectSettings, silhouette: Region | None = None, strength: float = 1.0
    ) -> "Suspect":
        """The object in this (4,) box, with a patch guessed in its middle."""
        centre = geometry.centres(box) - geometry.sizes(box) * np.array([0, settings.patch_raise], np.float32)
        side = max(float(np.sqrt(settings.patch_area * geometry.areas(box))), 1.0)
        return cls(box, Region.filling(geometry.around(centre, side)), silhouette, strength)

    @classmethod
    def wearing(cls, mask: Region, shape: Shape, settings: SuspectSettings) -> "Suspect":
        """A wearer guessed around the segmenter's mask, in a frame of `shape`."""
        size = np.sqrt(geometry.areas(mask.box)) * np.array(settings.wearer_size, np.float32)
        box = geometry.clip(geometry.around(geometry.centres(mask.box), size), *shape)
        return cls(box, mask, strength=mask.probability)

    @property
    def has_mask(self) -> bool:
        """Whether its patch is the segmenter's and not a guess."""
        return self.patch.probability > 0


@dataclass(frozen=True)
class Sightings:
    """The protected objects in a window, before NMS and in the frame's pixels."""

    objects: Detections
    dressed: Floats
    """(N,): the hardened copy's log-odds that each one wears an attack, or minus infinity."""

    @classmethod
    def read(cls, frame: "Frame", window: Window, answer: Predictions, dressed_class: int | None = None) -> "Sightings":
        """From a model's answer to a window of the frame."""
        scores = answer.scores[:, frame.protected]
        rows = np.flatnonzero(scores.max(1) > frame.settings.looks.faintest)
        boxes = geometry.clip(window.to_frame(geometry.clip(answer.boxes[rows], *window.shape)), *frame.scene.shape)
        class_ids = np.asarray(frame.protected)[scores[rows].argmax(1)]
        objects = Detections.of(boxes, scores[rows].max(1), class_ids, frame.scene.detections.class_names)
        if dressed_class is None:
            return cls(objects, np.full(len(rows), -np.inf))
        return cls(objects, dressed_odds(answer.scores[rows, dressed_class]))


@dataclass(frozen=True)
class Frame:
    """A scene under examination, with what the steps share about it. Boxes are in the scene's pixels."""

    scene: Scene
    protected: Sequence[int]
    settings: GuardSettings
    rng: Generator
    patch_map: Floats | None = None
    """The segmenter's coarse map of patch probability, if it ran on this frame."""
    searched: Sightings | None = None
    """What the search of the whole frame found, if there was one."""

    @cached_property
    def seen(self) -> Floats:
        """The (N, 4) boxes of the protected objects that the detector reports."""
        return self.scene.detections.only(self.protected).boxes

    @cached_property
    def weak(self) -> Detections:
        """Every box of a protected class, however faint."""
        return self.scene.weak.only(self.protected)

    @cached_property
    def masks(self) -> list[Region]:
        """The segmenter's masks, surest first."""
        if self.patch_map is None:
            return []
        regions = find_regions(self.patch_map, self.scene.shape, self.settings.masks)
        return [mask for mask in regions if geometry.sizes(mask.box).min() >= self.settings.suspects.smallest_mask]

    def masks_beside(self, patch: Region) -> list[Region]:
        """The masks other than the one that this patch is, or was cut from."""
        part = self.settings.overlaps.part
        return [mask for mask in self.masks if geometry.ioa(patch.box[None], mask.box[None]) < part]

    def is_large_enough(self, boxes: Floats) -> NDArray[np.bool_]:
        """(N,): which boxes could be suspects, by their size."""
        sizes, (shorter, longer) = geometry.sizes(boxes), self.settings.suspects.smallest
        return (sizes.min(1) > shorter) & (sizes.max(1) > longer)

    def is_detected(self, boxes: Floats) -> NDArray[np.bool_]:
        """(N,): which boxes are just another outline, or a part, of an object that is already detected."""
        overlaps = self.settings.overlaps
        return geometry.duplicates(boxes, self.seen, overlap=overlaps.same, inside=overlaps.part).any(1)

    def share_in_detection(self, box: Floats) -> float:
        """The largest share of a box that lies in one larger detection. Smaller ones may be figures in a patch."""
        larger = self.seen[geometry.areas(self.seen) > geometry.areas(box)]
        return float(geometry.ioa(box[None], larger).max(initial=0))


def find_suspects(frame: Frame, given: Sequence[Suspect] = ()) -> list[Suspect]:
    """What the search found, the caller's own suspects, the weak boxes and the masks. The best outlines come first."""
    settings = frame.settings.suspects
    is_detected = frame.is_detected(geometry.stack(suspect.box for suspect in given))
    boxed = [suspect for suspect, detected in zip(given, is_detected, strict=True) if not detected]
    if frame.searched:
        found = frame.searched.objects
        boxed = _voted(frame, found.where(found.scores > settings.search_score)) + boxed
    if settings.weak_boxes:
        boxed += _voted(frame, frame.weak.where(frame.weak.scores > settings.weak_score))
    boxes = geometry.stack(suspect.box for suspect in boxed)
    groups = geometry.cluster(boxes, -np.arange(len(boxes)), overlap=frame.settings.overlaps.voters)
    return [boxed[group[0]] for group in groups] + (_mask_suspects(frame) if settings.masks else [])


def _voted(frame: Frame, found: Detections) -> list[Suspect]:
    """A suspect at the weighted mean of each cluster of undetected boxes. An enclosing box would drift in a crowd."""
    overlaps = frame.settings.overlaps
    found = found.where(frame.is_large_enough(found.boxes) & ~frame.is_detected(found.boxes))
    # The area counts too, so that a whole person outvotes the little ones in their patch.
    weights = found.scores * np.sqrt(geometry.areas(found.boxes))
    suspects = []
    for group in geometry.cluster(found.boxes, weights, overlap=overlaps.voters, inside=overlaps.part):
        voters = group[geometry.iou(found.boxes[group], found.boxes[group[:1]])[:, 0] >= overlaps.voters]
        box = np.average(found.boxes[voters], axis=0, weights=weights[voters])
        suspects.append(Suspect.at(box, frame.settings.suspects, strength=float(found.scores[voters].max())))
    return suspects


def _mask_suspects(frame: Frame) -> list[Suspect]:
    """A suspect for each mask. A mask on a detected object counts only if it is sure: a wearer may stand in front."""
    settings = frame.settings
    return [
        Suspect.wearing(mask, frame.scene.shape, settings.suspects)
        for mask in frame.masks
        if mask.probability > settings.masks.sure or frame.share_in_detection(mask.box) < settings.overlaps.part
    ]
