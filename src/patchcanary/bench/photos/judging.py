"""The work on one photo: which attacks hide its victim, and what each defence makes of its images."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np

from patchcanary.bench.cache import DETECTING, EVERYTHING, JsonCache, code_key
from patchcanary.bench.defences.registry import NamedDefence, guard_key
from patchcanary.bench.material import as_text
from patchcanary.bench.photos.cases import Case, CaseMaker, Untouched
from patchcanary.bench.photos.conditions import CENTRED
from patchcanary.bench.photos.experiment import CLEAN, Experiment
from patchcanary.bench.photos.per_image import PhotoAttacker
from patchcanary.bench.photos.records import Judgement, Record, confidences, judge
from patchcanary.bench.report.pictures import CAUGHT, FALSE_ALARM, MISSED, Picture
from patchcanary.core.detections import Detections
from patchcanary.gradients.workspace import digest
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.trials import Outcome, Trial, is_hidden

_IN_THE_PATCH = 0.8
"""A decoy works if the detector finds a box that lies in the patch by this share."""


@dataclass(frozen=True)
class PhotoResult:
    """The records of the photo of this `index`, examples from it, and how many values of each kind were reused."""

    index: int
    records: list[Record]
    pictures: list[Picture]
    reused: Counter[str]


class PhotoJudge:
    """Makes the records of one photo. What its cache lacks is worked out, and kept even if a later step fails."""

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
        return PhotoResult(self.index, records, pictures, Counter(kind for kind, _ in self.cache.reused))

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
        """With two wearers, the patch must hide both and the card neither."""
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
        """The protected objects in the image. They are kept by its pixels, and so outlast any change of a defence."""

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
        """A result of a defence, from the cache only if it is known what the defence depends on."""
        return work() if defence_key is None else self.cache.get(kind, (code_key(*EVERYTHING), defence_key, key), work)

    def _picture(self, kind: str, case: Case, judgement: Judgement) -> Picture:
        detector = case.image.detector
        wearers = geometry.stack(victim.box for victim in case.subject.victims if case.is_attack)
        caption = f"{self.photo.source.path.name} on {detector.name}: {case.kind}, {case.rendering}, {case.placement}"
        return Picture.of(
            detector.resize(case.image.pixels), wearers, geometry.stack(judgement.findings), kind, caption
        )
