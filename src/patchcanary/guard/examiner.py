"""Finding each frame's suspects, and running the checks on them in shared batches."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detector import Detector
from patchcanary.core.packing import fits_one
from patchcanary.core.scenes import Scene
from patchcanary.core.stopwatch import Stopwatch
from patchcanary.guard.calibration import scale_for
from patchcanary.guard.checks import REPAIR_WINDOW, Checks, Experiment
from patchcanary.guard.evidence import (
    CANARY,
    CHECKS,
    REPAIR,
    WOODPECKER,
    Examination,
    Inquiry,
    Step,
    first_steps,
    further_steps,
)
from patchcanary.guard.suspects import CandidateRule, Glance, Suspect, draw, explained
from patchcanary.probes.bank import Bank
from patchcanary.repair.fillers import Filler, Inpainting
from patchcanary.repair.finder import PatchFinder
from patchcanary.repair.regions import Region, find_regions

_MAX_MASKS, _MAX_GLANCED, _MAX_GIVEN = 3, 1, 4
_MIN_MASK_SIDE, _FAINTEST_MASK, _SURE_MASK = 16, 0.25, 0.6
_ON_A_DETECTION = 0.85


@dataclass(frozen=True)
class _Job:
    """One suspect, and what its experiments need."""

    inquiry: Inquiry
    checks: Checks
    seed: int
    others: Sequence[Region]
    """Sure masks beside it: two patches on one wearer must both go."""


@dataclass(frozen=True)
class Examiner:
    detector: Detector
    protected: Sequence[int]
    finder: PatchFinder
    bank: Bank | None = None
    candidates: CandidateRule = field(default_factory=CandidateRule)
    glance: Glance | None = field(default_factory=Glance)
    filler: Filler = field(default_factory=Inpainting)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def available(self) -> tuple[str, ...]:
        has = {CANARY: self.bank and self.bank.canaries, WOODPECKER: self.bank and self.bank.woodpeckers, REPAIR: True}
        return tuple(check for check in CHECKS if has[check])

    def examine(self, scene: Scene, rng: Generator, given: Tensor | None = None) -> Examination:
        """Every experiment on every suspect, from which the result of any set of checks can be worked out."""
        extra = torch.zeros(0, 4) if given is None else given
        return self.examine_all([scene], self.available, [rng], [extra], thorough=True)[0]

    @torch.no_grad()
    def examine_all(
        self,
        scenes: Sequence[Scene],
        checks: Collection[str],
        rngs: Sequence[Generator],
        given: Sequence[Tensor],
        *,
        thorough: bool = False,
    ) -> list[Examination]:
        with self.stopwatch.stage("glance"):
            glanced = self._glanced(scenes, rngs)
        with self.stopwatch.stage("segmenter"):
            heats = (
                self.finder.heats([it.pixels for it in scenes])
                if REPAIR in checks
                else [torch.zeros(1, 1)] * len(scenes)
            )
        with self.stopwatch.stage("suspects"):
            found = [self._jobs(*each) for each in zip(scenes, heats, glanced, given, rngs, strict=True)]
        first, further = first_steps(checks), further_steps(checks)
        if self.detector.fixed_shape:
            for jobs, _ in found:
                self._run(self._one_sheet(jobs, first, further, self.detector.fixed_shape))
        else:
            jobs = [job for of_scene, _ in found for job in of_scene]
            self._run([(job, step) for job in jobs for step in first])
            jobs = jobs if thorough else [job for of_scene, _ in found for job in _worth_more(of_scene, checks)]
            self._run([(job, step) for job in jobs for step in further])
        tried = [[job.inquiry for job in jobs if job.inquiry.evidence] for jobs, _ in found]
        return [
            Examination(scene, it, count - len(it)) for scene, it, (_, count) in zip(scenes, tried, found, strict=True)
        ]

    def masks(self, scene: Scene, heat: Tensor | None = None) -> list[Suspect]:
        regions = find_regions(self.finder.heat(scene.pixels) if heat is None else heat, scene.shape)
        return [
            Suspect.wearing(region, confidence, scene.shape)
            for region, confidence in regions
            if confidence > _FAINTEST_MASK and geometry.sizes(region.box).min() >= _MIN_MASK_SIDE
        ]

    def _glanced(self, scenes: Sequence[Scene], rngs: Sequence[Generator]) -> list[list[Suspect]]:
        # With a fixed input it would cost a whole pass on every frame.
        if self.glance is None or self.detector.fixed_shape:
            return [[] for _ in scenes]
        windows = [self.glance.window(scene.shape, rng) for scene, rng in zip(scenes, rngs, strict=True)]
        answers = self.detector.on_windows(
            [it.cut(scene.pixels).flip(2) for it, scene in zip(windows, scenes, strict=True)]
        )
        return [self.glance.suspects(*each, self.protected) for each in zip(scenes, windows, answers, strict=True)]

    def _jobs(
        self, scene: Scene, heat: Tensor, glanced: list[Suspect], given: Tensor, rng: Generator
    ) -> tuple[list[_Job], int]:
        """The suspects that are drawn, and how many there were. Each source has its own limit: none gates another."""
        # A stream each, so that a source draws the same whichever others there are.
        mask_rng, box_rng = rng.spawn(2)
        seen, lab = scene.detections.only(self.protected).boxes, Checks(self.detector, self.protected, scene)
        cells = heat.shape[0] / scene.shape[0]

        def inquiry(suspect: Suspect) -> Inquiry:
            core = suspect.patch.grown(0.8)
            inside = heat.numpy()[core.with_box(core.box * cells).mask((heat.shape[0], heat.shape[1]))]
            covered = max(geometry.ioa(suspect.patch.box[None], seen)[0].tolist(), default=0.0)
            return Inquiry(suspect, float(inside.mean()) if inside.size else 0.0, 1 - covered)

        masks = self.masks(scene, heat)
        # A faint mask on an object that is detected hides nothing. A sure one may be on someone in front of it.
        masks = [
            it
            for it in masks
            if it.weight > _SURE_MASK or not geometry.ioa(it.patch.box[None], seen).gt(_ON_A_DETECTION).any()
        ]
        boxes, count = list[Suspect](), len(masks)
        for source, limit in (
            (self.candidates.find(scene, self.protected), self.candidates.limit),
            ([Suspect.at(box, 1) for box in given[~explained(given, seen)]], _MAX_GIVEN),
            (glanced, _MAX_GLANCED),
        ):
            taken = geometry.stack(it.box for it in boxes)
            new = [it for it in source if not geometry.iou(it.box[None], taken).ge(0.5).any()]
            boxes, count = boxes + draw(new, limit, box_rng), count + len(new)
        seeds = [(suspect, int(box_rng.integers(2**63))) for suspect in boxes]
        seeds[:0] = [(suspect, int(mask_rng.integers(2**63))) for suspect in draw(masks, _MAX_MASKS, mask_rng)]
        sure = [it for it in masks if it.weight > _SURE_MASK][: 2 * _MAX_MASKS]
        return [
            _Job(inquiry(it), lab, seed, [other.patch for other in sure if other is not it]) for it, seed in seeds
        ], count

    def _one_sheet(
        self, jobs: Sequence[_Job], first: list[Step], further: list[Step], canvas: tuple[int, int]
    ) -> list[tuple[_Job, Step]]:
        """As much as fits one fixed input. There is no second round, so the first suspect is examined in full."""
        # At random, though mostly by heat, so that decoys cannot always take the room.
        ranked = sorted(
            jobs, key=lambda it: np.random.default_rng(it.seed).exponential() / (it.inquiry.heat + 0.15) ** 3
        )
        wishes = [(ranked[0], first + further)] if ranked else []
        wishes += [(job, steps) for steps in (first, further) for job in ranked[1:]]
        chosen: list[tuple[_Job, Step]] = []
        for job, steps in wishes:
            wanted = chosen + [(job, step) for step in steps]
            started = steps is not further or any(other is job for other, _ in chosen)
            if not chosen or (started and fits_one([(self._side(check),) * 2 for _, (check, _) in wanted], canvas)):
                chosen = wanted
        return chosen

    def _side(self, check: str) -> int:
        framing = self.bank and (self.bank.canary_framing if check == CANARY else self.bank.woodpecker_framing)
        return (framing and framing.window) or REPAIR_WINDOW

    def _run(self, steps: Sequence[tuple[_Job, Step]]) -> None:
        with self.stopwatch.stage("windows"):
            experiments = [self._experiment(job, *step) for job, step in steps]
        with self.stopwatch.stage("experiments"):
            answers = self.detector.on_windows([experiment.image for experiment in experiments])
        with self.stopwatch.stage("windows"):
            for (job, step), experiment, answer in zip(steps, experiments, answers, strict=True):
                job.inquiry.evidence[step] = experiment.read(answer)

    def _experiment(self, job: _Job, check: str, turn: int) -> Experiment:
        suspect, lab, bank = job.inquiry.suspect, job.checks, self.bank
        if check == REPAIR:
            # A guessed patch is not worth a slow filler.
            filler = self.filler if suspect.from_mask else Inpainting()
            return lab.repair(suspect, job.others, filler, self._side(REPAIR), again=turn > 0)
        assert bank is not None
        rng = np.random.default_rng([job.seed, CHECKS.index(check), turn])
        if check == WOODPECKER:
            return lab.woodpecker(bank.draw_woodpecker(rng), bank.woodpecker_framing, suspect, rng)
        canaries = bank.draw_canaries(np.random.default_rng(job.seed), lab.labels)
        return lab.canary(canaries[turn], bank.canary_framing, suspect, rng)


def _worth_more(jobs: Sequence[_Job], checks: Collection[str]) -> list[_Job]:
    """The promising suspects, less those at the patch of a stronger one whose object has come back."""
    chosen, scale = list[_Job](), scale_for(checks)
    for job in sorted((it for it in jobs if it.inquiry.is_promising(checks)), key=lambda it: -scale(it.inquiry.cues)):
        solved = (it.inquiry for it in chosen if any(len(each.appeared) for each in it.inquiry.evidence.values()))
        places = geometry.stack(it.suspect.patch.box for it in solved)
        if not geometry.iou(job.inquiry.suspect.patch.box[None], places).ge(0.4).any():
            chosen.append(job)
    return chosen
