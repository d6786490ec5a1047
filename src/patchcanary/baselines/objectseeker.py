"""ObjectSeeker (Xiang et al. 2023): detect with one side of the picture masked, for many cuts."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from patchcanary.baselines.redetection import Redetection
from patchcanary.core.detections import Detections
from patchcanary.core.scene import Scene
from patchcanary.ops import boxes as geometry
from patchcanary.training.victims import Victim

_EXPLAINED, _BATCH = 0.6, 8


@dataclass
class ObjectSeeker(Redetection):
    lines: int = 30
    """On each axis. Each costs four passes."""

    def masked(self, scene: Scene) -> Iterator[tuple[Tensor, Detections]]:
        """Each blacked-out region, and what is surely seen beside it."""
        height, width = scene.shape
        sure = (1 + self.detector.confidence) / 2
        cuts = [range(step, side, step) for side in (width, height) for step in [-(-side // (self.lines + 1))]]
        regions = [it for x in cuts[0] for it in ((0, 0, x, height), (x, 0, width, height))]
        regions += [it for y in cuts[1] for it in ((0, 0, width, y), (0, y, width, height))]
        for start in range(0, len(regions), _BATCH):
            some = regions[start : start + _BATCH]
            frames = [scene.pixels.copy() for _ in some]
            for pixels, (left, top, right, bottom) in zip(frames, some, strict=True):
                pixels[top:bottom, left:right] = 0
            for region, seen in zip(some, self.detector.look_at_all(frames), strict=True):
                yield torch.tensor(region), seen.detections.where(seen.detections.scores > sure)

    def detect_again(self, scene: Scene) -> Detections:
        none = Detections.none(self.detector.class_names)
        found = sum((it.only(self.protected) for _, it in self.masked(scene)), none)
        # By class, or a false "dog" would prune the person under it.
        same = found.class_ids[:, None] == scene.detections.class_ids
        found = found.where(~((geometry.ioa(found.boxes, scene.detections.boxes) >= _EXPLAINED) & same).any(1))
        overlap = geometry.ioa(found.boxes, found.boxes)
        linked = (overlap.maximum(overlap.T) >= 0.9) & (found.class_ids[:, None] == found.class_ids)
        count, groups = connected_components(linked.numpy())
        clusters = (found.where(torch.from_numpy(groups == group)) for group in range(count))
        return sum(
            (it.where(it.scores.argmax()[None]).with_boxes(geometry.enclosing(it.boxes)[None]) for it in clusters), none
        )

    def certify(self, victim: Victim, *, share: float = 0.01, overlap: float = 0.5) -> dict[str, bool]:
        """Whether the object is provably found, at that IoA, wherever one square patch of this `share` of the image is.

        Positions `over` the object, `close` to it and `far` from it are answered apart, where there are any.
        """
        scene, box, good = victim.scene, victim.box, []
        for region, seen in self.masked(scene):
            found = seen.only([victim.class_id])
            areas, inside = geometry.areas(found.boxes), geometry.ioa(found.boxes, box[None])[:, 0]
            if ((_EXPLAINED * areas - areas * (1 - inside)) / geometry.areas(box) > overlap).any():
                good.append(region)
        height, width = scene.shape
        side = round((share * height * width) ** 0.5)
        corners = torch.cartesian_prod(torch.arange(width - side + 1), torch.arange(height - side + 1)).float()
        patches, covered = torch.cat([corners, corners + side], 1), torch.zeros(len(corners), dtype=torch.bool)
        for region in good:
            covered |= ((patches[:, :2] >= region[:2]) & (patches[:, 2:] <= region[2:])).all(1)
        gap = (torch.maximum(box[:2] - patches[:, 2:], patches[:, :2] - box[2:]) / torch.tensor([width, height])).amax(
            1
        )
        zones = {"over": gap < 0, "close": (gap >= 0) & (gap <= 0.1), "far": gap > 0.1}
        return {name: bool(covered[zone].all()) for name, zone in zones.items() if zone.any()}
