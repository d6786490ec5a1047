"""The protected objects in the training photos, each with its silhouette and the part of it that a garment covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from patchcanary.attacks.garment import read_clothes
from patchcanary.core.scene import Scene
from patchcanary.media.images import read_image
from patchcanary.media.photos import Photo
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.windows import Window
from patchcanary.repair.completion import Mask
from patchcanary.repair.regions import Region, scale_mask

_LEAST_SCORE, _LEAST_SIDE, _MOST_IN_A_PHOTO = 0.4, 48, 4
_GRABCUT_SIDE, _GRABCUT_MARGIN = 80, 1.4
_SKIN_FROM = 64


@dataclass(frozen=True)
class Cutout:
    """An object at a (4,) box of a photo. `clothes` is known only where the user gave a mask."""

    pixels: Pixels
    box: Floats
    silhouette: Mask
    clothes: Mask | None = None


def cutouts_in(
    photos: Sequence[Photo], scenes: Sequence[Scene], protected: Sequence[int], masks: Path | None
) -> list[Cutout]:
    """The surely detected objects. A PNG file in `masks` that is named as a photo outlines its largest one."""
    cutouts = []
    for photo, scene in zip(photos, scenes, strict=True):
        found = scene.detections.only(protected)
        boxes = found.boxes[(found.scores >= _LEAST_SCORE) & (geometry.sizes(found.boxes).max(1) >= _LEAST_SIDE)]
        boxes = boxes[np.argsort(-geometry.areas(boxes))][:_MOST_IN_A_PHOTO]
        if masks and len(boxes) and (path := masks / f"{photo.source.path.stem}.png").is_file():
            silhouette, clothes = read_image(path).min(2) >= _SKIN_FROM, read_clothes(path)
            outlines = (scale_mask(mask, scene.shape) for mask in (silhouette, clothes))
            cutouts.append(Cutout(scene.pixels, boxes[0], *outlines))
        else:
            cutouts += [Cutout(scene.pixels, box, _silhouette(scene, box)) for box in boxes]
    return cutouts


def _silhouette(scene: Scene, box: Floats) -> Mask:
    """GrabCut's guess at the object in a box, which needs no labels. Its middle always counts as the object."""
    centre, size, side = geometry.centres(box), geometry.sizes(box), _GRABCUT_SIDE
    window = Window(geometry.around(centre, size * _GRABCUT_MARGIN).round(), side, side)
    labels = np.full((side, side), cv2.GC_BGD, np.uint8)
    half_sides = np.full(2, side / _GRABCUT_MARGIN / 2)
    labels[Region.filling(box).seen_in(window)] = cv2.GC_PR_BGD
    for shares, label in (((0.85, 1.0), cv2.GC_PR_FGD), ((0.25, 0.6), cv2.GC_FGD)):
        cv2.ellipse(labels, (side // 2,) * 2, (half_sides * shares).astype(int).tolist(), 0, 0, 360, label, cv2.FILLED)
    cv2.setRNGSeed(0)
    cv2.grabCut(window.cut(scene.pixels), labels, None, None, None, 2, cv2.GC_INIT_WITH_MASK)
    is_object = np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD)).astype(np.uint8)
    return Region(window.box, cv2.medianBlur(is_object, 5) > 0).mask(scene.shape)
