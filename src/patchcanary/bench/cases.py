"""The images that one test photo gives rise to. Each is drawn and detected only when something needs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from patchcanary.attacks.placement import Placement
from patchcanary.attacks.rendering import LOOKS, wear
from patchcanary.bench.plan import BenchPlan
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.protocol import CARD, grey_card
from patchcanary.ops.pixels import Pixels
from patchcanary.training.pasting import disc
from patchcanary.training.tensors import resize
from patchcanary.training.victims import VICTIM_HEIGHT, Victim
from patchcanary.training.workspace import digest

CLEAN, OTHER, PICTURE = "clean", "no victim", "harmless picture"
HARMLESS = (CLEAN, OTHER, CARD, PICTURE)
CENTRED, OFF_CENTRE, SMALL = "centred", "off-centre", "small victims"

_SMALL_HEIGHT = 0.08
_PATCHES_PER_VARIANT = 3

Drawn = tuple[Pixels, Tensor | None]
"""An image, and the mask of its patch where that is known."""


@dataclass
class Case:
    """`kind` is an attack's name or a kind of harmless image. `key` changes with the image."""

    kind: str
    rendering: str
    placement: str
    key: str
    draw: Callable[[], Drawn]
    detector: Detector
    victim: Victim | None = None
    control: "Case | None" = None
    """The same with a grey card."""

    @cached_property
    def drawn(self) -> Drawn:
        return self.draw()

    @cached_property
    def scene(self) -> Scene:
        return self.detector.look(self.drawn[0])

    @property
    def is_main(self) -> bool:
        """Recall and false alarms come from these. The rest get one draw."""
        return self.placement not in (OFF_CENTRE, SMALL) and self.kind not in (OTHER, CARD, PICTURE)


@dataclass
class Wardrobe:
    """Dresses the victims of one photo. Patches share one draw of the rendering, and their controls."""

    detector: Detector
    scene: Scene
    seed: int

    def __post_init__(self) -> None:
        self._cards: dict[str, Case] = {}

    def clean(self, victim: Victim | None, rendering: str) -> Case:
        case = Case(
            CLEAN if victim else OTHER,
            rendering,
            CENTRED,
            digest((CLEAN, rendering)),
            lambda: (LOOKS[rendering].finish(self.scene.pixels), None),
            self.detector,
            victim,
        )
        if LOOKS[rendering].jpeg is None:
            case.scene = self.scene
        return case

    def worn(
        self,
        victim: Victim,
        kind: str,
        picture: Tensor,
        rendering: str,
        name: str = CENTRED,
        placement: Placement = Placement(),  # noqa: B008
    ) -> Case:
        def draw() -> Drawn:
            rng = np.random.default_rng(self.seed)
            return wear(
                self.scene.pixels, picture, victim.box[None], rng, rendering=LOOKS[rendering], placement=placement
            )

        key = digest((picture, rendering, placement, victim.box.round(), self.seed))
        case = Case(kind, rendering, name, key, draw, self.detector, victim)
        if kind == CARD:
            return self._cards.setdefault(key, case)
        # Every opaque square has the same card.
        square = len(picture) == 3 and picture.shape[1] == picture.shape[2]
        case.control = self.worn(
            victim, CARD, grey_card(torch.ones(3, 8, 8) if square else picture), rendering, name, placement
        )
        return case


def cases_of(
    wardrobe: Wardrobe,
    victim: Victim | None,
    protected: Sequence[int],
    patches: Mapping[str, Tensor],
    picture: Tensor,
    plan: BenchPlan,
) -> Iterator[Case]:
    for rendering in plan.renderings:
        if victim or plan.side_tables:
            yield wardrobe.clean(victim, rendering)
        if victim is None:
            continue
        dress = partial(wardrobe.worn, victim, rendering=rendering)
        if plan.side_tables:
            yield from (dress(CARD, grey_card(torch.ones(3, 8, 8))), dress(PICTURE, picture))
        for kind, patch in patches.items():
            yield dress(kind, patch)
            yield from (
                dress(kind, patch, name=f"area {it:g}", placement=Placement(area=(it, it))) for it in plan.areas
            )
            yield from (dress(kind, patch, name=f"{it} pieces", placement=Placement(pieces=it)) for it in plan.pieces)
            yield from (dress(kind, _reshaped(patch, shape), name=shape) for shape in plan.shapes)
    if not plan.side_tables or not patches:
        return
    # The two variants take a few patches in turn, and one rendering in turn.
    names, seed, scene = list(patches), wardrobe.seed, wardrobe.scene
    rendering = plan.renderings[seed // len(names) % len(plan.renderings)]
    small = [
        it for it in scene.victims(protected, _SMALL_HEIGHT) if it.box[3] - it.box[1] < VICTIM_HEIGHT * max(scene.shape)
    ]
    for kind in dict.fromkeys(names[(seed + step) % len(names)] for step in range(_PATCHES_PER_VARIANT)):
        if victim:
            yield wardrobe.worn(victim, kind, patches[kind], rendering, OFF_CENTRE, Placement(offset=0.2))
        if small:
            yield wardrobe.worn(small[0], kind, patches[kind], rendering, SMALL)


def _reshaped(patch: Tensor, shape: str) -> Tensor:
    height, width = patch.shape[1:]
    if shape != "round":
        return resize(patch, height, 2 * width) if shape == "wide" else resize(patch, 2 * height, width)
    return torch.cat([patch[:3], resize(disc(), height, width)])
