"""Adaptive attacks on any defence: which of them apply, the loss for each kind of defence, and how each fares."""

import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.adaptive import evasion
from patchcanary.attacks.adaptive.evasion import CANDIDATES, MARGIN, PARTS, odds_in, probed, segmenter_loss
from patchcanary.attacks.adaptive.querying import Bpda, VerdictSearch, record, without_victims
from patchcanary.attacks.applier import trials
from patchcanary.attacks.objectives import Objective, Worn, excess, predict, visibility
from patchcanary.attacks.patch_files import STARTS, starting_patch
from patchcanary.attacks.per_photo import attack_photo, passes, photo_preset, places_on
from patchcanary.baselines.filters import Lgs, Sac, Udf, smooth_gradients
from patchcanary.baselines.paper import PaperRule, deployed, reframed
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Defence, Verdict
from patchcanary.detectors.base import Detector
from patchcanary.gradients import forward
from patchcanary.gradients.loop import Budget, Run
from patchcanary.gradients.segmenter import SegmenterNetwork
from patchcanary.guard.guard import Guard
from patchcanary.guard.settings import CANARY, WOODPECKER
from patchcanary.media.images import ImageLike, as_pixels
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import Victim, completed, noise_card, victims_in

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
        """The objective of `own-loss`, or None if the defence offers no loss and none is written here for it."""
        if offered := getattr(self.defence, "evasion_loss", None):
            return lambda worn: _seen(self.detector, self.class_ids, worn) + _checked(offered(worn), self.defence)
        if isinstance(self.defence, Guard | PaperRule):
            return evading(self.defence, self.evade)
        return _against_filter(self.defence) if isinstance(self.defence, Udf | Lgs | Sac) else None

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


def parse_parts(text: str) -> tuple[str, ...]:
    """The parts that the text of `--evade` names, in the order of `PARTS`.

    >>> parse_parts("Segmenter, canary")
    ('canary', 'segmenter')
    """
    names = {name.strip().lower() for name in text.split(",")} - {""}
    if not names or names - {*PARTS, "all"}:
        raise PatchcanaryError(f"cannot evade {text!r}: give all, or some of {','.join(PARTS)}")
    return PARTS if "all" in names else tuple(part for part in PARTS if part in names)


def evading(defence: Guard | PaperRule, parts: Collection[str] = PARTS) -> Objective:
    """The objective that hides the victim from the bare detector and from these `parts` of the defence."""
    if isinstance(defence, Guard):
        return evasion.GuardEvasion(defence, parts)
    return partial(_paper_rule_loss, defence, parts)


def _checked(loss: object, defence: Defence) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad or not loss.isfinite():
        raise PatchcanaryError(
            f"{type(defence).__name__}.evasion_loss must give one finite number, as a tensor with a gradient to "
            "worn.images"
        )
    return loss.sum()


def _seen(detector: Detector, class_ids: Sequence[int], worn: Worn) -> Tensor:
    """How plainly the detector sees the victims."""
    return visibility(predict(detector, worn.images), worn.victims, class_ids, MARGIN * detector.confidence)


def _against_filter(defence: Udf | Lgs | Sac) -> Objective:
    """Hide the victim from the bare detector and behind the filter. UDF's term is Eq. 10 of "Fight Fire with Fire"."""
    detector, protected = defence.detector, defence.protected
    if isinstance(defence, Sac):
        network = SegmenterNetwork.from_weights(defence.segmenter.weights).requires_grad_(False)

    def behind(worn: Worn) -> Tensor:
        if isinstance(defence, Sac):
            return segmenter_loss(network, worn.images, worn.masks, network.size / detector.size)
        if isinstance(defence, Udf):
            found = forward.stack([defence.predict(image)[0] for image in worn.images])
        else:
            found = predict(detector, torch.stack([smooth_gradients(image) for image in worn.images]))
        return visibility(found, worn.victims, protected, MARGIN * detector.confidence)

    return lambda worn: _seen(detector, protected, worn) + behind(worn)


def _paper_rule_loss(rule: PaperRule, parts: Collection[str], worn: Worn) -> Tensor:
    """Eq. 8 keeps the canaries alive, Eq. 9 keeps the victim hidden beside a woodpecker, and Eq. 11 leaves no box."""
    detector, bank, rng = rule.detector, rule.bank, worn.rng
    threshold = rule.threshold if CANDIDATES in parts else detector.confidence
    loss = visibility(predict(detector, worn.images), worn.victims, rule.protected, MARGIN * threshold)
    wearers = list(zip(worn.images, worn.victims.numpy(), strict=True))
    if CANARY in parts and bank.canaries:
        views = [
            probed(*wearer, canary.picture, bank.canary_framing, rng, detector.class_id(canary.label))
            for wearer in wearers
            for canary in bank.draw_canaries(max(len(bank.canaries) // len(wearers), 1), rng)
        ]
        loss = loss + functional.softplus(1 - torch.stack(odds_in(detector, views, rule.protected))).mean()
    if WOODPECKER in parts and bank.woodpeckers:
        views = [probed(*wearer, bank.draw_woodpecker(rng), bank.woodpecker_framing, rng) for wearer in wearers]
        loss = loss + excess(torch.stack(odds_in(detector, views, rule.protected)), MARGIN * detector.confidence).mean()
    return loss


def deploy(guard: Guard, name: str) -> Guard | PaperRule:
    """The guard as it is (`random`), with little left to chance (`fixed`), or its probes by the paper's rule."""
    if name in ("random", "fixed"):
        return guard if name == "random" else predictable(guard)
    if (bank := guard.examiner.bank) is None:
        raise PatchcanaryError(f"{name} needs a guard with probes: make one with `patchcanary fit`")
    return PaperRule(guard.detector, guard.protected, bank if name == "paper" else deployed(bank, name))


def predictable(guard: Guard) -> Guard:
    """The guard with one probe of each kind at one place, and with no random margin, scale or shift in its windows."""
    if bank := guard.examiner.bank:
        bank = replace(bank, canaries=bank.canaries[:1], woodpeckers=bank.woodpeckers[:1])
        bank = reframed(bank, positions=["centre"], jitter=0)
    looks = {"shift": 0, "fill": (sum(guard.settings.looks.fill) / 2,) * 2}
    settings = guard.settings.changed(suspects={"search_margin": 0}, looks=looks)
    return Guard(replace(guard.examiner, bank=bank, settings=settings), guard.calibration, checks=guard.checks)
