"""One run's record: each event goes to the log and the store, and waits in an outbox until every sink has it."""

import json
import logging
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from patchcanary.monitor.dismissals import Look
from patchcanary.monitor.events import Event
from patchcanary.watch.store.database import StoreError
from patchcanary.watch.store.incidents import IncidentStore
from patchcanary.watch.store.log import append_line

_NO_RUN = ""
"""Owns outbox rows until a run with their sink starts."""

log = logging.getLogger(__name__)


class Journal:
    """Records for one run of `watch`, whose `sinks` are named. Several runs may share a store.

    Each holds a lock on a file of its own, which the system frees however the process ends. That is how a later run
    tells a killed one from one that is still going.
    """

    def __init__(self, store: IncidentStore, sinks: Sequence[str]) -> None:
        self._store, self._database, self._sinks = store, store.database, sinks
        self._run = uuid.uuid4().hex
        self._unstored: list[tuple[Event, Look | None]] = []
        self._lock = FileLock(self._lock_path(self._run), thread_local=False)

    def recover(self) -> list[Event]:
        """Begin the run, and take over from dead ones. Returns the recorded events that end their open incidents."""
        with self._database.transaction():
            # Within the transaction, so that no other run finds the file before it is locked.
            self._lock.acquire()
            statement = "SELECT run FROM incidents WHERE ended IS NULL UNION SELECT run FROM outbox"
            runs = {row["run"] for row in self._database.execute(f"{statement} UNION SELECT id FROM runs")}
            runs |= {path.stem for path in self._lock_path(self._run).parent.glob("*.lock")}
            dead = [run for run in runs if run and self._is_dead(run)]
            # A sink that heard of a start hears of the end, even if this run does not have that sink.
            sinks = {row["sink"] for row in self._database.execute("SELECT * FROM runs") if row["id"] in dead}
            endings = [it for run in (None, *dead) for it in self._end_incidents_of(run, sinks.union(self._sinks))]
            for run in (*dead, _NO_RUN):
                self._database.execute("DELETE FROM runs WHERE id = ?", run)
                for sink in self._sinks:
                    self._database.execute("UPDATE outbox SET run = ? WHERE run = ? AND sink = ?", self._run, run, sink)
            for sink in self._sinks:
                self._database.execute("INSERT INTO runs VALUES (?, ?)", self._run, sink)
        return endings

    def undelivered(self, sink: str) -> list[Event]:
        """The events that this run owes to a sink, oldest first."""
        statement = "SELECT event FROM outbox WHERE run = ? AND sink = ? ORDER BY number"
        return [Event.from_dict(json.loads(row["event"])) for row in self._database.execute(statement, self._run, sink)]

    def record(self, event: Event, look: Look | None = None) -> None:
        """Write an event down. A full disk is logged and raises nothing, so that the sinks still get the event."""
        position = self._append(event)
        self._unstored.append((event, look))
        with _logging_failure("Cannot store an event"):
            with self._database.transaction():
                for waiting, its_look in self._unstored:
                    self._store_event(waiting, self._run, self._sinks)
                    if its_look:
                        self._store.keep_look(waiting.details["incident"], its_look)
                if position:
                    self._store.note_log_position(position)
            self._unstored.clear()

    def mark_delivered(self, sink: str, event: Event) -> None:
        """The sink is done with this event, and so with all before it."""
        statement = """DELETE FROM outbox WHERE run = ? AND sink = ?
            AND number <= (SELECT number FROM outbox WHERE sink = ? AND id = ?)"""
        with _logging_failure("Cannot note a delivery"):
            self._database.execute(statement, self._run, sink, sink, event.id)

    def close(self) -> None:
        """End the run. What is left in the outbox goes to the next run that has the same kind of sink."""
        with _logging_failure("Cannot note the end of the run"):
            self._database.execute("DELETE FROM runs WHERE id = ?", self._run)
        self._lock.release()
        self._lock_path(self._run).unlink(missing_ok=True)

    def _end_incidents_of(self, run: str | None, sinks: Collection[str]) -> Iterator[Event]:
        statement = "SELECT started FROM incidents WHERE ended IS NULL AND run IS ? ORDER BY number"
        for row in self._database.execute(statement, run):
            started = Event.from_dict(json.loads(row["started"]))
            details = {key: value for key, value in started.details.items() if key != "evidence"}
            ending = Event("incident_ended", started.camera, details | {"reason": "interrupted"})
            self._store_event(ending, _NO_RUN, sinks)
            if position := self._append(ending):
                self._store.note_log_position(position)
            yield ending

    def _store_event(self, event: Event, run: str, sinks: Collection[str]) -> None:
        self._store.add(event.to_dict(), run)
        for sink in sinks:
            statement = "INSERT OR REPLACE INTO outbox (run, sink, id, event) VALUES (?, ?, ?, ?)"
            self._database.execute(statement, run, sink, event.id, event.line())

    def _append(self, event: Event) -> int | None:
        try:
            return append_line(self._store.folder, event.line())
        except OSError as error:
            log.error("Cannot write the event log: %s", error.strerror)
            return None

    def _is_dead(self, run: str) -> bool:
        try:
            with FileLock(self._lock_path(run), timeout=0):
                pass
        except Timeout:
            return False
        self._lock_path(run).unlink(missing_ok=True)
        return True

    def _lock_path(self, run: str) -> Path:
        return self._store.folder / ".runs" / f"{run}.lock"


@contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        log.error("%s: %s", what, error)
