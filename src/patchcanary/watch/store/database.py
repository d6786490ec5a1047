"""The SQLite file. Several threads and several processes may use it at once."""

import json
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from patchcanary.core.errors import PatchcanaryError

DATABASE_NAME = "incidents.db"
STORE_FORMAT = 1

_SCHEMA = (
    # `started` and `ended` are events as JSON. `run` is null for an incident that was read from the log.
    """CREATE TABLE incidents (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, run TEXT, started TEXT NOT NULL, ended TEXT,
        place TEXT, look BLOB, dismissed TEXT)""",
    "CREATE INDEX open_incidents ON incidents (run) WHERE ended IS NULL",
    "CREATE INDEX dismissed_incidents ON incidents (id) WHERE dismissed IS NOT NULL",
    """CREATE TABLE suppressed (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, incident TEXT NOT NULL, event TEXT NOT NULL)""",
    "CREATE INDEX suppressed_by ON suppressed (incident)",
    # The sinks of each run that is going on, or that was killed.
    "CREATE TABLE runs (id TEXT NOT NULL, sink TEXT NOT NULL)",
    """CREATE TABLE outbox (
        number INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT NOT NULL, sink TEXT NOT NULL, id TEXT NOT NULL,
        event TEXT NOT NULL, UNIQUE (sink, id))""",
    "CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    f"PRAGMA user_version = {STORE_FORMAT}",
)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class StoreError(PatchcanaryError):
    """The SQLite file cannot be read or written."""


class Database:
    """The file in `folder`. Without `create`, an empty database in memory stands in for one that is not there."""

    def __init__(self, folder: Path, *, create: bool = True) -> None:
        self._path, self._lock = folder / DATABASE_NAME, threading.RLock()
        with self._explaining_errors():
            name = self._path.absolute() if create or self._path.exists() else ":memory:"
            self._connection = sqlite3.connect(name, isolation_level=None, check_same_thread=False)
        self._connection.row_factory = sqlite3.Row
        try:
            self._prepare()
        except StoreError:
            self.close()
            raise

    def execute(self, statement: str, *values: object) -> list[sqlite3.Row]:
        """The rows that a statement gives. Outside a transaction, a change is on disk when this returns."""
        with self._lock, self._explaining_errors():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All statements in the block take effect, or none. No other thread or process writes meanwhile."""
        with self._lock, self._explaining_errors(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def note(self, key: str, default: Any = None) -> Any:
        """The value that was kept under `key`."""
        rows = self.execute("SELECT value FROM notes WHERE key = ?", key)
        return json.loads(rows[0]["value"]) if rows else default

    def keep_note(self, key: str, value: object) -> None:
        """Keep a small JSON value for later runs."""
        self.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", key, json.dumps(value))

    def close(self) -> None:
        """Close the file. Later statements raise `StoreError`."""
        with self._lock:
            self._connection.close()

    def _prepare(self) -> None:
        if not self._format():
            with self.transaction():
                if not self._format():  # Another process may have come first.
                    for statement in _SCHEMA:
                        self.execute(statement)
        if self._format() > STORE_FORMAT:
            raise StoreError(f"{self._path} was written by a newer patchcanary: upgrade, or give another --out")

    def _format(self) -> int:
        return int(self.execute("PRAGMA user_version")[0][0])

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) in _DAMAGED:
                advice = "move it away, and the incidents are read again from events.jsonl, without their dismissals"
                raise StoreError(f"{self._path} is damaged: {advice}") from error
            raise StoreError(f"cannot use {self._path}: {error}") from error
