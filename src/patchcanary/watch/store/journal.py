"""The journal of a run: each event goes to the log and the database, and stays in an outbox until every sink has it."""

import json
import logging
import queue
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.monitor.events import Event
from patchcanary.monitor.memory import Appearance, Dismissal
from patchcanary.watch.store.files import LOG_NAME, Entry, Reserve, StoreError, append_line
from patchcanary.watch.store.incidents import LOG_POSITION, IncidentStore

_RETRY_SECONDS, _LOCK_PATIENCE_SECONDS = 0.25, 0.1
_GRACE_SECONDS = 3.0
"""A write that fails or hangs for less than this is no problem yet, since a dismissal locks the database too."""
_STOP_PATIENCE_SECONDS = 10.0
_FULL_BELOW_BYTES = 64 * 1024

Send = Callable[[Event], None]

log = logging.getLogger(__name__)


class Journal:
    """Writes on a thread of its own, so that no call waits for the disk. One run at a time may use a `folder`.

    An event that the log or the database cannot take still goes to the sinks. It waits in the reserve, and is written
    as soon as that is possible, by this run or the next.
    """

    def __init__(self, folder: Path) -> None:
        self.notes: dict[str, Any] = {}
        """Small JSON values that later runs get back. Any thread may set or remove a key."""
        self.dismissals: dict[str, list[Dismissal]] = {}
        """The dismissals in force, by camera."""
        self._folder, self._reserve = folder, Reserve(folder)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(folder / "watch.lock", timeout=0, thread_local=False))
            except Timeout:
                raise PatchcanaryError(f"another `watch` is using {folder}: give this one its own --out") from None
            self._store = stack.enter_context(closing(IncidentStore(folder, patience=_LOCK_PATIENCE_SECONDS)))
            self._entries = {entry.event["id"]: entry for entry in self._reserve.read()}
            self._stack = stack.pop_all()
        self._database = self._store.database
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._reserved_ids = set(self._entries)
        self._unsent: list[Event] = []
        self._looks: dict[str, Appearance | None] = {}
        self._dismissed: set[str] = set()
        self._stored_notes: dict[str, Any] = {}
        self._stored_sinks: list[str] | None = None
        self._is_recovered = self._is_closing = self._is_reserved = False
        self._failure, self._logged_failure, self._saved_at = "", "", time.monotonic()

    @property
    def problem(self) -> str | None:
        """Why events cannot be written now."""
        is_late = time.monotonic() - self._saved_at > _GRACE_SECONDS
        return (self._failure or "the disk does not answer") if is_late else None

    def start(self, sinks: Mapping[str, Send], on_event: Send, on_notes: Callable[[dict[str, Any]], None]) -> None:
        """Give each sink what earlier runs owe it, end the incidents that they left open, and go on to new events.

        `on_event` gets only new events, and `on_notes` gets `notes` once they are read. No callback may block.
        """
        self._sinks, self._on_event, self._on_notes = sinks, on_event, on_notes
        self._save()
        self._thread.start()

    def record(self, event: Event, save_evidence: Callable[[], Appearance | None] | None = None) -> None:
        """Save an event's evidence, write the event down, and send it. `save_evidence` returns an incident's look."""
        if save_evidence:
            self._tasks.put(lambda: self._looks.setdefault(event.id, save_evidence()))
        self._tasks.put(partial(self._add, event, frozenset(self._sinks)))

    def note_progress(self, incident: str, details: dict[str, Any]) -> None:
        """Store the details that an open incident would end with now, so that the next run can end it after a kill."""
        key = f"progress {incident}"
        # The note changes, and so is written, only once in each second of an incident.
        if int(details["seconds"]) != int(self.notes.get(key, {}).get("seconds", -1)):
            self.notes[key] = details

    def mark_delivered(self, sink: str, event: Event) -> None:
        """Take an event out of a sink's outbox."""
        self._tasks.put(lambda: self._entries[event.id].mark_delivered(sink))

    def flush(self) -> None:
        """Wait, but not for long, until every recorded event has been handed to the sinks."""
        self._tasks.put(self._save)
        self._tasks.put((done := threading.Event()).set)
        done.wait(_STOP_PATIENCE_SECONDS)

    def close(self) -> None:
        """End the run, and say what becomes of the events that are not written or not delivered."""
        if self._thread.is_alive():
            self._tasks.put(partial(setattr, self, "_is_closing", True))
            self._thread.join(_STOP_PATIENCE_SECONDS)
            if self._thread.is_alive():
                log.error("The disk of %s does not answer, so the latest events may be lost", self._folder)
                return
            self._report_leftovers()
            self._set_journal_mode("DELETE")
        self._stack.close()

    def _keep_writing(self) -> None:
        while not self._is_closing:
            tasks = []
            with suppress(queue.Empty):
                tasks.append(self._tasks.get(timeout=_RETRY_SECONDS))
            for task in (*tasks, *(self._tasks.get() for _ in range(self._tasks.qsize())), self._save):
                try:
                    task()
                except Exception as error:
                    log.error("Cannot record an event: %s", first_line(error))

    def _add(self, event: Event, sinks: frozenset[str]) -> None:
        self._entries[event.id] = Entry.model_construct(event=json.loads(event.line()), owed=sinks)
        self._unsent.append(event)
        if event.name == "incident_ended":
            self.notes.pop(f"progress {event.details['incident']}", None)

    def _save(self) -> None:
        """Try each write once. No failure keeps the others from being tried, or the events from the sinks."""
        failure = ""
        for step in (self._require_space, self._recover, self._write_log, self._write_database, self._read_dismissals):
            try:
                step()
            except Exception as error:
                failure = failure or first_line(error)
        self._is_reserved = self._reserve.write(entry for entry in self._entries.values() if not entry.is_saved)
        while self._unsent:
            self._on_event(event := self._unsent.pop(0))
            self._send(event)
        self._entries = {key: entry for key, entry in self._entries.items() if entry.owed or not entry.is_saved}
        self._failure = failure
        if not failure:
            self._saved_at = time.monotonic()
        if failure != self._logged_failure and (self.problem or not failure):
            self._logged_failure = failure
            log.warning(f"Cannot store events ({failure}); trying again" if failure else "Events are stored again")

    def _send(self, event: Event) -> None:
        for sink in self._entries[event.id].owed.intersection(self._sinks):
            self._sinks[sink](event)

    def _require_space(self) -> None:
        disk = shutil.disk_usage(self._folder)
        if disk.free < _FULL_BELOW_BYTES < disk.total:
            raise StoreError(f"the disk of {self._folder} is full")

    def _recover(self) -> None:
        """Send what the last run left undelivered, and end its incidents. This also works on a full disk."""
        if self._is_recovered:
            return
        with suppress(StoreError):
            self._store.catch_up()
        # If the database was locked at the start, this run already has events of its own.
        own_ids = self._entries.keys() - self._reserved_ids
        last_sinks = frozenset(row["sink"] for row in self._database.execute("SELECT sink FROM runs"))
        notes, entries, unended = self._database.notes(), self._read_outbox(), self._store.all(only_unended=True)
        ended = {row["id"] for row in self._database.execute("SELECT id FROM incidents WHERE ended IS NOT NULL")}
        for event in self._store.events_only_in_the_log():
            entry = self._entries.get(event["id"]) or Entry(event=event, owed=last_sinks)
            entry.is_logged, entries[event["id"]] = True, entry
        self._entries = entries | self._entries
        self._stored_notes, self._is_recovered = notes, True
        self.notes.update(notes | self.notes)
        pending = [entry.event for entry in self._entries.values()]
        for event in pending:
            if event["id"] not in own_ids:
                self._send(Event.from_dict(event))
        ended |= {event["incident"] for event in pending if event["event"] == "incident_ended"}
        events = *(incident.started for incident in unended), *pending
        starts = {event["incident"]: event for event in events if event["event"] == "incident_started"}
        for incident, started in starts.items():
            if incident not in ended and started["id"] not in own_ids:
                # A sink that heard of the start hears of the end, even if this run does not have that sink.
                self._add(self._interruption(Event.from_dict(started)), last_sinks.union(self._sinks))
        self._on_notes(self.notes)
        # With a write-ahead log, a program that reads the database holds up no write. Such a log needs room.
        self._require_space()
        self._set_journal_mode("WAL")

    def _read_outbox(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for row, event in self._store.events_in("outbox", "TRUE ORDER BY number"):
            entry = entries.setdefault(event["id"], Entry(event=event, is_logged=True, is_stored=True))
            entry.owed |= {row["sink"]}
        return entries

    def _interruption(self, started: Event) -> Event:
        """The `incident_ended` of an incident that a killed run left open."""
        details = {key: value for key, value in started.details.items() if key not in ("evidence", "frame_size")}
        progress = self.notes.get(f"progress {details['incident']}", {})
        return Event("incident_ended", started.camera, details | progress | {"reason": "interrupted"})

    def _write_log(self) -> None:
        for entry in self._entries.values():
            if not entry.is_logged:
                try:
                    self.notes[LOG_POSITION] = append_line(self._folder, json.dumps(entry.event))
                except OSError as error:
                    raise StoreError(f"cannot write {self._folder / LOG_NAME}: {error.strerror}") from error
                # The entry is stored again with the log's new size, or the next start would send it a second time.
                entry.is_logged, entry.is_stored = True, False

    def _write_database(self) -> None:
        if not self._is_recovered:
            return
        self._database.require_file()
        entries = [entry for entry in self._entries.values() if not entry.is_stored]
        notes, sinks = dict(self.notes), [] if self._is_closing else list(self._sinks)
        if not entries and (notes, sinks) == (self._stored_notes, self._stored_sinks):
            return
        with self._database.transaction():
            for entry in entries:
                self._store_entry(entry)
            self._database.change_notes(self._stored_notes, notes)
            self._database.execute("DELETE FROM runs")
            self._database.execute("INSERT INTO runs SELECT '', value FROM json_each(?)", json.dumps(sinks))
        self._stored_notes, self._stored_sinks, self._looks = notes, sinks, {}
        for entry in entries:
            entry.is_stored = True

    def _store_entry(self, entry: Entry) -> None:
        event = entry.event
        self._store.add(event)
        if look := self._looks.get(event["id"]):
            self._store.keep_look(event["incident"], look)
        for sink in entry.owed:
            statement = "INSERT OR IGNORE INTO outbox (run, sink, id, event) VALUES ('', ?, ?, ?)"
            self._database.execute(statement, sink, event["id"], json.dumps(event))
        for sink in entry.delivered:
            self._database.execute("DELETE FROM outbox WHERE sink = ? AND id = ?", sink, event["id"])

    def _read_dismissals(self) -> None:
        """Read the dismissals again if the page or another process has changed them."""
        if (dismissed := self._store.dismissed_ids()) != self._dismissed:
            by_camera: dict[str, list[Dismissal]] = {}
            for incident in reversed(self._store.dismissed()):
                assert incident.look
                by_camera.setdefault(incident.started["camera"], []).append(Dismissal(incident.id, incident.look))
            self.dismissals, self._dismissed = by_camera, dismissed

    def _set_journal_mode(self, mode: str) -> None:
        """SQLite refuses the change while another program has the file open. Either mode works, so that is ignored."""
        with suppress(StoreError):
            self._database.execute(f"PRAGMA journal_mode = {mode}")

    def _report_leftovers(self) -> None:
        unsaved = [entry for entry in self._entries.values() if not entry.is_saved]
        are_kept = self._is_reserved or not unsaved
        if unsaved:
            fate = "the next start stores them" if are_kept else "these may be lost:"
            log.warning("%d events are not stored (%s); %s", len(unsaved), self._failure, fate)
        for entry in () if are_kept else unsaved:
            log.warning("%s", json.dumps(entry.event))
        for sink in self._sinks:
            if count := sum(sink in entry.owed for entry in self._entries.values()):
                fate = "the next start sends them" if are_kept else "those that are not stored may never be sent"
                log.warning("%d events did not reach the %s sink; %s", count, sink, fate)
