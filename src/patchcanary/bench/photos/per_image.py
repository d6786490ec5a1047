"""The attacks that a benchmark makes for each photo: against the bare detector, or against a defence as well."""

import base64
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from patchcanary.attacks.aware import Target
from patchcanary.attacks.patch_files import starting_patch, write_patch
from patchcanary.attacks.per_photo.refining import attack_photo, photo_preset, places_on
from patchcanary.attacks.per_photo.saliency import search_place
from patchcanary.attacks.wearing.photos import trials
from patchcanary.attacks.wearing.placement import Places
from patchcanary.bench.cache import ATTACKING, JsonCache, code_key
from patchcanary.bench.defences.factories import failures_located
from patchcanary.bench.defences.registry import NamedDefence
from patchcanary.bench.photos.cases import Case
from patchcanary.bench.photos.conditions import CENTRED, Subject
from patchcanary.bench.photos.experiment import Experiment
from patchcanary.bench.photos.records import Evasion
from patchcanary.bench.plan import PER_IMAGE
from patchcanary.gradients.loop import Budget, Run
from patchcanary.gradients.workspace import digest
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels

_USUAL_AREA = 0.25


class PhotoAttacker:
    """Attacks the victim of the photo of this `index`."""

    def __init__(self, experiment: Experiment, index: int, subject: Subject) -> None:
        self.plan, self.detector, self.out = experiment.plan, experiment.detector, experiment.out
        self.subject, [self.victim] = subject, subject.victims
        self.class_ids = [self.victim.class_id] if self.plan.salient else list(experiment.protected)
        self.run = Run("Attacking", Budget(steps=self.plan.steps), self.plan.seed + index)
        self.key = code_key(*ATTACKING, "bench/photos/per_image.py"), self.class_ids, self.plan.steps, self.run.seed

    def cases(self, cache: JsonCache) -> Iterator[Case]:
        """The victim in each patch that is made against the bare detector, at each area."""
        areas = {CENTRED: _USUAL_AREA} | {f"area {area:g}": area for area in self.plan.areas}
        for kind in (kind for kind in self.plan.attacks if kind in PER_IMAGE):
            for placement, area in areas.items():
                patch, place = cache.get("cases", (self.key, kind, area), partial(self._make, kind, area))
                tried = trials(self.detector, [self.victim], placement=Places([np.array(place, np.float32)]))
                yield Case(kind, "sharp", placement, tried.of(_from_text(patch)), self.subject)

    def evasions(self, named: NamedDefence, kept: Callable[[object, Callable[[], Any]], Any]) -> Iterator[Evasion]:
        """Each adaptive attack that applies, from each start. Its patch is saved in the folder `adaptive`."""
        mask = trials(self.detector, [self.victim]).of(starting_patch()).mask
        located = partial(failures_located, named.name)
        target = Target(named.for_mask(mask), self.detector, self.class_ids, named.evade, around_calls=located)

        def evade(attack: str, start: int) -> dict[str, Any]:
            result = target.attack(self.victim, attack, start, self.run)
            return Evasion.model_validate(vars(result) | {"patch": _as_text(result.patch)}).model_dump()

        key, place = (self.key, named.evade), geometry.as_box(places_on(self.victim).boxes[0])
        for attack in kept((key, self.plan.adaptive), partial(target.usable, self.plan.adaptive, [self.victim])):
            for start in range(self.plan.starts):
                made = kept((key, attack, start), partial(evade, attack, start))
                patch, file = _from_text(made["patch"]), f"adaptive/{attack}-{digest((named.label, made))}.png"
                write_patch(self.out / file, patch, {"against": named.label, "adaptive": attack, "seed": self.run.seed})
                yield Evasion.model_validate(made | {"patch": file, "place": place})

    def _make(self, kind: str, area: float) -> tuple[str, list[float]]:
        """A patch and its place. It starts from noise, since the defences were trained on the shipped patches."""
        attack, [place] = photo_preset().against(self.detector, self.class_ids), places_on(self.victim, area).boxes
        if kind == "saliency":
            place = search_place(self.detector, self.victim, attack.patch(), geometry.sizes(place)).best
        attack_photo(attack, self.detector, self.victim, Places([place]), self.run)
        return _as_text(attack.patch()), place.tolist()


def _as_text(patch: Pixels) -> str:
    return base64.b64encode(patch.tobytes()).decode()


def _from_text(text: str) -> Pixels:
    return np.frombuffer(base64.b64decode(text), np.uint8).reshape(photo_preset().size, -1, 3)
