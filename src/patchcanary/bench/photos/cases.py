"""The images that one photo gives rise to. Each is drawn and detected only when something needs it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from patchcanary.attacks.wearing.photos import trials
from patchcanary.attacks.wearing.placement import Placement
from patchcanary.attacks.wearing.rendering import RENDERINGS
from patchcanary.bench.material import CLEAN, PICTURE
from patchcanary.bench.photos.conditions import CENTRED, Setup, Subject, moved
from patchcanary.bench.plan import BenchPlan
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.gradients.pasting import disc
from patchcanary.gradients.tensors import to_pixels
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, paste, resize, shape_of
from patchcanary.protocol.trials import CARD, Trial, Trials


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
        """The detector's pass over it."""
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
    """It is for a side table, and so gets one draw of one defence."""


@dataclass(frozen=True)
class CaseMaker:
    """The cases of one photo. Those of one setup and rendering share its draws, and their grey cards."""

    detector: Detector
    patches: Mapping[str, Pixels]
    plan: BenchPlan
    seed: int

    def clean(self, subject: Subject, rendering: str, kind: str = CLEAN, placement: str = CENTRED) -> Case:
        """The photo with no patch, as this rendering's camera gives it."""
        source = subject.scene.source
        pixels = RENDERINGS[rendering].finish(source, np.random.default_rng(self.seed))
        image = Untouched(self.detector, pixels, subject.scene if pixels is source else None)
        return Case(kind, rendering, placement, image, subject, is_attack=False)

    def given(self, kind: str, subject: Subject, pixels: Pixels, place: Floats) -> Case:
        """An attacked copy in which the photo fills the (4,) `place`. Any bars stay: the attack was made with them."""
        control = None
        if shape_of(pixels) != subject.scene.shape or not np.array_equal(place, geometry.whole(*shape_of(pixels))):
            control = Untouched(self.detector, paste(pixels, subject.scene.pixels, place))
            zoom = float(geometry.sizes(place).max()) / max(subject.scene.shape)
            subject = moved(subject, control.scene, zoom, place[:2])
        return Case(kind, "as given", CENTRED, Untouched(self.detector, pixels, control=control), subject)

    def centred(self, subject: Subject, harmless_picture: Pixels) -> Iterator[Case]:
        """In each rendering: the clean photo, the controls of the side tables, and each patch with its sweeps."""
        plan = self.plan
        sweeps = {f"area {it:g}": Placement(area=(it, it)) for it in plan.areas}
        sweeps |= {f"{it} pieces": Placement(pieces=it) for it in plan.pieces}
        for rendering in plan.renderings:
            yield self.clean(subject, rendering)
            tried = self._trials(Setup(CENTRED, subject), rendering)
            controls = {CARD: tried.card_for(harmless_picture), PICTURE: tried.of(harmless_picture)}
            for kind, trial in controls.items() if plan.side_tables else ():
                yield Case(kind, rendering, CENTRED, trial, subject, is_attack=False, is_side=True)
            for kind, patch in self.patches.items() if plan.centred else ():
                yield Case(kind, rendering, CENTRED, tried.of(patch), subject)
                yield from (Case(kind, rendering, it, tried.of(_reshaped(patch, it)), subject) for it in plan.shapes)
            for name, placement in sweeps.items():
                yield from self._each_patch(Setup(name, subject, placement), rendering)

    def in_condition(self, setup: Setup, *, is_side: bool = False) -> Iterator[Case]:
        """Each patch, in the condition's own rendering or else in one of the plan's, which the photos take in turn."""
        renderings = self.plan.renderings
        if setup.has_own_clean:
            yield self.clean(setup.subject, setup.rendering or renderings[0], placement=setup.name)
        yield from self._each_patch(setup, setup.rendering or renderings[self.seed % len(renderings)], is_side=is_side)

    def _each_patch(self, setup: Setup, rendering: str, *, is_side: bool = False) -> Iterator[Case]:
        tried = self._trials(setup, rendering)
        for kind, patch in self.patches.items():
            yield Case(kind, rendering, setup.name, tried.of(patch), setup.subject, is_side=is_side)

    def _trials(self, setup: Setup, rendering: str) -> Trials:
        victims = setup.subject.victims
        return trials(self.detector, victims, self.seed, rendering=RENDERINGS[rendering], placement=setup.wearing)


def _reshaped(patch: Pixels, shape: str) -> Pixels:
    height, width = shape_of(patch)
    if shape == "round":
        return np.dstack([patch[..., :3], resize(to_pixels(disc()), height, width)])
    return resize(patch, height, 2 * width) if shape == "wide" else resize(patch, 2 * height, width)
