"""`patchcanary attack image`."""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

from typer import Option

from patchcanary.cli import attack_options as shared
from patchcanary.cli.options import AsJson, DetectorOptions, Seed, Sources, with_detector
from patchcanary.cli.terminal import printable, share, show_progress, tell
from patchcanary.core.errors import PatchcanaryError

if TYPE_CHECKING:
    from patchcanary.attacks.aware import Target
    from patchcanary.attacks.per_photo.batch import Result


class Method(StrEnum):
    """The attacks that can be fitted to one photo."""

    ADVPATCH = "advpatch"
    NATURALISTIC = "naturalistic"
    SALIENCY = "saliency"


class Deployment(StrEnum):
    """How the guard under attack draws its probes."""

    RANDOM = "random"
    FIXED = "fixed"
    PAPER = "paper"
    DEP1 = "dep1"
    DEP2 = "dep2"
    DEP3 = "dep3"
    DEP4 = "dep4"


@with_detector
def image(
    model: DetectorOptions,
    sources: Sources,
    out: Annotated[Path, Option(metavar="DIR", help="Where the patched pictures go, at the detector's size.")],
    method: Annotated[Method, Option(help="saliency finds the place by EigenCAM and grid search.")] = Method.ADVPATCH,
    steps: Annotated[int, Option(min=1, help="The most for one photo. It stops once it succeeds.")] = 100,
    area: Annotated[float, Option(min=0.01, max=1, help="The patch's share of the victim's box.")] = 0.25,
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
    deployment: Annotated[Deployment, Option(help="How a guard draws its probes.")] = Deployment.RANDOM,
    grow: Annotated[bool, Option("--grow", help="Enlarge the patch until no candidate box is left.")] = False,
    draws: Annotated[int, Option(min=1, help="Fresh draws of the defence to judge each photo by.")] = 10,
    as_json: AsJson = False,
    seed: Seed = 0,
    detector_size: shared.DetectorSize = None,
) -> None:
    """Fit a patch to each photo, optionally against a defence. After a kill, the same command goes on."""
    from patchcanary.attacks.per_photo.batch import PhotoAttack
    from patchcanary.attacks.reusable.presets import Preset

    preset = Preset(
        method="naturalistic" if method == Method.NATURALISTIC else "advpatch",
        size=size,
        shape=shape,
        rendering="sharp",
        pieces=pieces,
        smoothness=0.2,
        wrong_class=wrong_class,
        picture=picture,
        generator=generator,
        bound=bound,
        seed=seed,
    )
    aim = shared.TargetOptions(replace(model, size=detector_size), targets, wrong_class, against, adaptive, evade)
    results = []
    with show_progress() as progress:
        detector, class_ids, target = aim.load(train or (), out, seed, progress)
        target, under = _deployed(target, deployment, grow)
        job = PhotoAttack(detector, class_ids, preset, steps, area, method == Method.SALIENCY, target, under, draws)
        for result in job.run(sources, out, progress):
            results.append(result)
            if as_json:
                print(result.model_dump_json(), flush=True)
    _summarise(results, out, tell if as_json else print)


def _deployed(target: "Target | None", deployment: Deployment, grow: bool) -> "tuple[Target | None, float | None]":
    """The guard as it is to be deployed and, for `--grow`, the score that its victim must get under."""
    from patchcanary.attacks.adaptive.losses import candidate_threshold, deploy
    from patchcanary.guard.guard import Guard

    if not grow and deployment == Deployment.RANDOM:
        return target, None
    if target is None or not isinstance(target.defence, Guard):
        raise PatchcanaryError("--grow and --deployment are about a guard: name it with --against")
    defence = deploy(target.defence, deployment.value)
    return replace(target, defence=defence, key=(target.key, deployment)), candidate_threshold(
        defence
    ) if grow else None


def _summarise(results: "list[Result]", out: Path, say: Callable[[str], None]) -> None:
    total, draws = len(results), results[0].draws
    by_noise = sum(it.hidden_by_noise for it in results)
    hidden, by_card = (sum(it.outcome == outcome for it in results) for outcome in ("hidden", "occluded"))
    taken = median(it.steps for it in results)
    say(printable(f"Wrote {total} picture{'s' * (total != 1)} to {out}, after a median of {taken:g} steps:"))
    say(f"  the patch hides {share(hidden, total)}; noise hides {share(by_noise, total)}")
    say(f"  a grey card hides {share(by_card, total)}, which are counted for neither")
    if results[0].misclassified is not None:
        say(f"  the wrong class is seen on {share(sum(bool(it.misclassified) for it in results), total)}")
    if draws:
        say(f"  the defence was attacked by {' and '.join(sorted({str(it.adaptive) for it in results}))}")
        say(f"  hidden with no alarm in {share(sum(it.passed for it in results), total * draws)} fresh draws")
        say(f"  and in every draw on {share(sum(it.passed == draws for it in results), total)} photos")
        say(f"  with neither alarm nor box in {share(sum(it.unseen for it in results), total * draws)} fresh draws")
