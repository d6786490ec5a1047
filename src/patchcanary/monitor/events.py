"""The events that a monitor and `watch` report, and what each says in plain words."""

import json
import uuid
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from patchcanary.core.wording import counted

_MESSAGES = {
    "incident_started": "{object} is hidden from the detector",
    "object_missed": "the detector misses {object}, with no sign of an attack",
    "alarm_suppressed": "a dismissed false alarm came again",
    "camera_online": "the camera is online",
    "camera_offline": "the camera is offline: {reason}",
    "camera_blind": "the camera is blind: its picture is {reason}",
    "view_restored": "the camera sees again",
    "falling_behind": "the camera is checked too seldom or too late",
    "caught_up": "the camera is checked in time again",
    "check_failed": "frames cannot be checked: {reason}",
    "check_recovered": "frames are checked again",
    "file_unreadable": "{file} was not checked to its end: {reason}",
    "source_ended": "the video has ended: {checked} of {frames} frames were checked",
    "watch_started": "watching has started",
    "watch_stopped": "watching has stopped",
}
_ENDINGS = {
    "quiet": "the {label} is no longer {hidden}, or has left",
    "dismissed": "the incident was dismissed as a false alarm",
    "camera_blind": "the {label} may still be {hidden}, but the camera went blind",
    "camera_offline": "the {label} may still be {hidden}, but the camera went offline",
    "source_ended": "the {label} may still be {hidden}, but the video ended",
    "watch_stopped": "the {label} may still be {hidden}, but watching stopped",
    "interrupted": "the {label} may still be {hidden}, but watching was cut off",
}
EVENTS_FORMAT = 1
_COMMON_KEYS = ("format", "event", "id", "time", "camera", "message")


def message_of(event: str, details: Mapping[str, Any]) -> str:
    """One sentence, with no capital or full stop.

    >>> message_of("incident_started", {"label": "person", "checks": ["canary"]})
    'a person is hidden from the detector'
    """
    label = str(details.get("label") or "object")
    text = _ENDINGS.get(str(details.get("reason"))) if event == "incident_ended" else _MESSAGES.get(event)
    hidden = "missed" if details.get("cause") == "missed" else "hidden"
    if event == "incident_started" and hidden == "missed":
        text = _MESSAGES["object_missed"]
    words = defaultdict(lambda: "unknown", details, label=label, hidden=hidden, object=counted(1, label, article=True))
    return text.format_map(words) if text else event.replace("_", " ")


@dataclass(frozen=True)
class Event:
    """One thing that happened. `camera` is None for the run itself. `id` stays the same when a delivery is repeated."""

    name: str
    camera: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def from_dict(cls, line: dict[str, Any]) -> "Event":
        """The inverse of `to_dict`."""
        details = {key: value for key, value in line.items() if key not in _COMMON_KEYS}
        return cls(line["event"], line["camera"], details, datetime.fromisoformat(line["time"]), line["id"])

    @property
    def message(self) -> str:
        """What happened, in plain words."""
        return message_of(self.name, self.details)

    def to_dict(self) -> dict[str, Any]:
        """The object that `watch --json` prints."""
        head = {"format": EVENTS_FORMAT, "event": self.name, "id": self.id, "time": as_text(self.time)}
        return head | {"camera": self.camera, "message": self.message} | self.details

    def line(self) -> str:
        """The event as one line of JSON."""
        return json.dumps(self.to_dict())


def as_text(time: datetime) -> str:
    """A time as events give it: ISO 8601, to the millisecond."""
    return time.isoformat(timespec="milliseconds")
