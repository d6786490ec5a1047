"""Canaries and woodpeckers by the first paper's own rule: any lost canary or any new object is an alarm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from numpy.random import Generator
from scipy.special import expit, logit
from torch import Tensor

from patchcanary.core.defence import Defence
from patchcanary.core.detections import Detections
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.scene import Scene
from patchcanary.core.verdict import Finding, Verdict
from patchcanary.detectors.base import Detector
from patchcanary.guard.checks import Checks
from patchcanary.guard.evidence import CANARY
from patchcanary.guard.suspects import CandidateRule
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import as_box
from patchcanary.probes.bank import Bank, Canary
from patchcanary.probes.framing import Framing

PAPER_CANDIDATES = CandidateRule(threshold=0.05, limit=100, as_in_paper=True)
DEPLOYMENTS = ("dep1", "dep2", "dep3", "dep4")


@dataclass
class PaperRule(Defence):
    detector: Detector
    protected: Sequence[int]
    bank: Bank
    candidates: CandidateRule = PAPER_CANDIDATES

    @torch.no_grad()
    def judge(self, scene: Scene, rng: Generator, suspects: Tensor | None = None) -> Verdict:
        lab, bank, experiments = Checks(self.detector, self.protected, scene), self.bank, []
        for suspect in self.candidates.find(scene, self.protected):
            if bank.canaries:
                canary = bank.draw_canaries(rng, lab.labels)[0]
                experiments.append(lab.canary(canary, bank.canary_framing, suspect, rng))
            if bank.woodpeckers:
                experiments.append(lab.woodpecker(bank.draw_woodpecker(rng), bank.woodpecker_framing, suspect, rng))
        answers = self.detector.on_windows([experiment.image for experiment in experiments])
        results, restored = [], Detections.none(self.detector.class_names)
        for evidence in (experiment.read(answer) for experiment, answer in zip(experiments, answers, strict=True)):
            new = evidence.appeared
            if evidence.check == CANARY:
                score = float(expit((evidence.value + logit(self.detector.confidence)) / 4))
            else:
                score = 0.501 + 0.499 * evidence.value if len(new) else 0.0
            results.append(Finding(evidence.check, score, as_box(scene.to_source(evidence.box))))
            if len(new) and not geometry.explained(new.boxes, restored.boxes):
                restored += replace(new, restored=torch.tensor([True]))
        findings, detections = tuple(it for it in results if it.score > 0.5), scene.detections + restored
        return Verdict(
            "attacked" if findings else "clean",
            max((it.score for it in results), default=0.0),
            tuple(dict.fromkeys(it.check for it in results)),
            scene.in_source(detections),
            findings,
        )


def outside_bank(canaries: Sequence[Canary], woodpeckers: Sequence[Tensor]) -> Bank:
    """Other people's probes as the paper shows them: at their own size, on the whole frame, at a suspect's centre."""
    groups = [canary.picture for canary in canaries], woodpeckers
    return Bank(canaries, woodpeckers, *(Framing(window=None, probe=it[0].shape[1] if it else 80) for it in groups))


def deployed(bank: Bank, name: str) -> Bank:
    """The deployments of Table IX: one canary on the left; any canary on either side; the same for a woodpecker."""
    number = DEPLOYMENTS.index(name)
    where = {"positions": ("left", "right") if number % 2 else ("left",), "jitter": 0}
    chosen = Bank(
        (bank.canaries[:1], bank.canaries, (), ())[number],
        bank.woodpeckers[:1] if number > 1 else (),
        bank.canary_framing.model_copy(update=where),
        bank.woodpecker_framing.model_copy(update=where),
    )
    if not chosen.canaries and not chosen.woodpeckers:
        raise PatchcanaryError(f"this guard has no probe for {name}: fit one that has")
    return chosen
