"""`patchcanary demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from patchcanary.cli.options import DEFAULT_DETECTOR, DetectorName, Device, GuardPath
from patchcanary.cli.terminal import printable, show_progress, tell
from patchcanary.core.errors import PatchcanaryError


def demo(
    detector: DetectorName = DEFAULT_DETECTOR,
    out: Annotated[Path, Option(metavar="DIR", help="Where demo.png goes.")] = Path("patchcanary-demo"),
    guard: GuardPath = None,
    device: Device = None,
) -> None:
    """Hide a person with a real patch, catch it, and draw the result."""
    tell(printable(f"Loading {detector}"))
    from patchcanary.demo import run_demo
    from patchcanary.guard.guard import Guard

    loaded = Guard.load(detector, guard, device=device, seed=0)
    with show_progress() as progress:
        story = run_demo(loaded, out, progress)
    print(*story.lines, printable(f"Wrote {story.picture}"), sep="\n")
    if not story.succeeded:
        raise PatchcanaryError("the demo did not go as it should with this detector: see the lines above")
