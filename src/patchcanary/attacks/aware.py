"""Adaptive attacks on any defence: which of them apply, and how each fares on one photo."""

import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.adaptive.evasion import PARTS
from patchcanary.attacks.adaptive.losses import own_objective
from patchcanary.attacks.adaptive.querying import Bpda, VerdictSearch, record, without_victims
from patchcanary.attacks.objectives import Objective, Worn
from patchcanary.attacks.patch_files import STARTS, starting_patch
from patchcanary.attacks.per_photo.refining import attack_photo, passes, photo_preset, places_on
from patchcanary.attacks.wearing.photos import trials
from patchcanary.baselines.paper import PaperRule
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Defence, Verdict
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Budget, Run
from patchcanary.guard.guard import Guard
from patchcanary.media.images import ImageLike, as_pixels
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import completed, noise_card
from patchcanary.protocol.victims import Victim, victims_in

OWN_LOSS, BPDA, SEARCH = ADAPTIVE = "own-loss", "bpda", "search"
"""The adaptive attacks, from the one that knows most about the defence to the one that knows least."""

_WHY_UNUSABLE = {OWN_LOSS: "which has no evasion_loss(worn)", BPDA: "which shows the detector no picture"}
_FRESH_DRAWS = 10
_TRIED_VICTIMS, _TRIED_DRAWS = 5, 3  # BPDA applies if the defence shows the detector a picture in so many tries.


@dataclass(frozen=True)
class AwareResult:
    """The result of one adaptive attack on one victim, as judged on fresh `draws` of the defence after it stopped."""

    attack: str
    start: int
    """The number of the shipped patch that the attack started from."""
    steps: int
    queries: int
    """The number of verdicts that the attack asked the defence for."""
    hidden: bool
    """Whether the bare detector misses the victim."""
    draws: int
    passed: int
    """Draws with the victim hidden and no alarm."""
    passed_unseen: int
    """Passed draws with no box on the victim in `missed` either."""
    pixels: Pixels = field(repr=False)
    """The (H, W, 3) photo with the patch on, at the detector's size."""
    patch: Pixels = field(repr=False)
    """The (h, w, 3) patch itself."""


@dataclass
class Target(Defence):
    """A defence under attack, on objects of these classes. It counts the `queries` that are made through it."""

    defence: Defence
    detector: Detector
    class_ids: Sequence[int]
    evade: Collection[str] = PARTS
    """The parts of our own guard that `own-loss` aims at."""
    adaptive: str | None = None
    """The attack that the user asked for, if any."""
    key: object = None
    """Everything that the verdicts depend on. A killed job resumes only if this is unchanged."""
    around_calls: Callable[[], AbstractContextManager[object]] = nullcontext
    """A context in which the defence's own code runs, for instance to reword its errors."""
    queries: int = 0

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """The defence's verdict, checked and counted."""
        self.queries += 1
        with self.around_calls():
            return completed(self.defence.judge(scene, rng), scene, self.defence)

    def usable(self, attacks: Sequence[str], victims: Sequence[Victim]) -> list[str]:
        """The `attacks` that apply, as tried on these victims. If none does, the first in `ADAPTIVE` that does."""
        check_attacks(attacks)
        asked = [attack for attack in ADAPTIVE if attack in attacks and self._applies(attack, victims)]
        return asked or [next(attack for attack in ADAPTIVE if self._applies(attack, victims))]

    def choose(self, victims: Sequence[Victim]) -> str:
        """The one attack to make: `adaptive`, which must apply, or else the first that does."""
        [attack] = self.usable([self.adaptive] if self.adaptive else [], victims)
        if self.adaptive and attack != self.adaptive:
            raise PatchcanaryError(
                f"{self.adaptive} cannot attack this defence, {_WHY_UNUSABLE[self.adaptive]}: try {attack}"
            )
        return attack

    def objective(self, attack: str) -> Objective:
        """A new objective for an attack that applies."""
        if attack != OWN_LOSS or (own := self._own_objective()) is None:
            return (Bpda if attack == BPDA else VerdictSearch)(self, self.detector, self.class_ids)

        def loss(worn: Worn) -> Tensor:
            with self.around_calls():
                return own(worn)

        return loss

    def recorded(self, attack: str) -> dict[str, object]:
        """The settings that are saved in a patch's file."""
        has_parts = attack == OWN_LOSS and isinstance(self.defence, Guard | PaperRule)
        return {"against": type(self.defence).__name__, "adaptive": attack, "evades": [*self.evade] * has_parts}

    def attack(self, victim: Victim, attack: str, start: int, run: Run) -> AwareResult:
        """Fit a patch to the victim, at the benchmark's place, by an attack that applies."""
        patch = photo_preset().against(self.detector, self.class_ids, starting_patch(start))
        patch, queries_before = replace(patch, objective=self.objective(attack)), self.queries
        attempt = attack_photo(patch, self.detector, victim, places_on(victim), run, defence=self)
        queries, trial = self.queries - queries_before, attempt.trial
        passed = passes(self, victim, trial.scene, _FRESH_DRAWS, np.random.default_rng([run.seed, 2]))
        return AwareResult(
            attack, start, attempt.steps, queries, trial.hides(victim), _FRESH_DRAWS, *passed, trial.pixels, trial.patch
        )

    def _own_objective(self) -> Objective | None:
        return own_objective(self.defence, self.detector, self.class_ids, self.evade)

    def _applies(self, attack: str, victims: Sequence[Victim]) -> bool:
        if attack != BPDA:
            return attack == SEARCH or self._own_objective() is not None
        # Some defences show a picture only once they have noticed a patch, and glaring noise is hard to miss.
        patches = starting_patch(), 255 * (noise_card(starting_patch()[::2, ::2]) // 128)
        rng = np.random.default_rng(0)
        scenes = (
            without_victims(trials(self.detector, [victim]).of(patch).scene, victim.box[None])
            for victim in victims[:_TRIED_VICTIMS]
            for patch in patches
        )
        return any(record(self, scene, rng)[1] for scene in scenes for _ in range(_TRIED_DRAWS))


def check_attacks(names: Sequence[str]) -> None:
    """Raise on a name that is not in `ADAPTIVE`."""
    if unknown := [name for name in names if name not in ADAPTIVE]:
        raise PatchcanaryError(f"there is no adaptive attack {unknown[0]!r}: choose from {', '.join(ADAPTIVE)}")


def attack_defence(
    defence: Defence,
    detector: Detector,
    image: ImageLike,
    *,
    protect: Sequence[str] = (),
    attacks: Sequence[str] = ADAPTIVE,
    steps: int = 100,
    starts: int = 1,
    seed: int = 0,
) -> list[AwareResult]:
    """Attack the largest object of a class in `protect` (person by default), by each attack and from each start.

    If none of the `attacks` applies to the defence, the first other that does is made. The strongest result comes
    first. The list is empty if the image shows no clear, large object of those classes.
    """
    if not 1 <= starts <= len(STARTS) or steps < 1:
        raise PatchcanaryError(f"starts must be 1 to {len(STARTS)}, and steps 1 or more")
    target = Target(defence, detector, detector.protected_ids(protect))
    run = Run("Attacking", Budget(steps=steps), seed)
    victims = victims_in(detector.look(as_pixels(image)), target.class_ids)[:1]
    tries = itertools.product(victims, target.usable(attacks, victims), range(starts))
    results = [target.attack(victim, attack, start, run) for victim, attack, start in tries]
    return sorted(results, key=lambda result: (-result.passed, -result.passed_unseen, not result.hidden, result.steps))
