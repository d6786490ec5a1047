"""Options that the attack commands share."""

import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from patchcanary.cli.options import DetectorOptions
from patchcanary.core.errors import PatchcanaryError

if TYPE_CHECKING:
    from patchcanary.attacks.aware import Target
    from patchcanary.core.progress import Progress
    from patchcanary.detectors.base import Detector

Targets = Annotated[
    list[str] | None, Option("--target", "--protect", metavar="CLASS", help="A class to attack. Default: person.")
]
WrongClass = Annotated[str | None, Option("--as", metavar="CLASS", help="The wrong class to aim for.")]
Size = Annotated[int, Option(help="The patch's side in pixels, 8 to 600.")]
DetectorSize = Annotated[
    int | None,
    Option(min=32, metavar="N", help="The longer side of its input. Default: the guard's.", rich_help_panel="Detector"),
]
Shape = Annotated[str, Option(help="square, round, or a picture of the outline.")]
Pieces = Annotated[int, Option(help="Split the patch's area into this many patches, 1 to 8.")]
Area = Annotated[float, Option(help="The patch's share of its wearer's box, 0.01 to 1.")]
Rotation = Annotated[
    float | None, Option(metavar="DEGREES", help="The largest random turn, 0 to 180. Default: the rendering's.")
]
Perspective = Annotated[
    float | None,
    Option(metavar="SHARE", help="The largest move of a corner, 0 to 0.2 of the side. Default: the rendering's."),
]
Hat = Annotated[bool, Option("--hat", help="A garment has a hat of the same cloth.")]
RenderingName = Literal["sharp", "print-like", "cloth", "dull", "monochrome"]
Method = Literal["advpatch", "tcega", "torus", "naturalistic", "upc", "garment", "camouflage", "decoy"]
PhotoMethod = Literal["advpatch", "naturalistic", "saliency"]
Deployment = Literal["random", "fixed", "paper", "dep1", "dep2", "dep3", "dep4"]
Picture = Annotated[Path | None, Option(metavar="FILE", help="A picture to start from. UPC stays near it.")]
GeneratorPath = Annotated[Path | None, Option("--generator", metavar="FILE", help="Used by --method naturalistic.")]
Bound = Annotated[float, Option(help="The limit of each value of that generator's latent.")]
Against = Annotated[
    str | None,
    Option(
        metavar="DEFENCE",
        help="Also evade this: a guard file, `starter`, or a name of `bench --defence`, such as lgs or MODULE:FACTORY.",
    ),
]
Adaptive = Annotated[
    str | None, Option(metavar="NAME", help="The attack on it: own-loss, bpda or search. Default: the first to apply.")
]
Evade = Annotated[
    str | None,
    Option(metavar="LIST", help="Parts of a guard: all, or canary,woodpecker,candidates,segmenter,looks,copy."),
]
Clothes = Annotated[
    Path | None,
    Option(metavar="DIR", help="For a garment: masks named as the photos, white on the clothes. Default: a guess."),
]


@dataclass(frozen=True)
class TargetOptions:
    """The options that say what is attacked, and how."""

    model: DetectorOptions
    targets: list[str] | None
    wrong_class: str | None
    against: str | None
    adaptive: str | None
    evade: str | None

    def load(
        self, train: Sequence[str], out: Path, seed: int, progress: "Progress"
    ) -> "tuple[Detector, Sequence[int], Target | None]":
        """The detector, the classes and the defence under attack.

        A defence that has to be trained learns from the photos in `train`, and its weights are kept in `out`.
        """
        from patchcanary.attacks.adaptive.losses import parse_parts
        from patchcanary.attacks.aware import Target, check_attacks
        from patchcanary.bench.defences.factories import failures_located
        from patchcanary.bench.defences.registry import check_name, load_defence
        from patchcanary.guard.guard import Guard

        name, parts = self.against, parse_parts(self.evade or "all")
        check_attacks([self.adaptive] if self.adaptive else [])
        if name is None:
            if self.adaptive or self.evade:
                raise PatchcanaryError("--adaptive and --evade are about a defence: name it with --against")
            detector = self.model.load()
            return detector, detector.protected_ids(self.targets or ()), None
        if self.wrong_class:
            raise PatchcanaryError("an attack on a defence only hides: leave out --as or --against")
        is_guard_file = name == "starter" or Path(name.partition(";")[0]).suffix == ".guard" or Path(name).is_file()
        if not is_guard_file:
            check_name(name)
        guard = Guard.load(self.model.load(), name if is_guard_file else None, protect=self.targets)
        target = Target(guard, guard.detector, guard.protected, parts, self.adaptive, guard.calibration)
        if not is_guard_file:
            named = load_defence(name, guard, train=train, out=out, seed=seed, progress=progress)
            if named.told_mask:
                raise PatchcanaryError(f"{named.name} must be told where the patch is: use `bench --attack aware`")
            module, is_users, _ = named.name.partition(";")[0].strip().partition(":")
            # The files that a user's defence loads are unknown, so only a change to its module restarts a killed job.
            target.key = named.name, inspect.getsource(sys.modules[module]) if is_users else named.key
            target.defence, target.evade = named.defence, parts if self.evade else named.evade
            target.around_calls = partial(failures_located, named.name)
        return guard.detector, guard.protected, target
