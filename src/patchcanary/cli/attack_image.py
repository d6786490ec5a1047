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
    from patchcanary.attacks.commands.image import Result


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
    evade: shared.Evade = "all",
    deployment: Annotated[Deployment, Option(help="How that guard draws its probes.")] = Deployment.RANDOM,
    grow: Annotated[bool, Option("--grow", help="Enlarge the patch until no candidate box is left.")] = False,
    draws: Annotated[int, Option(min=1, help="Fresh draws of the guard to judge each photo by.")] = 10,
    as_json: AsJson = False,
    seed: Seed = 0,
    detector_size: shared.DetectorSize = None,
) -> None:
    """Fit a patch to each photo, optionally against a guard. After a kill, the same command goes on."""
    from patchcanary.attacks.adaptive import candidate_threshold, deploy, parse_parts
    from patchcanary.attacks.commands.image import PhotoAttack
    from patchcanary.attacks.presets import Preset

    if not against and (grow or deployment != Deployment.RANDOM):
        raise PatchcanaryError("--grow and --deployment are about a guard: name it with --against")
    salient, parts = method == Method.SALIENCY, parse_parts(evade)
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
    detector, guard = shared.load_target(replace(model, size=detector_size), against, targets, wrong_class)
    defence = deploy(guard, deployment.value) if guard else None
    class_ids = guard.protected if guard else detector.protected_ids(targets or ())
    under = candidate_threshold(defence) if defence and grow else None
    job = PhotoAttack(detector, class_ids, preset, steps, area, salient, defence, parts, under, draws)
    results = []
    with show_progress() as progress:
        for result in job.run(sources, out, guard and (guard.calibration, deployment), progress):
            results.append(result)
            if as_json:
                print(result.model_dump_json(), flush=True)
    _summarise(results, out, tell if as_json else print)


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
        say(f"  hidden with no alarm in {share(sum(it.passed for it in results), total * draws)} fresh draws")
        say(f"  and in every draw on {share(sum(it.passed == draws for it in results), total)} photos")
        say(f"  with neither alarm nor box in {share(sum(it.unseen for it in results), total * draws)} fresh draws")
