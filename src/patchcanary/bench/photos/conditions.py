"""The field conditions on photos, and who wears the patch in each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from patchcanary.attacks.footage.clips import FAR_HEIGHT, FAR_SIDE
from patchcanary.bench.statistics import Label
from patchcanary.core.detections import Scene
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import fitted_shape, paste, resize, shrink
from patchcanary.protocol.victims import VICTIM_HEIGHT, Victim, victims_in

CENTRED, SMALL = "centred", "small victims"
CONDITIONS = "off-centre", "garment", "monochrome", "far", "crowd", "two-wearers", "decoy"

_CROWD, _VICTIMS_IN_A_CROWD = 10, 3
_SIDE_BY_SIDE = 0.3
"""Two people stand side by side if their boxes have an IoU under this."""
_BACKDROP_SIDE = 3
"""The backdrop is made from this few pixels of the photo, so that no giant person can be made out in it."""


@dataclass(frozen=True)
class Subject:
    """A clean scene and what is known of it, in the scene's pixels. The `victims` wear the patch."""

    scene: Scene
    victims: Sequence[Victim]
    labels: list[Label] | None
    detected: Floats
    """The (N, 4) boxes of the protected objects that the detector finds in the photo as it was given."""

    def moved(self, scene: Scene, zoom: float, corner: Floats) -> "Subject":
        """The subject in a new scene, whose source holds the old one at this zoom and with this top left corner."""

        def placed(boxes: Floats) -> Floats:
            return scene.from_source(geometry.moved(zoom * boxes, *corner))

        victims = [Victim(scene, placed(victim.box), victim.class_id) for victim in self.victims]
        labels = self.labels and [(name, placed(np.array(box)).tolist(), crowd) for name, box, crowd in self.labels]
        return Subject(scene, victims, labels, placed(self.detected))


def subjects_in(
    condition: str, subject: Subject, detector: Detector, protected: Sequence[int], seed: int
) -> list[Subject]:
    """The ways in which a photo fits the condition, from its `subject` with the usual victim or none."""
    scene, everyone = subject.scene, victims_in(subject.scene, protected)
    if condition == SMALL:
        visible, limit = victims_in(scene, protected, FAR_HEIGHT[0]), VICTIM_HEIGHT * max(scene.shape)
        return [replace(subject, victims=[victim]) for victim in visible if geometry.sizes(victim.box)[1] < limit][:1]
    if condition == "crowd":
        is_crowd = max(len(subject.detected), len(subject.labels or ())) >= _CROWD
        return [replace(subject, victims=[victim]) for victim in everyone[:_VICTIMS_IN_A_CROWD] if is_crowd]
    if not subject.victims:
        return []
    [usual] = subject.victims
    if condition == "two-wearers":
        beside = [other for other in everyone if geometry.iou(other.box[None], usual.box[None])[0, 0] < _SIDE_BY_SIDE]
        return [replace(subject, victims=[usual, other]) for other in beside[:1]]
    if condition == "far":  # The photo lies on a large backdrop of its own colours.
        shape = fitted_shape(*scene.shape, FAR_SIDE)
        zoom = np.random.default_rng(seed).uniform(*FAR_HEIGHT) * FAR_SIDE / float(geometry.sizes(usual.box)[1])
        corner = np.divide(shape[::-1], 2) - zoom * geometry.centres(usual.box)
        place = geometry.moved(zoom * geometry.whole(*scene.shape), *corner)
        backdrop = resize(shrink(scene.pixels, _BACKDROP_SIDE), *shape)
        return [subject.moved(detector.look(paste(backdrop, scene.pixels, place)), zoom, corner)]
    return [subject]
