"""The attacks that a benchmark makes for each photo: against the bare detector, or against a defence as well."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from patchcanary.attacks.aware import Target
from patchcanary.attacks.patch_files import starting_patch
from patchcanary.attacks.per_photo.refining import attack_photo, photo_preset, places_on
from patchcanary.attacks.per_photo.saliency import search_place
from patchcanary.attacks.wearing.photos import trials
from patchcanary.attacks.wearing.placement import Places
from patchcanary.bench.defences.factories import failures_located
from patchcanary.bench.defences.registry import NamedDefence
from patchcanary.bench.photos.records import Evasion
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Budget, Run
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.trials import Trial
from patchcanary.protocol.victims import Victim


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
        attack, [place] = photo_preset().against(self.detector, self.class_ids), places_on(self.victim, area).boxes
        if kind == "saliency":
            place = search_place(self.detector, self.victim, attack.patch(), geometry.sizes(place)).best
        attack_photo(attack, self.detector, self.victim, Places([place]), self._run)
        return {"patch": base64.b64encode(attack.patch().tobytes()).decode(), "place": place.tolist()}

    def trial_of(self, made: dict[str, Any]) -> Trial:
        """The victim with what `make` gave."""
        patch = np.frombuffer(base64.b64decode(made["patch"]), np.uint8).reshape(photo_preset().size, -1, 3)
        return trials(self.detector, [self.victim], placement=Places([np.array(made["place"], np.float32)])).of(patch)

    def evade(self, named: NamedDefence, attack: str, start: int) -> dict[str, Any]:
        """An `Evasion`, as JSON: an attack that applies, from one of the shipped patches, and tried on fresh draws."""
        result = self._target(named).attack(self.victim, attack, start, self._run)
        return Evasion.model_validate(vars(result)).model_dump()

    def usable(self, named: NamedDefence, attacks: Sequence[str]) -> list[str]:
        """Those of the adaptive attacks that apply to the defence; or else the first of all that does."""
        return self._target(named).usable(attacks, [self.victim])

    def _target(self, named: NamedDefence) -> Target:
        mask = trials(self.detector, [self.victim]).of(starting_patch()).mask
        located = partial(failures_located, named.name)
        return Target(named.for_mask(mask), self.detector, self.class_ids, named.evade, around_calls=located)

    @property
    def _run(self) -> Run:
        return Run("Attacking", Budget(steps=self.steps), self.seed)
