"""The defences in a benchmark, by name: NAME[@RATE][;KEY=VALUE]..."""

import copy
import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.adversary.evasion import deploy, parse_parts
from patchcanary.baselines.detectorguard import DetectorGuard
from patchcanary.baselines.filters import Jpeg, Lgs, Sac, TrueMask
from patchcanary.baselines.objectseeker import ObjectSeeker
from patchcanary.baselines.paper import DEPLOYMENTS, PaperRule, outside_bank
from patchcanary.baselines.udf import Udf, grey_frame
from patchcanary.bench.preparing import Preparation
from patchcanary.core.defence import Defence
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.scene import Scene
from patchcanary.core.verdict import Verdict
from patchcanary.guard.evidence import CANARY, CHECKS, REPAIR, WOODPECKER
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.guard import Guard
from patchcanary.guard.suspects import CandidateRule
from patchcanary.media.images import read_picture
from patchcanary.probes.bank import Canary
from patchcanary.probes.framing import Framing
from patchcanary.repair.finder import PatchFinder
from patchcanary.training.workspace import digest

GUARD, GREY_SQUARE, OUTSIDE = "guard", "grey-square", "outside"
_BLOCKS: dict[str, Callable[[Tensor], Tensor]] = {
    "grey": lambda like: torch.full_like(like, 0.5),
    "black": torch.zeros_like,
    "white": torch.ones_like,
    "noise": lambda like: torch.rand(like.shape, generator=torch.Generator().manual_seed(0)),
}
_PAPERS = ("paper", *DEPLOYMENTS)
_RULES = ("fixed", *_PAPERS)
_RIVALS = ("none", "lgs", "udf", "grey-frame", "detectorguard", "objectseeker", "sac", "jpeg", "true-mask", OUTSIDE)


@dataclass(frozen=True)
class Contender:
    name: str
    defence: Defence
    key: str
    """Changes with anything that would change its verdicts."""
    draws: int
    every: int
    """It is tried on every so many photos."""
    evade: tuple[str, ...]
    """What a defence-aware attack aims at."""


class _Bare(Defence):
    def judge(self, scene: Scene, rng: Generator, suspects: Tensor | None = None) -> Verdict:
        return Verdict("clean", 0.0, detections=scene.in_source(scene.detections))


def default_defences(guard: Guard) -> list[str]:
    return [GUARD, *CHECKS, f"{CANARY},{WOODPECKER}", GREY_SQUARE] if guard.checks == CHECKS else [GUARD]


def check_name(name: str) -> None:
    """Before anything is trained, so that a misspelling costs no time."""
    head = name.partition(";")[0].strip()
    kind, named = head.partition("@")[0], (GUARD, GREY_SQUARE, *_RIVALS, *_RULES)
    if ":" not in head and kind not in named and not {check.strip() for check in kind.split(",")} <= set(CHECKS):
        raise PatchcanaryError(
            f"there is no defence {head!r}: give {', '.join(named)}, "
            "checks such as canary,woodpecker@0.05, or MODULE:FACTORY"
        )


def contender(name: str, guard: Guard, prepare: Preparation) -> Contender:
    head, *settings = (part.strip() for part in name.split(";"))
    options = {key.strip(): value.strip() for key, _, value in (it.partition("=") for it in settings)}
    # Each option is taken out by the code that knows it, so that one left over is a mistake.
    try:
        slow = head == "objectseeker" and prepare.plan.quick
        every, draws = int(options.pop("every", 4 if slow else 1)), options.pop("draws", None)
        evade = parse_parts(options.pop("evade", f"{CANARY},{WOODPECKER}" if head in DEPLOYMENTS else "all"))
        chosen = sorted(options.items())
        if ":" in head:
            defence, state = _users_own(head, guard)
        elif head in _RIVALS:
            defence, state = _rival(head, options, guard, prepare)
        else:
            defence, state = _ours(head, options, guard, prepare)
        count = int(draws or (prepare.plan.draws if isinstance(defence, Guard) or head in _RULES or ":" in head else 1))
        if options or every < 1 or count < 1:
            raise ValueError(f"it has no setting {next(iter(options))!r}" if options else "a count must be 1 or more")
    except (ValueError, KeyError) as error:
        raise PatchcanaryError(f"the defence {name!r} cannot be set up: {first_line(error)}") from error
    return Contender(name, defence, digest((head, chosen, state)), count, every, evade)


def _ours(head: str, options: dict[str, str], guard: Guard, prepare: Preparation) -> tuple[Defence, object]:
    kind, _, rate = head.partition("@")
    if rate and kind in _RULES:
        raise ValueError("it takes no rate")
    if kind == GREY_SQUARE:
        kind, options["block"] = WOODPECKER, "grey"
    examiner, calibration = guard.examiner, guard.calibration
    if "fitted-for" in options or "probe-scale" in options:
        own = "+".join(guard.detector.class_names[class_id] for class_id in guard.protected)
        path = prepare.guard(
            options.pop("fitted-for", own).split("+"), probe_scale=float(options.pop("probe-scale", 1))
        )
        other = Guard.load(guard.detector, path, filler=examiner.filler)
        examiner, calibration = replace(other.examiner, protected=guard.protected), other.calibration
    tau = float(options.pop("tau", 0))
    examiner = _altered(examiner, options)
    checks = options.pop("checks", REPAIR if prepare.plan.salient else None) if kind in (GUARD, *_RULES) else kind
    defence: Guard | PaperRule
    if kind in _PAPERS:
        defence = deploy(Guard(examiner, calibration), kind)
        assert isinstance(defence, PaperRule)
        wanted, bank = Guard(examiner, calibration, checks=checks).checks, defence.bank
        bank = bank if CANARY in wanted else replace(bank, canaries=())
        defence.bank = bank if WOODPECKER in wanted else replace(bank, woodpeckers=())
        defence.candidates = _at(defence.candidates, tau)
    else:
        examiner = replace(examiner, candidates=_at(examiner.candidates, tau))
        defence = Guard(examiner, calibration, checks=checks, false_alarms=float(rate) if rate else None)
        defence = deploy(defence, "fixed") if kind == "fixed" else defence
    parts = (
        examiner.bank,
        examiner.candidates,
        examiner.glance,
        prepare.plan.filler,
        examiner.finder.segmenter.tensors(),
    )
    return defence, (parts, calibration)


def _at(rule: CandidateRule, tau: float) -> CandidateRule:
    return CandidateRule.model_validate(rule.model_dump() | {"threshold": tau or rule.threshold})


def _altered(examiner: Examiner, options: dict[str, str]) -> Examiner:
    """The thresholds stay those of the whole guard, so compare such variants by their ROC."""
    for part in filter(None, options.pop("without", "").split("+")):
        examiner = _without(examiner, part)
    if not options.keys() & {"block", "class", "position"}:
        return examiner
    if (bank := examiner.bank) is None:
        raise ValueError("this guard has no probes")
    if "block" in options:
        block = _BLOCKS[options.pop("block")]
        bank = replace(bank, woodpeckers=[block(picture[:3]) for picture in bank.woodpeckers])
    if label := options.pop("class", None):
        if not (chosen := [canary for canary in bank.canaries if canary.label == label]):
            raise ValueError(f"this guard has no {label} canary")
        bank = replace(bank, canaries=chosen)
    if position := options.pop("position", None):
        near, wide = (
            Framing.model_validate(it.model_dump() | {"positions": [position]})
            for it in (bank.canary_framing, bank.woodpecker_framing)
        )
        bank = replace(bank, canary_framing=near, woodpecker_framing=wide)
    return replace(examiner, bank=bank)


def _without(examiner: Examiner, part: str) -> Examiner:
    match part:
        case "glance":
            return replace(examiner, glance=None)
        case "boxes":
            return replace(examiner, candidates=_at(examiner.candidates, 0.999))
        case "masks":
            blind = copy.deepcopy(examiner.finder.segmenter)
            blind.head.load_state_dict({"weight": 0 * blind.head.weight, "bias": torch.tensor([-20.0])})
            return replace(examiner, finder=PatchFinder(blind, examiner.detector))
    raise ValueError("glance, boxes and masks can be left out so: name the checks to leave one of those out")


def _rival(name: str, options: dict[str, str], guard: Guard, prepare: Preparation) -> tuple[Defence, object]:
    detector, protected, examiner, plan = guard.detector, guard.protected, guard.examiner, prepare.plan
    match name:
        case "lgs":
            return Lgs(detector, protected), None
        case "jpeg":
            return Jpeg(detector, protected, int(options.pop("quality", Jpeg.quality))), None
        case "sac":
            return Sac(detector, protected, examiner.finder), examiner.finder.segmenter.tensors()
        case "true-mask":
            return TrueMask(detector, protected, examiner.filler), prepare.plan.filler
        case "objectseeker":
            lines = int(options.pop("lines", 5 if plan.quick else ObjectSeeker.lines))
            return ObjectSeeker(detector, protected, max(lines, 1)), lines
        case "udf" | "grey-frame":
            frame = prepare.frame(protected) if name == "udf" else grey_frame(detector)
            return Udf(detector, protected, frame), frame
        case "detectorguard":
            predictor = prepare.predictor(protected)
            return DetectorGuard(predictor, protected), predictor.state_dict()
        case "outside":
            named = [text.partition("=") for text in plan.canaries]
            canaries = [Canary(label, read_picture(Path(path))) for label, _, path in named]
            detector.class_ids(canary.label for canary in canaries)
            bank = outside_bank(canaries, [read_picture(Path(path)) for path in plan.woodpeckers])
            if not bank.canaries and not bank.woodpeckers:
                raise ValueError("give the probes with --canary and --woodpecker")
            return PaperRule(detector, protected, bank), bank
    return _Bare(), None


def _users_own(path: str, guard: Guard) -> tuple[Defence, object]:
    module_name, _, name = path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
        factory: Any = getattr(module, name)
    except (ImportError, AttributeError) as error:
        raise ValueError(error) from error
    if not callable(getattr(defence := factory(guard.detector, guard.protected), "judge", None)):
        raise ValueError("what it gives has no judge(scene, rng)")
    return defence, inspect.getsource(module)
