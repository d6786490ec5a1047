"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from patchcanary.core.errors import PatchcanaryError

if TYPE_CHECKING:
    from patchcanary.detectors.base import Detector
    from patchcanary.guard.guard import Guard

DEFAULT_DETECTOR = "facebook/detr-resnet-50"

Data = Annotated[list[str], Argument(metavar="DATA...", help="Photos, folders, globs or videos. No labels.")]
Sources = Annotated[list[str], Argument(metavar="SOURCE...", help="Images, folders, globs or videos.")]
GuardPath = Annotated[Path | None, Option("--guard", metavar="FILE", help="A file from `fit`. Default: a starter.")]
Protect = Annotated[list[str] | None, Option(metavar="CLASS", help="A class to protect; repeatable. Default: person.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object per line.")]
Minutes = Annotated[float, Option(min=0.001, help="Minutes of training.")]
Seed = Annotated[int, Option(min=0, help="Seed of the random draws.")]
Checks = Annotated[str | None, Option(metavar="LIST", help="From canary,woodpecker,repair. Default: all.")]
FillerName = Annotated[str, Option(help="inpaint, blank, diffusion or diffusion:MODEL.")]
FalseAlarms = Annotated[float | None, Option(metavar="RATE", help="Another rate than the guard's own.")]
RayAddress = Annotated[str | None, Option(metavar="ADDRESS", help="Spread the work over Ray: local, or HOST:PORT.")]
Notify = Annotated[
    list[str] | None, Option(metavar="APPRISE_URL", help="Alert a phone, as ntfys://HOST/TOPIC. May be repeated.")
]
OptionalSeed = Annotated[int | None, Option(min=0, help="Make the draws repeatable, and so predictable.")]


def _option(help: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="Detector")


@dataclass(frozen=True)
class DetectorOptions:
    """The options that say which detector to load, and how."""

    detector: Annotated[
        str | None,
        _option(
            f"A .pt, .onnx, .tflite or .xml file, a Hugging Face name or torchvision:NAME. Default: {DEFAULT_DETECTOR}",
            "D",
        ),
    ] = None
    confidence: Annotated[
        float | None, _option("The score that your system detects at. Default: the guard's.", "C")
    ] = None
    size: Annotated[int | None, _option("The longer side of the detector's input. Default: the guard's.", "N")] = None
    runtime: Annotated[str | None, _option("torch, onnxruntime or openvino. Default: the file's own.", "NAME")] = None
    half: Annotated[bool, _option("Half precision, where the hardware has it.", None, "--half")] = False
    device: Annotated[str | None, _option("cpu, cuda, cuda:1, ... CUDA is used when present.", "NAME")] = None
    head: Annotated[str | None, _option("An ambiguous export's layout, or nms-free for a .pt.", "NAME")] = None
    names: Annotated[str | None, _option("An export's classes: a label file, or a,b,c.", "FILE")] = None
    anchors: Annotated[str | None, _option("The anchors of a raw YOLO head not trained on COCO.", "W,H,...")] = None
    convention: Annotated[
        str | None,
        _option("An export's input and boxes, such as bgr,0..255. Skips the test that it sees a person.", "WORDS"),
    ] = None

    def load(self) -> "Detector":
        """The detector that these options describe."""
        from patchcanary.detectors import load_detector

        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        if self.anchors is not None:
            try:
                given["anchors"] = [float(value) for value in self.anchors.replace(",", " ").split()]
            except ValueError:
                raise PatchcanaryError(f"--anchors takes numbers such as 1.08,1.19, not {self.anchors!r}") from None
        return load_detector(given.pop("detector", DEFAULT_DETECTOR), **given)

    def load_guard(
        self, guard: Path | None, adapt: "Callable[[Detector], Detector] | None" = None, **settings: Any
    ) -> "Guard":
        """`Guard.load` for this detector, after `adapt`. Mistakes are reported before the detector's slow loading."""
        from patchcanary.guard.calibration import check_rate
        from patchcanary.guard.guard import Guard
        from patchcanary.guard.matching import read_given
        from patchcanary.guard.settings import parse_checks
        from patchcanary.repair.fillers import make_filler

        for name, check in (("checks", parse_checks), ("false_alarms", check_rate)):
            if settings.get(name) is not None:
                check(settings[name])
        if not (filler := settings.get("filler", "inpaint")).startswith("diffusion"):
            make_filler(filler)
        read_given(guard)
        return Guard.load(adapt(self.load()) if adapt else self.load(), guard, **settings)


def with_detector(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of `DetectorOptions` in place of the command's `model`.

    Where a command has its own option of the same name, such as a patch's `size`, the command's option is kept.
    """
    own = [option for name, option in inspect.signature(command).parameters.items() if name != "model"]
    taken = {option.name for option in own}
    shared = [option for name, option in inspect.signature(DetectorOptions).parameters.items() if name not in taken]

    @functools.wraps(command)
    def call(**options: Any) -> None:
        model = DetectorOptions(**{option.name: options.pop(option.name) for option in shared})
        command(model=model, **options)

    parameters = [option.replace(kind=option.KEYWORD_ONLY) for option in (*own, *shared)]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {option.name: option.annotation for option in parameters}
    return call


def class_and_picture(text: str) -> tuple[str, Path]:
    """The two parts of CLASS=PICTURE."""
    label, _, path = text.partition("=")
    if not label or not path:
        raise PatchcanaryError(f"give a canary as CLASS=PICTURE, such as zebra=zebra.png, not {text!r}")
    return label, Path(path).expanduser()
