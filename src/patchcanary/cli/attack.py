"""`patchcanary attack`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from patchcanary.cli import attack_options as shared
from patchcanary.cli.attack_image import image
from patchcanary.cli.options import AsJson, Data, DetectorOptions, Minutes, Seed, Sources, with_detector
from patchcanary.cli.terminal import printable, share, show_progress, tell
from patchcanary.core.errors import PatchcanaryError

if TYPE_CHECKING:
    from patchcanary.redteam.apply import Applied
    from patchcanary.redteam.tally import Tally

app = Typer(no_args_is_help=True, help="Test your own detector and guard with adversarial patches.")


class Method(StrEnum):
    ADVPATCH = "advpatch"
    TCEGA = "tcega"
    TORUS = "torus"
    NATURALISTIC = "naturalistic"
    UPC = "upc"


class Look(StrEnum):
    SHARP = "sharp"
    PRINT_LIKE = "print-like"
    CLOTH = "cloth"


Patch = Annotated[Path, Argument(metavar="PATCH.png", help="Any picture. Transparency gives it a shape.")]
_FAILED = "This patch does not work: it succeeds on under a tenth of the objects, or no more often than a control."


@app.command()
@with_detector
def train(
    model: DetectorOptions,
    data: Data,
    out: Annotated[Path, Option(metavar="PATCH.png", help="The patch to write.")],
    method: Annotated[Method, Option(help="The attack.")] = Method.ADVPATCH,
    minutes: Minutes = 10,
    steps: Annotated[int | None, Option(min=1, help="Train for this many steps instead.")] = None,
    targets: shared.Targets = None,
    wrong_class: shared.WrongClass = None,
    size: shared.Size = 64,
    shape: shared.Shape = "square",
    pieces: shared.Pieces = 1,
    rendering: Annotated[Look, Option(help="What the patch is trained to survive.")] = Look.PRINT_LIKE,
    picture: shared.Picture = None,
    generator: shared.GeneratorPath = None,
    bound: shared.Bound = 4,
    against: shared.Against = None,
    evade: shared.Evade = "all",
    smoothness: Annotated[float, Option(help="Weight of the total variation.")] = 1.5,
    printability: Annotated[float, Option(help="Weight of the non-printability score.")] = 0.01,
    seed: Seed = 0,
) -> None:
    """Train a reusable patch, and report how often it works. After a kill, the same command goes on."""
    from patchcanary.adversary.evasion import parse_parts
    from patchcanary.attacks.presets import Preset
    from patchcanary.redteam.train import train_attack
    from patchcanary.training.loop import Budget

    preset = Preset(
        method=method.value,
        size=size,
        shape=shape,
        rendering=rendering.value,
        pieces=pieces,
        smoothness=smoothness,
        printability=printability,
        wrong_class=wrong_class,
        picture=picture,
        generator=generator,
        bound=bound,
        seed=seed,
    )
    parts, budget = parse_parts(evade), Budget(steps=steps) if steps else Budget(60 * minutes)
    detector, guard = shared.load_target(model, against, targets, wrong_class)
    with show_progress() as progress:
        report = train_attack(
            data, detector, out, preset, budget, targets=targets or (), guard=guard, evade=parts, progress=progress
        )
    where = "photos kept from the training" if report.on_unseen_photos else "its own training photos, which flatters it"
    print(printable(f"Wrote {out}. Tried on {where}:"))
    for look, tally in report.tallies.items():
        print(f"  {look}: {describe(tally)}")
        if guard:
            print(f"    hidden with no alarm: {share(tally.passed, tally.objects)}")
    if not any(tally.works for tally in report.tallies.values()):
        print(f"{_FAILED} Try more --minutes.")


@app.command()
@with_detector
def apply(
    model: DetectorOptions,
    patch: Patch,
    sources: Sources,
    out: Annotated[Path, Option(metavar="DIR", help="Where the patched pictures go.")],
    targets: shared.Targets = None,
    wrong_class: shared.WrongClass = None,
    rendering: Annotated[Look, Option(help="How the patch looks in the photo.")] = Look.SHARP,
    pieces: shared.Pieces = 1,
    largest: Annotated[bool, Option("--largest", help="Only the benchmark's victim wears it.")] = False,
    as_json: AsJson = False,
    seed: Seed = 0,
) -> None:
    """Put a patch on the objects in photos, and report how often it works."""
    from patchcanary.attacks.placement import Placement
    from patchcanary.attacks.presets import Preset
    from patchcanary.attacks.rendering import LOOKS
    from patchcanary.media.images import read_picture
    from patchcanary.redteam.apply import PatchApplier

    picture, detector = read_picture(patch), model.load()
    class_ids, placement = detector.protected_ids(targets or ()), Placement(pieces=pieces)
    wrong = Preset(wrong_class=wrong_class).wrong_class_id(detector, class_ids)
    applier = PatchApplier(picture, detector, class_ids, LOOKS[rendering], largest, wrong, seed, placement)
    errors = written = 0
    for applied in applier.run(sources, out):
        errors += applied.error is not None
        written += applied.output is not None
        if as_json:
            print(_as_json(applied), flush=True)
        if applied.error:
            tell(printable(f"Skipping {applied.source}: {applied.error}"))
    if errors and not written:
        raise PatchcanaryError("no picture could be read and patched")
    if not written:
        raise PatchcanaryError("the detector found nothing to put the patch on: give other photos, or --target")
    say = tell if as_json else print
    say(printable(f"Wrote {written} picture{'s' * (written != 1)} to {out}: {describe(applier.tally)}"))
    if not applier.tally.works:
        say(_FAILED)
    raise Exit(2 if errors else 0)


app.command()(image)


@app.command("print")
def print_patch(
    patch: Patch,
    out: Annotated[Path, Option(metavar="FILE", help="A .pdf or .png, to print at 100%.")],
    centimetres: Annotated[float, Option("--centimetres", "--cm", help="Its width on paper.")] = 40,
    tiles: Annotated[int, Option(min=1, max=16, help="Repeat a texture this many times each way.")] = 1,
) -> None:
    """Save a patch at its size on paper, to test a real camera."""
    from patchcanary.redteam.patch_file import write_print

    write_print(patch, out, centimetres, tiles)
    print(printable(f"Wrote {out}, {centimetres:g} cm wide"))


@app.command()
def train_generator(
    data: Data,
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The file to write, for --generator.")],
    minutes: Minutes = 3,
    seed: Seed = 0,
) -> None:
    """Train a small picture generator for the naturalistic attack."""
    from patchcanary.fitting.generator import make_generator
    from patchcanary.training.loop import Budget

    with show_progress() as progress:
        make_generator(data, out, Budget(60 * minutes), seed, progress)
    print(printable(f"Wrote {out}"))


def describe(tally: "Tally") -> str:
    text = f"the patch hides {share(tally.hidden, tally.objects)}"
    if tally.misclassified is not None:
        text += f" and gives the wrong class to {share(tally.misclassified, tally.objects)}"
    text += f"; noise hides {share(tally.by_noise, tally.objects)}"
    return f"{text}; a grey card hides {share(tally.by_card, tally.objects)}, which are counted for neither"


def _as_json(applied: "Applied") -> str:
    wearers = [{"box": [round(value, 1) for value in box], "outcome": outcome} for box, outcome in applied.wearers]
    return json.dumps(vars(applied) | {"wearers": wearers}, default=str)
