"""The images that one test photo gives rise to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from patchcanary.attacks.placement import Placement
from patchcanary.attacks.rendering import PRINT_LIKE
from patchcanary.core.detector import Detector
from patchcanary.core.scenes import VICTIM_HEIGHT, Scene, Victim
from patchcanary.evaluation.protocol import CARD, Trial, is_hidden, trials

CLEAN, OTHER, PICTURE = "clean", "no victim", "harmless picture"
CENTRED, OFF_CENTRE, SMALL = "centred", "off-centre", "small victims"

_OFF_CENTRE = Placement(offset=0.2)
_SMALL_HEIGHT = 0.08
_PATCHES_PER_VARIANT = 3


@dataclass(frozen=True)
class Case:
    """`kind` is a patch's name or a kind of harmless image."""

    kind: str
    rendering: str
    scene: Scene
    placement: str = CENTRED
    trial: Trial | None = None

    @property
    def is_harmless(self) -> bool:
        return self.trial is None or self.kind in (CARD, PICTURE)

    @property
    def is_main(self) -> bool:
        """Recall and false alarms come from these. The rest get one draw, and no control or outside probes."""
        return self.placement == CENTRED and self.kind not in (OTHER, CARD, PICTURE)

    @property
    def is_judged(self) -> bool:
        """A patch counts when it hides the victim, and a card or a picture when it does not."""
        if self.trial is None:
            return True
        if self.is_harmless:
            return self.placement == CENTRED and not is_hidden(self.trial.victim, self.scene.detections)
        return self.trial.outcome == "hidden"


def cases_of(
    detector: Detector,
    scene: Scene,
    protected: Sequence[int],
    patches: Mapping[str, Tensor],
    picture: Tensor,
    seed: int,
) -> Iterator[Case]:
    victims = scene.victims(protected)
    kind = CLEAN if victims else OTHER
    yield Case(kind, "sharp", scene)
    yield Case(kind, "print-like", detector.look(PRINT_LIKE.finish(scene.pixels)))
    # The two variants take a few patches in turn, and one rendering in turn.
    names = list(patches)
    few = {name: patches[name] for step in range(_PATCHES_PER_VARIANT) for name in [names[(seed + step) % len(names)]]}
    one = [("sharp", "print-like")[seed // len(names) % 2]]
    if victims:
        yield from _cases(trials(detector, victims[0], {**patches, PICTURE: picture}, seed), CENTRED)
        yield from _cases(trials(detector, victims[0], few, seed, renderings=one, placement=_OFF_CENTRE), OFF_CENTRE)
    if small := [victim for victim in scene.victims(protected, _SMALL_HEIGHT) if _is_small(victim)]:
        yield from _cases(trials(detector, small[0], few, seed, renderings=one), SMALL)


def _is_small(victim: Victim) -> bool:
    return bool(victim.box[3] - victim.box[1] < VICTIM_HEIGHT * max(victim.scene.shape))


def _cases(found: Iterator[Trial], placement: str) -> Iterator[Case]:
    return (Case(trial.patch, trial.rendering, trial.scene, placement, trial) for trial in found)
