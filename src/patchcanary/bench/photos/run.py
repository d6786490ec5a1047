"""Attacking and judging the photos one by one: here, in several processes, or on Ray."""

import base64
import logging
import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from patchcanary.attacks.applier import trials
from patchcanary.attacks.aware import Target
from patchcanary.attacks.patch_files import starting_patch, write_patch
from patchcanary.attacks.per_photo import attack_photo, photo_preset, places_on, search_place
from patchcanary.attacks.wearing import Places
from patchcanary.bench.defences.factories import failures_located
from patchcanary.bench.defences.registry import NamedDefence, guard_key
from patchcanary.bench.photos.cases import Case, CaseMaker, Subject, Untouched
from patchcanary.bench.photos.experiment import CENTRED, CLEAN, Experiment
from patchcanary.bench.photos.records import Evasion, Judgement, Record, confidences, judge
from patchcanary.bench.photos.tables import tables_of
from patchcanary.bench.plan import PER_IMAGE, as_text
from patchcanary.bench.preparing import ATTACKING, DETECTING, EVERYTHING, Hashes, JsonCache, Preparation, code_key
from patchcanary.bench.report.figures import CAUGHT, FALSE_ALARM, MISSED, Picture
from patchcanary.bench.report.tables import Row
from patchcanary.bench.results import Measurement
from patchcanary.core.detections import Detections
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import no_progress
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Budget, Run, digest
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import Outcome, Trial, is_hidden
from patchcanary.scan import ray_session, worker_resources

_IN_THE_PATCH = 0.8
"""A decoy works if the detector finds a box that lies in the patch by this share."""

_USUAL_AREA = 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PhotoResult:
    """The records of one photo, examples from it, and how many values of each kind were reused."""

    records: list[Record]
    pictures: list[Picture]
    reused: Counter[str]


@dataclass(frozen=True)
class _Worker:
    """Sets up its own `Experiment`, once in each process. It must see the photos and `out` under the same paths."""

    hashes: Hashes
    folder: Path
    load: Callable[[], Detector] = field(compare=False)
    prepare: Callable[..., Preparation] = field(compare=False)

    def test(self, index: int) -> PhotoResult:
        return PhotoJudge(_experiment_of(self), index).run()


@cache
def _experiment_of(worker: _Worker) -> Experiment:
    os.chdir(worker.folder)
    return Experiment(worker.prepare(worker.load(), hashes=worker.hashes))


def measure_photos(
    prepare: Preparation, load: Callable[[], Detector], ray: str | None, workers: int | None
) -> Measurement:
    """One detector's tables. Results of an earlier run in the same folder are reused if their inputs are unchanged."""
    plan, experiment, results = prepare.plan, Experiment(prepare), []
    if plan.test and not plan.has_attack:
        log.info("With no attack, only false alarms are counted. For our own patches, give --patch shipped")
    worker = _Worker(
        prepare.hashes, Path.cwd(), load, partial(Preparation, plan, out=prepare.out, progress=no_progress)
    )
    for result in _results(experiment, worker, ray, workers):
        results.append(result)
        prepare.progress(f"Testing {experiment.detector.name}", len(results) / len(experiment.photos))
    records = [record for result in results for record in result.records]
    if plan.test and not any(record.kind == CLEAN for record in records):
        raise PatchcanaryError("no test photo has a clear, large object of a protected class: give some that do")
    for condition in sorted(set(plan.conditions) - {record.placement for record in records}):
        log.warning("No photo and patch fit the condition %s, so it has no row", condition)
    return Measurement(
        tables_of(records, experiment.attacks, [named.label for named in experiment.defences[CENTRED]], plan.steps),
        [record.model_dump() for record in records],
        [picture for result in results for picture in result.pictures],
        _provenance(experiment, records, sum((result.reused for result in results), Counter[str]())),
    )


def _results(experiment: Experiment, worker: _Worker, ray: str | None, workers: int | None) -> Iterator[PhotoResult]:
    indices = range(len(experiment.photos))
    if ray:
        with ray_session(ray) as cluster:
            resources, most = worker_resources(cluster, experiment.detector.device)
            actor, count = cluster.remote(**resources)(_Worker), min(workers or most, most, len(indices))
            pool = cluster.util.ActorPool([actor.remote(**vars(worker)) for _ in range(count)])
            try:
                yield from pool.map(lambda remote, index: remote.test.remote(index), indices)
            except cluster.exceptions.RayTaskError as error:
                raise error.cause from error
    elif workers and workers > 1:
        threads, spawn = max(torch.get_num_threads() // workers, 1), multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, spawn, torch.set_num_threads, (threads,)) as processes:
            yield from processes.map(worker.test, indices)
    else:
        yield from (PhotoJudge(experiment, index).run() for index in indices)


def _provenance(experiment: Experiment, records: Sequence[Record], reused: Counter[str]) -> Row:
    """What was measured, for the settings of `results.json`. What was reused is also logged."""
    keys = {named.label: named.key for named in experiment.defences[CENTRED]}
    never_reused = [label for label, key in keys.items() if key is None]
    if reused:
        log.info("Reused from the cache: %d attacked images, %d judgements", reused["cases"], reused["judgements"])
    if reused and never_reused:
        log.info("Ran afresh, since what it loads cannot be known: %s", ", ".join(never_reused))
    return {
        **{key: getattr(experiment.detector, key) for key in ("name", "size", "confidence", "runtime", "half")},
        "photos": len(experiment.test),
        "victims": len({record.photo for record in records if record.kind == CLEAN and record.victim}),
        "labels": f"the data set's, for {experiment.labelled} photos" if experiment.labelled else "model-labelled",
        "guard_calibrated_on": experiment.guard.calibration.photos,
        "hashes": {
            "detector": experiment.key,
            "photos": digest([photo.pixels for photo in experiment.photos]),
            "patches": {name: digest(patch) for name, patch in experiment.patches.items()},
            "defences": keys,
        },
        "reused": {"cases": reused["cases"], "judgements": reused["judgements"]},
        "never_reused": never_reused,
    }


class PhotoJudge:
    """Makes the records of one photo. New results are added to the photo's cache, even if a later step fails."""

    def __init__(self, experiment: Experiment, index: int) -> None:
        self.experiment, self.plan = experiment, experiment.plan
        self.index, self.photo = index, experiment.photos[index]
        self.cache = JsonCache(experiment.out / "cache" / experiment.key / f"{digest(self.photo.pixels)}.json")

    def run(self) -> PhotoResult:
        """The records, with a picture of one catch, one miss and one false alarm of the first defence."""
        defence = next((named.label for named in self.experiment.defences[CENTRED] if named.name != "none"), "none")
        records, examples = [], dict[str, list[tuple[Case, Judgement]]]()
        try:
            for case in self._cases():
                records.append(record := self._record(case))
                for first in record.judgements.get(defence, [])[:1]:
                    if case.is_attack or (first.alarm and not record.outcome):
                        kind = (CAUGHT if first.caught else MISSED) if case.is_attack else FALSE_ALARM
                        examples.setdefault(kind, []).append((case, first))
        finally:
            self.cache.save()
        pictures = [self._picture(kind, *own[self.index % len(own)]) for kind, own in examples.items()]
        return PhotoResult(records, pictures, Counter(kind for kind, _ in self.cache.reused))

    def _cases(self) -> Iterator[Case]:
        for level in self.experiment.guards:
            maker = CaseMaker(self.experiment, self.index, level)
            yield from maker.cases()
            if level == CENTRED and maker.subject.victims:
                yield from PhotoAttacker(self.experiment, self.index, maker.subject).cases(self.cache)

    def _record(self, case: Case) -> Record:
        experiment, victims, mask = self.experiment, case.subject.victims, case.image.mask
        record = Record(
            photo=as_text(self.photo.name), kind=case.kind, rendering=case.rendering, placement=case.placement
        )
        record.victim = experiment.detector.class_names[victims[0].class_id] if victims else None
        record.outcome = self._outcome(case) if case.is_attack or mask is not None else None
        if case.is_attack:
            record.height = round(float(geometry.sizes(victims[0].box)[1]) / max(victims[0].scene.shape), 4)
            record.area = None if mask is None else round(float(mask.mean()), 5)
            if record.outcome == "hidden" or self.plan.confidence_of == "all":
                record.confidences = self._confidences(case)
        # A patch counts when it hides the victim, and a card or a picture when it does not.
        if record.outcome not in (("hidden",) if case.is_attack else ("seen", None)):
            return record
        defences = experiment.defences.get(case.placement, experiment.defences[CENTRED])
        defences = [named for named in defences if self.index % named.every == 0]
        first_guard = [named for named in defences if named.is_guard][:1]
        for named in (first_guard or defences) if case.is_side else defences:
            draws = range(1 if case.is_side else named.draws)
            record.judgements[named.label] = [self._judgement(named, case, draw) for draw in draws]
        if victims and case.placement == CENTRED and not case.is_side:
            detected = victims[0].scene.detections.only(experiment.protected)
            model_labels = [(found.label, [round(value, 1) for value in found.box], False) for found in detected]
            record.truth = case.subject.labels if experiment.labelled else model_labels
        # The first clean image's record also holds what is true of any patch on this victim.
        if victims and (case.kind, case.placement, case.rendering) == (CLEAN, CENTRED, self.plan.renderings[0]):
            for named in defences:
                kept = partial(self._kept, "judgements", named.key)
                if "aware" in self.plan.attacks:
                    record.evasions[named.label] = [
                        *PhotoAttacker(experiment, self.index, case.subject).evasions(named, kept)
                    ]
                if named.certify and self.plan.side_tables:
                    record.certified[named.label] = kept("certified", partial(named.certify, victims[0]))
        return record

    def _outcome(self, case: Case) -> Outcome:
        """The attack's outcome. With two wearers, the patch must hide both and the grey card neither."""
        victims, image = case.subject.victims, case.image
        if image.control and any(is_hidden(victim, self._detections(image.control)) for victim in victims):
            return "occluded"
        found = self._detections(image)
        hidden = all(is_hidden(victim, found) for victim in victims)
        if case.placement == "decoy" and image.mask is not None:
            left, top, width, height = cv2.boundingRect(image.mask.astype(np.uint8))
            patch = geometry.stack([(left, top, left + width, top + height)])
            hidden = hidden and bool((geometry.ioa(found.boxes, patch) >= _IN_THE_PATCH).any())
        return "hidden" if hidden else "seen"

    def _detections(self, image: Trial | Untouched) -> Detections:
        """The protected objects in the image. They are cached by its pixels, so a changed defence can reuse them."""

        def detect() -> list[Any]:
            found = image.scene.detections.only(self.experiment.protected)
            return [found.boxes.tolist(), found.scores.tolist(), found.class_ids.tolist()]

        key = code_key(*DETECTING), image.pixels, image.detector.confidence
        boxes, scores, class_ids = self.cache.get("cases", key, detect)
        return Detections.of(boxes, scores, class_ids, image.detector.class_names)

    def _judgement(self, named: NamedDefence, case: Case, draw: int) -> Judgement:
        image = digest(case.image.pixels)
        rng = np.random.default_rng([self.plan.seed, int(image, 16), draw])
        wearers = [victim.box.round() for victim in case.subject.victims if case.is_attack]
        key = image, case.image.mask, case.image.detector.confidence, wearers, case.subject.labels, self.plan.seed, draw
        kept = self._kept("judgements", named.key, key, lambda: judge(named, case, self.experiment, rng).model_dump())
        return Judgement.model_validate(kept)

    def _confidences(self, case: Case) -> dict[str, float]:
        every, guard = self.plan.confidence_every, self.experiment.guard
        if not every or case.is_side or case.placement in self.plan.conditions:
            return {}
        if int(image := digest(case.image.pixels), 16) % every:
            return {}
        return dict(self._kept("confidences", guard_key(guard), image, partial(confidences, case, guard.examiner)))

    def _kept(self, kind: str, defence_key: str | None, key: object, work: Callable[[], Any]) -> Any:
        """The result of `work`, through the cache. A defence with no key may depend on anything, so is never cached."""
        return work() if defence_key is None else self.cache.get(kind, (code_key(*EVERYTHING), defence_key, key), work)

    def _picture(self, kind: str, case: Case, judgement: Judgement) -> Picture:
        detector = case.image.detector
        wearers = geometry.stack(victim.box for victim in case.subject.victims if case.is_attack)
        caption = f"{self.photo.source.path.name} on {detector.name}: {case.kind}, {case.rendering}, {case.placement}"
        return Picture.of(
            detector.resize(case.image.pixels), wearers, geometry.stack(judgement.findings), kind, caption
        )


class PhotoAttacker:
    """Attacks the victim of the photo of this `index`."""

    def __init__(self, experiment: Experiment, index: int, subject: Subject) -> None:
        self.plan, self.detector, self.out = experiment.plan, experiment.detector, experiment.out
        self.subject, [self.victim] = subject, subject.victims
        self.class_ids = [self.victim.class_id] if self.plan.salient else list(experiment.protected)
        self.run = Run("Attacking", Budget(steps=self.plan.steps), self.plan.seed + index)
        self.key = code_key(*ATTACKING, "bench/photos/run.py"), self.class_ids, self.plan.steps, self.run.seed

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
