"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from patchcanary.core.errors import PatchcanaryError

DEFAULT_DETECTOR = "facebook/detr-resnet-50"

DetectorName = Annotated[
    str, Option("--detector", metavar="D", help="An Ultralytics .pt file, or a Hugging Face name or folder.")
]
Data = Annotated[list[str], Argument(metavar="DATA...", help="Photos, folders, globs or videos. No labels.")]
Sources = Annotated[list[str], Argument(metavar="SOURCE...", help="Images, folders, globs or videos.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... CUDA is used when present.")]
GuardPath = Annotated[Path | None, Option("--guard", metavar="FILE", help="A file from `fit`. Default: a starter.")]
Protect = Annotated[list[str] | None, Option(metavar="CLASS", help="A class to protect; repeatable. Default: person.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object per line.")]
Minutes = Annotated[float, Option(min=0.001, help="Minutes of training.")]
Seed = Annotated[int, Option(min=0, help="Seed of the random draws.")]


def class_and_picture(text: str) -> tuple[str, Path]:
    label, _, path = text.partition("=")
    if not label or not path:
        raise PatchcanaryError(f"give a canary as CLASS=PICTURE, such as zebra=zebra.png, not {text!r}")
    return label, Path(path).expanduser()
