"""The SQLite file. Several threads and several processes may use it at once."""

import json
import logging
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from patchcanary.core.errors import PatchcanaryError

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


class StoreError(PatchcanaryError):
    """The SQLite file cannot be read or written."""


class StoreUnavailable(StoreError):
    """A failure that may pass, such as another program's lock or a full disk."""


class Database:
    """A connection to the file in `folder`. Without `create`, an empty database in memory stands in for a missing file.

    A statement waits for `patience` seconds if another connection has locked the file.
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
