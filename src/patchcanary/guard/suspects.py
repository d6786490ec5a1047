"""Places where an object may be hidden. Any one source of suspects is enough."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from patchcanary.core.detections import Detections, Predictions
from patchcanary.core.scene import Scene
from patchcanary.guard.settings import GuardSettings, SuspectSettings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Shape, fitted_shape
from patchcanary.ops.windows import Window
from patchcanary.repair.regions import Region, find_regions


@dataclass(frozen=True)
class Suspect:
    """An object that may be hidden, and the patch that may hide it. One of them is guessed from the other."""

    box: Floats
    patch: Region
    silhouette: Region | None = None
    """Its outline, where a camera has seen it move."""
    needs_thorough_search: bool = False
    """Whether it comes from the segmenter or the low-resolution pass, which a camera runs only at times."""

    @classmethod
    def at(cls, box: Floats, settings: SuspectSettings, silhouette: Region | None = None) -> "Suspect":
        """The object in this (4,) box, with a patch guessed in its middle."""
        centre = geometry.centres(box) - geometry.sizes(box) * np.array([0, settings.patch_raise], np.float32)
        side = max(float(np.sqrt(settings.patch_area * geometry.areas(box))), 1.0)
        return cls(box, Region.filling(geometry.around(centre, side)), silhouette)

    @classmethod
    def wearing(cls, mask: Region, shape: Shape, settings: SuspectSettings) -> "Suspect":
        """A wearer guessed around the segmenter's mask, in a frame of `shape`."""
        size = np.sqrt(geometry.areas(mask.box)) * np.array(settings.wearer_size, np.float32)
        return cls(
            geometry.clip(geometry.around(geometry.centres(mask.box), size), *shape), mask, needs_thorough_search=True
        )

    @property
    def has_mask(self) -> bool:
        """Whether its patch is the segmenter's and not a guess."""
        return self.patch.probability > 0


@dataclass(frozen=True)
class Frame:
    """A scene under examination, with what the steps share about it. Boxes are in the scene's pixels."""

    scene: Scene
    protected: Sequence[int]
    settings: GuardSettings
    rng: Generator
    patch_map: Floats | None = None
    """The segmenter's coarse map of patch probability, if it ran on this frame."""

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
        return [it for it in regions if geometry.sizes(it.box).min() >= self.settings.suspects.smallest_mask]

    def masks_beside(self, patch: Region) -> list[Region]:
        """The masks other than the one that this patch is, or was cut from."""
        return [it for it in self.masks if geometry.ioa(patch.box[None], it.box[None]) < self.settings.overlaps.part]

    def is_large_enough(self, boxes: Floats) -> NDArray[np.bool_]:
        """(N,): which boxes could be suspects, by their size."""
        sizes, (shorter, longer) = geometry.sizes(boxes), self.settings.suspects.smallest
        return (sizes.min(1) > shorter) & (sizes.max(1) > longer)

    def is_detected(self, boxes: Floats) -> NDArray[np.bool_]:
        """(N,): which boxes are just another outline, or a part, of an object that is already detected."""
        overlaps = self.settings.overlaps
        return geometry.duplicates(boxes, self.seen, overlap=overlaps.same, inside=overlaps.part).any(1)

    def covered(self, box: Floats) -> float:
        """The largest share of a box in one detection that is larger than it. Patches contain little people."""
        larger = self.seen[geometry.areas(self.seen) > geometry.areas(box)]
        return float(geometry.ioa(box[None], larger).max(initial=0))


def find_suspects(frame: Frame, low_resolution: Detections, given: Sequence[Suspect] = ()) -> list[Suspect]:
    """The frame's masks, the caller's own suspects, its weak boxes and what the low-resolution pass shows."""
    settings = frame.settings.suspects
    weak = frame.weak.where(frame.weak.scores > settings.weak_score) if settings.weak_boxes else Detections.none()
    undetected = ~frame.is_detected(geometry.stack(it.box for it in given))
    boxed = [it for it, keep in zip(given, undetected, strict=True) if keep]
    glimpsed = (Suspect.at(box, settings) for box in voted_boxes(frame, low_resolution))
    boxed += [replace(it, needs_thorough_search=True) for it in glimpsed]
    boxed += [Suspect.at(box, settings) for box in voted_boxes(frame, weak)]
    boxes = geometry.stack(it.box for it in boxed)
    groups = geometry.cluster(boxes, -np.arange(len(boxes)), overlap=frame.settings.overlaps.voters)
    return (_mask_suspects(frame) if settings.masks else []) + [boxed[group[0]] for group in groups]


def voted_boxes(frame: Frame, found: Detections) -> list[Floats]:
    """Each cluster of boxes that no detection explains votes for one. An enclosing box would drift off in a crowd."""
    overlaps = frame.settings.overlaps
    found = found.where(frame.is_large_enough(found.boxes) & ~frame.is_detected(found.boxes))
    # By area too, so that a whole person outvotes the little ones in their patch.
    weights = found.scores * geometry.areas(found.boxes)
    voted = []
    for group in geometry.cluster(found.boxes, weights, overlap=overlaps.voters, inside=overlaps.part):
        voters = group[geometry.iou(found.boxes[group], found.boxes[group[:1]])[:, 0] >= overlaps.voters]
        voted.append(np.average(found.boxes[voters], axis=0, weights=weights[voters]))
    return voted


def _mask_suspects(frame: Frame) -> list[Suspect]:
    """A faint mask on a detected object hides nothing. A sure one may be on someone in front of it."""
    settings = frame.settings
    return [
        Suspect.wearing(mask, frame.scene.shape, settings.suspects)
        for mask in frame.masks
        if mask.probability > settings.masks.sure or frame.covered(mask.box) < settings.overlaps.part
    ]


def low_resolution_window(shape: Shape, settings: SuspectSettings, rng: Generator, size: int | None = None) -> Window:
    """All of a frame of `shape`, mirrored and with a random margin. Its own shape is steady, so that frames batch.

    `size` is the frame's longer side, where `shape` is only a part of it.
    """
    height, width = shape
    margins = rng.uniform(0, settings.low_resolution_margin, 4) * [-width, -height, width, height]
    box = (geometry.whole(height, width) + margins).round().astype(np.float32)
    side = round(settings.low_resolution_side * max(shape) / (size or max(shape)))
    return Window(box, *fitted_shape(height, width, side), mirrored=True)


def protected_objects(frame: Frame, window: Window, predictions: Predictions, floor: float) -> Detections:
    """The boxes of a window whose best protected class scores over `floor`, in the frame's pixels and before NMS."""
    scores = predictions.scores[:, frame.protected]
    rows = np.flatnonzero(scores.max(1) > floor)
    boxes = window.to_frame(geometry.clip(predictions.boxes[rows], *window.shape))
    class_ids = np.asarray(frame.protected)[scores[rows].argmax(1)]
    names = frame.scene.detections.class_names
    return Detections.of(geometry.clip(boxes, *frame.scene.shape), scores[rows].max(1), class_ids, names)
