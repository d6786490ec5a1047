"""The objects that are worth attacking."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchcanary.core.detections import Detections, Scene
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.base import Detector
from patchcanary.media.sources import Photo
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats

VICTIM_CONFIDENCE = 0.5
VICTIM_HEIGHT = 0.18
"""Of the image's longer side."""


@dataclass(frozen=True)
class Victim:
    """An object in a clean scene. `box` is (4,), in the scene's pixels."""

    scene: Scene
    box: Floats
    class_id: int

    def confidence_in(self, detections: Detections, overlap: float) -> float:
        """The best score of a box of the victim's class with at least this IoU, or 0."""
        found = detections.only([self.class_id])
        matching = geometry.iou(found.boxes, self.box[None])[:, 0] >= overlap
        return float(found.scores[matching].max(initial=0))


def look_at(photos: Sequence[Photo], detector: Detector, progress: Progress = no_progress) -> list[Scene]:
    """The detector's pass over each photo."""
    scenes = []
    for photo in photos:
        scenes.append(detector.look(photo.pixels))
        progress("Detecting in the photos", len(scenes) / len(photos))
    return scenes


def victims_in(scene: Scene, class_ids: Sequence[int], min_height: float = VICTIM_HEIGHT) -> list[Victim]:
    """The objects of these classes that are surely detected and not small, largest first."""
    found = scene.detections.only(class_ids)
    tall = geometry.sizes(found.boxes)[:, 1] >= min_height * max(scene.shape)
    found = found.where(tall & (found.scores >= VICTIM_CONFIDENCE))
    order = np.argsort(-geometry.areas(found.boxes), kind="stable")
    return [Victim(scene, found.boxes[index], int(found.class_ids[index])) for index in order]


def victims_of(scenes: Sequence[Scene], class_ids: Sequence[int], *, per_scene: int = 1) -> list[Victim]:
    """The largest victims of each scene."""
    return [victim for scene in scenes for victim in victims_in(scene, class_ids)[:per_scene]]
