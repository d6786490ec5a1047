"""Running the checks on each frame's suspects, round by round, in shared batches."""

from collections.abc import Collection, Iterator, Sequence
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
from patchcanary.guard.checks import REPAIR_WINDOW, Checks, Experiment
from patchcanary.guard.evidence import (
    CANARY,
    CHECKS,
    REPAIR,
    WOODPECKER,
    Examination,
    Step,
    first_steps,
    further_steps,
)
from patchcanary.guard.lineup import Entry, Lineup, is_at, line_up, seen_closer
from patchcanary.guard.rule import Rule
from patchcanary.guard.suspects import CandidateRule, Glance, Suspect
from patchcanary.probes.bank import Bank
from patchcanary.repair.fillers import Filler, Inpainting
from patchcanary.repair.finder import PatchFinder

_Task = tuple[Entry, Step]
_CLOSER = 96
"""More pixels for the second repair of a mask: someone who is barely detected needs them."""
_ROUNDS = 2
"""Of one suspect. Those that wait have theirs afterwards."""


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

    @torch.no_grad()
    def examine_all(
        self, scenes: Sequence[Scene], rngs: Sequence[Generator], given: Sequence[Tensor], rule: Rule | None = None
    ) -> list[Examination]:
        """Without a `rule`, every experiment runs, from which the result of any rule follows."""
        checks = rule.checks if rule else self.available
        with self.stopwatch.stage("glance"):
            glanced = self._glanced(scenes, rngs)
        with self.stopwatch.stage("segmenter"):
            frames = [it.pixels for it in scenes]
            heats = self.finder.heats(frames) if REPAIR in checks else [torch.zeros(1, 1)] * len(scenes)
        with self.stopwatch.stage("suspects"):
            lineups = [
                line_up(scene, self.protected, self.candidates, heat, seen, boxes, rng)
                for scene, heat, seen, boxes, rng in zip(scenes, heats, glanced, given, rngs, strict=True)
            ]
        if REPAIR in checks:
            with self.stopwatch.stage("segmenter"):
                lineups = [seen_closer(*each, self.finder) for each in zip(lineups, scenes, strict=True)]
        labs = [Checks(self.detector, self.protected, scene) for scene in scenes]
        if canvas := self.detector.fixed_shape:
            for lab, lineup in zip(labs, lineups, strict=True):
                self._run([(lab, *task) for task in self._one_sheet(lineup.entries, checks, canvas)])
        for turn in range(0 if canvas else 2 * _ROUNDS):
            tasks = (_due(lineup.entries, checks, rule, turn) for lineup in lineups)
            self._run([(lab, *task) for lab, due in zip(labs, tasks, strict=True) for task in due])
        return [_examination(*each, rule) for each in zip(scenes, lineups, strict=True)]

    def _glanced(self, scenes: Sequence[Scene], rngs: Sequence[Generator]) -> list[list[Suspect]]:
        # With a fixed input it would cost a whole pass on every frame.
        if self.glance is None or self.detector.fixed_shape:
            return [[] for _ in scenes]
        windows = [self.glance.window(scene.shape, rng) for scene, rng in zip(scenes, rngs, strict=True)]
        answers = self.detector.on_windows(
            [it.cut(scene.pixels).flip(2) for it, scene in zip(windows, scenes, strict=True)]
        )
        return [self.glance.suspects(*each, self.protected) for each in zip(scenes, windows, answers, strict=True)]

    def _one_sheet(self, entries: Sequence[Entry], checks: Collection[str], canvas: tuple[int, int]) -> list[_Task]:
        """As much as fits one fixed input. There is no second round, so the first suspect is examined in full."""
        ranked = sorted(entries, key=_turn_of)
        first, further = first_steps(checks), further_steps(checks)
        wishes = [(ranked[0], first + further)] if ranked else []
        wishes += [(entry, steps) for steps in (first, further) for entry in ranked[1:]]
        chosen: list[_Task] = []
        for entry, steps in wishes:
            wanted = chosen + [(entry, step) for step in steps]
            started = steps is not further or any(other is entry for other, _ in chosen)
            if not chosen or (started and fits_one([(self._side(check),) * 2 for _, (check, _) in wanted], canvas)):
                chosen = wanted
        return chosen

    def _side(self, check: str) -> int:
        framing = self.bank and (self.bank.canary_framing if check == CANARY else self.bank.woodpecker_framing)
        return (framing and framing.window) or REPAIR_WINDOW

    def _run(self, tasks: Sequence[tuple[Checks, Entry, Step]]) -> None:
        with self.stopwatch.stage("windows"):
            experiments = [self._experiment(lab, entry, *step) for lab, entry, step in tasks]
        with self.stopwatch.stage("experiments"):
            answers = self.detector.on_windows([experiment.image for experiment in experiments])
        with self.stopwatch.stage("windows"):
            for (_, entry, step), experiment, answer in zip(tasks, experiments, answers, strict=True):
                entry.inquiry.evidence[step] = experiment.read(answer)

    def _experiment(self, lab: Checks, entry: Entry, check: str, turn: int) -> Experiment:
        suspect, bank = entry.inquiry.suspect, self.bank
        if check == REPAIR:
            # A guessed patch is not worth a slow filler.
            filler = self.filler if suspect.from_mask else Inpainting()
            closer = turn > 0 and suspect.from_mask and not self.detector.fixed_shape
            return lab.repair(suspect, entry.others, filler, self._side(REPAIR) + _CLOSER * closer, again=turn > 0)
        assert bank is not None
        rng = np.random.default_rng([entry.seed, CHECKS.index(check), turn])
        if check == WOODPECKER:
            return lab.woodpecker(bank.draw_woodpecker(rng), bank.woodpecker_framing, suspect, rng)
        canaries = bank.draw_canaries(np.random.default_rng(entry.seed), lab.labels)
        return lab.canary(canaries[turn], bank.canary_framing, suspect, rng)


def _turn_of(entry: Entry) -> tuple[bool, float]:
    """At random, though mostly by heat, so that decoys cannot always take the room."""
    heat = (entry.inquiry.heat + entry.inquiry.close_heat) / 2
    return entry.waits, np.random.default_rng(entry.seed).exponential() / (heat + 0.15) ** 3


def _due(entries: Sequence[Entry], checks: Collection[str], rule: Rule | None, turn: int) -> Iterator[_Task]:
    if rule is None:
        steps = [] if turn else first_steps(checks) + further_steps(checks)
        return ((entry, step) for entry in entries for step in steps)
    started = (it for it in _unsettled(entries, rule) if turn >= _ROUNDS or not it.waits)
    return ((entry, step) for entry in started for step in rule.next_steps(entry.inquiry))


def _unsettled(entries: Sequence[Entry], rule: Rule) -> Sequence[Entry]:
    """A mask is settled only by its own evidence, since it may be a second patch."""
    if not (settled := [it for it in entries if rule.is_settled(it.inquiry)]):
        return entries
    places = geometry.stack(it.inquiry.suspect.patch.box for it in settled)
    others = (it for it in entries if not any(it is each for each in settled))
    return [it for it in others if it.inquiry.suspect.from_mask or not is_at(it.inquiry.suspect, places)]


def _examination(scene: Scene, lineup: Lineup, rule: Rule | None) -> Examination:
    """A suspect whose experiments found no room counts as skipped, even if it had some."""
    unfinished = sum(bool(rule.next_steps(it.inquiry)) for it in _unsettled(lineup.entries, rule)) if rule else 0
    tried = [it.inquiry for it in lineup.entries if it.inquiry.evidence]
    return Examination(scene, tried, lineup.left_out + unfinished)
