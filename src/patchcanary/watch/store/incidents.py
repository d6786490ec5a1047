"""The stored incidents and notices, and the dismissal of false alarms."""

import json
import logging
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.media.images import read_image
from patchcanary.monitor.dismissals import Dismissal, Look
from patchcanary.monitor.messages import message_of
from patchcanary.ops import boxes as geometry
from patchcanary.watch.store.database import DATABASE_NAME, Database, StoreUnavailable
from patchcanary.watch.store.evidence import evidence_files
from patchcanary.watch.store.log import INCIDENT_EVENTS, LOG_NAME, checked_event, log_size, parse_event, read_events

DISMISSALS_NAME = "dismissals.jsonl"
"""A copy of the dismissals. They are in no event, so the log could not give them back to a lost database."""
LOG_POSITION = "log position"
"""The key of the note that says up to which byte the database holds every event of the log."""
_SELECT = """SELECT number, id, started, ended, dismissed, place, look,
    (SELECT count(*) FROM suppressed WHERE incident = incidents.id) AS silenced FROM incidents"""
_SAME_PLACE_IOU = 0.5
_IS_OPEN = "ended IS NULL AND dismissed IS NULL"
# A store gets this table with its first notice. Format 1 is unchanged by it, since earlier releases ignore the table.
_NOTICES_TABLE = "CREATE TABLE IF NOT EXISTS notices (number INTEGER PRIMARY KEY, id TEXT UNIQUE, event TEXT NOT NULL)"

log = logging.getLogger(__name__)


class UnknownIncident(PatchcanaryError):
    """The store has no incident with the given id."""


class Selection(NamedTuple):
    """At most `most` rows that are numbered under `before`, of `camera`, from `since` to `until` in ISO 8601."""

    most: int
    before: float | None
    camera: str | None
    since: str | None = None
    until: str | None = None


@dataclass(frozen=True)
class StoredIncident:
    """An incident in the store. `started` and `ended` are its events, and `number` rises with each incident."""

    number: int
    id: str
    started: dict[str, Any]
    ended: dict[str, Any] | None
    dismissed: str | None
    """The time of its dismissal, in ISO 8601."""
    look: Look | None = field(repr=False, compare=False)
    """The place and the pixels by which a dismissal recognises the same thing again."""
    suppressed: int
    """How many later incidents its dismissal has silenced."""
    files: dict[str, Path]
    """The paths of its `evidence`, `raw` and `clip` that are still on disk."""

    @property
    def status(self) -> str:
        """`open`, `ended` or `dismissed`."""
        return "dismissed" if self.dismissed else "ended" if self.ended else "open"

    def to_dict(self) -> dict[str, Any]:
        """The line that `incidents list --json` prints."""
        started, latest = self.started, self.ended or self.started
        return {
            "incident": self.id,
            "status": self.status,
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
        self._may_create = create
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
        """Close the database."""
        self.database.close()

    def all(self) -> list[StoredIncident]:
        """Every incident, oldest first."""
        return self._select("TRUE ORDER BY number")

    def unended(self) -> list[StoredIncident]:
        """The incidents with no `incident_ended` yet, oldest first."""
        return self._select("ended IS NULL ORDER BY number")

    def open(self) -> list[StoredIncident]:
        """The incidents that have neither ended nor been dismissed, newest first."""
        return self._select(f"{_IS_OPEN} ORDER BY number DESC")

    def closed(self, selection: Selection) -> list[StoredIncident]:
        """The selected incidents that have ended or were dismissed, newest first."""
        return self._select(f"NOT ({_IS_OPEN}) AND {_selecting('started')}", *selection)

    def dismissed(self) -> list[StoredIncident]:
        """The dismissals in force, latest first. A dismissed incident with no stored look silences nothing."""
        return self._select("dismissed IS NOT NULL AND look IS NOT NULL ORDER BY dismissed DESC")

    def dismissed_ids(self) -> set[str]:
        """The ids of the dismissed incidents. This is cheap enough to call several times a second."""
        return {row["id"] for row in self.database.execute("SELECT id FROM incidents WHERE dismissed IS NOT NULL")}

    def dismissals(self) -> dict[str, list[Dismissal]]:
        """The dismissals in force, by camera, oldest first."""
        by_camera: dict[str, list[Dismissal]] = {}
        for incident in reversed(self.dismissed()):
            assert incident.look
            by_camera.setdefault(incident.started["camera"], []).append(Dismissal(incident.id, incident.look))
        return by_camera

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
            self.keep_look(found.id, Look.of(pixels, np.array(found.started["box"], np.float32)))
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        with self.database.transaction():
            self.database.execute("UPDATE incidents SET dismissed = coalesce(dismissed, ?) WHERE id = ?", now, found.id)
            self._copy_dismissals()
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
            with self.database.transaction():
                for lifted_id in lifted:
                    self.database.execute("UPDATE incidents SET dismissed = NULL WHERE id = ?", lifted_id)
                self._copy_dismissals()
        return lifted

    def suppressed(self, incident_id: str | None = None, most: int = -1) -> list[dict[str, Any]]:
        """The `alarm_suppressed` events of one dismissal or of all, newest first."""
        statement = "SELECT * FROM suppressed WHERE ?1 IS NULL OR incident = ?1 ORDER BY number DESC LIMIT ?2"
        rows = self.database.execute(statement, incident_id, most)
        return [event for _, event in self.events_in("suppressed", rows)]

    def notices(self, selection: Selection) -> list[dict[str, Any]]:
        """The selected `object_missed` events, newest first, each with its row's `number`."""
        if not self.database.execute("PRAGMA table_info(notices)"):
            return []
        rows = self.database.execute(f"SELECT * FROM notices WHERE {_selecting('event')}", *selection)
        return [event | {"number": row["number"]} for row, event in self.events_in("notices", rows)]

    def events_in(self, table: str, rows: list[sqlite3.Row]) -> Iterator[tuple[sqlite3.Row, dict[str, Any]]]:
        """Each row with the event in its `event` column. A damaged row is skipped with a warning."""
        for row in rows:
            if event := parse_event(row["event"]):
                yield row, event
            else:
                self.database.report_damage(table, row["number"])

    def keep_look(self, incident_id: str, look: Look) -> None:
        """Store what a dismissal needs, which must outlast the evidence pictures."""
        place, pixels = json.dumps(look.place.tolist()), look.pixels.tobytes()
        self.database.execute("UPDATE incidents SET place = ?, look = ? WHERE id = ?", place, pixels, incident_id)

    def add(self, event: dict[str, Any]) -> None:
        """Store an event if it is of a kind that is reviewed. Adding it a second time changes nothing."""
        name, line = event["event"], json.dumps(event)
        if name in INCIDENT_EVENTS:
            statement = "INSERT OR IGNORE INTO incidents (id, started) VALUES (?, ?)"
            self.database.execute(statement, event["incident"], line)
        if name == "incident_ended":
            statement = "UPDATE incidents SET ended = coalesce(ended, ?) WHERE id = ?"
            self.database.execute(statement, line, event["incident"])
        if name == "alarm_suppressed":
            statement = "INSERT OR IGNORE INTO suppressed (id, incident, event) VALUES (?, ?, ?)"
            self.database.execute(statement, event["id"], event["dismissal"], line)
        if name == "object_missed":
            self.database.execute(_NOTICES_TABLE)
            self.database.execute("INSERT OR IGNORE INTO notices (id, event) VALUES (?, ?)", event["id"], line)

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
                for event in self.events_only_in_the_log():
                    self.add(event)
                    # The run that logged this still owes it to its sinks.
                    statement = "INSERT OR IGNORE INTO outbox (run, sink, id, event) SELECT '', sink, ?, ? FROM runs"
                    self.database.execute(statement, event["id"], json.dumps(event))
                for event in read_events(self.folder, 0) if size and not 0 <= position <= size else ():
                    self.add(event)
                if position < 0:
                    self._restore_dismissals()
                self.database.change_notes({}, {LOG_POSITION: size})
        # A store of release 0.2.0 has no copy of its dismissals yet.
        if self._may_create and not (self.folder / DISMISSALS_NAME).exists() and self.dismissed_ids():
            with self.database.transaction():
                self._copy_dismissals()

    def _log_position(self) -> int:
        """The byte up to which the log has been read in, or -1 in a database that is new or was emptied."""
        position = self.database.notes().get(LOG_POSITION)
        return position if isinstance(position, int) else -1

    def _copy_dismissals(self) -> None:
        statement = """SELECT json_object('id', id, 'started', started, 'ended', ended, 'place', place,
            'look', hex(look), 'dismissed', dismissed) FROM incidents WHERE id = ?"""
        whole = self._select("dismissed IS NOT NULL ORDER BY number")
        lines = (f"{self.database.execute(statement, incident.id)[0][0]}\n" for incident in whole)
        try:
            write_atomically(self.folder / DISMISSALS_NAME, "".join(lines).encode())
        except OSError as error:
            raise StoreUnavailable(f"cannot write {self.folder / DISMISSALS_NAME}: {error.strerror}") from error

    def _restore_dismissals(self) -> None:
        path = self.folder / DISMISSALS_NAME
        statement = """INSERT INTO incidents (id, started, ended, place, look, dismissed) VALUES (?, ?, ?, ?, ?, ?)
            ON CONFLICT (id) DO UPDATE
            SET place = excluded.place, look = excluded.look, dismissed = excluded.dismissed"""
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                row = json.loads(line)
                row["look"] = bytes.fromhex(row["look"]) or None
                values = [row[key] for key in ("id", "started", "ended", "place", "look", "dismissed")]
            except (ValueError, KeyError, TypeError):
                log.warning("Skipped a damaged dismissal in %s", path)
            else:
                self.database.execute(statement, *values)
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
        look = None if row["look"] is None else Look.from_bytes(json.loads(row["place"]), row["look"])
        if started["incident"] != row["id"] or (look and look.place.shape != (4,)):
            raise ValueError("the row's columns disagree")
        if row["dismissed"] is not None:
            datetime.fromisoformat(row["dismissed"])
        files = {kind: path for kind, path in evidence_files(self.folder, row["id"]).items() if path.is_file()}
        return StoredIncident(row["number"], row["id"], started, ended, row["dismissed"], look, row["silenced"], files)


def _json_value(column: str, key: str) -> str:
    """SQL for one key of the event in a column. Without `json_valid`, one damaged row would fail the whole query."""
    return f"iif(json_valid({column}), json_extract({column}, '$.{key}'), NULL)"


def _selecting(column: str) -> str:
    """SQL that applies a `Selection`, given as the statement's values, to the event in a column."""
    camera, day = _json_value(column, "camera"), f"julianday({_json_value(column, 'time')})"
    return f"""(?2 IS NULL OR number < ?2) AND (?3 IS NULL OR {camera} = ?3)
        AND (?4 IS NULL OR {day} >= julianday(?4) AND {day} < julianday(?5)) ORDER BY number DESC LIMIT ?1"""
