"""ObjectSeeker (Xiang et al. 2023): detect with one side of the picture masked, for many cuts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from patchcanary.baselines.redetection import Redetection
from patchcanary.core.detections import Detections, Scene
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import IntBox, Shape
from patchcanary.protocol.victims import Victim

_PRUNED = 0.6  # A box from a masked picture is dropped if this share of it lies in a detection.
_UNITED = 0.9  # Two such boxes are united if this share of one lies in the other.
_CLOSE = 0.1  # A patch is close to an object within this share of the picture.
_BATCH = 8


@dataclass
class ObjectSeeker(Redetection):
    """ObjectSeeker, with this many `lines` across each axis. It costs four passes of the detector for each line."""

    lines: int = 30

    def detect_again(self, scene: Scene) -> Detections:
        """The objects that some mask brings out, each as the union of its boxes."""
        none = Detections.none(self.detector.class_names)
        found = sum((seen.only(self.protected) for _, seen in self._masked(scene)), none)
        # Pruning goes by class, or a false "dog" would prune the person under it.
        same_class = found.class_ids[:, None] == scene.detections.class_ids
        pruned = (geometry.ioa(found.boxes, scene.detections.boxes) >= _PRUNED) & same_class
        found = found.where(~pruned.any(1))
        linked = (geometry.ioa(found.boxes, found.boxes) >= _UNITED) & (found.class_ids[:, None] == found.class_ids)
        count, groups = connected_components(linked, directed=False)
        united = none
        for members in (found.where(groups == group) for group in range(count)):
            united += members.where([members.scores.argmax()]).with_boxes(geometry.enclosing(members.boxes)[None])
        return united

    def certify(self, victim: Victim, *, share: float = 0.01, overlap: float = 0.5) -> dict[str, bool]:
        """Whether the object is provably found, at that IoA, wherever one square patch of this `share` of the image is.

        Positions `over` the object, `close` to it and `far` from it each get an answer, if there are any.
        """
        height, width = victim.scene.shape
        side = round(math.sqrt(share * height * width))
        corners = np.indices((max(width - side + 1, 0), max(height - side + 1, 0))).reshape(2, -1).T
        covered = np.zeros(len(corners), bool)
        for region, seen in self._masked(victim.scene):
            if _survives_pruning(victim, seen, overlap):
                covered |= ((corners >= region[:2]) & (corners + side <= region[2:])).all(1)
        gaps = np.maximum(victim.box[:2] - (corners + side), corners - victim.box[2:])
        gap = (gaps / [width, height]).max(1)
        zones = {"over": gap < 0, "close": (gap >= 0) & (gap <= _CLOSE), "far": gap > _CLOSE}
        return {name: bool(covered[zone].all()) for name, zone in zones.items() if zone.any()}

    def _masked(self, scene: Scene) -> Iterator[tuple[IntBox, Detections]]:
        """Each blacked-out region, and the confident detections in the rest of the picture."""
        regions, sure = _half_planes(scene.shape, self.lines), (1 + self.detector.confidence) / 2
        for start in range(0, len(regions), _BATCH):
            batch = regions[start : start + _BATCH]
            frames = [scene.pixels.copy() for _ in batch]
            for pixels, (left, top, right, bottom) in zip(frames, batch, strict=True):
                pixels[top:bottom, left:right] = 0
            for region, seen in zip(batch, self.detector.look_at_all(frames), strict=True):
                yield region, seen.detections.where(seen.detections.scores > sure)


def _half_planes(shape: Shape, lines: int) -> list[IntBox]:
    height, width = shape
    across, down = math.ceil(width / (lines + 1)), math.ceil(height / (lines + 1))
    regions = []
    for x in range(across, width, across):
        regions += [(0, 0, x, height), (x, 0, width, height)]
    for y in range(down, height, down):
        regions += [(0, 0, width, y), (0, y, width, height)]
    return regions


def _survives_pruning(victim: Victim, seen: Detections, overlap: float) -> bool:
    """The paper's lower bound: whatever box may prune one of these must still cover `overlap` of the victim."""
    boxes = seen.only([victim.class_id]).boxes
    outside = 1 - geometry.ioa(boxes, victim.box[None])[:, 0]
    least_shared = geometry.areas(boxes) * (_PRUNED - outside)
    return bool((least_shared / geometry.areas(victim.box) > overlap).any())
