"""`patchcanary attack`. Options that look unused are read from Typer's context, by `Preset` and `_load_target`."""

import inspect
import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Context, Exit, Option, Typer

from patchcanary.cli.options import AsJson, Data, DetectorOptions, Minutes, Seed, Sources, with_detector
from patchcanary.cli.terminal import printable, share, show_progress, tell
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.wording import counted

if TYPE_CHECKING:
    from patchcanary.attacks.applier import Tally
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
    method: Annotated[Method, Option(help="The attack.")] = "advpatch",
    minutes: Minutes = 10,
    steps: Annotated[int | None, Option(min=1, help="Train for this many steps instead.")] = None,
    targets: Targets = None,
    wrong_class: WrongClass = None,
    size: Size = 64,
    shape: Shape = "square",
    pieces: Pieces = 1,
    hat: Hat = False,
    rendering: Annotated[RenderingName, Option(help="What the patch is trained to survive.")] = "print-like",
    area: Area = 0.25,
    rotation: Rotation = None,
    perspective: Perspective = None,
    heights: Annotated[
        tuple[int, int] | None,
        Option(metavar="MIN MAX", help="Wearers' heights to train for, in the detector's pixels. Default: their own."),
    ] = None,
    clothes: Clothes = None,
    picture: Picture = None,
    generator: GeneratorPath = None,
    bound: Bound = 4,
    against: Against = None,
    adaptive: Adaptive = None,
    evade: Evade = None,
    smoothness: Annotated[float, Option(help="The weight of the total variation, 0 or more.")] = 1.5,
    printability: Annotated[float, Option(help="The weight of unprintable colours, 0 or more.")] = 0.01,
    seed: Seed = 0,
    detector_size: DetectorSize = None,
) -> None:
    """Train a reusable patch, and report how often it works. After a kill, the same command resumes."""
    from patchcanary.attacks.jobs import PatchTrainer
    from patchcanary.attacks.reusable.training import Preset
    from patchcanary.gradients.loop import Budget, claimed

    preset = Preset.model_validate(context.params)
    if clothes and not preset.is_garment:
        raise PatchcanaryError("--clothes is for a garment: add --method garment or --method camouflage")
    if against and method == "decoy":
        raise PatchcanaryError("an attack on a defence only hides: leave out --method decoy or --against")
    budget = Budget(steps=steps) if steps else Budget(60 * minutes)
    with claimed(out), show_progress() as progress:
        detector, class_ids, target = _load_target(model, context, data, out.parent, progress)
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
    targets: Targets = None,
    wrong_class: WrongClass = None,
    rendering: Annotated[RenderingName, Option(help="How the patch looks in the photo.")] = "sharp",
    area: Area = 0.25,
    rotation: Rotation = None,
    perspective: Perspective = None,
    pieces: Pieces = 1,
    garment: Annotated[bool, Option("--garment", help="Repeat the patch over the clothes.")] = False,
    hat: Hat = False,
    clothes: Clothes = None,
    off_centre: Annotated[bool, Option("--off-centre", help="Move it by up to a fifth of the wearer's size.")] = False,
    largest: Annotated[bool, Option("--largest", help="Only the largest object wears it.")] = False,
    start: Annotated[float, Option(metavar="SECONDS", help="In a video, put the patch on at this time.")] = 0,
    end: Annotated[float | None, Option(metavar="SECONDS", help="Take it off at this time.")] = None,
    as_json: AsJson = False,
    seed: Seed = 0,
) -> None:
    """Put a patch on the objects in photos and videos, and report how often it works."""
    from patchcanary.attacks.applier import WHOLE_VIDEO, PatchApplier, Tally
    from patchcanary.attacks.reusable.training import Preset
    from patchcanary.attacks.wearing import CENTRED, OFF_CENTRE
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
    written = " and ".join(counted(count, kind) for kind, count in kinds.items())
    say, total = tell if as_json else print, sum((file.tally for file in files), Tally())
    counting = ", counting each frame" if kinds["video"] else ""
    say(printable(f"Wrote {written} to {out}{counting}: {_describe(total, wrong_class)}"))
    for video in (file for file in files if file.source.is_video):
        worn = f"{counted(len(video.wearers), 'wearer')} in {counted(video.frames, 'frame')}"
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
    method: Annotated[PhotoMethod, Option(help="saliency also searches for the best place.")] = "advpatch",
    steps: Annotated[int, Option(min=1, help="The most steps for one photo. It stops once it succeeds.")] = 100,
    area: Area = 0.25,
    targets: Targets = None,
    wrong_class: WrongClass = None,
    size: Size = 96,
    shape: Shape = "square",
    pieces: Pieces = 1,
    picture: Picture = None,
    generator: GeneratorPath = None,
    bound: Bound = 4,
    against: Against = None,
    adaptive: Adaptive = None,
    train: Annotated[list[str] | None, Option(metavar="DATA", help="Photos for that defence, if it learns.")] = None,
    evade: Evade = None,
    deployment: Annotated[Deployment, Option(help="How a guard draws its probes.")] = "random",
    grow: Annotated[bool, Option("--grow", help="Enlarge the patch until no candidate box is left.")] = False,
    draws: Annotated[int, Option(min=1, help="Fresh draws of the defence to judge each photo by.")] = 10,
    as_json: AsJson = False,
    seed: Seed = 0,
    detector_size: DetectorSize = None,
) -> None:
    """Fit a patch to each photo, optionally against a defence. After a kill, the same command resumes."""
    from patchcanary.attacks.applier import Tally
    from patchcanary.attacks.jobs import PhotoAttack
    from patchcanary.attacks.per_photo import photo_preset

    preset = photo_preset(**context.params | {"method": "advpatch" if method == "saliency" else method})
    results, tally = [], Tally()
    with show_progress() as progress:
        detector, class_ids, target = _load_target(model, context, train or (), out, progress)
        job = PhotoAttack(detector, class_ids, preset, steps, method == "saliency", target, draws)
        for result in job.deployed(deployment, grow).run(sources, out, progress):
            results.append(result)
            tally.count(result.outcome, result.hidden_by_noise, result.misclassified)
            if as_json:
                print(result.model_dump_json(), flush=True)
    say, total, taken = tell if as_json else print, len(results), median(result.steps for result in results)
    say(printable(f"Wrote {counted(total, 'picture')} to {out}, after a median of {taken:g} steps:"))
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
    from patchcanary.attacks.reusable.sources import make_generator
    from patchcanary.gradients.loop import Budget

    with show_progress() as progress:
        make_generator(data, out, Budget(60 * minutes), seed, progress)
    print(printable(f"Wrote {out}"))


def _load_target(
    model: DetectorOptions, context: Context, train: Sequence[str], out: Path, progress: "Progress"
) -> "tuple[Detector, Sequence[int], Target | None]":
    """The detector, classes and defence to attack. A defence that learns from `train` keeps its weights in `out`."""
    from patchcanary.attacks.aware import Target, check_attacks, parse_parts
    from patchcanary.bench.defences.factories import failures_located
    from patchcanary.bench.defences.registry import check_name, load_defence
    from patchcanary.guard.guard import Guard

    name, adaptive, evade, targets = (context.params[key] for key in ("against", "adaptive", "evade", "targets"))
    model, parts = replace(model, size=context.params["detector_size"]), parse_parts(evade or "all")
    check_attacks([adaptive] if adaptive else [])
    if name is None:
        if adaptive or evade:
            raise PatchcanaryError("--adaptive and --evade are about a defence: name it with --against")
        detector = model.load()
        return detector, detector.protected_ids(targets or ()), None
    if context.params["wrong_class"]:
        raise PatchcanaryError("an attack on a defence only hides: leave out --as or --against")
    is_guard_file = name == "starter" or Path(name.partition(";")[0]).suffix == ".guard" or Path(name).is_file()
    if not is_guard_file:
        check_name(name)
    guard = Guard.load(model.load(), name if is_guard_file else None, protect=list(targets) if targets else None)
    target = Target(guard, guard.detector, guard.protected, parts, adaptive, guard.calibration)
    if not is_guard_file:
        named = load_defence(name, guard, out, progress, train=[*train], seed=context.params["seed"])
        if named.told_mask:
            raise PatchcanaryError(f"{named.name} must be told where the patch is: use `bench --attack aware`")
        module, is_users, _ = named.name.partition(";")[0].strip().partition(":")
        # The files that a user's defence loads are unknown, so only a change to its module restarts a killed job.
        target.key = named.name, inspect.getsource(sys.modules[module]) if is_users else named.key
        target.defence, target.evade = named.defence, parts if evade else named.evade
        target.around_calls = partial(failures_located, named.name)
    return guard.detector, guard.protected, target


def _describe(tally: "Tally", wrong_class: str | None) -> str:
    """How many objects the patch hides, and how many the two controls, noise and a grey card, hide."""
    text = f"the patch hides {share(tally.hidden, tally.objects)}"
    if wrong_class:
        text += f" and gives the wrong class to {share(tally.misclassified, tally.objects)}"
    text += f"; noise hides {share(tally.by_noise, tally.objects)}"
    return f"{text}; a grey card hides {share(tally.by_card, tally.objects)}, and those count for neither of the others"
