"""`patchcanary attack`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from patchcanary.cli.options import DEFAULT_DETECTOR, AsJson, Data, DetectorName, Device, Minutes, Seed, Sources
from patchcanary.cli.terminal import printable, share, show_progress, tell
from patchcanary.core.errors import PatchcanaryError

if TYPE_CHECKING:
    from patchcanary.redteam.apply import Applied
    from patchcanary.redteam.tally import Tally

app = Typer(no_args_is_help=True, help="Test your own detector with adversarial patches.")

Targets = Annotated[
    list[str] | None, Option("--target", "--protect", metavar="CLASS", help="A class to attack. Default: person.")
]
WrongClass = Annotated[str | None, Option("--as", metavar="CLASS", help="The wrong class to aim for.")]
_FAILED = "This patch does not work: it succeeds on under a tenth of the objects, or no more often than a grey card."


class Method(StrEnum):
    ADVPATCH = "advpatch"


class Look(StrEnum):
    SHARP = "sharp"
    PRINT_LIKE = "print-like"


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(metavar="PATCH.png", help="The patch to write.")],
    detector: DetectorName = DEFAULT_DETECTOR,
    method: Annotated[Method, Option(help="The attack.")] = Method.ADVPATCH,
    minutes: Minutes = 10,
    steps: Annotated[int | None, Option(min=1, help="Train for this many steps instead.")] = None,
    targets: Targets = None,
    wrong_class: WrongClass = None,
    size: Annotated[int, Option(help="The patch's side in pixels.")] = 64,
    smoothness: Annotated[float, Option(help="Weight of the total variation.")] = 2.5,
    printability: Annotated[float, Option(help="Weight of the non-printability score.")] = 0.01,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Train a patch, and report how often it works. After a kill, the same command goes on."""
    from patchcanary.attacks.advpatch import AdvPatch
    from patchcanary.core.training import Budget
    from patchcanary.detectors import load_detector
    from patchcanary.redteam.train import train_attack

    settings = AdvPatch(size=size, smoothness=smoothness, printability=printability, wrong_class=wrong_class, seed=seed)
    model, budget = load_detector(detector, device=device), Budget(steps=steps) if steps else Budget(60 * minutes)
    with show_progress() as progress:
        report = train_attack(data, model, out, settings, budget, targets=targets or (), progress=progress)
    where = "photos kept from the training" if report.on_unseen_photos else "its own training photos, which flatters it"
    print(printable(f"Wrote {out}. Tried on {where}:"))
    for rendering, tally in report.tallies.items():
        print(f"  {rendering}: {_describe(tally)}")
    if not any(tally.works for tally in report.tallies.values()):
        print(f"{_FAILED} Try more --minutes.")


@app.command()
def apply(
    patch: Annotated[Path, Argument(metavar="PATCH.png", help="Any picture. Transparency gives it a shape.")],
    sources: Sources,
    out: Annotated[Path, Option(metavar="DIR", help="Where the patched pictures go.")],
    detector: DetectorName = DEFAULT_DETECTOR,
    targets: Targets = None,
    wrong_class: WrongClass = None,
    rendering: Annotated[Look, Option(help="How the patch looks in the photo.")] = Look.SHARP,
    largest: Annotated[bool, Option("--largest", help="Only the benchmark's victim wears it.")] = False,
    as_json: AsJson = False,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Put a patch on the objects in photos, and report how often it works."""
    from patchcanary.attacks.rendering import RENDERINGS
    from patchcanary.detectors import load_detector
    from patchcanary.media.images import read_picture
    from patchcanary.redteam.apply import PatchApplier

    picture, model = read_picture(patch), load_detector(detector, device=device)
    wrong = model.class_ids([wrong_class])[0] if wrong_class else None
    applier = PatchApplier(
        picture, model, model.protected_ids(targets or ()), RENDERINGS[rendering], largest, wrong, seed
    )
    errors = written = 0
    for applied in applier.run(sources, out):
        errors += applied.error is not None
        written += applied.output is not None
        if as_json:
            print(_as_json(applied), flush=True)
        if applied.error:
            tell(printable(f"Skipping {applied.source}: {applied.error}"))
    if not written:
        raise PatchcanaryError("the detector found nothing to put the patch on: give other photos, or --target")
    say = tell if as_json else print
    say(printable(f"Wrote {written} pictures to {out}: {_describe(applier.tally)}"))
    if not applier.tally.works:
        say(_FAILED)
    raise Exit(2 if errors else 0)


def _describe(tally: "Tally") -> str:
    text = f"the patch hides {share(tally.hidden, tally.objects)}"
    if tally.misclassified is not None:
        text += f" and gives the wrong class to {share(tally.misclassified, tally.objects)}"
    return f"{text}; a grey card hides {share(tally.by_card, tally.objects)}, which are not counted for the patch"


def _as_json(applied: "Applied") -> str:
    wearers = [{"box": [round(value, 1) for value in box], "outcome": outcome} for box, outcome in applied.wearers]
    return json.dumps(vars(applied) | {"wearers": wearers}, default=str)
