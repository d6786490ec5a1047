"""The events that a monitor and `watch` report."""

import json
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from patchcanary.monitor.messages import message_of

EVENTS_FORMAT = 1
_COMMON_KEYS = ("format", "event", "id", "time", "camera", "message")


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
