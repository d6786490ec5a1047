"""Fitting a patch to one photo, and testing it against fresh random draws of a defence."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.objectives import Worn
from patchcanary.attacks.reusable.presets import Preset
from patchcanary.attacks.reusable.training import Attack
from patchcanary.attacks.wearing.photos import trials
from patchcanary.attacks.wearing.placement import Placement, Places
from patchcanary.attacks.wearing.rendering import SHARP
from patchcanary.core.detections import Scene
from patchcanary.core.verdict import Defence
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Run, optimise
from patchcanary.gradients.tensors import to_tensor
from patchcanary.protocol.trials import HIDDEN_IOU, Trial, is_disguised, is_hidden
from patchcanary.protocol.victims import Victim

_STEPS_BETWEEN_TRIES = 5
_REHEARSALS = 6  # The attacker stops once the patch passes this many draws of the defence in a row.


@dataclass(frozen=True)
class Attempt:
    """The photo, at the detector's size, with the finished patch on. `succeeded` is the attacker's own judgement."""

    trial: Trial
    steps: int
    succeeded: bool


class Passes(NamedTuple):
    """The draws that leave the victim hidden with no alarm, and those among them with no box in `missed` either."""

    no_alarm: int
    no_box: int


def photo_preset(**settings: object) -> Preset:
    """The benchmark's patch for one photo: finer and rougher than one that must survive a print."""
    return Preset.model_validate({"size": 96, "smoothness": 0.2, "rendering": "sharp"} | settings)


def places_on(victim: Victim, area: float = 0.25, pieces: int = 1) -> Places:
    """The benchmark's place for a patch with this share of the victim's box, in the scene's pixels."""
    return Places(Placement(area=(area, area), pieces=pieces).boxes_on(victim.box, np.random.default_rng(0)))


def attack_photo(
    attack: Attack,
    detector: Detector,
    victim: Victim,
    places: Places,
    run: Run,
    *,
    defence: Defence | None = None,
    under: float | None = None,
    wrong_class: int | None = None,
) -> Attempt:
    """Train until the victim is hidden and, if asked, passes the `defence`, scores `under` and gets `wrong_class`."""
    victim = replace(victim, scene=replace(victim.scene, source=victim.scene.pixels))
    image, box = to_tensor(victim.scene.pixels), torch.tensor(victim.box)
    tries, rehearsal = trials(detector, [victim], placement=places), np.random.default_rng([run.seed, 1])
    calls, succeeded, source = itertools.count(), False, attack.source

    def loss_at(rng: Generator, spent: float) -> Tensor:
        patch, penalty = attack.draw(rng)
        dressed, mask = places.draw(image, patch, victim.box, SHARP, rng)
        return attack.objective(Worn(dressed[None], box[None], mask[None], rng, spent)) + penalty

    def works(scene: Scene) -> bool:
        faint = under is None or victim.confidence_in(scene.weak, HIDDEN_IOU) < under
        disguised = wrong_class is None or is_disguised(victim, scene.detections, wrong_class)
        rehearsals = (
            (passes(defence, victim, scene, 1, rehearsal).no_box for _ in range(_REHEARSALS)) if defence else ()
        )
        return is_hidden(victim, scene.detections) and faint and disguised and all(rehearsals)

    def until() -> bool:
        nonlocal succeeded
        step = next(calls)
        # A try costs about as much as a step, so tries become rarer in a long attack.
        is_due = step % (_STEPS_BETWEEN_TRIES * (1 + step // 100)) == 0
        succeeded = is_due and works(tries.of(attack.patch()).scene)
        return succeeded

    steps = optimise(source, loss_at, run, rate=source.rate, after_step=source.project, until=until)
    trial = tries.of(attack.patch())
    return Attempt(trial, steps, succeeded or works(trial.scene))


def passes(defence: Defence, victim: Victim, scene: Scene, draws: int, rng: Generator) -> Passes:
    """Count how often the attacked `scene` passes in this many fresh draws of the defence."""
    if not is_hidden(victim, scene.detections):
        return Passes(0, 0)
    quiet = [verdict for _ in range(draws) if not (verdict := defence.judge(scene, rng)).attacked]
    reported = (verdict.detections + verdict.missed for verdict in quiet)
    in_scene = (found.with_boxes(scene.from_source(found.boxes)) for found in reported)
    return Passes(len(quiet), sum(is_hidden(victim, found) for found in in_scene))
