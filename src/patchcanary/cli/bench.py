"""`patchcanary bench`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from patchcanary.cli.options import DetectorOptions, Protect, RayAddress, class_and_picture, with_detector
from patchcanary.cli.terminal import print_table, printable, show_progress

if TYPE_CHECKING:
    from patchcanary.detectors.base import Detector

Names = list[str] | None


def _on_camera(help: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="On a camera")


@with_detector
def bench(
    model: DetectorOptions,
    out: Annotated[Path, Option(metavar="DIR", help="Where report.html, results.json and the rest go.")],
    config: Annotated[Path | None, Argument(metavar="[CONFIG.toml]", help="These options and more.")] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="quick, field, or a table such as table-4.")] = None,
    test: Annotated[Names, Option(metavar="DATA", help="Photos or videos to test on; repeatable.")] = None,
    clean: Annotated[Names, Option(metavar="DATA", help="A further set to count false alarms on; repeatable.")] = None,
    train: Annotated[Names, Option(metavar="DATA", help="Photos to train a guard, attacks and rivals on.")] = None,
    labels: Annotated[str | None, Option(metavar="PATH", help="COCO JSON, or a folder of YOLO or VOC files.")] = None,
    guard: Annotated[
        str | None,
        Option(metavar="FILE", help="A guard file, or `starter`. Default: fit on --train, or else the starter."),
    ] = None,
    patches: Annotated[
        Names, Option("--patch", metavar="PNG", help="A patch, a folder of them, or `shipped`; repeatable.")
    ] = None,
    paired: Annotated[Names, Option(metavar="DIR", help="Attacked photos, named after the test photos.")] = None,
    attacks: Annotated[Names, Option("--attack", metavar="NAME", help="An attack to make here; repeatable.")] = None,
    conditions: Annotated[
        Names, Option("--condition", metavar="NAME", help="garment, far, crowd, confidence-0.5, ...; repeatable.")
    ] = None,
    defences: Annotated[
        Names,
        Option("--defence", metavar="NAME", help="guard, nutnet, sac, lgs, udf, ... Add ;as=LABEL to rename it."),
    ] = None,
    canaries: Annotated[Names, Option("--canary", metavar="CLASS=PNG", help="An outside canary to compare.")] = None,
    woodpeckers: Annotated[Names, Option("--woodpecker", metavar="PNG", help="An outside woodpecker.")] = None,
    tracks: Annotated[str | None, Option(metavar="DIR", help="KITTI box tracks, for PercepGuard.")] = None,
    filler: Annotated[str | None, Option(help="inpaint, blank, diffusion or diffusion:MODEL.")] = None,
    protect: Protect = None,
    max_photos: Annotated[int | None, Option(help="Test on an even sample of this many.")] = None,
    draws: Annotated[int | None, Option(help="Draws of a random defence on each image. Default: 3.")] = None,
    minutes: Annotated[float | None, Option(help="Training time for each attack and rival. Default: 10.")] = None,
    steps: Annotated[int | None, Option(help="The most steps for a per-photo patch. Default: 100.")] = None,
    starts: Annotated[int | None, Option(help="Starting patches of an aware attack. Default: 3.")] = None,
    adaptive: Annotated[
        Names, Option(metavar="NAME", help="For --attack aware: own-loss, bpda or search; repeatable. Default: all.")
    ] = None,
    side_tables: Annotated[bool | None, Option(help="Also cards, small victims and so on. Default: yes.")] = None,
    centred: Annotated[bool | None, Option(help="Also the main rows, beside the conditions. Default: yes.")] = None,
    quick: Annotated[bool | None, Option("--quick", help="40 photos, one draw, short training.")] = None,
    speed: Annotated[bool, Option("--speed", help="Time the guard, stage by stage, instead.")] = False,
    camera: Annotated[bool | None, _on_camera("Count incidents on videos, instead.", "--camera")] = None,
    cutouts: Annotated[Names, _on_camera("Photos with masks, of people to cross the videos.", metavar="DATA")] = None,
    clips: Annotated[Names, _on_camera("Clips that an earlier run made; repeatable.", metavar="DIR")] = None,
    max_clips: Annotated[int | None, _on_camera("Clips to make in each condition. Default: 20.")] = None,
    workers: Annotated[
        int | None, Option(min=1, max=256, help="Processes that share the photos. Default: 1, or Ray's CPUs.")
    ] = None,
    ray: RayAddress = None,
    seed: Annotated[int | None, Option(help="The seed of everything random. Default: 0.")] = None,
) -> None:
    """Measure attacks against defences. What an earlier run into the same folder has worked out is kept."""
    given = locals() | {"detectors": [model.detector] if model.detector else None}
    from patchcanary.bench.plan import BenchPlan, read_plan
    from patchcanary.bench.report.tables import LAYOUT, cell_text
    from patchcanary.bench.results import conclusion_of
    from patchcanary.bench.run import run_bench

    for text in canaries or ():
        class_and_picture(text)
    options = {key: given[key] for key in ("preset", *BenchPlan.model_fields) if given.get(key) not in (None, [])}
    plan = read_plan(config, options)
    with show_progress() as progress:
        results = run_bench(plan, partial(_load, model), out, progress, speed=speed, ray=ray, workers=workers)
    for name, columns in LAYOUT["terminal"].items():
        keys = ["detector"] * (len(plan.detectors) > 1) + columns
        # The rows of each single rendering are left to the report.
        if rows := [
            [cell_text(row, key, interval=False) for key in keys] for row in results[name] if row.get("pooled", True)
        ]:
            print_table([key.replace("_", " ").capitalize() for key in keys], rows)
            print()
    for sentence in conclusion_of(results):
        print(printable(sentence))
    print(printable(f"Wrote {out / 'report.html'} and {out / 'results.json'}"))


def _load(model: DetectorOptions, name: str | None) -> "Detector":
    return replace(model, detector=name).load()
