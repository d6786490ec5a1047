"""`patchcanary selftest`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from patchcanary.cli import options
from patchcanary.cli.options import DEFAULT_DETECTOR, DetectorOptions, with_detector
from patchcanary.cli.terminal import printable, show_progress, tell
from patchcanary.core.errors import PatchcanaryError


@with_detector
def selftest(
    model: DetectorOptions,
    clip: Annotated[str, Argument(metavar="CLIP", help="A video from your camera, with no attack in it.")],
    out: Annotated[Path, Option(metavar="DIR", help="For report.html and selftest.json.")] = Path(
        "patchcanary-selftest"
    ),
    guard: options.GuardPath = None,
    protect: options.Protect = None,
    minutes: Annotated[float, Option(min=0.01, help="About how long it may take. More gives more cases.")] = 3.5,
    seed: options.OptionalSeed = None,
) -> None:
    """Attack your own footage, and say whether the guard is ready for it. Exits 2 if protection was not shown."""
    from patchcanary.guard.guard import Guard
    from patchcanary.guard.matching import read_given
    from patchcanary.media.outputs import OutputFolder
    from patchcanary.selftest.run import DATA, PAGE, answers, run_selftest

    path = _video_at(clip)
    read_given(guard)
    if (OutputFolder(out).path / PAGE).exists() and not (out / DATA).exists():
        raise PatchcanaryError(f"{out} holds a {PAGE} that is not a selftest's: name another folder")
    tell(printable(f"Loading {model.detector or DEFAULT_DETECTOR}"))
    loaded = Guard.load(model.load(), guard, protect=protect, seed=seed)
    with show_progress() as progress:
        results = run_selftest(loaded, path, out, minutes=minutes, progress=progress)
    steps = [f"Next step {number}: {step}" for number, step in enumerate(results.next_steps, 1)]
    lines = [f"Verdict: {results.verdict}.", *results.findings, *steps, "", *answers(results), *results.notes]
    print(*map(printable, [*lines, f"Wrote {out / PAGE}"]), sep="\n")
    raise Exit(2 if results.verdict == "not shown" else 0)


def _video_at(name: str) -> Path:
    """The path of the one readable video that `name` leads to. It is checked before the detector loads."""
    from patchcanary.media.sources import find_sources, read_frames

    if "://" in name:
        raise PatchcanaryError("selftest takes a file: record a minute of the camera first")
    source, *others = find_sources([name])
    if others:
        raise PatchcanaryError(f"{name} holds several files: give one video")
    if source.content == "image":
        raise PatchcanaryError(f"{name} is a still picture: give a video, or use `patchcanary scan`")
    error = None
    for frame in read_frames(source):
        if not (error := frame.error):
            return source.path
    raise PatchcanaryError(f"{source.path}: {error}")
