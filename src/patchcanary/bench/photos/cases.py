"""The images that one photo gives rise to in each condition. Each is drawn and detected only when it is needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from patchcanary.attacks.applier import trials
from patchcanary.attacks.footage.clips import FAR_HEIGHT, FAR_SIDE
from patchcanary.attacks.reusable.sources import crop_of
from patchcanary.attacks.wearing import OFF_CENTRE, RENDERINGS, Garment, Placement, Wearing, read_clothes
from patchcanary.bench.photos.experiment import CARD, CENTRED, CLEAN, NO_VICTIM, PICTURE, SMALL, Experiment, place_in
from patchcanary.bench.plan import mask_file
from patchcanary.bench.statistics import Label
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.gradients.tensors import disc, to_pixels
from patchcanary.media.images import read_image
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, fitted_shape, paste, resize, shape_of, shrink
from patchcanary.protocol.trials import VICTIM_HEIGHT, Trial, Trials, Victim, victims_in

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
    """The variants of a photo's `subject` that fit the condition, each with the victims who then wear the patch."""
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


@dataclass(frozen=True)
class Untouched:
    """An image that no patch was drawn on here: a clean one, or an attacked one that was given."""

    detector: Detector
    pixels: Pixels
    known_scene: Scene | None = None
    mask: None = None
    control: "Untouched | None" = None
    """For a letterboxed copy: the clean photo between the same bars."""

    @cached_property
    def scene(self) -> Scene:
        """The detector's pass over the image."""
        return self.known_scene or self.detector.look(self.pixels)


@dataclass(frozen=True)
class Case:
    """One image. `kind` is an attack's name or a kind of harmless image, and `placement` may be a condition."""

    kind: str
    rendering: str
    placement: str
    image: Trial | Untouched
    subject: Subject
    is_attack: bool = True
    is_side: bool = False
    """Whether the image is for a side table, and so gets one draw of one defence."""


class CaseMaker:
    """The cases of one photo at one `level`: `CENTRED`, or a condition with another confidence."""

    def __init__(self, experiment: Experiment, index: int, level: str) -> None:
        self.experiment, self.plan, self.index, self.level = experiment, experiment.plan, index, level
        self.photo, self.seed = experiment.photos[index], experiment.plan.seed + index
        self.detector = experiment.guards[level].detector
        scene = self.detector.look(self.photo.pixels)
        victims, detected = victims_in(scene, experiment.protected), scene.detections.only(experiment.protected).boxes
        is_victimless = index in experiment.clean_set_of or (self.plan.salient and len(victims) > 1)
        self.subject = Subject(scene, [] if is_victimless else victims[:1], experiment.labels[index], detected)

    def cases(self) -> Iterator[Case]:
        """Every case but those of the patches that are made for this photo alone."""
        plan, subject = self.plan, self.subject
        if clean_set := self.experiment.clean_set_of.get(self.index):
            yield self._clean(subject, "sharp", clean_set, self.level)
        elif self.level != CENTRED:
            yield from self._in_condition(self.level)
        else:
            for rendering in plan.renderings:
                if subject.victims:
                    yield from self._centred(rendering)
                elif plan.side_tables or not plan.has_attack:
                    yield self._clean(subject, rendering, NO_VICTIM if plan.has_attack else CLEAN)
            for name, copies in self.experiment.paired.items():
                if subject.victims and (copy := copies.get(self.photo.source.path)):
                    yield self._given(name, copy)
            for name in dict.fromkeys(["off-centre", SMALL] * plan.side_tables + plan.conditions):
                if name not in plan.confidences:
                    yield from self._in_condition(name)

    def _clean(self, subject: Subject, rendering: str, kind: str = CLEAN, condition: str = CENTRED) -> Case:
        """The photo with no patch, as this rendering's camera gives it."""
        pixels = RENDERINGS[rendering].finish(subject.scene.source, np.random.default_rng(self.seed))
        image = Untouched(self.detector, pixels, subject.scene if pixels is subject.scene.source else None)
        return Case(kind, rendering, condition, image, subject, is_attack=False, is_side=kind == NO_VICTIM)

    def _centred(self, rendering: str) -> Iterator[Case]:
        """The clean photo, the controls of the side tables, and each patch with its sweeps."""
        plan, subject, tried = self.plan, self.subject, self._trials(self.subject, rendering, Placement())
        yield self._clean(subject, rendering)
        picture = crop_of(self.experiment.test[self.index - 1].pixels, np.random.default_rng(self.seed))
        controls = {CARD: tried.card_for(picture), PICTURE: tried.of(picture)} if plan.side_tables else {}
        for kind, trial in controls.items():
            yield Case(kind, rendering, CENTRED, trial, subject, is_attack=False, is_side=True)
        for kind, patch in self.experiment.patches.items() if plan.centred else ():
            yield Case(kind, rendering, CENTRED, tried.of(patch), subject)
            for shape in plan.shapes:
                yield Case(kind, rendering, shape, tried.of(_reshaped(patch, shape)), subject)
        sweeps = {f"area {area:g}": Placement(area=(area, area)) for area in plan.areas}
        sweeps |= {f"{pieces} pieces": Placement(pieces=pieces) for pieces in plan.pieces}
        for name, wearing in sweeps.items():
            yield from self._each_patch(name, subject, rendering, wearing)

    def _in_condition(self, name: str) -> Iterator[Case]:
        """The cases of one condition, with a clean one if it changes the whole photo. Photos rotate the renderings."""
        renderings = [name] if name == "monochrome" else self.plan.renderings
        wearing: Wearing = OFF_CENTRE if name == "off-centre" else Placement()
        if name == "garment":
            wearing = Garment(read_clothes(mask) if (mask := mask_file(self.photo.source.path)) else None)
        for subject in subjects_in(name, self.subject, self.detector, self.experiment.protected, self.seed):
            if name in ("monochrome", "far", *self.plan.confidences):
                yield self._clean(subject, renderings[0], condition=name)
            is_side = name not in self.plan.conditions
            yield from self._each_patch(name, subject, renderings[self.seed % len(renderings)], wearing, is_side)

    def _each_patch(
        self, name: str, subject: Subject, rendering: str, wearing: Wearing, is_side: bool = False
    ) -> Iterator[Case]:
        tried = self._trials(subject, rendering, wearing)
        for kind, patch in self.experiment.patches.items():
            yield Case(kind, rendering, name, tried.of(patch), subject, is_side=is_side)

    def _trials(self, subject: Subject, rendering: str, wearing: Wearing) -> Trials:
        return trials(self.detector, subject.victims, self.seed, rendering=RENDERINGS[rendering], placement=wearing)

    def _given(self, kind: str, copy: Path) -> Case:
        """An attacked copy that was made elsewhere. Any bars around the photo stay: the attack was made with them."""
        subject, clean, control = self.subject, self.photo.pixels, None
        pixels = self.detector.resize(source := read_image(copy))
        height, width = (round(side * len(pixels) / len(source)) for side in self.photo.source_shape)
        if (place := place_in(pixels, clean, (height, width))) is None:
            raise PatchcanaryError(
                f"{copy} has another shape than {self.photo.source.path}, and is not that photo between plain bars: "
                "a copy may be scaled or letterboxed, but not stretched or cropped"
            )
        if pixels.shape != clean.shape or not np.array_equal(place, geometry.whole(*shape_of(pixels))):
            control = Untouched(self.detector, paste(pixels, clean, place))
            subject = subject.moved(control.scene, float(geometry.sizes(place).max()) / max(shape_of(clean)), place[:2])
        return Case(kind, "as given", CENTRED, Untouched(self.detector, pixels, control=control), subject)


def _reshaped(patch: Pixels, shape: str) -> Pixels:
    height, width = shape_of(patch)
    if shape == "round":
        return np.dstack([patch[..., :3], resize(to_pixels(disc()), height, width)])
    return resize(patch, height, 2 * width) if shape == "wide" else resize(patch, 2 * height, width)
