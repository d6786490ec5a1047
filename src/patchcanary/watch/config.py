"""What to watch and whom to tell. Values may hold passwords, so a message names the key and never the value."""

import os
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_toml
from patchcanary.media.sources import IMAGE_SUFFIXES, find_sources
from patchcanary.media.streams import SCHEMES, is_live

MAX_CAMERAS = 64
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_CREDENTIALS = re.compile(r"\w+://[^/?#]*@")


def _expanded(text: str) -> str:
    if missing := [name for name in _VARIABLE.findall(text) if name not in os.environ]:
        raise ValueError(f"needs the environment variable {missing[0]}")
    text = text.strip()
    # Only a user and a password are escaped: elsewhere a / or a : in a variable means what it says.
    secrets_end = found.end() if (found := _CREDENTIALS.match(text)) else 0
    return _VARIABLE.sub(
        lambda it: quote(os.environ[it[1]], safe="") if it.start() < secrets_end else os.environ[it[1]], text
    )


def _beside_the_file(path: str | Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", ""), Path(path).expanduser())


def _address(text: str, schemes: Sequence[str]) -> str:
    with suppress(ValueError):
        parts = urlsplit(text)
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and text.isprintable():
            return text
    raise ValueError(f"must be {schemes[0]}://HOST..., with / ? and # in a password written as %2F %3F and %23")


def _webhook(text: str) -> str:
    parts = urlsplit(_address(_expanded(text), ("https", "http")))
    # As a browser does with a space or an accent.
    path, query = (quote(it, safe=string.punctuation) for it in (parts.path, parts.query))
    return parts._replace(path=path, query=query).geturl()


def _broker(text: str) -> str:
    return _address(_expanded(text), ("mqtt", "mqtts"))


def _source(text: str, info: ValidationInfo) -> str:
    text = _expanded(text)
    if "://" in text:
        return _address(text, SCHEMES)
    if is_live(text):
        return text
    if not (path := _beside_the_file(text, info)).is_file():
        raise ValueError("is not a file, an address such as rtsp://HOST/PATH, or a webcam's number")
    if path.suffix.lower() in IMAGE_SUFFIXES - {".gif"}:
        raise ValueError("is a still picture, which cannot give an incident: use `patchcanary scan`")
    return str(path.absolute())


def _zone(box: list[float]) -> list[float]:
    if len(box) != 4 or not (0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1):
        raise ValueError("must be [left, top, right, bottom], as shares of the picture from 0 to 1")
    return box


def _name(text: str) -> str:
    if not text or len(text) > 100 or not text.isprintable():
        raise ValueError("must be a printable name of 1 to 100 letters")
    return text


def _not_an_address(value: object) -> object:
    if isinstance(value, str) and "://" in value:
        raise ValueError("must be a path on this machine, not an address")
    return value


LocalPath = Annotated[Path, Field(strict=False), BeforeValidator(_not_an_address), AfterValidator(_beside_the_file)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Table(BaseModel, frozen=True, extra="forbid", strict=True, hide_input_in_errors=True):
    pass


class Camera(_Table, frozen=True):
    source: Annotated[
        str, BeforeValidator(lambda it: str(it) if type(it) is int else it), AfterValidator(_source), Field(repr=False)
    ]
    fps: Positive | None = None
    ignore: list[Annotated[list[float], AfterValidator(_zone)]] = []
    clean: LocalPath | None = None
    """Footage from this camera with no attack in it."""


class WatchConfig(_Table, frozen=True):
    cameras: dict[Annotated[str, AfterValidator(_name)], Camera] = Field(min_length=1, max_length=MAX_CAMERAS)
    detector: str | None = None
    guard: LocalPath | None = None
    runtime: str | None = None
    half: bool = False
    device: str | None = None
    head: str | None = None
    names: str | None = None
    anchors: str | None = None
    checks: str | list[str] | None = None
    protect: str | list[str] | None = None
    false_alarms: float | None = None
    fps: Positive | None = None
    """The most frames of each camera to check in a second, on average."""
    timeout: Positive = 5
    out: LocalPath = Path("patchcanary-watch")
    evidence_megabytes: Positive = 500
    video: bool = False
    webhook: Annotated[str, AfterValidator(_webhook)] | None = Field(default=None, repr=False)
    mqtt: Annotated[str, AfterValidator(_broker)] | None = Field(default=None, repr=False)
    mqtt_topic: str = Field(default="patchcanary", pattern=r"^[^+#\x00]+$")
    metrics_port: int | None = Field(default=None, ge=1, le=65535)
    metrics_host: str = "127.0.0.1"


def read_config(sources: Sequence[str], options: dict[str, Any]) -> WatchConfig:
    """From one TOML file, or from sources. The `options` of the command line win over the file."""
    if len(sources) > 1 or is_live(sources[0]) or not sources[0].lower().endswith(".toml"):
        return _validated({"cameras": _named(sources), **options}, Path(), "")
    path = Path(sources[0])
    values = read_toml(path)
    for key in ("detector", "names"):
        if isinstance(name := values.get(key), str) and os.path.exists(local := path.parent / Path(name).expanduser()):  # noqa: PTH110
            values[key] = str(local)
    absolute = {key: value.absolute() if isinstance(value, Path) else value for key, value in options.items()}
    return _validated(values | absolute, path.parent, f"{path}: ")


def _named(sources: Sequence[str]) -> dict[str, dict[str, str]]:
    """A file lends its name. Anything else gets a number, since any part of an address may be a secret."""
    cameras = {}
    for number, source in enumerate((it for given in sources for it in _videos_in(given)), 1):
        if source.lower().endswith(".toml") and not is_live(source):
            raise PatchcanaryError("a TOML file names all the cameras: give it alone")
        name = Path(source).stem[:90] if os.path.isfile(source) else ""  # noqa: PTH113
        name = name if name and name.isprintable() else f"camera{number}"
        while name in cameras:
            name += f"-{number}"
        cameras[name] = {"source": source}
    return cameras


def _videos_in(source: str) -> list[str]:
    """A folder or a glob stands for its videos."""
    found = [] if is_live(source) else find_sources([source])
    if len(found) > 1 and (unread := [it for it in found if it.error]):
        raise PatchcanaryError(f"{unread[0].path}: {unread[0].error}")
    # A mistyped address may hold a password, so only what is plainly a video's or a folder's name is repeated.
    if found and found[0].error and "@" not in source and (found[0].is_video or Path(source).is_dir()):
        raise PatchcanaryError(f"{found[0].path}: {found[0].error}")
    return [str(it.path) for it in found if it.is_video] or [source]


def _validated(values: dict[str, Any], folder: Path, prefix: str) -> WatchConfig:
    try:
        return WatchConfig.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling is the cause.
        problem = min(error.errors(), key=lambda it: it["type"] != "extra_forbidden")
    keys = [key for key in problem["loc"] if isinstance(key, str) and key != "[key]"]
    of_camera = keys[0] == "cameras" and len(keys) > 1
    where = f"camera {keys[1]!r}" + "".join(f", key {it!r}" for it in keys[2:]) if of_camera else f"key {keys[0]!r}"
    if problem["type"] == "extra_forbidden":
        reason = f"is unknown: choose from {', '.join((Camera if of_camera else WatchConfig).model_fields)}"
    elif problem["type"] == "too_long":
        reason = f"has more than {MAX_CAMERAS}: share them between several runs"
    elif problem["type"] in ("model_type", "dict_type") or keys == ["cameras"]:
        reason = 'must be a table: write [cameras.NAME], and under it source = "..."'
    elif problem["type"] == "missing":
        reason = "is missing"
    else:
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    raise PatchcanaryError(f"{prefix}{where} {reason}")
