"""One detector with its attacks and defences, and the work on one photo, cell by cell."""

import base64
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchcanary.adversary.evasion import evading
from patchcanary.adversary.one_photo import attack_photo, passes, places_on
from patchcanary.attacks.presets import Preset
from patchcanary.attacks.rendering import LOOKS
from patchcanary.attacks.saliency import search_place
from patchcanary.attacks.shipped import starting_patch
from patchcanary.attacks.training import Attack, put_on
from patchcanary.baselines.objectseeker import ObjectSeeker
from patchcanary.baselines.paper import PaperRule
from patchcanary.baselines.udf import Udf
from patchcanary.bench.cases import CENTRED, CLEAN, HARMLESS, OTHER, Case, Drawn, Wardrobe, cases_of
from patchcanary.bench.contenders import OUTSIDE, Contender, check_name, contender, default_defences
from patchcanary.bench.plan import TRAINED
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.records import Evasion, Judgement, Record, confidences, judge
from patchcanary.bench.testset import TestSet, read_patches
from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.protocol import grey_card, is_hidden, outcome_of
from patchcanary.fitting.textures import crop_of
from patchcanary.guard.fingerprint import identity
from patchcanary.guard.guard import Guard
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.training.loop import Budget, Run
from patchcanary.training.tensors import to_pixels, to_tensor
from patchcanary.training.victims import Victim
from patchcanary.training.workspace import digest

AWARE = "aware"
Cells = dict[str, Any]
"""One photo's results as JSON, each under a key that holds all that it depends on."""
_SIDE, _FRESH_DRAWS = 96, 10


class Lab:
    def __init__(self, prepare: Preparation) -> None:
        plan, detector = prepare.plan, prepare.detector
        self.plan, self.meter = plan, [0]
        for name in plan.defences:
            check_name(name)
        self.patches, self.attacks = read_patches(plan.patches)
        guard = prepare.chosen_guard()
        self.guard = Guard.load(self._metered(detector), guard, protect=plan.protect, filler=plan.filler)
        if plan.salient:
            everything = range(len(detector.class_names))
            self.guard = Guard(
                replace(self.guard.examiner, protected=everything), self.guard.calibration, checks="repair"
            )
        self.detector, self.protected = self.guard.detector, self.guard.protected
        prepare = replace(prepare, detector=self.detector)
        names = plan.defences or default_defences(self.guard)
        names = [*names, OUTSIDE] if plan.canaries or plan.woodpeckers else names
        self.contenders = [contender(name, self.guard, prepare) for name in dict.fromkeys(names)]
        self.test = TestSet(plan, self.detector)
        methods = [*plan.attacks] or ([] if self.patches or plan.paired else ["advpatch"])
        for method in (it for it in methods if it in TRAINED):
            name = f"{method} (trained)" if method in self.patches else method
            [self.patches[name]] = read_patches([prepare.patch(method, self.protected)])[0].values()
            self.attacks[name] = [name]
        self.attacks |= {
            name: [name] for name in (*self.test.paired, *(it for it in methods if it in ("per-image", "saliency")))
        }
        how = self.detector.runtime, self.detector.half, self.detector.device.type
        self.key = digest((identity(self.detector), how, list(self.protected), plan.seed))

    def test_photo(self, index: int, cells: Cells) -> list[Record]:
        """Work out what `cells` lacks, and add it there."""

        def hides(case: Case) -> bool:
            return bool(
                _cell(cells, ("hides", case.key), lambda: case.victim and is_hidden(case.victim, case.scene.detections))
            )

        records, name = [], self.test.photos[index].name.encode(errors="replace").decode()
        chosen = [it for it in self.contenders if index % it.every == 0]
        first_guard = [it for it in chosen if isinstance(it.defence, Guard)][:1]
        for case in self.cases(index, cells):
            record = Record(photo=name, kind=case.kind, rendering=case.rendering, placement=case.placement)
            record.victim = self.detector.class_names[case.victim.class_id] if case.victim else None
            records.append(record)
            if case.kind not in (CLEAN, OTHER):
                record.outcome = outcome_of(hides(case), case.control is not None and hides(case.control))
            if case.kind not in HARMLESS and (record.outcome == "hidden" or self.plan.confidence_of == "all"):
                self._add_confidences(record, case, cells)
            # A patch counts when it hides the victim, and a card or a picture when it does not.
            counts = case.kind in (CLEAN, OTHER) or (
                not hides(case) if case.kind in HARMLESS else record.outcome == "hidden"
            )
            if not counts:
                continue
            seed = [self.plan.seed, index, int(case.key, 16)]
            for it in chosen if case.is_main else first_guard or chosen:
                record.judgements[it.name] = [
                    Judgement.model_validate(
                        _cell(cells, (case.key, it.key, draw), partial(self._judge, it, case, [*seed, draw]))
                    )
                    for draw in range(it.draws if case.is_main else 1)
                ]
            if case.victim and case.is_main:
                record.truth = self.test.truth(index, case.victim.scene, self.protected)
            if case.victim and case.kind == CLEAN and case.rendering == self.plan.renderings[0]:
                self._add_extras(record, case.victim, chosen, index, cells)
        return records

    def cases(self, index: int, cells: Cells) -> Iterator[Case]:
        photos, plan = self.test.photos, self.plan
        scene = self.detector.look(photos[index].pixels)
        victim, wardrobe = self._victim(scene), Wardrobe(self.detector, scene, plan.seed + index)
        picture = crop_of(photos[index - 1].pixels, np.random.default_rng([plan.seed, index]))
        yield from cases_of(wardrobe, victim, self.protected, self.patches, picture, plan)
        if victim is None:
            return
        for name in self.test.paired:
            if (pixels := self.test.attacked(name, index)) is not None:
                draw = partial(_unmasked, pixels)
                yield Case(name, plan.renderings[0], CENTRED, digest(pixels), draw, self.detector, victim)
        for name in (it for it in plan.attacks if it in ("per-image", "saliency")):
            yield from (self._made_for(victim, name, area, index, cells) for area in (None, *plan.areas))

    def _add_confidences(self, record: Record, case: Case, cells: Cells) -> None:
        every, examiner = self.plan.confidence_every, self.guard.examiner
        if every and case.is_main and int(case.key, 16) % every == 0:
            key = "confidences", case.key, self.plan.filler, self._segmenter_key
            record.confidences = _cell(cells, key, lambda: confidences(case, examiner))

    @cached_property
    def _segmenter_key(self) -> str:
        return digest(self.guard.examiner.finder.segmenter.tensors())

    def _add_extras(self, record: Record, victim: Victim, chosen: list[Contender], index: int, cells: Cells) -> None:
        for it in chosen:
            if AWARE in self.plan.attacks and isinstance(it.defence, Guard | PaperRule | Udf):
                record.evasions[it.name] = [
                    Evasion.model_validate(
                        _cell(
                            cells,
                            (AWARE, it.key, it.evade, self.plan.steps, start),
                            partial(self._evade, it, victim, index, start),
                        )
                    )
                    for start in range(self.plan.starts)
                ]
            if isinstance(it.defence, ObjectSeeker) and self.plan.side_tables:
                record.certified[it.name] = _cell(cells, ("certified", it.key), partial(it.defence.certify, victim))

    def _judge(self, contender: Contender, case: Case, seed: list[int]) -> dict[str, Any]:
        try:
            return judge(contender.defence, case, self.protected, seed, self.meter).model_dump()
        except Exception as error:
            if ":" not in contender.name or isinstance(error, PatchcanaryError):
                raise
            where = traceback.extract_tb(error.__traceback__)[-1]
            raise PatchcanaryError(
                f"the defence {contender.name!r} failed at {where.filename}, line {where.lineno}: {first_line(error)}"
            ) from error

    def _evade(self, contender: Contender, victim: Victim, index: int, start: int) -> dict[str, Any]:
        defence = contender.defence
        attack = replace(self._attack_for(victim, starting_patch(start)), objective=evading(defence, contender.evade))
        attempt = attack_photo(attack, self.detector, victim, places_on(victim), self._run(index), defence=defence)
        passed = passes(defence, victim, attempt.scene, _FRESH_DRAWS, np.random.default_rng([self.plan.seed, index, 2]))
        hidden = is_hidden(victim, attempt.scene.detections)
        return Evasion(steps=attempt.steps, hidden=hidden, draws=_FRESH_DRAWS, passed=passed).model_dump()

    def _made_for(self, victim: Victim, kind: str, area: float | None, index: int, cells: Cells) -> Case:
        def make() -> dict[str, Any]:
            # From noise: the defences were trained on the shipped patches.
            attack, [place] = self._attack_for(victim), places_on(victim, area or 0.25)
            if kind == "saliency":
                place = search_place(self.detector, victim, attack.patch(), geometry.sizes(place)).best
            attack_photo(attack, self.detector, victim, [place], self._run(index))
            return {"patch": base64.b64encode(to_pixels(attack.patch()).tobytes()).decode(), "place": place.tolist()}

        made = _cell(cells, (kind, area, self.plan.steps), make)
        patch = to_tensor(np.frombuffer(base64.b64decode(made["patch"]), np.uint8).reshape(_SIDE, _SIDE, 3))

        def case(picture: Tensor) -> Case:
            def draw() -> Drawn:
                image, rng = to_tensor(victim.scene.pixels), np.random.default_rng(0)
                image, mask = put_on(image, picture, [torch.tensor(made["place"])], LOOKS["sharp"], rng)
                return to_pixels(image), mask > 0.1

            placement = CENTRED if area is None else f"area {area:g}"
            return Case(kind, "sharp", placement, digest((picture, made["place"])), draw, self.detector, victim)

        return replace(case(patch), control=case(grey_card(patch)))

    def _attack_for(self, victim: Victim, start: Tensor | None = None) -> Attack:
        class_ids = [victim.class_id] if self.plan.salient else self.protected
        return Preset(size=_SIDE, smoothness=0.2).against(self.detector, class_ids, start)

    def _run(self, index: int) -> Run:
        return Run("Attacking", Budget(steps=self.plan.steps), self.plan.seed + index)

    def _victim(self, scene: Scene) -> Victim | None:
        victims = scene.victims(self.protected)
        return victims[0] if victims and not (self.plan.salient and len(victims) > 1) else None

    def _metered(self, detector: Detector) -> Detector:
        def predict(images: Tensor) -> Predictions:
            self.meter[0] += images.numel() // 3
            return detector.predict(images)

        metered = detector.with_settings()
        metered.predict = predict  # type: ignore[method-assign]
        return metered


def _cell(cells: Cells, key: object, work: Callable[[], Any]) -> Any:
    if (name := digest(key)) not in cells:
        cells[name] = work()
    return cells[name]


def _unmasked(pixels: Pixels) -> Drawn:
    return pixels, None
