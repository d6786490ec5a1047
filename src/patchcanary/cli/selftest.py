"""`patchcanary selftest`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
    """Attack your own footage, and report what the guard catches, raises falsely and costs."""
    from patchcanary.guard.guard import Guard
    from patchcanary.guard.matching import read_given
    from patchcanary.selftest.answers import answers
    from patchcanary.selftest.report import PAGE, prepare_folder

    path = _video_at(clip)
    read_given(guard)
    prepare_folder(out)
    tell(printable(f"Loading {model.detector or DEFAULT_DETECTOR}"))
    loaded = Guard.load(model.load(), guard, protect=protect, seed=seed)

    from patchcanary.selftest.run import run_selftest

    with show_progress() as progress:
        results = run_selftest(loaded, path, out, minutes=minutes, progress=progress)
    lines = [f"{it.question}: {it.figure}. {it.detail} {it.caveat}".strip() for it in answers(results)]
    print(*map(printable, [*lines, *results.notes, f"Wrote {out / PAGE}"]), sep="\n")


def _video_at(name: str) -> Path:
    """Checked before the detector loads, which takes seconds."""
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
