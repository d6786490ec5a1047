"""The guard with parts changed or left out, and its probes by the first paper's rule."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from patchcanary.attacks.adaptive.losses import deploy
from patchcanary.baselines.paper import DEPLOYMENTS, PaperRule, deployed
from patchcanary.bench.preparing import Preparation
from patchcanary.core.verdict import Defence
from patchcanary.guard.checks import CANARY, REPAIR, WOODPECKER
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.guard import Guard
from patchcanary.ops.pixels import Pixels
from patchcanary.probes import Bank, Framing
from patchcanary.protocol.trials import grey_card, noise_card

GUARD, GREY_SQUARE = "guard", "grey-square"
PAPER_RULES = ("paper", *DEPLOYMENTS)
RULES = ("fixed", *PAPER_RULES)

Options = dict[str, str]
"""A defence's settings. A function takes out those that it uses."""

_BLOCKS: dict[str, Callable[[Pixels], Pixels]] = {
    "grey": grey_card,
    "noise": noise_card,
    "black": np.zeros_like,
    "white": lambda like: np.full_like(like, 255),
}
_SUSPECT_SOURCES = {"boxes": "weak_boxes", "masks": "masks"} | dict.fromkeys(
    ("search", "low-resolution", "glance"), "search"
)


def variant(head: str, options: Options, guard: Guard, prepare: Preparation) -> tuple[Defence, Guard]:
    """The defence that `head`, such as `canary@0.05`, names, and the guard that holds its parts.

    Thresholds stay those of the whole guard, so compare such variants by their ROC.
    """
    kind, _, rate = head.partition("@")
    if rate and kind in RULES:
        raise ValueError("it takes no rate")
    if kind == GREY_SQUARE:
        kind, options["block"] = WOODPECKER, "grey"
    if file := options.pop("file", None):
        # The file may prefer another size or confidence, but all defences must meet the same detector.
        detector = guard.detector.with_settings(size=guard.detector.size, confidence=guard.detector.confidence)
        classes = [detector.class_names[class_id] for class_id in guard.protected]
        guard = Guard.load(detector, file, protect=classes, filler=guard.examiner.filler)
    guard = _refitted(guard, options, prepare)
    tau = float(options.pop("tau", 0))
    examiner = _with_probes_changed(_with_suspects_changed(guard.examiner, options, tau), options)
    checks = options.pop("checks", REPAIR if prepare.plan.salient else None) if kind in (GUARD, *RULES) else kind
    guard = Guard(examiner, guard.calibration, checks=checks, false_alarms=float(rate) if rate else None)
    if kind in PAPER_RULES:
        return _paper_rule(guard, kind, tau or PaperRule.threshold), guard
    return deploy(guard, "fixed" if kind == "fixed" else "random"), guard


def _refitted(guard: Guard, options: Options, prepare: Preparation) -> Guard:
    if not options.keys() & {"fitted-for", "probe-scale"}:
        return guard
    own = "+".join(guard.detector.class_names[class_id] for class_id in guard.protected)
    classes, scale = options.pop("fitted-for", own).split("+"), float(options.pop("probe-scale", 1))
    other = Guard.load(guard.detector, prepare.fitted_guard(classes, probe_scale=scale), filler=guard.examiner.filler)
    return Guard(replace(other.examiner, protected=guard.protected), other.calibration)


def _with_suspects_changed(examiner: Examiner, options: Options, tau: float) -> Examiner:
    changes: dict[str, object] = {"weak_score": tau} if tau else {}
    for part in filter(None, options.pop("without", "").split("+")):
        if part not in _SUSPECT_SOURCES:
            raise ValueError("boxes, masks and search can be left out: name the checks to leave one of those out")
        changes[_SUSPECT_SOURCES[part]] = False
    return replace(examiner, settings=examiner.settings.changed(suspects=changes))


def _with_probes_changed(examiner: Examiner, options: Options) -> Examiner:
    if not options.keys() & {"block", "class", "position"}:
        return examiner
    bank = _bank_of(examiner)
    if "block" in options:
        block = _BLOCKS[options.pop("block")]
        bank = replace(bank, woodpeckers=[block(picture[..., :3]) for picture in bank.woodpeckers])
    if label := options.pop("class", None):
        if not (chosen := [canary for canary in bank.canaries if canary.label == label]):
            raise ValueError(f"this guard has no {label} canary")
        bank = replace(bank, canaries=chosen)
    if position := options.pop("position", None):
        framings = bank.canary_framing, bank.woodpecker_framing
        near, wide = (Framing.model_validate(framing.model_dump() | {"positions": [position]}) for framing in framings)
        bank = replace(bank, canary_framing=near, woodpecker_framing=wide)
    return replace(examiner, bank=bank)


def _paper_rule(guard: Guard, name: str, tau: float) -> PaperRule:
    bank = _bank_of(guard.examiner)
    canaries = bank.canaries if CANARY in guard.checks else ()
    bank = replace(bank, canaries=canaries, woodpeckers=bank.woodpeckers if WOODPECKER in guard.checks else ())
    return PaperRule(guard.detector, guard.protected, deployed(bank, name) if name in DEPLOYMENTS else bank, tau)


def _bank_of(examiner: Examiner) -> Bank:
    if examiner.bank is None:
        raise ValueError("this guard has no probes: make one with `patchcanary fit`, or give --train")
    return examiner.bank
