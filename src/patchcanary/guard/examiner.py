"""Finding each frame's suspects and running the experiments on them, in batches that frames share."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain

from numpy.random import Generator

from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.guard import experiments, windows
from patchcanary.guard.evidence import Evidence
from patchcanary.guard.experiments import CONTROL, COPY, COVER, FILL, LOOK, PLAIN, REPAINT, SEARCH, Experiment
from patchcanary.guard.hardened import HardenedCopy
from patchcanary.guard.outlines import recentred, with_patch_from_crop
from patchcanary.guard.repainting import FILTERS, PAINTS
from patchcanary.guard.settings import CANARY, CHECKS, REPAIR, WOODPECKER, GuardSettings
from patchcanary.guard.suspects import Frame, Sightings, Suspect, find_suspects
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Window
from patchcanary.ops.sampling import pick
from patchcanary.probes import Bank
from patchcanary.repair.fillers import Filler, Inpainting
from patchcanary.repair.segmenter import Segmenter


class Stopwatch:
    """Adds up `seconds` by the name of the stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time what runs inside."""
        started = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - started


@dataclass(frozen=True)
class Examiner:
    """The detector and all that is used on it. It gathers evidence, and leaves the weighing to a `Rule`."""

    detector: Detector
    protected: Sequence[int]
    segmenter: Segmenter
    bank: Bank | None = None
    settings: GuardSettings = field(default_factory=GuardSettings)
    copy: HardenedCopy | None = None
    filler: Filler = field(default_factory=Inpainting)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def available(self) -> tuple[str, ...]:
        """The checks that it has the probes for."""
        has = {CANARY: self.bank and self.bank.canaries, WOODPECKER: self.bank and self.bank.woodpeckers, REPAIR: True}
        return tuple(check for check in CHECKS if has[check])

    def frames(self, scenes: Sequence[Scene], rngs: Sequence[Generator]) -> list[Frame]:
        """The scenes, ready to be examined."""
        return [Frame(scene, self.protected, self.settings, rng) for scene, rng in zip(scenes, rngs, strict=True)]

    def searched(self, frames: Sequence[Frame], checks: Collection[str]) -> list[Frame]:
        """The frames with the results of the two passes over each whole one: the search, and the segmenter's map."""
        settings = self.settings.suspects
        # Without a copy, the search of a fixed input would cost a whole pass and add little to its weak boxes.
        if settings.search and (self.copy or self.detector.final_boxes_only or not self.detector.fixed_shape):
            with self.stopwatch.stage("search"):
                frames = self._with_search(frames)
        if REPAIR not in checks:
            return list(frames)
        with self.stopwatch.stage("segmenter"):
            maps = self.segmenter.on_frames([frame.scene.pixels for frame in frames])
        return [replace(frame, patch_map=patch_map) for frame, patch_map in zip(frames, maps, strict=True)]

    def find_suspects(self, frame: Frame, given: Sequence[Suspect] = ()) -> list[Suspect]:
        """A frame's suspects, with those `given` for it. Raises if there are more than the limit."""
        with self.stopwatch.stage("suspects"):
            found = find_suspects(frame, given)
        if len(found) > (limit := self.settings.suspects.limit):
            raise PatchcanaryError(f"the frame has {len(found)} suspects, which is over the limit of {limit}")
        return found

    def examine(
        self,
        frames: Sequence[Frame],
        suspects: Sequence[Sequence[Suspect]],
        checks: Collection[str],
        goes_on: Callable[[Evidence], bool],
    ) -> list[list[Evidence]]:
        """Each frame's evidence. Every suspect gets the first round, and each later one for as long as it `goes_on`."""
        by_frame = [
            [Evidence(frame, suspect, index) for index, suspect in enumerate(of_frame)]
            for frame, of_frame in zip(frames, suspects, strict=True)
        ]
        examined = [evidence for of_frame in by_frame for evidence in of_frame]
        for plan in (self._first_round, self._second_round, self._third_round):
            if plan == self._second_round:
                self._segment_crops(examined, checks)
            self._run(examined, plan, checks)
            with self.stopwatch.stage("suspects"):
                for evidence in examined:
                    evidence.history.append(evidence.features())
                examined = self._one_for_each_object(list(filter(goes_on, examined)), by_frame)
        return by_frame

    def _first_round(self, evidence: Evidence, checks: Collection[str]) -> list[Experiment]:
        """Is something there? A canary, and the copy with the body bare and covered, or else two small second looks."""
        frame, suspect = evidence.frame, evidence.suspect
        window, planned = self._look_window(evidence, 0), self._canary(evidence, checks)
        if not self.copy:
            filtered = experiments.repainted(LOOK, frame, suspect, window, pick(FILTERS, frame.rng))
            return [*planned, filtered, experiments.filled(LOOK, frame, suspect, window, Inpainting())]
        if frame.searched:
            evidence.add([experiments.sighted(SEARCH, frame, suspect, frame.searched)])
        else:
            planned.append(experiments.ask_copy(SEARCH, frame, suspect, window, self.copy))
        return [*planned, experiments.ask_copy(COVER, frame, suspect, window, self.copy)]

    def _second_round(self, evidence: Evidence, checks: Collection[str]) -> list[Experiment]:
        """The other experiments of a fixed cost: larger second looks, the copy again, and both probes."""
        frame, suspect, bank = evidence.frame, evidence.suspect, self.bank
        window = self._look_window(evidence, 1)
        planned = [
            experiments.filled(LOOK, frame, suspect, window, Inpainting()),
            experiments.repainted(LOOK, frame, suspect, window, pick(FILTERS, frame.rng)),
            *self._canary(evidence, checks),
        ]
        if self.copy:
            small = self._look_window(evidence, 0)
            planned += [experiments.ask_copy(kind, frame, suspect, small, self.copy) for kind in (SEARCH, COVER)]
        else:  # An honest miss is mostly found again in any other view, and an attack's wearer is not.
            planned.append(experiments.control(PLAIN, frame, suspect, window))
        if bank and WOODPECKER in checks:
            planned.append(experiments.woodpecker(frame, suspect, bank))
        return planned

    def _third_round(self, evidence: Evidence, checks: Collection[str]) -> list[Experiment]:
        """Does its look hide it? At the detector's own scale: the copy, a control, a repainting, the patch filled."""
        frame, suspect = evidence.frame, evidence.suspect
        window = windows.own_scale_window(suspect.box, frame.scene.shape, self.detector, self.settings, frame.rng)
        planned = self._canary(evidence, checks)
        if self.copy:
            planned.append(experiments.ask_copy(COPY, frame, suspect, window, self.copy))
        if REPAIR in checks:
            # A guessed patch is not worth a slow filler.
            filler = self.filler if suspect.has_mask else Inpainting()
            planned.append(experiments.control(CONTROL, frame, suspect, window))
            planned.append(experiments.repainted(REPAINT, frame, suspect, window, pick(PAINTS, frame.rng)))
            planned.append(experiments.filled(FILL, frame, suspect, window, filler))
        return planned

    def _look_window(self, evidence: Evidence, which: int) -> Window:
        frame, looks = evidence.frame, self.settings.looks
        return windows.look_window(evidence.suspect.box, frame.scene.shape, looks.windows[which], looks, frame.rng)

    def _canary(self, evidence: Evidence, checks: Collection[str]) -> list[Experiment]:
        bank = self.bank if CANARY in checks else None
        return [experiments.canary(evidence.frame, evidence.suspect, bank)] if bank else []

    def _run(
        self,
        examined: Sequence[Evidence],
        plan: Callable[[Evidence, Collection[str]], list[Experiment]],
        checks: Collection[str],
    ) -> None:
        """Add a round to each suspect, and move it to where it was sighted. All the windows share batches."""
        with self.stopwatch.stage("windows"):
            rounds = [plan(evidence, checks) for evidence in examined]
        with self.stopwatch.stage("experiments"):
            outcomes = iter(experiments.run(self.detector, list(chain.from_iterable(rounds))))
        with self.stopwatch.stage("suspects"):
            for evidence, planned in zip(examined, rounds, strict=True):
                evidence.add([next(outcomes) for _ in planned])
                evidence.pixels_shown += sum(experiment.image[..., 0].size for experiment in planned)
                evidence.suspect = recentred(evidence)

    def _one_for_each_object(self, examined: Sequence[Evidence], by_frame: list[list[Evidence]]) -> list[Evidence]:
        """Of suspects that have turned out to be one object, only the best sighted goes on and stays in `by_frame`."""
        kept = []
        for of_frame in by_frame:
            active = [evidence for evidence in of_frame if evidence in examined]
            strengths = [sum(evidence.values(SEARCH, COPY, COVER, LOOK)) for evidence in active]
            boxes = geometry.stack(evidence.box for evidence in active)
            for best, *others in geometry.cluster(boxes, strengths, overlap=self.settings.overlaps.voters):
                kept.append(active[best])
                for other in others:
                    of_frame.remove(active[other])
                    active[best].pixels_shown += active[other].pixels_shown
        return kept

    def _segment_crops(self, examined: Sequence[Evidence], checks: Collection[str]) -> None:
        """Have the segmenter judge each sighted object's patch. It sees a small patch far better in a crop."""
        if REPAIR not in checks or not self.settings.suspects.masks:
            return
        with self.stopwatch.stage("segmenter"):
            crops = {
                evidence: windows.crop_window(
                    evidence.suspect.patch.box, evidence.frame.scene.shape, self.settings, evidence.frame.rng
                )
                for evidence in examined
                if len(evidence.sighting) or evidence.suspect.has_mask
            }
            maps = self.segmenter.on_windows([evidence.frame.scene.cut(crop) for evidence, crop in crops.items()])
            for (evidence, crop), crop_map in zip(crops.items(), maps, strict=True):
                evidence.suspect, evidence.crop_probability = with_patch_from_crop(evidence, crop, crop_map)

    def _with_search(self, frames: Sequence[Frame]) -> list[Frame]:
        settings, copy = self.settings.suspects, self.copy
        model, dressed_class = (copy.detector, copy.hardening.dressed_class) if copy else (self.detector, None)
        zoom = windows.search_zoom(self.detector, settings, has_copy=bool(copy))
        shown = [windows.search_window(frame.scene.shape, zoom, settings, frame.rng) for frame in frames]
        answers = model.on_windows([frame.scene.cut(window) for frame, window in zip(frames, shown, strict=True)])
        return [
            replace(frame, searched=Sightings.read(frame, window, answer, dressed_class))
            for frame, window, answer in zip(frames, shown, answers, strict=True)
        ]
