"""Options that the attack commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from patchcanary.cli.options import DetectorOptions
from patchcanary.core.errors import PatchcanaryError

if TYPE_CHECKING:
    from patchcanary.detectors.base import Detector
    from patchcanary.guard.guard import Guard

Targets = Annotated[
    list[str] | None, Option("--target", "--protect", metavar="CLASS", help="A class to attack. Default: person.")
]
WrongClass = Annotated[str | None, Option("--as", metavar="CLASS", help="The wrong class to aim for.")]
Size = Annotated[int, Option(help="The patch's side in pixels.")]
DetectorSize = Annotated[
    int | None,
    Option(min=32, metavar="N", help="The longer side of its input. Default: the guard's.", rich_help_panel="Detector"),
]
Shape = Annotated[str, Option(help="square, round, or a picture of the outline.")]
Pieces = Annotated[int, Option(min=1, max=8, help="Split the patch's area into this many patches.")]
Picture = Annotated[Path | None, Option(metavar="FILE", help="What the pixels start from, and UPC stays near.")]
GeneratorPath = Annotated[Path | None, Option("--generator", metavar="FILE", help="For naturalistic.")]
Bound = Annotated[float, Option(help="The limit of each value of that generator's latent.")]
Against = Annotated[str | None, Option(metavar="FILE", help="Also evade this guard file, or `starter`.")]
Evade = Annotated[
    str, Option(metavar="LIST", help="Of that guard: all, or canary,woodpecker,candidates,segmenter,looks.")
]
Clothes = Annotated[
    Path | None,
    Option(metavar="DIR", help="For a garment: masks named as the photos, white on the clothes. Default: a guess."),
]


def load_target(
    model: DetectorOptions, against: str | None, targets: list[str] | None, wrong_class: str | None
) -> "tuple[Detector, Guard | None]":
    """The detector under attack, and the guard if one is named."""
    from patchcanary.guard.guard import Guard

    if against is None:
        return model.load(), None
    if wrong_class:
        raise PatchcanaryError("an attack on a guard only hides: leave out --as or --against")
    guard = Guard.load(model.load(), against, protect=targets)
    return guard.detector, guard
