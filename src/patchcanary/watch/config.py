"""The settings of `watch`. Values may hold passwords, so an error names the key and never the value."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, get_type_hints
from urllib.parse import quote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    create_model,
    model_validator,
)

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_toml
from patchcanary.media.connections import tls_context
from patchcanary.media.sources import IMAGE_SUFFIXES, find_sources
from patchcanary.media.streams import SCHEMES, is_live
from patchcanary.monitor.blindness import FROZEN_SECONDS
from patchcanary.watch.sinks.delivery import apprise_service

_MOST_LIVE_CAMERAS = 64
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NEEDED_ADDRESSES = {
    "mqtt_ca_file": ("mqtt", "mqtts://"),
    "home_assistant": ("mqtt", "mqtt"),
    "frigate_ca_file": ("frigate", "https://"),
    "frigate_pin": ("frigate", "https://"),
}
_HOST = re.compile(r"[\w.%:\[\]-]*")
_CREDENTIALS = re.compile(r"\w+://[^/?#]*@")


def _expanded(text: str) -> str:
    """The text with each `${NAME}` filled in from the environment."""
    if missing := [name for name in _VARIABLE.findall(text) if name not in os.environ]:
        raise ValueError(f"needs the environment variable {missing[0]}")
    text = text.strip()
    # Only a user and a password are escaped. Elsewhere, a / or a : in a variable is part of the address.
    secrets_end = found.end() if (found := _CREDENTIALS.match(text)) else 0
    secrets = _VARIABLE.sub(lambda variable: quote(os.environ[variable[1]], safe=""), text[:secrets_end])
    return secrets + _VARIABLE.sub(lambda variable: os.environ[variable[1]], text[secrets_end:])


def _address(text: str, schemes: Sequence[str]) -> str:
    with suppress(ValueError):
        parts = urlsplit(text)
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and text.isprintable():
            return text
    raise ValueError(f"must be {schemes[0]}://HOST..., with / ? and # in a password written as %2F %3F and %23")


def phone_address(text: str) -> str:
    """An Apprise address with its `${NAME}` filled in. Raises a `ValueError` that does not repeat the address."""
    if apprise_service(address := _expanded(text)) is None:
        raise ValueError("must be a whole Apprise address, such as ntfys://HOST/TOPIC or tgram://BOT_TOKEN/CHAT_ID")
    return address


def _source(value: object, info: ValidationInfo) -> str | list[Path]:
    """A live camera's address, or the files of a recording."""
    if isinstance(value, list) and value and all(isinstance(file, Path) for file in value):
        return value
    if type(value) not in (str, int):
        raise ValueError("must be text in quotes, or a webcam's number")
    if "://" in (text := _expanded(str(value))):
        return _address(text, SCHEMES)
    if is_live(text):
        return text
    if (path := _local_path(text, info)).is_dir() and (videos := _videos_in(str(path))):
        return videos
    if not path.is_file():
        raise ValueError("is not a file, a folder of videos, an address such as rtsp://HOST/PATH, or a webcam's number")
    if path.suffix.lower() in IMAGE_SUFFIXES - {".gif"}:
        raise ValueError("is a still picture, which cannot give an incident: use `patchcanary scan`")
    return [path.absolute()]


def _local_path(value: object, info: ValidationInfo) -> Path:
    """A path that starts from the TOML file's folder."""
    if not isinstance(value, str | Path) or "://" in str(value):
        raise ValueError("must be a path on this machine, not an address")
    if re.search(r"[\b\t\n\f\r]", str(value)):  # In double quotes, TOML reads D:\nvr with a line break.
        raise ValueError("holds a control character: write a path with backslashes in 'single quotes'")
    return Path((info.context or {}).get("folder", ""), Path(value).expanduser())


def _certificates(path: Path) -> Path:
    try:
        tls_context(path)
    except PatchcanaryError as error:
        raise ValueError(str(error)) from None
    return path


def _footage(path: Path) -> Path:
    if problem := next((source for source in find_sources([path]) if source.error), None):
        raise ValueError(f"names {problem.path}: {problem.error}")
    return path


def _writable_folder(path: Path) -> Path:
    existing = next(filter(os.path.exists, (path, *path.absolute().parents)))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"must be a folder that can be written to, and {existing} is not")
    return path


def _must_be(description: str, is_valid: Callable[[Any], object]) -> AfterValidator:
    def check(value: object) -> object:
        if not is_valid(value):
            raise ValueError(f"must be {description}")
        return value

    return AfterValidator(check)


def _is_zone(box: list[float]) -> bool:
    return len(box) == 4 and 0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1


LocalPath = Annotated[Path, BeforeValidator(_local_path)]
CaFile = Annotated[LocalPath, AfterValidator(_certificates)]
Pin = Annotated[
    str,
    # A browser or OpenSSL shows a fingerprint with a label and colons.
    AfterValidator(lambda text: re.sub(r"^sha-?256( fingerprint)?\s*[:=]|[:\s]", "", text.strip().lower())),
    _must_be("the certificate's SHA-256 fingerprint, of 64 hexadecimal digits", re.compile("[0-9a-f]{64}").fullmatch),
]
Host = Annotated[str, _must_be("only a host's name or IP address, such as 0.0.0.0 or ::", _HOST.fullmatch)]
Name = Annotated[str, _must_be("a name of 1 to 100 letters", lambda text: 0 < len(text) <= 100 and text.isprintable())]
Zone = Annotated[list[float], _must_be("[left, top, right, bottom], as shares of the picture from 0 to 1", _is_zone)]
WebAddress = Annotated[str, AfterValidator(lambda text: _address(_expanded(text), ("https", "http")))]
BrokerAddress = Annotated[str, AfterValidator(lambda text: _address(_expanded(text), ("mqtt", "mqtts")))]
Port = Annotated[int, Field(ge=1, le=65535)]
Topic = Annotated[str, Field(pattern=r"^[^+#\x00]+$")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class CameraConfig(BaseModel, frozen=True, extra="forbid", strict=True, hide_input_in_errors=True):
    """One `[cameras.NAME]` table."""

    source: Annotated[str | list[Path], PlainValidator(_source), Field(repr=False)]
    fps: Positive | None = None
    ignore: list[Zone] = []
    clean: Annotated[LocalPath, AfterValidator(_footage)] | None = None
    """Footage from this camera with no attack in it."""
    incident_on_missed: bool = False
    """Whether an object that stays missed, with no sign of an attack, is an incident and not only a notice."""
    frozen_seconds: Positive = FROZEN_SECONDS
    ca_file: CaFile | None = None
    pin: Pin | None = None
    frigate_camera: Name | None = None

    @property
    def is_live(self) -> bool:
        """Whether `source` is a live camera's address. If not, it is the files of a recording."""
        return isinstance(self.source, str)

    @model_validator(mode="after")
    def _check_certificate_keys(self) -> "CameraConfig":
        if self.ca_file and self.pin:
            raise ValueError("has both a ca_file and a pin: keep one")
        # A key that is silently unused would let the user believe in a protection that is not there.
        if (self.ca_file or self.pin) and not str(self.source).lower().startswith(("rtsps:", "rtmps:", "https:")):
            raise ValueError("has a ca_file or a pin, so its source must be rtsps://, rtmps:// or https://")
        return self


class WatchConfig(BaseModel, frozen=True, extra="forbid", strict=True, hide_input_in_errors=True):
    """The TOML file, without the detector's keys: `read_config` adds those."""

    cameras: dict[Name, CameraConfig] = Field(min_length=1)
    guard: LocalPath | None = None
    checks: str | list[str] | None = None
    protect: str | list[str] | None = None
    false_alarms: float | None = None
    fps: Positive | None = None
    """The frames of each camera to check in a second, on average."""
    timeout: Positive = 5
    check_timeout: Positive | None = None
    ca_file: CaFile | None = None
    out: Annotated[LocalPath, AfterValidator(_writable_folder)] = Path("patchcanary-watch")
    evidence_megabytes: Positive = 500
    video: bool = False
    video_megabytes: Positive = 5000
    webhook: WebAddress | None = Field(default=None, repr=False)
    notify: Annotated[
        list[Annotated[str, AfterValidator(phone_address)]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = Field(default=[], repr=False)
    notify_notices: bool = False
    mqtt: BrokerAddress | None = Field(default=None, repr=False)
    mqtt_topic: Topic = "patchcanary"
    mqtt_ca_file: CaFile | None = None
    home_assistant: bool = False
    home_assistant_prefix: Topic = "homeassistant"
    frigate: WebAddress | None = Field(default=None, repr=False)
    frigate_ca_file: CaFile | None = None
    frigate_pin: Pin | None = None
    metrics_host: Host = "127.0.0.1"
    metrics_port: Port | None = None
    web_host: Host = "127.0.0.1"
    web_port: Port | None = None

    @model_validator(mode="after")
    def _check_keys_together(self) -> "WatchConfig":
        if sum(camera.is_live for camera in self.cameras.values()) > _MOST_LIVE_CAMERAS:
            raise ValueError(f"there are more than {_MOST_LIVE_CAMERAS} live cameras: share them between several runs")
        for key, (address, start) in _NEEDED_ADDRESSES.items():
            if getattr(self, key) and not (getattr(self, address) or "").lower().startswith(start):
                raise ValueError(f"key {key!r} needs an address under {address!r} that starts with {start}")
        if self.web_port and self.web_port == self.metrics_port:
            raise ValueError("key 'web_port' must differ from the metrics_port, which needs no token")
        return self


def read_config(
    sources: Sequence[str], options: dict[str, Any], detector_options: type | None = None, camera: str | None = None
) -> WatchConfig:
    """The settings in one TOML file, or those for a list of sources. The command line's `options` win over the file.

    Each field of the dataclass `detector_options` is a further key. With `camera`, the sources are that one camera.
    """
    types, extra = (get_type_hints(detector_options), fields(detector_options)) if detector_options else ({}, ())
    keys: dict[str, Any] = {field.name: (types[field.name], field.default) for field in extra}
    model = create_model("WatchConfig", __base__=WatchConfig, **keys)
    if not any(source.lower().endswith(".toml") and not is_live(source) for source in sources):
        return _validated(model, {"cameras": _cameras_of(sources, camera), **options}, Path(), "")
    if len(sources) > 1 or camera is not None:
        raise PatchcanaryError("a TOML file names all the cameras: give it alone")
    values = read_toml(path := Path(sources[0]))
    for key in ("detector", "names"):  # These may also be a hub's name or a list of classes.
        if isinstance(name := values.get(key), str) and os.path.exists(local := path.parent / Path(name).expanduser()):  # noqa: PTH110
            values[key] = str(local)
    absolute = {key: value.absolute() if isinstance(value, Path) else value for key, value in options.items()}
    return _validated(model, values | absolute, path.parent, f"{path}: ")


def _cameras_of(sources: Sequence[str], joined_as: str | None) -> dict[str, dict[str, object]]:
    """The `cameras` table. A camera is named after its file, or numbered, since an address may hold a secret."""
    groups = [_videos_in(source) for source in sources]
    if joined_as is not None:
        if len(sources) > 1 and not all(groups):
            raise PatchcanaryError(f"--camera joins only videos, and source {groups.index([]) + 1} holds none")
        return {joined_as: {"source": sorted(set(chain(*groups)), key=_natural_order) or sources[0]}}
    cameras: dict[str, dict[str, object]] = {}
    for given, videos in zip(sources, groups, strict=True):
        for video in videos or (None,):
            number = len(cameras) + 1
            name = video.stem[:90] if video and video.stem.isprintable() else f"camera{number}"
            while name in cameras:
                name += f"-{number}"
            cameras[name] = {"source": [video] if video else given}
    return cameras


def _videos_in(source: str) -> list[Path]:
    """The videos that a file, a folder or a glob stands for, in natural order."""
    found = [] if is_live(source) else find_sources([source])
    for file in found:
        # A mistyped address may hold a password, so an error repeats only what is plainly a file's or a folder's name.
        if file.error and (len(found) > 1 or ("@" not in source and (file.is_video or file.path.is_dir()))):
            raise PatchcanaryError(f"{file.path}: {file.error}")
    return sorted((file.path.absolute() for file in found if file.is_video and not file.error), key=_natural_order)


def _natural_order(path: Path) -> tuple[list[str | int], Path]:
    """A sort key that compares runs of digits as numbers, so that part9 comes before part10."""
    pieces = re.split(r"(\d+)", str(path.with_suffix("")).casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path


def _validated(model: type[WatchConfig], values: dict[str, Any], folder: Path, prefix: str) -> WatchConfig:
    try:
        return model.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling is the cause.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    keys = [key for key in problem["loc"] if isinstance(key, str) and key != "[key]"]
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not keys:
        raise PatchcanaryError(prefix + reason)
    of_camera = keys[0] == "cameras" and len(keys) > 1
    where = f"camera {keys[1]!r}" + "".join(f", key {key!r}" for key in keys[2:]) if of_camera else f"key {keys[0]!r}"
    if problem["type"] == "extra_forbidden":
        reason = f"is unknown: choose from {', '.join((CameraConfig if of_camera else model).model_fields)}"
    elif problem["type"] in ("model_type", "dict_type") or keys == ["cameras"]:
        reason = 'must be a table: write [cameras.NAME], and under it source = "..."'
    elif problem["type"] == "missing":
        reason = "is missing"
    elif problem["type"] in ("float_type", "int_type", "bool_type") and isinstance(problem["input"], str):
        reason += ", written without quotes"
    raise PatchcanaryError(f"{prefix}{where} {reason}")
