"""What `watch` tells."""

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

    def line(self) -> str:
        """The event as one line of JSON."""
        time = self.time.isoformat(timespec="milliseconds")
        head = {"format": EVENTS_FORMAT, "event": self.name, "id": self.id, "time": time, "camera": self.camera}
        return json.dumps(head | self.details)
