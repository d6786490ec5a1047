"""`patchcanary bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from patchcanary.cli.options import DEFAULT_DETECTOR, DetectorName, Device, GuardPath, Protect, Seed, class_and_picture
from patchcanary.cli.terminal import printable, show_progress
from patchcanary.core.errors import PatchcanaryError


def bench(
    test: Annotated[list[str], Option(metavar="DATA", help="Photos to test on; repeatable.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where report.html and results.json go.")],
    train: Annotated[list[str] | None, Option(metavar="DATA", help="Photos to fit a guard and a patch on.")] = None,
    detector: DetectorName = DEFAULT_DETECTOR,
    guard: GuardPath = None,
    patch: Annotated[list[Path] | None, Option(metavar="PNG", help="A patch, or a folder of them; repeatable.")] = None,
    defence: Annotated[
        list[str] | None, Option(metavar="NAME", help="guard, grey-square, or checks such as canary,woodpecker@0.05.")
    ] = None,
    canary: Annotated[list[str] | None, Option(metavar="CLASS=PNG", help="An outside canary to compare.")] = None,
    woodpecker: Annotated[list[Path] | None, Option(metavar="PNG", help="An outside woodpecker to compare.")] = None,
    filler: Annotated[str, Option(help="inpaint, blank, diffusion or diffusion:MODEL.")] = "inpaint",
    protect: Protect = None,
    quick: Annotated[bool, Option("--quick", help="40 photos, one draw, short training.")] = False,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Measure attacks against defences. After a kill, the same command goes on."""
    if not patch and not train:
        raise PatchcanaryError("there is no attack to measure: give --patch, or --train to make one")
    from patchcanary.bench import preparing
    from patchcanary.bench.run import BenchPlan, run_bench
    from patchcanary.detectors import load_detector
    from patchcanary.guard.guard import Guard

    canaries = [class_and_picture(text) for text in canary or ()]
    preparing.require_disjoint(train or (), test)
    model = load_detector(detector, device=device)
    with show_progress() as progress:
        prepare = preparing.Preparation(train or (), model, protect or (), out, quick, seed, progress)
        loaded = Guard.load(model, guard or (prepare.guard() if train else None), protect=protect, filler=filler)
        if not patch:
            labels = [model.class_names[class_id] for class_id in loaded.examiner.protected]
            patch = [replace(prepare, detector=loaded.detector, protect=labels).patch()]
        size = {"draws": 1, "max_photos": 40} if quick else {}
        plan = BenchPlan(test, patch, defence or (), canaries, woodpecker or (), seed=seed, **size)
        results = run_bench(loaded, plan, out, progress)
    _print_summary(results["rows"])
    print(printable(f"Wrote {out / 'report.html'} and {out / 'results.json'}"))


def _print_summary(rows: list[dict[str, Any]]) -> None:
    table = Table("Attack", "Defence", "Hidden", "Recall", "False alarms", "Restored", box=None)
    for row in rows:
        if (row["rendering"], row["placement"]) == ("both", "centred"):
            success = row["counts"]["attack_success"]
            rates = (
                "-" if row[name] is None else f"{row[name]:.1%}" for name in ("recall", "false_alarms", "restored")
            )
            names = (Text(printable(row[name])) for name in ("attack", "defence"))
            table.add_row(*names, f"{success['count']:g}/{success['total']}", *rates)
    Console().print(table)
