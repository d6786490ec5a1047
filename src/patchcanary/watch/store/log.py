"""`events.jsonl`: every event as one line, oldest first."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, Field, FiniteFloat

LOG_NAME = "events.jsonl"
INCIDENT_ID = r"[0-9a-f]{12}"
INCIDENT_EVENTS = ("incident_started", "incident_ended")

log = logging.getLogger(__name__)


class _AnyEvent(BaseModel):
    event: str
    id: str
    time: AwareDatetime
    camera: str | None


class _IncidentEvent(_AnyEvent):
    camera: str
    incident: str = Field(pattern=f"^{INCIDENT_ID}$")
    box: Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)]
    video_time: FiniteFloat | None
    seconds: FiniteFloat
    score: FiniteFloat
    checks: list[str]


class _SuppressionEvent(_AnyEvent):
    camera: str
    dismissal: str = Field(pattern=f"^{INCIDENT_ID}$")


_MODELS: dict[str, type[BaseModel]] = dict.fromkeys(INCIDENT_EVENTS, _IncidentEvent)
_MODELS["alarm_suppressed"] = _SuppressionEvent


def append_line(folder: Path, line: str) -> int:
    """Add a line in one write, so that a kill cannot cut it. Returns the log's new size in bytes."""
    with (folder / LOG_NAME).open("a+b", buffering=0) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        # A line that a full disk cut is ended first.
        ending = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(ending + f"{line}\n".encode())
        return file.tell()


def log_size(folder: Path) -> int:
    """In bytes, and 0 if there is no log."""
    path = folder / LOG_NAME
    return path.stat().st_size if path.exists() else 0


def read_events(folder: Path, first_byte: int) -> Iterator[dict[str, Any]]:
    """The events from `first_byte` on. Lines that hold no event are counted in a warning."""
    unreadable = 0
    with (folder / LOG_NAME).open("rb") as file:
        file.seek(first_byte)
        for line in filter(bytes.strip, file):
            try:
                event = json.loads(line)
                model = _MODELS.get(_AnyEvent.model_validate(event).event, _AnyEvent)
                model.model_validate_json(json.dumps(event), strict=True)
            except ValueError:
                unreadable += 1
            else:
                yield event
    if unreadable:
        log.warning("Skipped %d lines of %s that are not events in UTF-8 JSON", unreadable, folder / LOG_NAME)
