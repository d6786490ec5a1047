"""`patchcanary attack`."""

import json
import math
from collections import Counter
from dataclasses import replace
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
    from patchcanary.attacks.applier import Applied, PatchApplier
    from patchcanary.attacks.wearing.photos import Tally
    from patchcanary.media.sources import Source

app = Typer(no_args_is_help=True, help="Test your own detector and guard with adversarial patches.")


class Method(StrEnum):
    """The reusable attacks."""

    ADVPATCH = "advpatch"
    TCEGA = "tcega"
    TORUS = "torus"
    NATURALISTIC = "naturalistic"
    UPC = "upc"
    GARMENT = "garment"
    CAMOUFLAGE = "camouflage"
    DECOY = "decoy"


class Look(StrEnum):
    """The renderings."""

    SHARP = "sharp"
    PRINT_LIKE = "print-like"
    CLOTH = "cloth"
    DULL = "dull"
    MONOCHROME = "monochrome"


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
    hat: Annotated[bool, Option("--hat", help="A garment has a hat of the same cloth.")] = False,
    rendering: Annotated[Look, Option(help="What the patch is trained to survive.")] = Look.PRINT_LIKE,
    heights: Annotated[
        tuple[int, int] | None,
        Option(metavar="MIN MAX", help="Wearers' heights to train for, in the detector's pixels. Default: their own."),
    ] = None,
    clothes: shared.Clothes = None,
    picture: shared.Picture = None,
    generator: shared.GeneratorPath = None,
    bound: shared.Bound = 4,
    against: shared.Against = None,
    adaptive: shared.Adaptive = None,
    evade: shared.Evade = None,
    smoothness: Annotated[float, Option(help="Weight of the total variation.")] = 1.5,
    printability: Annotated[float, Option(help="Weight of the non-printability score.")] = 0.01,
    seed: Seed = 0,
    detector_size: shared.DetectorSize = None,
) -> None:
    """Train a reusable patch, and report how often it works. After a kill, the same command goes on."""
    from patchcanary.attacks.reusable.presets import Preset
    from patchcanary.attacks.reusable.trainer import PatchTrainer
    from patchcanary.gradients.loop import Budget
    from patchcanary.gradients.workspace import claimed

    preset = Preset(
        method=method.value,
        size=size,
        shape=shape,
        rendering=rendering.value,
        heights=heights,
        pieces=pieces,
        hat=hat,
        smoothness=smoothness,
        printability=printability,
        wrong_class=wrong_class,
        picture=picture,
        generator=generator,
        bound=bound,
        seed=seed,
    )
    if clothes and not preset.is_garment:
        raise PatchcanaryError("--clothes is for a garment: add --method garment or --method camouflage")
    if against and method == Method.DECOY:
        raise PatchcanaryError("an attack on a defence only hides: leave out --method decoy or --against")
    budget = Budget(steps=steps) if steps else Budget(60 * minutes)
    aim = shared.TargetOptions(replace(model, size=detector_size), targets, wrong_class, against, adaptive, evade)
    with claimed(out), show_progress() as progress:
        detector, class_ids, target = aim.load(data, out.parent, seed, progress)
        report = PatchTrainer(detector, class_ids, preset, budget, target, clothes).run(data, out, progress)
    where = "photos kept from the training" if report.on_unseen_photos else "its own training photos, which flatters it"
    how = f", trained against {against} by {report.adaptive}" if against else ""
    print(printable(f"Wrote {out}{how}. Tried on {where}:"))
    for look, tally in report.tallies.items():
        print(f"  {look}: {describe(tally)}")
        if against:
            print(f"    hidden with no alarm: {share(tally.passed, tally.objects)}")
            print(f"    with neither alarm nor box: {share(tally.unseen, tally.objects)}")
    if not any(tally.works for tally in report.tallies.values()):
        print(f"{_FAILED} Try more --minutes.")


@app.command()
@with_detector
def apply(
    model: DetectorOptions,
    patch: Patch,
    sources: Sources,
    out: Annotated[Path, Option(metavar="DIR", help="Where the patched pictures and videos go.")],
    targets: shared.Targets = None,
    wrong_class: shared.WrongClass = None,
    rendering: Annotated[Look, Option(help="How the patch looks in the photo.")] = Look.SHARP,
    pieces: shared.Pieces = 1,
    garment: Annotated[bool, Option("--garment", help="Repeat the patch over the clothes.")] = False,
    clothes: shared.Clothes = None,
    off_centre: Annotated[bool, Option("--off-centre", help="Move it by up to a fifth of the wearer's size.")] = False,
    largest: Annotated[bool, Option("--largest", help="Only the benchmark's victim wears it.")] = False,
    start: Annotated[float, Option(metavar="SECONDS", help="In a video, put the patch on at this time.")] = 0,
    end: Annotated[float | None, Option(metavar="SECONDS", help="Take it off at this time.")] = None,
    as_json: AsJson = False,
    seed: Seed = 0,
) -> None:
    """Put a patch on the objects in photos and videos, and report how often it works."""
    from patchcanary.attacks.applier import PatchApplier
    from patchcanary.attacks.reusable.presets import Preset
    from patchcanary.attacks.wearing.garment import clothes_of
    from patchcanary.attacks.wearing.placement import CENTRED, OFF_CENTRE, Wearing
    from patchcanary.attacks.wearing.rendering import LOOKS
    from patchcanary.media.images import read_picture

    preset = Preset(method="garment" if garment or clothes else "advpatch", pieces=pieces, wrong_class=wrong_class)
    if preset.is_garment and off_centre:
        raise PatchcanaryError("a garment covers all of the clothes: leave out --off-centre")
    span = start, math.inf if end is None else end
    if not 0 <= span[0] < span[1]:
        raise PatchcanaryError("--start must be 0 or more, and --end later than that")

    def placement_in(source: "Source") -> Wearing:
        if clothes and source.is_video:
            raise PatchcanaryError(f"{source.path} is a video, and a mask fits one photo: use --garment for --clothes")
        return preset.wearing(OFF_CENTRE if off_centre else CENTRED, clothes_of(source.path, clothes))

    picture, detector = read_picture(patch), model.load()
    class_ids = detector.protected_ids(targets or ())
    wrong = preset.wrong_class_id(detector, class_ids)
    applier = PatchApplier(picture, detector, class_ids, LOOKS[rendering], placement_in, largest, wrong, seed, span)
    _run_and_report(applier, sources, out, as_json)


def _run_and_report(applier: "PatchApplier", sources: list[str], out: Path, as_json: bool) -> None:
    errors = 0
    with show_progress() as progress:
        for applied in applier.run(sources, out, progress):
            errors += applied.error is not None
            if as_json:
                print(_as_json(applied), flush=True)
            if applied.error:
                tell(printable(f"Skipping {applied.source}: {applied.error}"))
    if errors and not applier.written:
        raise PatchcanaryError("nothing could be read and patched")
    if not applier.written:
        advice = "give other photos or videos, or --target" if applier.span == (0, math.inf) else "give other times"
        raise PatchcanaryError(f"the detector found nothing to put the patch on: {advice}")
    kinds = Counter("video" if path.suffix == ".mp4" else "picture" for path in applier.written)
    written = " and ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in kinds.items())
    counted = ", counting each frame" if kinds["video"] else ""
    say = tell if as_json else print
    say(printable(f"Wrote {written} to {out}{counted}: {describe(applier.tally)}"))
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
    from patchcanary.attacks.patch_files import write_print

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
    from patchcanary.attacks.reusable.generator import make_generator
    from patchcanary.gradients.loop import Budget

    with show_progress() as progress:
        make_generator(data, out, Budget(60 * minutes), seed, progress)
    print(printable(f"Wrote {out}"))


def describe(tally: "Tally") -> str:
    """The patch's count beside those of both controls."""
    text = f"the patch hides {share(tally.hidden, tally.objects)}"
    if tally.misclassified is not None:
        text += f" and gives the wrong class to {share(tally.misclassified, tally.objects)}"
    text += f"; noise hides {share(tally.by_noise, tally.objects)}"
    return f"{text}; a grey card hides {share(tally.by_card, tally.objects)}, which are counted for neither"


def _as_json(applied: "Applied") -> str:
    wearers = [{"box": [round(value, 1) for value in box], "outcome": outcome} for box, outcome in applied.wearers]
    return json.dumps(vars(applied) | {"wearers": wearers}, default=str)
