"""What to watch and whom to tell. Values may hold passwords, so a message names the key and never the value."""

import os
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_type_hints
from urllib.parse import quote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_toml
from patchcanary.media.sources import IMAGE_SUFFIXES, find_sources
from patchcanary.media.streams import SCHEMES, is_live
from patchcanary.media.tls import tls_context
from patchcanary.monitor.blindness import FROZEN_SECONDS
from patchcanary.watch.sinks.phones import apprise_service

MAX_CAMERAS = 64
_LONGEST_LIVE_CHECK, _LONGEST_FILE_CHECK = 10.0, 60.0
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NEEDED_ADDRESSES = {
    "mqtt_ca_file": ("mqtt", "mqtts://"),
    "home_assistant": ("mqtt", "mqtt"),
    "frigate_ca_file": ("frigate", "https://"),
    "frigate_pin": ("frigate", "https://"),
}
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


def _web_address(text: str) -> str:
    parts = urlsplit(_address(_expanded(text), ("https", "http")))
    # As a browser does with a space or an accent.
    path, query = (quote(it, safe=string.punctuation) for it in (parts.path, parts.query))
    return parts._replace(path=path, query=query).geturl()


def _broker(text: str) -> str:
    return _address(_expanded(text), ("mqtt", "mqtts"))


def phone_address(text: str) -> str:
    """An Apprise address with its `${NAME}` filled in. Raises `ValueError`, which does not repeat it."""
    if apprise_service(address := _expanded(text)) is None:
        raise ValueError("must be a whole Apprise address, such as ntfys://HOST/TOPIC or tgram://BOT_TOKEN/CHAT_ID")
    return address


def _host(text: str) -> str:
    if not re.fullmatch(r"[\w.%:\[\]-]*", text):
        raise ValueError("must be only a host's name or IP address, such as 127.0.0.1, 0.0.0.0 or ::")
    return text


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


def _certificates(path: Path) -> Path:
    try:
        tls_context(path)
    except PatchcanaryError as error:
        raise ValueError(str(error)) from None
    return path


def _pin(text: str) -> str:
    """As a browser or OpenSSL shows it, with or without a label and colons."""
    digits = re.sub(r"^sha-?256( fingerprint)?\s*[:=]|[:\s]", "", text.strip().lower())
    if not re.fullmatch(r"[0-9a-f]{64}", digits):
        raise ValueError("must be the certificate's SHA-256 fingerprint, which has 64 hexadecimal digits")
    return digits


def _footage(path: Path) -> Path:
    if problem := next((source for source in find_sources([path]) if source.error), None):
        raise ValueError(f"names {problem.path}: {problem.error}")
    return path


def _writable_folder(path: Path) -> Path:
    existing = next(it for it in (path, *path.absolute().parents) if os.path.exists(it))  # noqa: PTH110
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"must be a folder that can be written to, and {existing} is not")
    return path


LocalPath = Annotated[Path, Field(strict=False), BeforeValidator(_not_an_address), AfterValidator(_beside_the_file)]
CaFile = Annotated[LocalPath, AfterValidator(_certificates)]
Pin = Annotated[str, AfterValidator(_pin)]
Host = Annotated[str, AfterValidator(_host)]
Port = Annotated[int, Field(ge=1, le=65535)]
Topic = Annotated[str, Field(pattern=r"^[^+#\x00]+$")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Table(BaseModel, frozen=True, extra="forbid", strict=True, hide_input_in_errors=True):
    pass


class Camera(_Table, frozen=True):
    """One `[cameras.NAME]` table."""

    source: Annotated[
        str, BeforeValidator(lambda it: str(it) if type(it) is int else it), AfterValidator(_source), Field(repr=False)
    ]
    fps: Positive | None = None
    ignore: list[Annotated[list[float], AfterValidator(_zone)]] = []
    clean: Annotated[LocalPath, AfterValidator(_footage)] | None = None
    """Footage from this camera with no attack in it."""
    incident_on_missed: bool = False
    """Whether an object that stays missed, with no sign of an attack, is an incident and not only a notice."""
    frozen_seconds: Positive = FROZEN_SECONDS
    ca_file: CaFile | None = None
    pin: Pin | None = None
    frigate_camera: Annotated[str, AfterValidator(_name)] | None = None

    @model_validator(mode="after")
    def _trust_applies(self) -> "Camera":
        if self.ca_file and self.pin:
            raise ValueError("has both a ca_file and a pin: keep one")
        # Otherwise the user would believe in a protection that is not there.
        if (self.ca_file or self.pin) and not self.source.lower().startswith(("rtsps:", "rtmps:", "https:")):
            raise ValueError("has a ca_file or a pin, so its source must be rtsps://, rtmps:// or https://")
        return self


class WatchConfig(_Table, frozen=True):
    """The TOML file, without the detector's keys: `read_config` adds those."""

    cameras: dict[Annotated[str, AfterValidator(_name)], Camera] = Field(min_length=1, max_length=MAX_CAMERAS)
    guard: LocalPath | None = None
    checks: str | list[str] | None = None
    protect: str | list[str] | None = None
    false_alarms: float | None = None
    fps: Positive | None = None
    """The most frames of each camera to check in a second, on average."""
    timeout: Positive = 5
    check_timeout: Positive | None = None
    ca_file: CaFile | None = None
    out: Annotated[LocalPath, AfterValidator(_writable_folder)] = Path("patchcanary-watch")
    evidence_megabytes: Positive = 500
    video: bool = False
    video_megabytes: Positive = 5000
    webhook: Annotated[str, AfterValidator(_web_address)] | None = Field(default=None, repr=False)
    notify: Annotated[
        list[Annotated[str, AfterValidator(phone_address)]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = Field(default=[], repr=False)
    notify_notices: bool = False
    mqtt: Annotated[str, AfterValidator(_broker)] | None = Field(default=None, repr=False)
    mqtt_topic: Topic = "patchcanary"
    mqtt_ca_file: CaFile | None = None
    home_assistant: bool = False
    home_assistant_prefix: Topic = "homeassistant"
    frigate: Annotated[str, AfterValidator(_web_address)] | None = Field(default=None, repr=False)
    frigate_ca_file: CaFile | None = None
    frigate_pin: Pin | None = None
    metrics_host: Host = "127.0.0.1"
    metrics_port: Port | None = None
    web_host: Host = "127.0.0.1"
    web_port: Port | None = None

    @field_validator(*_NEEDED_ADDRESSES)
    @classmethod
    def _has_its_address(cls, value: object, info: ValidationInfo) -> object:
        key, start = _NEEDED_ADDRESSES[str(info.field_name)]
        if value and not (info.data.get(key) or "").lower().startswith(start):
            raise ValueError(f"needs an address under {key!r} that starts with {start}")
        return value

    @field_validator("web_port")
    @classmethod
    def _shares_a_host(cls, port: int | None, info: ValidationInfo) -> int | None:
        # On one port, the metrics would be open wherever the page is.
        if (
            port
            and port == info.data.get("metrics_port")
            and info.data.get("web_host") != info.data.get("metrics_host")
        ):
            raise ValueError("is also the metrics_port, so web_host and metrics_host must be the same")
        return port

    @property
    def longest_check(self) -> float:
        """Seconds without a verdict after which the detector counts as hung. A file can wait for a slow one."""
        has_live_camera = any(is_live(camera.source) for camera in self.cameras.values())
        return self.check_timeout or (_LONGEST_LIVE_CHECK if has_live_camera else _LONGEST_FILE_CHECK)


def read_config(sources: Sequence[str], options: dict[str, Any], detector_options: type | None = None) -> WatchConfig:
    """From one TOML file, or from sources. The `options` of the command line win over the file.

    Each field of the dataclass `detector_options` is a further key, and a further attribute of the result.
    """
    model = _with_keys_of(detector_options) if detector_options else WatchConfig
    if len(sources) > 1 or is_live(sources[0]) or not sources[0].lower().endswith(".toml"):
        return _validated(model, {"cameras": _named(sources), **options}, Path(), "")
    path = Path(sources[0])
    values = read_toml(path)
    for key in ("detector", "names"):
        if isinstance(name := values.get(key), str) and os.path.exists(local := path.parent / Path(name).expanduser()):  # noqa: PTH110
            values[key] = str(local)
    absolute = {key: value.absolute() if isinstance(value, Path) else value for key, value in options.items()}
    return _validated(model, values | absolute, path.parent, f"{path}: ")


def _with_keys_of(options: type) -> type[WatchConfig]:
    types = get_type_hints(options)
    keys: dict[str, Any] = {field.name: (types[field.name], field.default) for field in fields(options)}
    return create_model("WatchConfig", __base__=WatchConfig, **keys)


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


def _validated(model: type[WatchConfig], values: dict[str, Any], folder: Path, prefix: str) -> WatchConfig:
    try:
        return model.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling is the cause.
        problem = min(error.errors(), key=lambda it: it["type"] != "extra_forbidden")
    keys = [key for key in problem["loc"] if isinstance(key, str) and key != "[key]"]
    of_camera = keys[0] == "cameras" and len(keys) > 1
    where = f"camera {keys[1]!r}" + "".join(f", key {it!r}" for it in keys[2:]) if of_camera else f"key {keys[0]!r}"
    if problem["type"] == "extra_forbidden":
        reason = f"is unknown: choose from {', '.join((Camera if of_camera else model).model_fields)}"
    elif problem["type"] == "too_long":
        reason = f"has more than {MAX_CAMERAS}: share them between several runs"
    elif problem["type"] in ("model_type", "dict_type") or keys == ["cameras"]:
        reason = 'must be a table: write [cameras.NAME], and under it source = "..."'
    elif problem["type"] == "missing":
        reason = "is missing"
    else:
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    raise PatchcanaryError(f"{prefix}{where} {reason}")
