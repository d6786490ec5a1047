"""`patchcanary demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from patchcanary.cli.options import DEFAULT_DETECTOR, DetectorOptions, GuardPath, with_detector
from patchcanary.cli.terminal import printable, show_progress, tell
from patchcanary.core.errors import PatchcanaryError


@with_detector
def demo(
    model: DetectorOptions,
    out: Annotated[Path, Option(metavar="DIR", help="Where demo.png goes.")] = Path("patchcanary-demo"),
    guard: GuardPath = None,
) -> None:
    """Hide a person with a real patch, catch it, and draw the result."""
    tell(printable(f"Loading {model.detector or DEFAULT_DETECTOR}"))
    from patchcanary.demo import run_demo
    from patchcanary.guard.guard import Guard

    loaded = Guard.load(model.load(), guard, seed=0)
    with show_progress() as progress:
        story = run_demo(loaded, out, progress)
    print(*story.lines, printable(f"Wrote {story.picture}"), sep="\n")
    if not story.succeeded:
        raise PatchcanaryError("the demo did not go as it should with this detector: see the lines above")
