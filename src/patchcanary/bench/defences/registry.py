"""The defences in a benchmark, by name: NAME[@RATE][;KEY=VALUE]... They are rivals, and variants of the guard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from patchcanary.attacks.aware import parse_parts, predictable
from patchcanary.baselines.consistency import DetectorGuard, Predictor
from patchcanary.baselines.filters import Jpeg, Lgs, ObjectSeeker, Sac, TrueMask, Udf, grey_frame
from patchcanary.baselines.nutnet import NutNet
from patchcanary.baselines.paper import DEPLOYMENTS, PaperRule, deployed, outside_bank, reframed
from patchcanary.baselines.redetection import NoDefence, Trainable
from patchcanary.bench.defences.factories import Factory, build, failures_located, import_factory, settings_for
from patchcanary.bench.defences.frame_training import TrainableUdf
from patchcanary.bench.plan import BenchPlan
from patchcanary.bench.preparing import Preparation
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.verdict import Defence
from patchcanary.gradients.loop import digest
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.guard import Guard
from patchcanary.guard.settings import CANARY, CHECKS, REPAIR, WOODPECKER
from patchcanary.media.images import read_picture
from patchcanary.ops.pixels import Pixels
from patchcanary.probes import POSITIONS, Bank, Canary
from patchcanary.protocol.trials import Victim, grey_card, noise_card
from patchcanary.repair.regions import Mask

OUTSIDE = "outside"
RIVALS: dict[str, Factory] = {
    "none": lambda detector, protected: NoDefence(),
    "lgs": Lgs,
    "nutnet": NutNet,
    "jpeg": Jpeg,
    "udf": TrainableUdf,
    "grey-frame": lambda detector, protected: Udf(detector, protected, grey_frame(detector)),
    "detectorguard": lambda detector, protected: DetectorGuard(Predictor(pretrained=False), protected),
}
"""The rivals that are made, set and trained just as a user's own defence is."""
_SPECIAL_RIVALS = ("objectseeker", "sac", "true-mask", OUTSIDE)
"""The rivals that borrow from the guard or the plan, or give a certificate."""
_QUICK_OBJECTSEEKER = {"every": "4", "lines": "5"}

GUARD, GREY_SQUARE = "guard", "grey-square"
PAPER_RULES = ("paper", *DEPLOYMENTS)
RULES = ("fixed", *PAPER_RULES)

Options = dict[str, str]
"""A defence's settings as text. Each function removes the ones that it uses, so any that remain are unknown."""

_BLOCKS: dict[str, Callable[[Pixels], Pixels]] = {
    "grey": grey_card,
    "noise": noise_card,
    "black": np.zeros_like,
    "white": lambda like: np.full_like(like, 255),
}
_SUSPECT_SOURCES = {"boxes": "weak_boxes", "masks": "masks", "search": "search", "glance": "search"}


@dataclass(frozen=True)
class NamedDefence:
    """A defence, with how the benchmark runs it."""

    name: str
    defence: Defence
    key: str | None
    """A hash of all that its verdicts depend on but the code. None if that cannot be known: it is then never cached."""
    label: str = ""
    """The defence's name in the results: the setting `as`, or else `name`."""
    draws: int = 1
    every: int = 1
    """The defence is tried on one photo in this many."""
    evade: tuple[str, ...] = ()
    """What a defence-aware attack aims at."""
    is_guard: bool = False
    gives_masks: bool = False
    certify: Callable[[Victim], dict[str, bool]] | None = None
    told_mask: Callable[[Mask | None], Defence] | None = None
    """Makes the defence for one image, if it is the control that is told where the patch is."""

    def for_mask(self, mask: Mask | None) -> Defence:
        """The defence for an image whose patch has this mask."""
        return self.told_mask(mask) if self.told_mask else self.defence


def check_name(name: str) -> None:
    """Raise on an unknown defence. Call it before anything is trained, so that a misspelling costs no time."""
    head = name.partition(";")[0].strip()
    kind, known = head.partition("@")[0], (GUARD, GREY_SQUARE, *RIVALS, *_SPECIAL_RIVALS, *RULES)
    if ":" not in head and kind not in known and not {check.strip() for check in kind.split(",")} <= set(CHECKS):
        raise PatchcanaryError(
            f"there is no defence {head!r}: give {', '.join(known)}, "
            "checks such as canary,woodpecker@0.05, or MODULE:FACTORY"
        )


def load_defence(
    name: str, guard: Guard, out: Path = Path(), progress: Progress = no_progress, **plan: Any
) -> NamedDefence:
    """The defence of this name, outside a benchmark. If it needs training, `plan` says how and `out` keeps it."""
    check_name(name)
    return named_defence(name, guard, Preparation.of(BenchPlan(**plan), guard.detector, None, out, progress))


def named_defences(names: Sequence[str], guard: Guard, prepare: Preparation) -> list[NamedDefence]:
    """The defences of these names, each once, on the guard's detector and classes."""
    defences = [named_defence(name, guard, prepare) for name in dict.fromkeys(names)]
    if len({named.label for named in defences}) < len(defences):
        raise PatchcanaryError("two defences have the same label: give each its own after ;as=")
    return defences


def named_defence(name: str, guard: Guard, prepare: Preparation) -> NamedDefence:
    """The defence of this name, on the guard's detector and classes."""
    head, *settings = (part.strip() for part in name.split(";"))
    options = dict(_QUICK_OBJECTSEEKER) if head == "objectseeker" and prepare.plan.quick else {}
    options |= {key.strip(): value.strip() for key, _, value in (setting.partition("=") for setting in settings)}
    # Each option is taken out by the code that knows it, so that one left over is a mistake.
    try:
        label, every, draws = options.pop("as", ""), int(options.pop("every", 1)), options.pop("draws", None)
        evade = parse_parts(options.pop("evade", f"{CANARY},{WOODPECKER}" if head in DEPLOYMENTS else "all"))
        asked = head, sorted(options.items())
        make = _from_factory if ":" in head or head in RIVALS else _special if head in _SPECIAL_RIVALS else _variant
        with failures_located(name):
            made = make(head, options, guard, prepare)
        count = made.draws if draws is None else int(draws)
        if options:
            raise ValueError(f"it has no setting {next(iter(options))!r}")
        if min(every, count) < 1:
            raise ValueError("a count must be 1 or more")
    except (ValueError, KeyError) as error:
        raise PatchcanaryError(f"the defence {name!r} cannot be set up: {first_line(error)}") from error
    key = None if made.key is None else digest((asked, [*guard.protected], made.key))
    return replace(made, name=name, label=label or name, key=key, draws=count, every=every, evade=evade)


def guard_key(guard: Guard) -> str | None:
    """A hash of all that a guard's verdicts depend on, or None if its filler loads weights from elsewhere."""
    examiner = guard.examiner
    trained = examiner.bank, examiner.segmenter.weights, examiner.copy and examiner.copy.hardening
    settings = [*examiner.protected], examiner.settings, examiner.filler.name, guard.rule, guard.calibration.fitted
    return digest((trained, settings)) if examiner.filler.name in ("inpaint", "blank") else None


def _from_factory(name: str, options: Options, guard: Guard, prepare: Preparation) -> NamedDefence:
    """Make and train a rival or a user's defence. A user's gets no cache key, since it may load any file."""
    factory = RIVALS.get(name) or import_factory(name)
    settings, weights = settings_for(factory, options), {}
    defence = build(factory, guard.detector, guard.protected, settings)
    # Any option other than `weights` is unknown. Training is then skipped, so that the error comes at once.
    if isinstance(defence, Trainable) and options.keys() <= {"weights"}:
        file = options.pop("weights", None) or prepare.weights(defence, name, settings, guard.protected)
        weights = _load_weights(defence, Path(file))
    if name in RIVALS:
        return NamedDefence(name, defence, digest(weights))
    return NamedDefence(name, defence, None, draws=prepare.plan.draws)


def _load_weights(defence: Trainable, path: Path) -> dict[str, Tensor]:
    """Give the defence the file's weights, and return them."""
    try:
        weights = dict(sorted(safetensors.torch.load_file(path).items()))
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is not a safetensors file: {first_line(error)}") from error
    try:
        defence.load_weights(weights)
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold this defence's weights: {first_line(error)}") from error
    return weights


def _special(name: str, options: Options, guard: Guard, prepare: Preparation) -> NamedDefence:
    detector, protected, examiner = guard.detector, guard.protected, guard.examiner
    match name:
        case "sac":
            sac = Sac(detector, protected, examiner.segmenter)
            return NamedDefence(name, sac, digest(examiner.segmenter.weights), gives_masks=True)
        case "true-mask":
            blind = TrueMask(detector, protected, examiner.filler)
            return NamedDefence(name, blind, guard_key(guard), told_mask=lambda mask: replace(blind, mask=mask))
        case "objectseeker":
            seeker = ObjectSeeker(detector, protected, max(int(options.pop("lines", ObjectSeeker.lines)), 1))
            return NamedDefence(name, seeker, key="", certify=seeker.certify)
    if not prepare.plan.canaries and not prepare.plan.woodpeckers:
        raise ValueError("give the probes with --canary and --woodpecker")
    given = (text.partition("=") for text in prepare.plan.canaries)
    canaries = [Canary(label, read_picture(Path(path))) for label, _, path in given]
    detector.class_ids(canary.label for canary in canaries)  # Raises on a class that it does not have.
    bank = outside_bank(canaries, [read_picture(Path(path)) for path in prepare.plan.woodpeckers])
    return NamedDefence(name, PaperRule(detector, protected, bank), digest(bank))


def _variant(head: str, options: Options, guard: Guard, prepare: Preparation) -> NamedDefence:
    """The guard with parts changed or left out, such as `canary@0.05`, or its probes by the first paper's rule.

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
        bank = _bank_of(examiner)
        canaries = bank.canaries if CANARY in guard.checks else ()
        bank = replace(bank, canaries=canaries, woodpeckers=bank.woodpeckers if WOODPECKER in guard.checks else ())
        bank = deployed(bank, kind) if kind in DEPLOYMENTS else bank
        rule = PaperRule(guard.detector, guard.protected, bank, tau or PaperRule.threshold)
        return NamedDefence(head, rule, guard_key(guard), draws=prepare.plan.draws)
    defence = predictable(guard) if kind == "fixed" else guard
    defence.seed = prepare.plan.seed
    return NamedDefence(head, defence, guard_key(guard), draws=prepare.plan.draws, is_guard=True, gives_masks=True)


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
    for key, choices in (("block", _BLOCKS), ("position", POSITIONS)):
        if key in options and options[key] not in choices:
            raise ValueError(f"{key} must be one of {', '.join(choices)}, not {options[key]!r}")
    bank = _bank_of(examiner)
    if "block" in options:
        block = _BLOCKS[options.pop("block")]
        bank = replace(bank, woodpeckers=[block(picture[..., :3]) for picture in bank.woodpeckers])
    if label := options.pop("class", None):
        if not (chosen := [canary for canary in bank.canaries if canary.label == label]):
            raise ValueError(f"this guard has no {label} canary")
        bank = replace(bank, canaries=chosen)
    if position := options.pop("position", None):
        bank = reframed(bank, positions=[position])
    return replace(examiner, bank=bank)


def _bank_of(examiner: Examiner) -> Bank:
    if examiner.bank is None:
        raise ValueError("this guard has no probes: make one with `patchcanary fit`, or give --train")
    return examiner.bank
