"""A patch for one photo, and how it fares against draws that its maker never saw."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.placement import Placement
from patchcanary.attacks.rendering import SHARP
from patchcanary.attacks.training import Attack, put_on, refine_patch
from patchcanary.core.defence import Defence
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.protocol import is_disguised, is_hidden
from patchcanary.training.loop import Run
from patchcanary.training.tensors import to_pixels, to_tensor
from patchcanary.training.victims import Victim

_STEPS_BETWEEN_TRIES = 5
_REHEARSALS = 4


@dataclass(frozen=True)
class Attempt:
    scene: Scene
    mask: Tensor
    steps: int
    succeeded: bool
    """By the attacker's own tries."""


def places_on(victim: Victim, area: float = 0.25, pieces: int = 1) -> list[Tensor]:
    return Placement(area=(area, area), pieces=pieces).boxes_on(victim.box, np.random.default_rng(0))


def dressed(detector: Detector, victim: Victim, patch: Tensor, places: Sequence[Tensor]) -> tuple[Scene, Tensor]:
    image, mask = put_on(to_tensor(victim.scene.pixels), patch, places, SHARP, np.random.default_rng(0))
    return detector.look(to_pixels(image)), mask > 0.1


def attack_photo(
    attack: Attack,
    detector: Detector,
    victim: Victim,
    places: Sequence[Tensor],
    run: Run,
    *,
    defence: Defence | None = None,
    under: float | None = None,
    wrong_class: int | None = None,
) -> Attempt:
    """Go on until the victim is hidden and, where given, passes the `defence`, scores `under` and is disguised."""
    attack, rehearsal = replace(attack, rendering=SHARP), np.random.default_rng([run.seed, 1])
    calls, succeeded = 0, False

    def works() -> bool:
        scene, _ = dressed(detector, victim, attack.patch(), places)
        faint = under is None or victim.confidence_in(scene.weak, 0.3) < under
        disguised = wrong_class is None or is_disguised(victim, scene.detections, wrong_class)
        tries = (defence.judge(scene, rehearsal).attacked for _ in range(_REHEARSALS)) if defence else ()
        return is_hidden(victim, scene.detections) and faint and disguised and not any(tries)

    def until(loss: float) -> bool:
        nonlocal calls, succeeded
        # Less often as it drags on, since a try costs about as much as a step.
        succeeded = calls % (_STEPS_BETWEEN_TRIES * (1 + calls // 100)) == 0 and works()
        calls += 1
        return succeeded

    steps = refine_patch(attack, victim, places, run, until=until)
    return Attempt(*dressed(detector, victim, attack.patch(), places), steps, succeeded or works())


def passes(defence: Defence, victim: Victim, scene: Scene, draws: int, rng: Generator) -> int:
    """In how many fresh draws the victim is hidden with no alarm."""
    return (
        sum(not defence.judge(scene, rng).attacked for _ in range(draws)) if is_hidden(victim, scene.detections) else 0
    )
