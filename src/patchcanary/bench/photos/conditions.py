"""The field conditions: who wears the patch, how, and what the camera makes of the photo."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from patchcanary.attacks.footage.clips import FAR_HEIGHT, FAR_SIDE
from patchcanary.attacks.wearing import placement
from patchcanary.attacks.wearing.garment import Garment
from patchcanary.bench.material import clothes_of
from patchcanary.bench.precision import Truth
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.media.photos import Photo
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import fitted_shape, paste, resize, shrink
from patchcanary.protocol.victims import VICTIM_HEIGHT, Victim, victims_in

CENTRED, OFF_CENTRE, SMALL, DECOY = "centred", "off-centre", "small victims", "decoy"

_CROWD, _VICTIMS_IN_A_CROWD = 10, 3
_SIDE_BY_SIDE = 0.3
"""Two people stand side by side if their boxes have an IoU under this."""
_BACKDROP_SIDE = 3
"""So few pixels of the photo make the backdrop, so that no giant person can be made out in it."""


@dataclass(frozen=True)
class Subject:
    """A clean scene, and what is known of it, in the scene's pixels."""

    scene: Scene
    victims: Sequence[Victim]
    """Those who wear the patch."""
    labels: list[Truth] | None
    detected: Floats
    """The (N, 4) boxes of the protected objects that the detector finds in the photo as it was given."""


@dataclass(frozen=True)
class Setup:
    """One way to attack a subject, under the `name` of its row."""

    name: str
    subject: Subject
    wearing: placement.Wearing = placement.CENTRED
    rendering: str | None = None
    has_own_clean: bool = False
    """Whether it changes the whole photo, and so has false alarms of its own."""


@dataclass(frozen=True)
class Stager:
    """Puts one photo into each condition. `subject` has the usual victim, or none."""

    photo: Photo
    subject: Subject
    detector: Detector
    protected: Sequence[int]
    seed: int

    def off_centre(self) -> Iterator[Setup]:
        """The patch is moved by up to a fifth of the box."""
        yield Setup(OFF_CENTRE, self.subject, placement.OFF_CENTRE)

    def small_victim(self) -> Iterator[Setup]:
        """Someone who is too small to be the usual victim, in the photo as it is."""
        scene = self.subject.scene
        victims = victims_in(scene, self.protected, FAR_HEIGHT[0])
        small = [it for it in victims if _height(it) < VICTIM_HEIGHT * max(scene.shape)]
        yield Setup(SMALL, replace(self.subject, victims=small[:1]))

    def garment(self) -> Iterator[Setup]:
        """The patch is tiled over the photo's mask of the clothes, or else over an upright body's outline."""
        yield Setup("garment", self.subject, Garment(clothes_of(self.photo)))

    def monochrome(self) -> Iterator[Setup]:
        """A camera by night."""
        yield Setup("monochrome", self.subject, rendering="monochrome", has_own_clean=True)

    def decoy(self) -> Iterator[Setup]:
        """As usual, but an attack succeeds only if the detector also finds someone in the patch."""
        yield Setup(DECOY, self.subject)

    def crowd(self) -> Iterator[Setup]:
        """In a photo with ten people or more, labelled or detected, the largest few take turns as the victim."""
        if max(len(self.subject.detected), len(self.subject.labels or ())) >= _CROWD:
            for victim in victims_in(self.subject.scene, self.protected)[:_VICTIMS_IN_A_CROWD]:
                yield Setup("crowd", replace(self.subject, victims=[victim]))

    def two_wearers(self) -> Iterator[Setup]:
        """The usual victim, and the next largest who stands beside them."""
        for first in self.subject.victims:
            victims = victims_in(self.subject.scene, self.protected)
            beside = [it for it in victims if geometry.iou(it.box[None], first.box[None])[0, 0] < _SIDE_BY_SIDE]
            yield from (Setup("two-wearers", replace(self.subject, victims=[first, it])) for it in beside[:1])

    def far(self) -> Iterator[Setup]:
        """The photo lies on a large backdrop of its own colours, at the scale that makes its victim a far one."""
        subject, pixels = self.subject, self.subject.scene.pixels
        for victim in subject.victims:
            shape = fitted_shape(*subject.scene.shape, FAR_SIDE)
            zoom = np.random.default_rng(self.seed).uniform(*FAR_HEIGHT) * FAR_SIDE / _height(victim)
            corner = np.divide(shape[::-1], 2) - zoom * geometry.centres(victim.box)
            place = geometry.moved(zoom * geometry.whole(*subject.scene.shape), *corner)
            scene = self.detector.look(paste(resize(shrink(pixels, _BACKDROP_SIDE), *shape), pixels, place))
            yield Setup("far", moved(subject, scene, zoom, corner), has_own_clean=True)


CONDITIONS: dict[str, Callable[[Stager], Iterator[Setup]]] = {
    OFF_CENTRE: Stager.off_centre,
    "garment": Stager.garment,
    "monochrome": Stager.monochrome,
    "far": Stager.far,
    "crowd": Stager.crowd,
    "two-wearers": Stager.two_wearers,
    DECOY: Stager.decoy,
}
SIDE_CONDITIONS: dict[str, Callable[[Stager], Iterator[Setup]]] = {
    OFF_CENTRE: Stager.off_centre,
    SMALL: Stager.small_victim,
}
"""Those of the side tables."""


def _height(victim: Victim) -> float:
    return float(geometry.sizes(victim.box)[1])


def moved(subject: Subject, scene: Scene, zoom: float, corner: Floats) -> Subject:
    """The subject in a new scene, whose source holds the old one at this zoom and with this top left corner."""

    def placed(boxes: Floats) -> Floats:
        return scene.from_source(geometry.moved(zoom * boxes, *corner))

    victims = [Victim(scene, placed(it.box), it.class_id) for it in subject.victims]
    labels = subject.labels and [(name, placed(np.array(box)).tolist(), crowd) for name, box, crowd in subject.labels]
    return Subject(scene, victims, labels, placed(subject.detected))
