"""`patchcanary scan`."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Exit, Option

from patchcanary.cli import options
from patchcanary.cli.options import DetectorOptions, with_detector
from patchcanary.cli.terminal import printable, tell
from patchcanary.core.errors import PatchcanaryError

if TYPE_CHECKING:
    from patchcanary.guard.guard import Guard


@with_detector
def scan(
    model: DetectorOptions,
    context: Context,
    sources: options.Sources,
    guard: options.GuardPath = None,
    checks: options.Checks = None,
    as_json: options.AsJson = False,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write annotated and repaired pictures here.")] = None,
    filler: options.FillerName = "inpaint",
    protect: options.Protect = None,
    false_alarms: options.FalseAlarms = None,
    seed: options.OptionalSeed = None,
    ray: options.RayAddress = None,
) -> None:
    """Say whether a patch is hiding something. Exits 1 if so, else 2 if anything is unchecked, else 0."""
    from patchcanary.scan import scan
    from patchcanary.scan.cluster import scan_on_ray

    if ray and save:
        raise PatchcanaryError("--save is not available with --ray: scan the attacked files again to save them")
    make_guard = partial(
        _load, model, guard=guard, checks=checks, protect=protect, filler=filler, false_alarms=false_alarms, seed=seed
    )
    # Also with Ray, so that a mistake gets its one line here and not a traceback from a worker.
    loaded = make_guard()
    lines = scan_on_ray(make_guard, sources, ray) if ray else (it.to_dict() for it in scan(loaded, sources, save=save))
    statuses: Counter[str] = Counter()
    try:
        for line in lines:
            statuses[line["status"]] += 1
            print(json.dumps(line) if as_json else printable(_describe(line)), flush=True)
    finally:
        # Even if the scan breaks off, an attack that it saw decides the exit status.
        context.obj.attacked = statuses["attacked"] > 0
    tell(", ".join(f"{statuses[status]} {status}" for status in ("clean", "attacked", "unchecked")))
    raise Exit(2 if statuses["unchecked"] or not statuses else 0)


def _load(model: DetectorOptions, **settings: Any) -> "Guard":
    from patchcanary.guard.guard import Guard

    return Guard.load(model.load(), **settings)


def _describe(line: dict[str, Any]) -> str:
    name = f"{line['source']} frame {line['frame']}" if line["frame"] or "time" in line else line["source"]
    if line["status"] != "attacked":
        remark = line["error"] or (line["suspects_skipped"] and f"{line['suspects_skipped']} suspects were not probed")
        return f"{line['status']:9}  {name}" + (f": {remark}" if remark else "")
    checks = ", ".join(dict.fromkeys(finding["check"] for finding in line["findings"]))
    restored = "".join(f"; restored {it['label']} {it['score']:.2f}" for it in line["detections"] if it["restored"])
    return f"ATTACKED   {name}: score {line['score']:.2f} by {checks}{restored}"
