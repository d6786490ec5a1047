"""`patchcanary bench`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from patchcanary.cli.options import DetectorOptions, Protect, RayAddress, class_and_picture, with_detector
from patchcanary.cli.terminal import printable, show_progress

if TYPE_CHECKING:
    from patchcanary.detectors.base import Detector

Names = list[str] | None
_SUMMARIES = {
    "rows": ("detector", "attack", "defence", "attack_success", "recall", "false_alarms", "f1", "restored"),
    "aware": ("defence", "steps", "hidden", "bypass", "every_draw", "median_steps"),
    "tracks": ("defence", "class", "recall", "false_alarms"),
    "speed": ("runtime", "frames", "batch", "bare_ms", "guarded_ms", "ratio", "ultralytics_ms"),
}


@with_detector
def bench(
    model: DetectorOptions,
    out: Annotated[Path, Option(metavar="DIR", help="Where report.html, results.json and the rest go.")],
    config: Annotated[Path | None, Argument(metavar="[CONFIG.toml]", help="These options and more.")] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="A table of the papers, such as table-4.")] = None,
    test: Annotated[Names, Option(metavar="DATA", help="Photos to test on; repeatable.")] = None,
    train: Annotated[Names, Option(metavar="DATA", help="Photos to train a guard, attacks and rivals on.")] = None,
    labels: Annotated[str | None, Option(metavar="PATH", help="COCO JSON, or a folder of YOLO or VOC files.")] = None,
    guard: Annotated[
        str | None, Option(metavar="FILE", help="A guard file, or `starter`. Default: fit on --train.")
    ] = None,
    patches: Annotated[
        Names, Option("--patch", metavar="PNG", help="A patch, or a folder of them; repeatable.")
    ] = None,
    paired: Annotated[Names, Option(metavar="DIR", help="Attacked photos, named as the test photos are.")] = None,
    attacks: Annotated[Names, Option("--attack", metavar="NAME", help="An attack to make here; repeatable.")] = None,
    defences: Annotated[
        Names, Option("--defence", metavar="NAME", help="guard, lgs, udf, detectorguard, objectseeker, sac, ...")
    ] = None,
    canaries: Annotated[Names, Option("--canary", metavar="CLASS=PNG", help="An outside canary to compare.")] = None,
    woodpeckers: Annotated[Names, Option("--woodpecker", metavar="PNG", help="An outside woodpecker.")] = None,
    tracks: Annotated[str | None, Option(metavar="DIR", help="KITTI box tracks, for PercepGuard.")] = None,
    filler: Annotated[str | None, Option(help="inpaint, blank, diffusion or diffusion:MODEL.")] = None,
    protect: Protect = None,
    max_photos: Annotated[int | None, Option(help="Test on an even sample of this many.")] = None,
    draws: Annotated[int | None, Option(help="Of a defence that draws at random. Default: 3.")] = None,
    minutes: Annotated[float | None, Option(help="Of training, for each attack and rival. Default: 10.")] = None,
    steps: Annotated[int | None, Option(help="The most for a patch made for one photo. Default: 100.")] = None,
    starts: Annotated[int | None, Option(help="Of a defence-aware attack; the strongest counts. Default: 3.")] = None,
    side_tables: Annotated[bool | None, Option(help="Also cards, small victims and so on. Default: yes.")] = None,
    quick: Annotated[bool | None, Option("--quick", help="40 photos, one draw, short training.")] = None,
    speed: Annotated[bool, Option("--speed", help="Time the guard, stage by stage, instead.")] = False,
    workers: Annotated[
        int | None, Option(min=1, max=256, help="Processes that share the photos. Default: 1, or Ray's CPUs.")
    ] = None,
    ray: RayAddress = None,
    seed: Annotated[int | None, Option(help="Of everything random. Default: 0.")] = None,
) -> None:
    """Measure attacks against defences. What an earlier run into the same folder has worked out is kept."""
    given = locals() | {"detectors": [model.detector] if model.detector else None}
    from patchcanary.bench.plan import BenchPlan, read_plan
    from patchcanary.bench.run import run_bench
    from patchcanary.bench.speed import run_speed

    for text in canaries or ():
        class_and_picture(text)
    plan = read_plan(
        config, {key: given[key] for key in ("preset", *BenchPlan.model_fields) if given.get(key) not in (None, [])}
    )
    load = partial(_load, model)
    with show_progress() as progress:
        results = (
            run_speed(plan, load, out, progress)
            if speed
            else run_bench(plan, load, out, progress, ray=ray, workers=workers)
        )
    for name, columns in _SUMMARIES.items():
        if rows := [row for row in results[name] if name != "rows" or "roc" in row]:
            _print_table(rows, columns[name == "rows" and len(plan.detectors) < 2 :])
    print(printable(f"Wrote {out / 'report.html'} and {out / 'results.json'}"))


def _load(model: DetectorOptions, name: str | None) -> "Detector":
    return replace(model, detector=name).load()


def _print_table(rows: list[dict[str, Any]], columns: tuple[str, ...]) -> None:
    def text(row: dict[str, Any], key: str) -> str:
        if rate := row.get("counts", {}).get(key):
            return f"{row[key]:.1%} of {rate['total']}"
        return "-" if row.get(key) is None else f"{row[key]:.2f}" if isinstance(row[key], float) else str(row[key])

    table, console = Table(*(key.replace("_", " ").capitalize() for key in columns), box=None), Console()
    for row in rows:
        table.add_row(*(Text(printable(text(row, key))) for key in columns))
    (console if console.is_terminal else Console(width=200)).print(table)
