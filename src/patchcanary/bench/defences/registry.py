"""The defences in a benchmark, by name: NAME[@RATE][;KEY=VALUE]..."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
from torch import Tensor

from patchcanary.attacks.adaptive.losses import parse_parts
from patchcanary.baselines.detectorguard import DetectorGuard
from patchcanary.baselines.filters import Jpeg, Lgs, Sac, TrueMask
from patchcanary.baselines.nutnet import NutNet
from patchcanary.baselines.objectseeker import ObjectSeeker
from patchcanary.baselines.paper import DEPLOYMENTS, PaperRule, outside_bank
from patchcanary.baselines.redetection import NoDefence
from patchcanary.baselines.trainable import Trainable
from patchcanary.baselines.udf import Udf, grey_frame
from patchcanary.bench.defences.factories import Factory, build, failures_located, import_factory, settings_for
from patchcanary.bench.defences.frame_training import TrainableUdf
from patchcanary.bench.defences.variants import GREY_SQUARE, GUARD, RULES, Options, variant
from patchcanary.bench.plan import BenchPlan
from patchcanary.bench.preparing import Preparation
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.verdict import Defence
from patchcanary.gradients.workspace import digest
from patchcanary.guard.checks import CANARY, CHECKS, WOODPECKER
from patchcanary.guard.guard import Guard
from patchcanary.media.images import read_picture
from patchcanary.probes import Canary
from patchcanary.protocol.victims import Victim
from patchcanary.repair.regions import Mask

OUTSIDE = "outside"
RIVALS: dict[str, Factory] = {
    "none": lambda detector, protected: NoDefence(),
    "lgs": Lgs,
    "nutnet": NutNet,
    "jpeg": Jpeg,
    "udf": TrainableUdf,
    "grey-frame": lambda detector, protected: Udf(detector, protected, grey_frame(detector)),
    "detectorguard": DetectorGuard.untrained,
}
"""The rivals that are made, set and trained just as a user's own defence is."""
_SPECIAL_RIVALS = ("objectseeker", "sac", "true-mask", OUTSIDE)
"""The rivals that borrow from the guard or the plan, or give a certificate."""
_QUICK_OBJECTSEEKER = {"every": "4", "lines": "5"}


@dataclass(frozen=True)
class NamedDefence:
    """A defence, with how the benchmark runs it."""

    name: str
    defence: Defence
    key: str | None
    """A hash of all that its verdicts depend on but the code. None if that cannot be known: it is then never cached."""
    label: str = ""
    """What the results call it: the setting `as`, or else its name."""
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
    name: str,
    guard: Guard,
    *,
    train: Sequence[str] = (),
    minutes: float = 10,
    out: Path = Path(),
    seed: int = 0,
    progress: Progress = no_progress,
) -> NamedDefence:
    """The defence that `bench --defence` knows by this name, on the guard's detector and classes.

    A defence that has to be trained learns from the photos in `train`, and its weights are written into `out`.
    """
    check_name(name)
    plan = BenchPlan(train=[*map(str, train)], minutes=minutes, seed=seed)
    return named_defence(name, guard, Preparation.of(plan, guard.detector, None, out, progress))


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
        make = _from_factory if ":" in head or head in RIVALS else _special if head in _SPECIAL_RIVALS else _ours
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


def _ours(head: str, options: Options, guard: Guard, prepare: Preparation) -> NamedDefence:
    defence, altered = variant(head, options, guard, prepare)
    if is_guard := isinstance(defence, Guard):
        defence.seed = prepare.plan.seed
    return NamedDefence(
        head, defence, guard_key(altered), draws=prepare.plan.draws, is_guard=is_guard, gives_masks=is_guard
    )


def _from_factory(name: str, options: Options, guard: Guard, prepare: Preparation) -> NamedDefence:
    """A user's own defence gets no key, since it may load any module or file."""
    factory = RIVALS.get(name) or import_factory(name)
    settings, weights = settings_for(factory, options), {}
    defence = build(factory, guard.detector, guard.protected, settings)
    # What is left but `weights` is a mistake, which is told before any time goes into training.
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
    rule = _outside_probes(prepare.plan.canaries, prepare.plan.woodpeckers, guard)
    return NamedDefence(name, rule, digest(rule.bank))


def _outside_probes(canaries: Sequence[str], woodpeckers: Sequence[str], guard: Guard) -> PaperRule:
    if not canaries and not woodpeckers:
        raise ValueError("give the probes with --canary and --woodpecker")
    labelled = [
        Canary(label, read_picture(Path(path))) for label, _, path in (text.partition("=") for text in canaries)
    ]
    guard.detector.class_ids(canary.label for canary in labelled)  # Raises on a class that it does not have.
    bank = outside_bank(labelled, [read_picture(Path(path)) for path in woodpeckers])
    return PaperRule(guard.detector, guard.protected, bank)
