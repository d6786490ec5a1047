"""The stored incidents and notices, and the dismissal of false alarms."""

import json
import logging
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AwareDatetime, BaseModel, Field

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.media.images import read_image
from patchcanary.monitor.events import message_of
from patchcanary.monitor.memory import Appearance
from patchcanary.ops import boxes as geometry
from patchcanary.watch.store.evidence import evidence_files
from patchcanary.watch.store.files import (
    DATABASE_NAME,
    INCIDENT_EVENTS,
    LOG_NAME,
    Database,
    StoreUnavailable,
    checked_event,
    log_size,
    parse_event,
    read_events,
)

DISMISSALS_NAME = "dismissals.jsonl"
"""A copy of the dismissals. They are in no event, so the log could not give them back to a lost database."""
LOG_POSITION = "log position"
"""The key of the note that says up to which byte the database holds every event of the log."""
_SELECT = """SELECT number, id, started, ended, dismissed, place, look,
    (SELECT count(*) FROM suppressed WHERE incident = incidents.id) AS silenced FROM incidents"""
_COPIED = "id, started, ended, place, look, dismissed"
_OWE_TO_LAST_RUNS_SINKS = "INSERT OR IGNORE INTO outbox (run, sink, id, event) SELECT '', sink, ?, ? FROM runs"
_SAME_PLACE_IOU = 0.5
_IS_OPEN = "ended IS NULL AND dismissed IS NULL"
# A store gets this table with its first notice. Format 1 is unchanged by it, since earlier releases ignore the table.
_NOTICES_TABLE = "CREATE TABLE IF NOT EXISTS notices (number INTEGER PRIMARY KEY, id TEXT UNIQUE, event TEXT NOT NULL)"

log = logging.getLogger(__name__)


class UnknownIncident(PatchcanaryError):
    """The store has no incident with the given id."""


class Selection(BaseModel):
    """A filter for a list. `before` is a row's number, as a float so that it cannot overflow in SQLite.

    A browser sends the limits of `day` in its own time zone, as `since` and `until`. Otherwise this machine's is used.
    """

    camera: str | None = None
    day: Annotated[date, Field(gt=date(1970, 1, 1), lt=date(3000, 1, 1))] | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    before: float | None = None

    def as_sql(self, column: str, most: int) -> tuple[Any, ...]:
        """A condition that picks the newest `most` rows by the event in `column`, followed by its values."""
        since, until = self.since, self.until
        if self.day and not (since and until):
            since, until = (datetime.combine(self.day, limit).astimezone() for limit in (time.min, time.max))
        camera, moment = _json_value(column, "camera"), f"julianday({_json_value(column, 'time')})"
        condition = f"""(?1 IS NULL OR number < ?1) AND (?2 IS NULL OR {camera} = ?2)
            AND (?3 IS NULL OR {moment} >= julianday(?3)) AND (?4 IS NULL OR {moment} < julianday(?4))
            ORDER BY number DESC LIMIT ?5"""
        return condition, self.before, self.camera, since and since.isoformat(), until and until.isoformat(), most


@dataclass(frozen=True)
class StoredIncident:
    """An incident in the store. `started` and `ended` are its events, and `number` rises with each incident."""

    number: int
    id: str
    started: dict[str, Any]
    ended: dict[str, Any] | None
    dismissed: str | None
    """The time of its dismissal, in ISO 8601."""
    look: Appearance | None = field(repr=False, compare=False)
    """The place and the pixels by which a dismissal recognises the same thing again."""
    suppressed: int
    """How many later incidents its dismissal has silenced."""
    files: dict[str, Path]
    """The paths of its `evidence`, `raw` and `clip` that are still on disk."""

    @property
    def status(self) -> str:
        """`open`, `dismissed`, `ended`, or `unresolved` if it stopped while the object may still have been hidden."""
        if self.dismissed or not self.ended:
            return "dismissed" if self.dismissed else "open"
        return "ended" if self.ended.get("reason") == "quiet" else "unresolved"

    def to_dict(self) -> dict[str, Any]:
        """The line that `incidents list --json` prints."""
        started, latest = self.started, self.ended or self.started
        return {
            "incident": self.id,
            "status": "ended" if self.status == "unresolved" else self.status,
            "message": message_of("incident_started", started),
            **{key: started.get(key) for key in ("camera", "time", "label", "cause", "frame", "video_time", "box")},
            **{key: started.get(key) for key in ("file", "position")},
            **{key: latest.get(key) for key in ("seconds", "checks", "score", "reason")},
            "ended": self.ended and self.ended["time"],
            "dismissed": self.dismissed,
            "suppressed": self.suppressed,
            **{kind: str(self.files[kind]) if kind in self.files else None for kind in ("evidence", "raw", "clip")},
        }


class IncidentStore:
    """The incidents of one `--out` folder. Without `create`, no file is made.

    Opening it reads in the events that only the log holds: all those of release 0.1.0, or the last before a kill.
    """

    def __init__(self, folder: Path, *, create: bool = True, patience: float = 2.0) -> None:
        self.folder = folder.absolute()
        self.database = Database(folder, create=create, patience=patience)
        try:
            self.catch_up()
        except StoreUnavailable as error:
            log.warning("The latest incidents may be missing for now (%s)", error)
        except BaseException:
            self.close()
            raise

    @classmethod
    def existing(cls, folder: Path, *, create: bool) -> "IncidentStore":
        """The store of a folder that `watch` has written to."""
        if not any((folder / name).exists() for name in (LOG_NAME, DATABASE_NAME)):
            raise PatchcanaryError(f"`watch` has written nothing in {folder}: give its folder as --out")
        return cls(folder, create=create)

    def close(self) -> None:
        self.database.close()

    def all(self, *, only_unended: bool = False) -> list[StoredIncident]:
        """Every incident, or those with no `incident_ended` yet, oldest first."""
        return self._select("(NOT ? OR ended IS NULL) ORDER BY number", only_unended)

    def open(self) -> list[StoredIncident]:
        """The incidents that have neither ended nor been dismissed, newest first."""
        return self._select(f"{_IS_OPEN} ORDER BY number DESC")

    def closed(self, selection: Selection, most: int) -> list[StoredIncident]:
        """The selected incidents that have ended or were dismissed, newest first."""
        condition, *values = selection.as_sql("started", most)
        return self._select(f"NOT ({_IS_OPEN}) AND {condition}", *values)

    def dismissed(self) -> list[StoredIncident]:
        """The dismissals in force, latest first. A dismissed incident with no stored look silences nothing."""
        return self._select("dismissed IS NOT NULL AND look IS NOT NULL ORDER BY dismissed DESC")

    def dismissed_ids(self) -> set[str]:
        """The ids of the dismissed incidents. This is cheap enough to call several times a second."""
        return {row["id"] for row in self.database.execute("SELECT id FROM incidents WHERE dismissed IS NOT NULL")}

    def cameras(self) -> set[str]:
        """The names of the cameras that have an incident, whether or not they are still watched."""
        rows = self.database.execute(f"SELECT DISTINCT {_json_value('started', 'camera')} FROM incidents")
        return {row[0] for row in rows if isinstance(row[0], str)}

    def get(self, incident_id: str) -> StoredIncident:
        """The incident with this id. Raises `UnknownIncident` if there is none."""
        if not (incident_id.isascii() and (found := self._select("id = ?", incident_id.strip().lower()))):
            raise UnknownIncident(f"there is no incident {incident_id!r}: `patchcanary incidents list` shows the ids")
        return found[0]

    def dismiss(self, incident_id: str) -> StoredIncident:
        """Mark an incident as a false alarm, so that the same look at the same place of its camera starts no other."""
        found = self.get(incident_id)
        if not found.look and "evidence" in found.files:
            # An incident that was read in from the log has no stored look, so that is cut from its picture.
            pixels = read_image(found.files.get("raw", found.files["evidence"]))
            self.keep_look(found.id, Appearance.of(pixels, np.array(found.started["box"], np.float32)))
        self._set_dismissed([found.id], found.dismissed or datetime.now(UTC).isoformat(timespec="milliseconds"))
        return self.get(found.id)

    def undo_dismissal(self, incident: StoredIncident) -> list[str]:
        """Lift an incident's dismissal, and any other that silences the same thing. Returns the lifted ids."""
        picture = read_image(incident.files["raw"]) if "raw" in incident.files else None

        def silences(other: StoredIncident) -> bool:
            if other.id == incident.id or other.started["camera"] != incident.started["camera"] or not other.look:
                return False
            if picture is not None:
                return other.look.is_at(picture, np.array(incident.started["box"], np.float32))
            # Without the picture only the places can be compared, and an alarm too many is the safer mistake.
            overlap = geometry.iou(other.look.place[None], incident.look.place[None]).item() if incident.look else 0
            return overlap >= _SAME_PLACE_IOU

        lifted = [other.id for other in self.dismissed() if silences(other)]
        if lifted := [incident.id, *lifted] if incident.dismissed else lifted:
            self._set_dismissed(lifted, None)
        return lifted

    def suppressed(self, incident_id: str | None = None, most: int = -1) -> list[dict[str, Any]]:
        """The `alarm_suppressed` events of one dismissal or of all, newest first."""
        condition = "?1 IS NULL OR incident = ?1 ORDER BY number DESC LIMIT ?2"
        return [event for _, event in self.events_in("suppressed", condition, incident_id, most)]

    def notices(self, selection: Selection, most: int) -> list[dict[str, Any]]:
        """The selected `object_missed` events, newest first, each with its row's `number`."""
        if not self.database.execute("PRAGMA table_info(notices)"):
            return []
        rows = self.events_in("notices", *selection.as_sql("event", most))
        return [event | {"number": row["number"]} for row, event in rows]

    def events_in(self, table: str, condition: str, *values: object) -> Iterator[tuple[sqlite3.Row, dict[str, Any]]]:
        """Each matching row with the event in its `event` column. A damaged row is skipped with a warning."""
        for row in self.database.execute(f"SELECT * FROM {table} WHERE {condition}", *values):
            if event := parse_event(row["event"]):
                yield row, event
            else:
                self.database.report_damage(table, row["number"])

    def keep_look(self, incident_id: str, look: Appearance) -> None:
        """Store what a dismissal needs, which must outlast the evidence pictures."""
        place, pixels = json.dumps(look.place.tolist()), look.pixels.tobytes()
        self.database.execute("UPDATE incidents SET place = ?, look = ? WHERE id = ?", place, pixels, incident_id)

    def add(self, event: dict[str, Any]) -> None:
        """Store an event if it is of a kind that is reviewed. Adding it a second time changes nothing."""
        name, line, execute = event["event"], json.dumps(event), self.database.execute
        if name in INCIDENT_EVENTS:
            execute("INSERT OR IGNORE INTO incidents (id, started) VALUES (?, ?)", event["incident"], line)
        if name == "incident_ended":
            execute("UPDATE incidents SET ended = coalesce(ended, ?) WHERE id = ?", line, event["incident"])
        if name == "alarm_suppressed":
            execute("INSERT OR IGNORE INTO suppressed VALUES (NULL, ?, ?, ?)", event["id"], event["dismissal"], line)
        if name == "object_missed":
            execute(_NOTICES_TABLE)
            execute("INSERT OR IGNORE INTO notices (id, event) VALUES (?, ?)", event["id"], line)

    def events_only_in_the_log(self) -> list[dict[str, Any]]:
        """The events that a run logged but did not store. A log that has shrunk was rotated, and has none."""
        position = self._log_position()
        return list(read_events(self.folder, position)) if -1 < position < log_size(self.folder) else []

    def catch_up(self) -> None:
        """Read in what the log holds and the database lacks. Raises `StoreUnavailable` if that has to wait."""
        self.database.prepare()
        if self._log_position() != log_size(self.folder):
            with self.database.transaction():
                position, size = self._log_position(), log_size(self.folder)
                is_same_log = 0 <= position <= size
                for event in read_events(self.folder, position if is_same_log else 0) if size else ():
                    self.add(event)
                    if is_same_log:  # The run that logged this event was killed, and still owes it to its sinks.
                        self.database.execute(_OWE_TO_LAST_RUNS_SINKS, event["id"], json.dumps(event))
                if position < 0:
                    self._restore_dismissals()
                self.database.change_notes({}, {LOG_POSITION: size})
        # A store of release 0.2.0 has no copy of its dismissals yet.
        if not (self.folder / DISMISSALS_NAME).exists() and self.dismissed_ids():
            self._set_dismissed([], None)

    def _log_position(self) -> int:
        """The byte up to which the log has been read in, or -1 in a database that is new or was emptied."""
        position = self.database.notes().get(LOG_POSITION)
        return position if isinstance(position, int) else -1

    def _set_dismissed(self, incident_ids: list[str], moment: str | None) -> None:
        """Set or clear the time of these incidents' dismissal, and write the copy of all dismissals."""
        path, statement = self.folder / DISMISSALS_NAME, f"SELECT {_COPIED} FROM incidents WHERE id = ?"
        with self.database.transaction():
            for incident_id in incident_ids:
                self.database.execute("UPDATE incidents SET dismissed = ? WHERE id = ?", moment, incident_id)
            undamaged = self._select("dismissed IS NOT NULL ORDER BY number")
            rows = (dict(self.database.execute(statement, incident.id)[0]) for incident in undamaged)
            try:
                write_atomically(path, "".join(f"{json.dumps(row, default=bytes.hex)}\n" for row in rows).encode())
            except OSError as error:
                raise StoreUnavailable(f"cannot write {path}: {error.strerror}") from error

    def _restore_dismissals(self) -> None:
        path = self.folder / DISMISSALS_NAME
        statement = f"""INSERT INTO incidents ({_COPIED}) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id)
            DO UPDATE SET place = excluded.place, look = excluded.look, dismissed = excluded.dismissed"""
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                row = json.loads(line)
                row["look"] = bytes.fromhex(row["look"]) if row["look"] else None
                self.database.execute(statement, *(row[key] for key in _COPIED.split(", ")))
            except (ValueError, KeyError, TypeError):
                log.warning("Skipped a damaged dismissal in %s", path)
        if incidents := self.database.execute("SELECT count(*) FROM incidents")[0][0]:
            message = "%s was missing or empty. Incidents read again: %d. Dismissals read from %s: %d"
            log.warning(message, self.folder / DATABASE_NAME, incidents, DISMISSALS_NAME, len(self.dismissed_ids()))

    def _select(self, condition: str, *values: object) -> list[StoredIncident]:
        incidents = []
        for row in self.database.execute(f"{_SELECT} WHERE {condition}", *values):
            try:
                incidents.append(self._incident(row))
            except (ValueError, TypeError, KeyError):
                self.database.report_damage("incidents", row["number"])
        return incidents

    def _incident(self, row: sqlite3.Row) -> StoredIncident:
        started = checked_event(json.loads(row["started"]))
        ended = None if row["ended"] is None else checked_event(json.loads(row["ended"]))
        look = None if row["look"] is None else Appearance.from_bytes(json.loads(row["place"]), row["look"])
        if started["incident"] != row["id"] or (look and look.place.shape != (4,)):
            raise ValueError("the row's columns disagree")
        if row["dismissed"] is not None:
            datetime.fromisoformat(row["dismissed"])
        files = {kind: path for kind, path in evidence_files(self.folder, row["id"]).items() if path.is_file()}
        return StoredIncident(row["number"], row["id"], started, ended, row["dismissed"], look, row["silenced"], files)


def _json_value(column: str, key: str) -> str:
    """SQL for one key of the event in a column. Without `json_valid`, one damaged row would fail the whole query."""
    return f"iif(json_valid({column}), json_extract({column}, '$.{key}'), NULL)"
