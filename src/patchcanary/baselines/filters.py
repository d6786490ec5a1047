"""Defences that filter, frame or mask the picture and detect again: LGS, SAC, UDF, ObjectSeeker and two controls."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional

from patchcanary.baselines.redetection import Masking, Redetection
from patchcanary.core.detections import Detections, Predictions, Scene
from patchcanary.detectors.base import Detector
from patchcanary.gradients import forward
from patchcanary.gradients.tensors import luma, resize, to_pixels, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Array, Floats
from patchcanary.ops.pixels import GREY, IntBox, Shape, fitted_shape, through_jpeg
from patchcanary.protocol.trials import Victim
from patchcanary.repair.fillers import Filler
from patchcanary.repair.regions import Mask, complete_shape, scale_mask
from patchcanary.repair.segmenter import Segmenter

# LGS's own values: the side and stride of a block in pixels, the mean slope of a busy one, and lambda.
_BLOCK, _STRIDE, _BUSY, _DARKENING = 15, 10, 0.1, 2.3

_BORDER = 0.14  # The frame's width, as a share of the detector's input.
_INSIDE = 0.6  # A box with less than this share in the picture lies on the frame, and is ignored.

_PRUNED = 0.6  # A box from a masked picture is dropped if this share of it lies in a detection.
_UNITED = 0.9  # Two such boxes are united if this share of one lies in the other.
_CLOSE = 0.1  # A patch is close to an object within this share of the picture.
_BATCH = 8


def smooth_gradients(image: Tensor) -> Tensor:
    """Darken the strong edges in the busy blocks of a (3, H, W) image."""
    grey = luma(image)[0]
    down, across = grey.diff(dim=0, append=grey[-1:]), grey.diff(dim=1, append=grey[:, -1:])
    slope = (down.square() + across.square() + 1e-12).sqrt()
    slope = (slope - slope.min()) / (slope.max() - slope.min() + 1e-7)
    height, width = slope.shape
    # Without the padding, the right and bottom strips would lie in no block.
    padded = functional.pad(slope[None, None], (0, _BLOCK, 0, _BLOCK), mode="replicate")
    busy = (functional.avg_pool2d(padded, _BLOCK, _STRIDE) > _BUSY).float()
    covered = functional.conv_transpose2d(busy, torch.ones(1, 1, _BLOCK, _BLOCK), stride=_STRIDE)
    in_busy_block = covered[0, 0, :height, :width] > 0
    return image * (1 - (_DARKENING * slope * in_busy_block).clamp(0, 1))


class Lgs(Redetection):
    """Local gradient smoothing (Naseer et al. 2019)."""

    def detect_again(self, scene: Scene) -> Detections:
        return self.detector.look(to_pixels(smooth_gradients(to_tensor(scene.pixels)))).detections


@dataclass
class Jpeg(Redetection):
    """A control: heavy compression."""

    quality: int = 30

    def detect_again(self, scene: Scene) -> Detections:
        return self.detector.look(through_jpeg(scene.pixels, self.quality)).detections


@dataclass
class Sac(Masking):
    """Segment and Complete (Liu et al. 2022), with our segmenter. It completes squares of every size."""

    segmenter: Segmenter

    def mask(self, scene: Scene) -> Mask:
        raw = self.segmenter.on_frames([scene.pixels])[0] > 0.5
        sides = np.unique(np.geomspace(3, min(raw.shape), 14).round().astype(int)).tolist()
        return scale_mask(raw | complete_shape(raw, [(side, side) for side in sides]), scene.shape)


@dataclass
class TrueMask(Redetection):
    """A control: the most that removing the patch could do. It is told the patch's (H, W) `mask`, at any scale."""

    filler: Filler
    mask: Mask | None = None

    def detect_again(self, scene: Scene) -> Detections:
        if self.mask is None:
            return scene.detections
        return self.detector.look(self.filler(scene.pixels, scale_mask(self.mask, scene.shape))).detections


def grey_frame(detector: Detector) -> Tensor:
    """The (3, size, size) frame that training starts from, and the control for a trained one."""
    return torch.full((3, detector.size, detector.size), GREY / 255)


@dataclass
class Udf(Redetection):
    """The Universal Defensive Frame, which shrinks the picture into the middle of a (3, size, size) `frame`.

    It follows the abstract of Yu et al. 2022: no code of its authors was at hand.
    """

    frame: Tensor

    def predict(self, image: Tensor) -> Predictions:
        """Predictions with gradients for a framed (3, H, W) image, as a batch of one, in the image's own pixels."""
        framed, place = self._framed(image)
        found = forward.predict(self.detector, framed[None])
        inside = geometry.ioa(found.boxes.detach(), torch.tensor(place)[None, None]) > _INSIDE
        return Predictions(_from_frame(found.boxes, place, image.shape[2]), found.scores * inside)

    @torch.no_grad()
    def detect_again(self, scene: Scene) -> Detections:
        framed, place = self._framed(to_tensor(scene.pixels))
        seen = self.detector.look(to_pixels(framed))
        # A frame that was trained at another size is scaled on its way in.
        found = seen.in_source(seen.detections)
        found = found.where(geometry.ioa(found.boxes, place[None])[:, 0] > _INSIDE)
        return found.with_boxes(geometry.clip(_from_frame(found.boxes, place, scene.shape[1]), *scene.shape))

    def _framed(self, image: Tensor) -> tuple[Tensor, Floats]:
        """The frame with the image in it, and the image's (4,) box there."""
        side = self.frame.shape[1]
        height, width = fitted_shape(image.shape[1], image.shape[2], round(side * (1 - 2 * _BORDER)))
        top, left = (side - height) // 2, (side - width) // 2
        framed = self.frame.clone()
        framed[:, top : top + height, left : left + width] = resize(image, height, width)
        return framed, geometry.moved(geometry.whole(height, width), left, top)


def _from_frame(boxes: Array, place: Floats, width: int) -> Array:
    """Convert boxes from the frame's pixels to those of the picture, which has this `width` and lies at `place`."""
    left, top, right, _ = place.tolist()
    return geometry.moved(boxes, -left, -top) * (width / (right - left))


@dataclass
class ObjectSeeker(Redetection):
    """ObjectSeeker (Xiang et al. 2023): mask either side of `lines` across each axis, at four passes a line."""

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
