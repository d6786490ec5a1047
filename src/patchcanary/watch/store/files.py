"""The store's files: the log `events.jsonl`, `events.reserve` for what cannot be stored yet, and the SQLite file."""

import errno
import json
import logging
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, FiniteFloat

from patchcanary.core.errors import PatchcanaryError

LOG_NAME = "events.jsonl"
INCIDENT_ID = r"[0-9a-f]{12}"
INCIDENT_EVENTS = ("incident_started", "incident_ended")
_RESERVE_BYTES = 512 * 1024
DATABASE_NAME = "incidents.db"
STORE_FORMAT = 1

_SCHEMA = (
    # `started` and `ended` are events as JSON. The `run` columns and `runs.id` belong to format 1, and are unused.
    """CREATE TABLE IF NOT EXISTS incidents (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, run TEXT, started TEXT NOT NULL, ended TEXT,
        place TEXT, look BLOB, dismissed TEXT)""",
    "CREATE INDEX IF NOT EXISTS open_incidents ON incidents (run) WHERE ended IS NULL",
    "CREATE INDEX IF NOT EXISTS dismissed_incidents ON incidents (id) WHERE dismissed IS NOT NULL",
    """CREATE TABLE IF NOT EXISTS suppressed (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, incident TEXT NOT NULL, event TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS suppressed_by ON suppressed (incident)",
    # `runs` holds the sinks of the run that is going on, or that was killed.
    "CREATE TABLE IF NOT EXISTS runs (id TEXT NOT NULL, sink TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS outbox (
        number INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT NOT NULL, sink TEXT NOT NULL, id TEXT NOT NULL,
        event TEXT NOT NULL, UNIQUE (sink, id))""",
    "CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    f"PRAGMA user_version = {STORE_FORMAT}",
)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_REMEDY = "move it away, and it is rebuilt from events.jsonl and dismissals.jsonl"
_DAMAGED_ROW = f"Skipped the damaged row %s of %s in %s: {_REMEDY}"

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


class StoreError(PatchcanaryError):
    """The SQLite file cannot be read or written."""


class StoreUnavailable(StoreError):
    """A failure that may pass, such as another program's lock or a full disk."""


class Database:
    """A connection to the SQLite file in `folder`, which several threads and processes may use at once.

    Without `create`, an empty database in memory stands in for a missing file. A statement waits for `patience` seconds
    if another connection has locked the file.
    """

    def __init__(self, folder: Path, *, create: bool, patience: float) -> None:
        self._path, self._lock = folder / DATABASE_NAME, threading.RLock()
        self.report_damage = cache(lambda table, row: log.warning(_DAMAGED_ROW, row, table, self._path))
        """Warns that a table's row is skipped, once for each row."""
        with self._explaining_errors():
            name = self._path.absolute() if create or self._path.exists() else ":memory:"
            self._connection = sqlite3.connect(name, patience, isolation_level=None, check_same_thread=False)
        self._inode = self._path.stat().st_ino if self._path.exists() else None
        self._connection.row_factory = sqlite3.Row
        # Bytes that are not UTF-8 must spoil only their own row.
        self._connection.text_factory = lambda text: text.decode(errors="replace")

    def execute(self, statement: str, *values: object) -> list[sqlite3.Row]:
        """Run a statement and return its rows. Outside a transaction, a change is on disk when this returns."""
        with self._lock, self._explaining_errors():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All statements in the block take effect, or none. No other thread or process writes meanwhile."""
        with self._lock, self._explaining_errors(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def notes(self) -> dict[str, Any]:
        """The small JSON values that one run keeps for the next, by key."""
        notes = {}
        for row in self.execute("SELECT key, value FROM notes"):
            try:
                notes[row["key"]] = json.loads(row["value"])
            except ValueError:
                self.report_damage("notes", row["key"])
        return notes

    def change_notes(self, before: Mapping[str, object], after: Mapping[str, object]) -> None:
        """Write the notes that differ between `before` and `after`, and leave the others alone."""
        for key in before.keys() - after.keys():
            self.execute("DELETE FROM notes WHERE key = ?", key)
        for key, value in after.items():
            if value != before.get(key):
                self.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", key, json.dumps(value))

    def require_file(self) -> None:
        """Raise `StoreError` if the file was removed or emptied while open. SQLite would write on, to no effect."""
        status = self._path.stat() if self._path.exists() else None
        if not (status and status.st_size and status.st_ino == self._inode):
            raise StoreError(f"{self._path} was removed or emptied: stop `watch`, delete that file, and start again")

    def close(self) -> None:
        """Close the file. Later statements raise `StoreError`."""
        with self._lock:
            self._connection.close()

    def prepare(self) -> None:
        """Make the tables of a new file, and refuse a file of a later format."""
        [[version]] = self.execute("PRAGMA user_version")
        if version > STORE_FORMAT:
            raise StoreError(f"{self._path} was written by a newer patchcanary: upgrade, or give another --out")
        if not version:
            with self.transaction():
                for statement in _SCHEMA:
                    self.execute(statement)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) in _DAMAGED:
                raise StoreError(f"{self._path} is damaged: {_REMEDY}") from error
            raise StoreUnavailable(f"cannot use {self._path}: {error}") from error
