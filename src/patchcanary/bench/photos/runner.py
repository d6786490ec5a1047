"""One detector with its attacks and defences, and the work on one photo."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from patchcanary.attacks.reusable.generator import crop_of
from patchcanary.bench.cache import ATTACKING, DETECTING, EVERYTHING, PhotoCache, Shelf, code_key
from patchcanary.bench.defences.registry import (
    OUTSIDE,
    NamedDefence,
    PixelCounter,
    check_name,
    default_defences,
    guard_key,
    named_defence,
)
from patchcanary.bench.material import CLEAN, OTHER, Material, as_text, read_patches
from patchcanary.bench.photos.cases import Case, CaseMaker, Untouched
from patchcanary.bench.photos.conditions import CENTRED, CONDITIONS, DECOY, SIDE_CONDITIONS, Setup, Stager, Subject
from patchcanary.bench.photos.per_image import PhotoAttacker
from patchcanary.bench.photos.records import Evasion, Judgement, Record, confidences, judge, sizes_in
from patchcanary.bench.plan import AWARE, PER_IMAGE, TRAINED, BenchPlan
from patchcanary.bench.preparing import Preparation
from patchcanary.core.detections import Detections
from patchcanary.core.errors import PatchcanaryError
from patchcanary.gradients.workspace import digest
from patchcanary.guard.checks import REPAIR
from patchcanary.guard.guard import Guard
from patchcanary.media.images import read_picture
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.trials import Outcome, Trial, is_hidden, outcome_of
from patchcanary.protocol.victims import Victim, victims_in

_USUAL_AREA = 0.25
_IN_THE_PATCH = 0.8


@dataclass(frozen=True)
class PhotoResult:
    """The records of the photo of this `index`, and how many values on each shelf of the cache were reused."""

    index: int
    records: list[Record]
    reused: Counter[str]


class Runner:
    """Setting one up trains whatever is missing. `attacks` holds the patches that each attack's row pools."""

    def __init__(self, prepare: Preparation) -> None:
        self.plan = plan = prepare.plan
        _check_names(plan)
        self.patches, self.attacks = read_patches(plan.patches)
        self.counter = PixelCounter(prepare.detector)
        self.guards = self._guards(prepare)
        """For the main rows, and for each condition with another confidence."""
        self.guard = self.guards[CENTRED]
        self.detector, self.protected = self.guard.detector, self.guard.protected
        self.material = Material(plan, self.detector, self.protected)
        prepare = replace(prepare, detector=self.detector)
        names = [*(plan.defences or default_defences(self.guard)), *[OUTSIDE] * bool(plan.canaries or plan.woodpeckers)]
        self.defences = {
            level: [named_defence(name, guard, prepare) for name in dict.fromkeys(names)]
            for level, guard in self.guards.items()
        }
        self._add_attacks(prepare)
        self.key = digest((prepare.detector_hash, self.detector.size, self.detector.confidence, list(self.protected)))
        self._cache_folder = prepare.out / "cache" / self.key

    def test_photo(self, index: int) -> PhotoResult:
        """Every record of one photo. What the cache lacks is worked out, and kept even if a later step fails."""
        cache = self.cache_of(index)
        try:
            records = [self._record(case, index, cache) for case in self.cases(index, cache)]
        finally:
            cache.save()
        return PhotoResult(index, records, cache.reused)

    def cache_of(self, index: int) -> PhotoCache:
        """What earlier runs have worked out for one photo."""
        return PhotoCache(self._cache_folder, digest(self.material.photos[index].pixels))

    def cases(self, index: int, cache: PhotoCache) -> Iterator[Case]:
        """The images of one photo: at the detector's own confidence, and then at each other one."""
        for level, guard in self.guards.items():
            maker = CaseMaker(guard.detector, self.patches, self.plan, self.plan.seed + index)
            subject = self._subject(guard, index)
            if clean_set := self.material.clean_set_of.get(index):
                yield maker.clean(subject, "sharp", clean_set, level)
            elif level == CENTRED:
                yield from self._main_cases(maker, subject, index, cache)
            elif subject.victims:
                yield from maker.in_condition(Setup(level, subject, has_own_clean=True))

    def _guards(self, prepare: Preparation) -> dict[str, Guard]:
        plan, file, guards = self.plan, prepare.guard_file(), {}
        for level, confidence in {CENTRED: None, **plan.confidences}.items():
            detector = self.counter.detector.with_settings(confidence=confidence)
            guard = Guard.load(detector, file, protect=plan.protect, filler=plan.filler)
            if plan.salient:
                examiner = replace(guard.examiner, protected=range(len(detector.class_names)))
                guard = Guard(examiner, guard.calibration, checks=REPAIR)
            guards[level] = guard
        return guards

    def _add_attacks(self, prepare: Preparation) -> None:
        plan = self.plan
        methods: list[str] = [*plan.attacks] or ["advpatch"] * bool(
            plan.test and plan.train and not (self.patches or plan.paired)
        )
        for method in (it for it in methods if it in TRAINED):
            name = f"{method} (trained)" if method in self.patches else method
            self.patches[name], self.attacks[name] = read_picture(prepare.patch(method, self.protected)), [name]
        self.attacks |= {name: [name] for name in (*self.material.paired, *(it for it in methods if it in PER_IMAGE))}

    def _subject(self, guard: Guard, index: int) -> Subject:
        scene = guard.detector.look(self.material.photos[index].pixels)
        victims = victims_in(scene, self.protected)
        is_victimless = index in self.material.clean_set_of or (self.plan.salient and len(victims) > 1)
        detected = scene.detections.only(self.protected).boxes
        return Subject(scene, [] if is_victimless else victims[:1], self.material.labels(index), detected)

    def _main_cases(self, maker: CaseMaker, subject: Subject, index: int, cache: PhotoCache) -> Iterator[Case]:
        plan, photos = self.plan, self.material.test
        if subject.victims:
            yield from maker.centred(subject, crop_of(photos[index - 1].pixels, np.random.default_rng(maker.seed)))
            yield from self._cases_for_this_photo(maker, subject, index, cache)
        elif not plan.has_attack:
            yield from (maker.clean(subject, it) for it in plan.renderings)
        elif plan.side_tables:
            yield from (replace(maker.clean(subject, it, OTHER), is_side=True) for it in plan.renderings)
        asked = {name: CONDITIONS[name] for name in plan.conditions if name in CONDITIONS}
        stager = Stager(photos[index], subject, self.detector, self.protected, maker.seed)
        for name, setups in ((SIDE_CONDITIONS if plan.side_tables else {}) | asked).items():
            for setup in (it for it in setups(stager) if it.subject.victims):
                yield from maker.in_condition(setup, is_side=name not in asked)

    def _cases_for_this_photo(
        self, maker: CaseMaker, subject: Subject, index: int, cache: PhotoCache
    ) -> Iterator[Case]:
        """Its paired copies, and the patches that are made for it alone."""
        for name in self.material.paired:
            if copy := self.material.attacked_copy(name, self.material.photos[index]):
                yield maker.given(name, subject, *copy)
        attacker = self._attacker(subject.victims[0], index)
        areas = {CENTRED: _USUAL_AREA} | {f"area {area:g}": area for area in self.plan.areas}
        for kind in (it for it in self.plan.attacks if it in PER_IMAGE):
            for placement, area in areas.items():
                key = code_key(ATTACKING), kind, area, list(attacker.class_ids), attacker.steps, attacker.seed
                made = cache.get("cases", key, partial(attacker.make, kind, area))
                yield Case(kind, "sharp", placement, attacker.trial_of(made), subject)

    def _record(self, case: Case, index: int, cache: PhotoCache) -> Record:
        victims, photo = case.subject.victims, self.material.photos[index]
        record = Record(photo=as_text(photo.name), kind=case.kind, rendering=case.rendering, placement=case.placement)
        record.victim = self.detector.class_names[victims[0].class_id] if victims else None
        record.height, record.area = sizes_in(case)
        if case.is_attack or case.image.mask is not None:
            record.outcome = self._outcome(case, cache)
        if case.is_attack and (record.outcome == "hidden" or self.plan.confidence_of == "all"):
            record.confidences = self._confidences(case, cache)
        # A patch counts when it hides the victim, and a card or a picture when it does not.
        if record.outcome not in (("hidden",) if case.is_attack else ("seen", None)):
            return record
        defences = [it for it in self.defences.get(case.placement, self.defences[CENTRED]) if index % it.every == 0]
        first_guard = [it for it in defences if it.is_guard][:1]
        for named in (first_guard or defences) if case.is_side else defences:
            draws = range(1 if case.is_side else named.draws)
            record.judgements[named.name] = [self._judgement(named, case, draw, cache) for draw in draws]
        if victims and case.placement == CENTRED and not case.is_side:
            record.truth = case.subject.labels if self.material.labelled else self._own_labels(victims[0])
        if victims and (case.kind, case.placement, case.rendering) == (CLEAN, CENTRED, self.plan.renderings[0]):
            self._add_worst_cases(record, defences, self._attacker(victims[0], index), cache)
        return record

    def _outcome(self, case: Case, cache: PhotoCache) -> Outcome:
        """With two wearers, the patch must hide both and the card neither."""
        victims, image = case.subject.victims, case.image
        if image.control and any(is_hidden(it, self._detections(image.control, cache)) for it in victims):
            return "occluded"
        found = self._detections(image, cache)
        hidden = all(is_hidden(it, found) for it in victims)
        if case.placement == DECOY and image.mask is not None:
            left, top, width, height = cv2.boundingRect(image.mask.astype(np.uint8))
            patch = geometry.stack([(left, top, left + width, top + height)])
            hidden = hidden and bool((geometry.ioa(found.boxes, patch) >= _IN_THE_PATCH).any())
        return outcome_of(hidden, False)

    def _detections(self, image: Trial | Untouched, cache: PhotoCache) -> Detections:
        """The protected objects in it. They are kept by its pixels, and so outlast any change of a defence."""

        def detect() -> list[Any]:
            found = image.scene.detections.only(self.protected)
            return [found.boxes.tolist(), found.scores.tolist(), found.class_ids.tolist()]

        boxes, scores, class_ids = cache.get(
            "cases", (code_key(DETECTING), image.pixels, image.detector.confidence), detect
        )
        return Detections.of(boxes, scores, class_ids, self.detector.class_names)

    def _judgement(self, named: NamedDefence, case: Case, draw: int, cache: PhotoCache) -> Judgement:
        image = digest(case.image.pixels)
        rng = np.random.default_rng([self.plan.seed, int(image, 16), draw])
        wearers = [it.box.round() for it in case.subject.victims if case.is_attack]
        key = image, case.image.mask, case.image.detector.confidence, wearers, case.subject.labels, self.plan.seed, draw
        kept = _kept(cache, named.key, key, lambda: judge(named, case, self.protected, rng, self.counter).model_dump())
        return Judgement.model_validate(kept)

    def _confidences(self, case: Case, cache: PhotoCache) -> dict[str, float]:
        every, is_field = self.plan.confidence_every, case.is_side or case.placement in self.plan.conditions
        if not every or is_field or int(image := digest(case.image.pixels), 16) % every:
            return {}
        work = partial(confidences, case, self.guard.examiner)
        return dict(_kept(cache, guard_key(self.guard), image, work, "confidences"))

    def _add_worst_cases(
        self, record: Record, defences: list[NamedDefence], attacker: PhotoAttacker, cache: PhotoCache
    ) -> None:
        """What holds for any patch on this victim: how defence-aware ones fare, and certificates."""
        for named in defences:
            if AWARE in self.plan.attacks:
                record.evasions[named.name] = list(self._evasions(named, attacker, cache))
            if named.certify and self.plan.side_tables:
                work = partial(named.certify, attacker.victim)
                record.certified[named.name] = _kept(cache, named.key, "certified", work)

    def _evasions(self, named: NamedDefence, attacker: PhotoAttacker, cache: PhotoCache) -> Iterator[Evasion]:
        plan, key = self.plan, (AWARE, named.evade, list(attacker.class_ids), attacker.steps, attacker.seed)
        for attack in _kept(cache, named.key, (key, plan.adaptive), partial(attacker.usable, named, plan.adaptive)):
            for start in range(plan.starts):
                work = partial(attacker.evade, named, attack, start)
                yield Evasion.model_validate(_kept(cache, named.key, (key, attack, start), work))

    def _attacker(self, victim: Victim, index: int) -> PhotoAttacker:
        class_ids = [victim.class_id] if self.plan.salient else self.protected
        return PhotoAttacker(self.detector, victim, class_ids, self.plan.steps, self.plan.seed + index)

    def _own_labels(self, victim: Victim) -> list[tuple[str, list[float], bool]]:
        found = victim.scene.detections.only(self.protected)
        return [(it.label, [round(value, 1) for value in it.box], False) for it in found]


def _kept(
    cache: PhotoCache, defence_key: str | None, key: object, work: Callable[[], Any], shelf: Shelf = "judgements"
) -> Any:
    """A result of a defence, from the cache only if it is known what the defence depends on."""
    return work() if defence_key is None else cache.get(shelf, (code_key(EVERYTHING), defence_key, key), work)


def _check_names(plan: BenchPlan) -> None:
    for name in plan.defences:
        check_name(name)
    if unknown := [it for it in plan.conditions if it not in CONDITIONS and it not in plan.confidences]:
        choices = ", ".join([*CONDITIONS, "confidence-0.5"])
        raise PatchcanaryError(f"there is no condition {unknown[0]!r} for photos: choose from {choices}")
