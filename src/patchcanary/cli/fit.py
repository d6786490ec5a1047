"""`patchcanary fit` and `patchcanary train-segmenter`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from patchcanary.cli.options import Data, DetectorOptions, Minutes, Protect, Seed, class_and_picture, with_detector
from patchcanary.cli.terminal import printable, share, show_progress

if TYPE_CHECKING:
    from patchcanary.fitting.fit import FitReport

Clothes = Annotated[
    Path | None, Option(metavar="DIR", help="Masks that are white on a person's clothes, named as the photos, in PNG.")
]


@with_detector
def fit(
    model: DetectorOptions,
    data: Data,
    out: Annotated[Path, Option(metavar="FILE", help="The guard file to write.")],
    protect: Protect = None,
    false_alarms: Annotated[
        float | None, Option(metavar="RATE", help="The share of clean frames that may alarm. Default: 0.02.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="A rough guard in under three minutes.")] = False,
    minutes: Annotated[
        float | None, Option(help="Minutes of training. Default: 16. With --start, 0 only calibrates.")
    ] = None,
    canaries: Annotated[int | None, Option(help="How many canary classes. Default: 3.")] = None,
    woodpeckers: Annotated[int | None, Option(help="How many woodpeckers. Default: 2.")] = None,
    canary: Annotated[list[str] | None, Option(metavar="CLASS=PICTURE", help="Train a canary from a picture.")] = None,
    probe_scale: Annotated[float | None, Option(help="Enlarge the probes and their windows. Default: 1.")] = None,
    weak_threshold: Annotated[float | None, Option(help="The lowest score of a suspect. Default: 0.01.")] = None,
    max_photos: Annotated[int | None, Option(help="Use an even sample of this many. Default: 1000.")] = None,
    draws: Annotated[int | None, Option(help="Checks of each clean view in calibration. Default: 1.")] = None,
    trials: Annotated[int | None, Option(help="Attacks to measure the guard with. Default: 200.")] = None,
    segmenter: Annotated[Path | None, Option(metavar="FILE", help="Start from this `train-segmenter` file.")] = None,
    keep_segmenter: Annotated[bool, Option("--keep-segmenter", help="Leave the segmenter untuned.")] = False,
    keep_copy: Annotated[
        bool, Option("--keep-copy", help="Keep the hardened copy of --start or of the starter, and train none.")
    ] = False,
    also_size: Annotated[list[int] | None, Option(metavar="PIXELS", help="Set the rate at this size too.")] = None,
    also_confidence: Annotated[
        list[float] | None, Option(metavar="SCORE", help="Set the rate at this confidence too, and so up to it.")
    ] = None,
    clothes: Clothes = None,
    start: Annotated[
        Path | None, Option(metavar="FILE", help="Attack this guard and train on. Its choices are the defaults.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Default: a secret one.")] = None,
) -> None:
    """Make a guard for your detector from ordinary photos. After a kill, the same command goes on."""
    chosen = locals() | {
        "canary_pictures": [class_and_picture(text) for text in canary] if canary else None,
        "tune_segmenter": not keep_segmenter,
        "harden": not keep_copy,
        "also_sizes": also_size,
        "also_confidences": also_confidence,
    }
    from patchcanary.fitting.fit import fit
    from patchcanary.fitting.settings import QUICK, FitSettings

    # An option that was not given keeps the value of --quick, of --start or of the default settings.
    given = {key: chosen[key] for key in FitSettings.model_fields if chosen.get(key) is not None}
    rough = {key: value for key, value in QUICK.items() if quick and not (start and key in ("canaries", "woodpeckers"))}
    settings = FitSettings.model_validate(rough | given)
    detector = model.load()
    with show_progress() as progress:
        report = fit(data, detector, out, settings, progress)
    print(printable(f"Wrote {out}"))
    _print_report(report)


def _print_report(report: "FitReport") -> None:
    trained = f"Trained on {report.training_photos} photos" if report.training_photos else "Trained nothing"
    print(f"{trained}. On the {report.clean_photos} photos kept aside:")
    bound = f", at most {report.false_alarm_bound:.1%} at 90% confidence" if report.false_alarm_bound else ""
    print(f"  false alarms  {share(report.false_alarms, report.clean_views)} checks{bound}")
    print(f"  own attack    hid {share(report.hidden, report.attacks)} victims")
    print(f"  caught        {share(report.caught, report.hidden)}")
    print(f"  restored      {share(report.restored, report.hidden)}")
    print("That is one attack, of a kind that guards train on. Measure other patches with `patchcanary bench`.")
    for note in report.notes:
        print(printable(note))


@with_detector
def train_segmenter(
    context: Context,
    model: DetectorOptions,
    data: Data,
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The file to write, for `fit --segmenter`.")],
    minutes: Minutes = 10,
    size: Annotated[int, Option(min=64, max=2048, help="Its input's longer side. --start keeps its own.")] = 384,
    start: Annotated[Path | None, Option(metavar="FILE", help="Train on from this segmenter.")] = None,
    clothes: Clothes = None,
    batch: Annotated[int, Option(help="Images in a step.")] = 14,
    window: Annotated[int, Option(help="Their side, in pixels.")] = 160,
    adversarial_patches: Annotated[
        int, Option("--adversarial-patches", "--sparring", help="Patches that train against it.")
    ] = 3,
    adversarial_share: Annotated[float, Option(min=0, max=1, help="Batches that attack the segmenter.")] = 0.04,
    adversarial_steps: Annotated[int, Option(min=1, help="Steps of each such attack.")] = 2,
    seed: Seed = 0,
) -> None:
    """Train a patch segmenter. The detector only shows where objects are."""
    from patchcanary.fitting.segmenter.training import SegmenterTraining, make_segmenter
    from patchcanary.gradients.loop import Budget

    settings = SegmenterTraining.model_validate(context.params)
    detector, budget = model.load(), Budget(60 * minutes)
    with show_progress() as progress:
        make_segmenter(
            data,
            detector,
            out,
            size=size,
            settings=settings,
            clothes=clothes,
            budget=budget,
            start=start,
            seed=seed,
            progress=progress,
        )
    print(printable(f"Wrote {out}"))
