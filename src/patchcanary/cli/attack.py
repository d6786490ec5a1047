"""`patchcanary attack`. The options that describe a patch are read from the context by `Preset`, which checks them."""

import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option, Typer

from patchcanary.cli import attack_options as shared
from patchcanary.cli.options import AsJson, Data, DetectorOptions, Minutes, Seed, Sources, with_detector
from patchcanary.cli.terminal import printable, share, show_progress, tell
from patchcanary.core.errors import PatchcanaryError

if TYPE_CHECKING:
    from patchcanary.attacks.wearing.photos import Tally

app = Typer(no_args_is_help=True, help="Test your own detector and guard with adversarial patches.")

Patch = Annotated[Path, Argument(metavar="PATCH.png", help="Any picture. Transparency gives it a shape.")]
_FAILED = "This patch does not work: it succeeds on under a tenth of the objects, or no more often than a control."


@app.command()
@with_detector
def train(
    context: Context,
    model: DetectorOptions,
    data: Data,
    out: Annotated[Path, Option(metavar="PATCH.png", help="The patch to write.")],
    method: Annotated[shared.Method, Option(help="The attack.")] = "advpatch",
    minutes: Minutes = 10,
    steps: Annotated[int | None, Option(min=1, help="Train for this many steps instead.")] = None,
    targets: shared.Targets = None,
    wrong_class: shared.WrongClass = None,
    size: shared.Size = 64,
    shape: shared.Shape = "square",
    pieces: shared.Pieces = 1,
    hat: shared.Hat = False,
    rendering: Annotated[shared.RenderingName, Option(help="What the patch is trained to survive.")] = "print-like",
    area: shared.Area = 0.25,
    rotation: shared.Rotation = None,
    perspective: shared.Perspective = None,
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
    smoothness: Annotated[float, Option(help="The weight of the total variation, 0 or more.")] = 1.5,
    printability: Annotated[float, Option(help="The weight of unprintable colours, 0 or more.")] = 0.01,
    seed: Seed = 0,
    detector_size: shared.DetectorSize = None,
) -> None:
    """Train a reusable patch, and report how often it works. After a kill, the same command resumes."""
    from patchcanary.attacks.reusable.presets import Preset
    from patchcanary.attacks.reusable.trainer import PatchTrainer
    from patchcanary.gradients.loop import Budget
    from patchcanary.gradients.workspace import claimed

    preset = Preset.model_validate(context.params)
    if clothes and not preset.is_garment:
        raise PatchcanaryError("--clothes is for a garment: add --method garment or --method camouflage")
    if against and method == "decoy":
        raise PatchcanaryError("an attack on a defence only hides: leave out --method decoy or --against")
    budget = Budget(steps=steps) if steps else Budget(60 * minutes)
    aim = shared.TargetOptions(replace(model, size=detector_size), targets, wrong_class, against, adaptive, evade)
    with claimed(out), show_progress() as progress:
        detector, class_ids, target = aim.load(data, out.parent, seed, progress)
        report = PatchTrainer(detector, class_ids, preset, budget, target, clothes).run(data, out, progress)
    where = "photos kept from the training" if report.on_unseen_photos else "the training photos, which overstates it"
    how = f", trained against {against} by {report.adaptive}" if against else ""
    print(printable(f"Wrote {out}{how}. Tried on {where}:"))
    for name, tally in report.tallies.items():
        print(f"  {name}: {_describe(tally, wrong_class)}")
        if against:
            print(f"    hidden with no alarm: {share(tally.passed, tally.objects)}")
            print(f"    with neither alarm nor box: {share(tally.unseen, tally.objects)}")
    if not any(tally.works(targeted=bool(wrong_class)) for tally in report.tallies.values()):
        print(f"{_FAILED} Try more --minutes.")


@app.command()
@with_detector
def apply(
    context: Context,
    model: DetectorOptions,
    patch: Patch,
    sources: Sources,
    out: Annotated[Path, Option(metavar="DIR", help="Where the patched pictures and videos go.")],
    targets: shared.Targets = None,
    wrong_class: shared.WrongClass = None,
    rendering: Annotated[shared.RenderingName, Option(help="How the patch looks in the photo.")] = "sharp",
    area: shared.Area = 0.25,
    rotation: shared.Rotation = None,
    perspective: shared.Perspective = None,
    pieces: shared.Pieces = 1,
    garment: Annotated[bool, Option("--garment", help="Repeat the patch over the clothes.")] = False,
    hat: shared.Hat = False,
    clothes: shared.Clothes = None,
    off_centre: Annotated[bool, Option("--off-centre", help="Move it by up to a fifth of the wearer's size.")] = False,
    largest: Annotated[bool, Option("--largest", help="Only the largest object wears it.")] = False,
    start: Annotated[float, Option(metavar="SECONDS", help="In a video, put the patch on at this time.")] = 0,
    end: Annotated[float | None, Option(metavar="SECONDS", help="Take it off at this time.")] = None,
    as_json: AsJson = False,
    seed: Seed = 0,
) -> None:
    """Put a patch on the objects in photos and videos, and report how often it works."""
    from patchcanary.attacks.applier import WHOLE_VIDEO, PatchApplier
    from patchcanary.attacks.reusable.presets import Preset
    from patchcanary.attacks.wearing.photos import Tally
    from patchcanary.attacks.wearing.placement import CENTRED, OFF_CENTRE
    from patchcanary.media.images import read_picture

    # The --size of this command is the detector's, and the patch's own size is that of its file.
    options = {name: value for name, value in context.params.items() if name != "size"}
    preset = Preset(method="garment" if garment or clothes else "advpatch", **options)
    if preset.is_garment and off_centre:
        raise PatchcanaryError("a garment covers all of the clothes: leave out --off-centre")
    span, placement = (start, math.inf if end is None else end), OFF_CENTRE if off_centre else CENTRED
    if not 0 <= span[0] < span[1]:
        raise PatchcanaryError("--start must be 0 or more, and --end later than that")
    picture, detector, errors = read_picture(patch), model.load(), 0
    class_ids = detector.protected_ids(targets or ())
    applier = PatchApplier(picture, detector, class_ids, preset, placement, clothes, largest, span)
    with show_progress() as progress:
        for applied in applier.run(sources, out, progress):
            if as_json:
                print(json.dumps(vars(applied), default=str), flush=True)
            if applied.error:
                errors += 1
                tell(printable(f"Skipping {applied.source}: {applied.error}"))
    if not (files := applier.written.values()):
        advice = "give other photos or videos, or --target" if span == WHOLE_VIDEO else "give other times"
        nobody = f"the detector found nothing to put the patch on: {advice}"
        raise PatchcanaryError("nothing could be read and patched" if errors else nobody)
    kinds = Counter("video" if file.source.is_video else "picture" for file in files)
    written = " and ".join(_counted(count, kind) for kind, count in kinds.items())
    say, total = tell if as_json else print, sum((file.tally for file in files), Tally())
    counting = ", counting each frame" if kinds["video"] else ""
    say(printable(f"Wrote {written} to {out}{counting}: {_describe(total, wrong_class)}"))
    for video in (file for file in files if file.source.is_video):
        worn = f"{_counted(len(video.wearers), 'wearer')} in {_counted(video.frames, 'frame')}"
        say(printable(f"  {video.source.path}, {worn}: {_describe(video.tally, wrong_class)}"))
    if not total.works(targeted=bool(wrong_class)):
        say(_FAILED)
    raise Exit(2 if errors else 0)


@app.command()
@with_detector
def image(
    context: Context,
    model: DetectorOptions,
    sources: Sources,
    out: Annotated[Path, Option(metavar="DIR", help="Where the patched pictures go, at the detector's size.")],
    method: Annotated[shared.PhotoMethod, Option(help="saliency also searches for the best place.")] = "advpatch",
    steps: Annotated[int, Option(min=1, help="The most steps for one photo. It stops once it succeeds.")] = 100,
    area: shared.Area = 0.25,
    targets: shared.Targets = None,
    wrong_class: shared.WrongClass = None,
    size: shared.Size = 96,
    shape: shared.Shape = "square",
    pieces: shared.Pieces = 1,
    picture: shared.Picture = None,
    generator: shared.GeneratorPath = None,
    bound: shared.Bound = 4,
    against: shared.Against = None,
    adaptive: shared.Adaptive = None,
    train: Annotated[list[str] | None, Option(metavar="DATA", help="Photos for that defence, if it learns.")] = None,
    evade: shared.Evade = None,
    deployment: Annotated[shared.Deployment, Option(help="How a guard draws its probes.")] = "random",
    grow: Annotated[bool, Option("--grow", help="Enlarge the patch until no candidate box is left.")] = False,
    draws: Annotated[int, Option(min=1, help="Fresh draws of the defence to judge each photo by.")] = 10,
    as_json: AsJson = False,
    seed: Seed = 0,
    detector_size: shared.DetectorSize = None,
) -> None:
    """Fit a patch to each photo, optionally against a defence. After a kill, the same command resumes."""
    from patchcanary.attacks.per_photo.batch import PhotoAttack
    from patchcanary.attacks.per_photo.refining import photo_preset
    from patchcanary.attacks.wearing.photos import Tally

    preset = photo_preset(**context.params | {"method": "advpatch" if method == "saliency" else method})
    aim = shared.TargetOptions(replace(model, size=detector_size), targets, wrong_class, against, adaptive, evade)
    results, tally = [], Tally()
    with show_progress() as progress:
        detector, class_ids, target = aim.load(train or (), out, seed, progress)
        job = PhotoAttack(detector, class_ids, preset, steps, method == "saliency", target, draws)
        for result in job.deployed(deployment, grow).run(sources, out, progress):
            results.append(result)
            tally.count(result.outcome, result.hidden_by_noise, result.misclassified)
            if as_json:
                print(result.model_dump_json(), flush=True)
    say, total, taken = tell if as_json else print, len(results), median(result.steps for result in results)
    say(printable(f"Wrote {_counted(total, 'picture')} to {out}, after a median of {taken:g} steps:"))
    say(f"  {_describe(tally, wrong_class)}")
    if against:
        passed, unseen = [result.passed for result in results], sum(result.unseen for result in results)
        say(f"  the defence was attacked by {' and '.join(sorted({str(result.adaptive) for result in results}))}")
        say(f"  hidden with no alarm in {share(sum(passed), total * draws)} fresh draws")
        say(f"  and in every draw on {share(passed.count(draws), total)} photos")
        say(f"  with neither alarm nor box in {share(unseen, total * draws)} fresh draws")


@app.command("print")
def print_patch(
    patch: Patch,
    out: Annotated[Path, Option(metavar="FILE", help="A .pdf or .png, to print at 100%.")],
    centimetres: Annotated[float, Option("--centimetres", "--cm", help="Its width on paper, 1 to 120.")] = 40,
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


def _describe(tally: "Tally", wrong_class: str | None) -> str:
    """The patch's count beside those of both controls."""
    text = f"the patch hides {share(tally.hidden, tally.objects)}"
    if wrong_class:
        text += f" and gives the wrong class to {share(tally.misclassified, tally.objects)}"
    text += f"; noise hides {share(tally.by_noise, tally.objects)}"
    return f"{text}; a grey card hides {share(tally.by_card, tally.objects)}, and those count for neither of the others"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
