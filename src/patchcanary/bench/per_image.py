"""The attacks that a benchmark makes for each photo: against the bare detector, or against a defence as well."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from patchcanary.attacks.adaptive import evading
from patchcanary.attacks.applying import trials
from patchcanary.attacks.one_photo import attack_photo, passes, places_on
from patchcanary.attacks.placement import Places
from patchcanary.attacks.presets import Preset
from patchcanary.attacks.saliency import search_place
from patchcanary.attacks.shipped import starting_patch
from patchcanary.attacks.training import Attack
from patchcanary.bench.defences import NamedDefence
from patchcanary.bench.records import Evasion
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.protocol import Trial
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.training.loop import Budget, Run
from patchcanary.training.victims import Victim

_SIDE, _SMOOTHNESS = 96, 0.2
_FRESH_DRAWS = 10


@dataclass(frozen=True)
class PhotoAttacker:
    """Attacks one victim in at most `steps`, and hides them from these classes."""

    detector: Detector
    victim: Victim
    class_ids: Sequence[int]
    steps: int
    seed: int

    def make(self, kind: str, area: float) -> dict[str, Any]:
        """A patch of this share of the victim's box, and its place, as JSON.

        It starts from noise, since the defences were trained on the shipped patches.
        """
        attack, [place] = self._attack(), places_on(self.victim, area).boxes
        if kind == "saliency":
            place = search_place(self.detector, self.victim, attack.patch(), geometry.sizes(place)).best
        attack_photo(attack, self.detector, self.victim, Places([place]), self._run)
        return {"patch": base64.b64encode(attack.patch().tobytes()).decode(), "place": place.tolist()}

    def trial_of(self, made: dict[str, Any]) -> Trial:
        """The victim with what `make` gave."""
        patch = np.frombuffer(base64.b64decode(made["patch"]), np.uint8).reshape(_SIDE, _SIDE, 3)
        return trials(self.detector, [self.victim], placement=Places([np.array(made["place"], np.float32)])).of(patch)

    def evade(self, named: NamedDefence, start: int) -> Evasion:
        """Train against the defence from one of the shipped patches, and try the result on fresh draws."""
        victim, defence = self.victim, named.defence
        attack = replace(self._attack(starting_patch(start)), objective=evading(defence, named.evade))
        attempt = attack_photo(attack, self.detector, victim, places_on(victim), self._run, defence=defence)
        quiet, unseen = passes(
            defence, victim, attempt.trial.scene, _FRESH_DRAWS, np.random.default_rng([self.seed, 2])
        )
        hidden = attempt.trial.hides(victim)
        return Evasion(steps=attempt.steps, hidden=hidden, draws=_FRESH_DRAWS, passed=quiet, passed_unseen=unseen)

    def _attack(self, start: Pixels | None = None) -> Attack:
        return Preset(size=_SIDE, smoothness=_SMOOTHNESS).against(self.detector, self.class_ids, start)

    @property
    def _run(self) -> Run:
        return Run("Attacking", Budget(steps=self.steps), self.seed)
