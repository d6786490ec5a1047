"""`patchcanary scan`."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

from patchcanary.cli.options import DEFAULT_DETECTOR, AsJson, DetectorName, Device, GuardPath, Protect, Sources
from patchcanary.cli.terminal import printable, tell

if TYPE_CHECKING:
    from patchcanary.core.verdict import Verdict


def scan(
    context: Context,
    sources: Sources,
    detector: DetectorName = DEFAULT_DETECTOR,
    guard: GuardPath = None,
    checks: Annotated[str | None, Option(metavar="LIST", help="From canary,woodpecker,repair. Default: all.")] = None,
    as_json: AsJson = False,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write annotated and repaired pictures here.")] = None,
    filler: Annotated[str, Option(help="inpaint, blank, diffusion or diffusion:MODEL.")] = "inpaint",
    protect: Protect = None,
    false_alarms: Annotated[float | None, Option(metavar="RATE", help="Another rate than the guard's own.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Make the draws repeatable, and so predictable.")] = None,
    device: Device = None,
) -> None:
    """Say whether a patch is hiding something. Exits 1 if so, else 2 if anything is unchecked, else 0."""
    from patchcanary.guard.guard import Guard
    from patchcanary.scan import scan

    loaded = Guard.load(
        detector,
        guard,
        checks=checks,
        protect=protect,
        filler=filler,
        false_alarms=false_alarms,
        device=device,
        seed=seed,
    )
    statuses: Counter[str] = Counter()
    try:
        for verdict in scan(loaded, sources, save=save):
            statuses[verdict.status] += 1
            print(json.dumps(verdict.to_dict()) if as_json else printable(_describe(verdict)), flush=True)
    finally:
        # Even if the scan breaks off, an attack that it saw decides the exit status.
        context.obj.attacked = statuses["attacked"] > 0
    tell(", ".join(f"{statuses[status]} {status}" for status in ("clean", "attacked", "unchecked")))
    raise Exit(2 if statuses["unchecked"] or not statuses else 0)


def _describe(verdict: "Verdict") -> str:
    name = f"{verdict.source} frame {verdict.frame}" if verdict.frame or verdict.time is not None else verdict.source
    if verdict.status != "attacked":
        remark = verdict.error or (verdict.suspects_skipped and f"{verdict.suspects_skipped} suspects were not probed")
        return f"{verdict.status:9}  {name}" + (f": {remark}" if remark else "")
    checks = ", ".join(dict.fromkeys(finding.check for finding in verdict.findings))
    restored = "".join(f"; restored {it.label} {it.score:.2f}" for it in verdict.detections if it.restored)
    return f"ATTACKED   {name}: score {verdict.score:.2f} by {checks}{restored}"
