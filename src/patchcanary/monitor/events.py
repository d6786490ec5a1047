"""What a monitor, and `watch`, tell."""

import json
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

EVENTS_FORMAT = 1


@dataclass(frozen=True)
class Event:
    """One thing that happened. `camera` is None for the run itself. `id` stays the same when a delivery is repeated."""

    name: str
    camera: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def to_dict(self) -> dict[str, Any]:
        """The object that `watch --json` prints."""
        head = {"format": EVENTS_FORMAT, "event": self.name, "id": self.id, "time": as_text(self.time)}
        return head | {"camera": self.camera} | self.details

    def line(self) -> str:
        """The event as one line of JSON."""
        return json.dumps(self.to_dict())


def as_text(time: datetime) -> str:
    """A time as events give it: ISO 8601, to the millisecond."""
    return time.isoformat(timespec="milliseconds")
