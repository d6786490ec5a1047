"""The protected objects in the training photos, each with its silhouette and the part of it that a garment covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchcanary.attacks.wearing import read_clothes
from patchcanary.core.detections import Scene
from patchcanary.media.images import read_image
from patchcanary.media.sources import Photo
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.repair.regions import Mask, scale_mask, silhouette_in

_LEAST_SCORE, _LEAST_SIDE, _MOST_IN_A_PHOTO = 0.4, 48, 4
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
            cutouts += [Cutout(scene.pixels, box, silhouette_in(scene.pixels, box).mask(scene.shape)) for box in boxes]
    return cutouts
