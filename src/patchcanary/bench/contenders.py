"""The defences in a benchmark."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.scenes import Scene
from patchcanary.core.verdict import Verdict
from patchcanary.guard.calibration import DEFAULT_SCALES, Calibration, Scale
from patchcanary.guard.evidence import CANARY, CHECKS, WOODPECKER, Evidence
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.guard import Guard
from patchcanary.guard.suspects import CandidateRule
from patchcanary.probes.bank import Bank, Canary
from patchcanary.probes.framing import Framing

GUARD, GREY_SQUARE, OUTSIDE = "guard", "grey-square", "outside"


@dataclass(frozen=True)
class Family:
    """Guards that differ only in their checks and thresholds, so that one examination serves them all."""

    examiner: Examiner
    guards: dict[str, Guard]
    is_comparison: bool = False
    is_random: bool = True

    def judge(self, scene: Scene, seed: Sequence[int]) -> Iterator[tuple[str, Verdict, list[Evidence]]]:
        checks = {check for guard in self.guards.values() for check in guard.checks}
        examination = self.examiner.examine(scene, checks, np.random.default_rng(seed))
        for name, guard in self.guards.items():
            yield name, guard.decide(examination), [it for it in examination.evidence if it.counts_for(guard.checks)]


def default_defences(guard: Guard) -> list[str]:
    if guard.checks != CHECKS:
        return [GUARD]
    return [GUARD, *CHECKS, f"{CANARY},{WOODPECKER}", GREY_SQUARE]


def own_families(guard: Guard, names: Sequence[str]) -> list[Family]:
    """A name is `guard`, a list of checks or `grey-square`. `@RATE` after the first two sets the false-alarm rate."""
    variants = {name: _variant(guard, name) for name in names if name != GREY_SQUARE}
    families = [Family(guard.examiner, variants)] if variants else []
    if GREY_SQUARE in names:
        bank = guard.examiner.bank
        if bank is None or not bank.woodpeckers:
            raise PatchcanaryError(f"{GREY_SQUARE} stands in for a woodpecker, and this guard has none: leave it out")
        grey = replace(bank, woodpeckers=[torch.full_like(picture[:3], 0.5) for picture in bank.woodpeckers])
        examiner = replace(guard.examiner, bank=grey)
        families.append(
            Family(examiner, {GREY_SQUARE: Guard(examiner, guard.calibration, checks=WOODPECKER)}, is_comparison=True)
        )
    return families


def outside_family(guard: Guard, canaries: Sequence[tuple[str, Tensor]], woodpeckers: Sequence[Tensor]) -> Family:
    """Other people's probes, used as the paper does: at their own size, on the whole frame, at a candidate's centre."""
    detector = guard.detector
    detector.class_ids(label for label, _ in canaries)

    def framing(pictures: Sequence[Tensor]) -> Framing:
        return Framing(window=None, probe=pictures[0].shape[1] if pictures else 80)

    pictures = [picture for _, picture in canaries]
    bank = Bank([Canary(*canary) for canary in canaries], woodpeckers, framing(pictures), framing(woodpeckers), 1)
    examiner = replace(guard.examiner, bank=bank, candidates=CandidateRule(threshold=0.05, limit=100, as_in_paper=True))
    # The paper's rule: alarm when the canary falls under the detector's threshold, or any new object appears.
    lost = Scale(weights=(1.0,), bias=float(torch.tensor(detector.confidence).logit()))
    scales = DEFAULT_SCALES | {CANARY: lost, WOODPECKER: Scale(weights=(1.0,), bias=1.0)}
    checks = [check for check in examiner.available if check in (CANARY, WOODPECKER)]
    outsider = Guard(examiner, Calibration(scales=scales, pairing=False), checks=checks)
    return Family(examiner, {OUTSIDE: outsider}, is_comparison=True, is_random=max(len(canaries), len(woodpeckers)) > 1)


def _variant(guard: Guard, name: str) -> Guard:
    checks, _, rate = name.partition("@")
    try:
        false_alarms = float(rate) if rate else None
        if checks != GUARD and not {check.strip() for check in checks.split(",")} <= set(CHECKS):
            raise ValueError(name)
    except ValueError:
        raise PatchcanaryError(
            f"there is no defence {name!r}: give {GUARD}, {GREY_SQUARE}, or checks such as canary,woodpecker@0.05"
        ) from None
    return Guard(
        guard.examiner, guard.calibration, checks=None if checks == GUARD else checks, false_alarms=false_alarms
    )
