"""Events as JSON lines on disk: the log `events.jsonl`, and `events.reserve` for those that cannot be stored yet."""

import errno
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, FiniteFloat

LOG_NAME = "events.jsonl"
INCIDENT_ID = r"[0-9a-f]{12}"
INCIDENT_EVENTS = ("incident_started", "incident_ended")
_RESERVE_BYTES = 512 * 1024

log = logging.getLogger(__name__)


class _AnyEvent(BaseModel):
    event: str
    id: str
    time: AwareDatetime
    camera: str | None
    file: str = ""
    position: FiniteFloat = 0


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


def checked_event(event: Any) -> dict[str, Any]:
    """Return the event. Raises `ValueError` unless it has the keys that the store, the page and the sinks rely on."""
    model = _MODELS.get(_AnyEvent.model_validate(event).event, _AnyEvent)
    model.model_validate_json(json.dumps(event, ensure_ascii=False).encode(errors="replace"), strict=True)
    return dict(event)


def parse_event(text: str | bytes) -> dict[str, Any] | None:
    """The event in a line of the log or a cell of the database, or None if that is damaged."""
    try:
        return checked_event(json.loads(text))
    except ValueError:
        return None


def append_line(folder: Path, line: str) -> int:
    """Add a line in one write, so that a kill cannot cut it. Returns the log's new size, or raises `OSError`."""
    with (folder / LOG_NAME).open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 1, 0))
        # A last line that was cut off gets its line break first, so that it cannot spoil this one.
        content = (b"" if file.read(1) in (b"", b"\n") else b"\n") + f"{line}\n".encode()
        if file.write(content) < len(content):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return file.tell()


def log_size(folder: Path) -> int:
    """The log's size in bytes, or 0 if there is no log."""
    path = folder / LOG_NAME
    return path.stat().st_size if path.exists() else 0


def read_events(folder: Path, first_byte: int) -> Iterator[dict[str, Any]]:
    """The events from `first_byte` on. Lines that hold no event are counted in a warning."""
    unreadable = 0
    with (folder / LOG_NAME).open("rb") as file:
        file.seek(first_byte)
        for line in filter(bytes.strip, file):
            if event := parse_event(line):
                yield event
            else:
                unreadable += 1
    if unreadable:
        log.warning("Skipped %d lines of %s that are not events in UTF-8 JSON", unreadable, folder / LOG_NAME)


class Entry(BaseModel):
    """An event, whether the log and the database have it, and the sinks that still await it or have received it."""

    event: Annotated[dict[str, Any], AfterValidator(checked_event)]
    owed: frozenset[str] = frozenset()
    delivered: frozenset[str] = frozenset()
    is_logged: bool = False
    is_stored: bool = False

    @property
    def is_saved(self) -> bool:
        """Whether both the log and the database have the event."""
        return self.is_logged and self.is_stored

    def mark_delivered(self, sink: str) -> None:
        """Note that a sink has the event. The database has yet to learn of that."""
        self.owed, self.delivered, self.is_stored = self.owed - {sink}, self.delivered | {sink}, False


class Reserve:
    """A file of fixed size with a line for each entry. It is overwritten in place, which works on a full disk."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.reserve"
        self._written: bytes | None = None

    def read(self) -> list[Entry]:
        """The entries that the last run left. A blank line ends them."""
        entries = []
        for line in takewhile(bytes.strip, self._path.read_bytes().splitlines() if self._path.exists() else ()):
            try:
                entries.append(Entry.model_validate(json.loads(line)))
            except ValueError:
                log.warning("Skipped a damaged event in %s", self._path)
        return entries

    def write(self, entries: Iterable[Entry]) -> bool:
        """Replace the entries. Returns whether they all fitted."""
        content = "".join(f"{json.dumps(vars(entry), default=sorted)}\n" for entry in entries).encode() + b"\n"
        if content != self._written:
            self._written = None
            with suppress(OSError):
                self._path.touch()
                with self._path.open("r+b") as file:
                    file.write(content)
                    file.flush()
                    self._written = content
                    # The padding is really written, since a file system sets no blocks aside for a sparse file.
                    file.write(b" " * (_RESERVE_BYTES - file.seek(0, os.SEEK_END)))
        return content in (self._written, b"\n")
