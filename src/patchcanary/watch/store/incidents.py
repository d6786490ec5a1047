"""The stored incidents, and their review."""

import json
import logging
import re
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.media.images import read_image
from patchcanary.monitor.dismissals import Dismissal, Look
from patchcanary.monitor.messages import message_of
from patchcanary.ops import boxes as geometry
from patchcanary.watch.store.database import DATABASE_NAME, Database, StoreUnavailable
from patchcanary.watch.store.evidence import evidence_files
from patchcanary.watch.store.log import (
    INCIDENT_EVENTS,
    INCIDENT_ID,
    LOG_NAME,
    checked_event,
    log_size,
    parse_event,
    read_events,
)

DISMISSALS_NAME = "dismissals.jsonl"
"""A copy of the dismissals. They are in no event, so the log could not give them back to a lost database."""

_LOG_POSITION = "log position"
_SELECT = """SELECT number, id, started, ended, dismissed, place, look,
    (SELECT count(*) FROM suppressed WHERE incident = incidents.id) AS suppressed FROM incidents"""
_SAME_PLACE_IOU = 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Incident:
    """One stored incident. `started` and `ended` are its events, as in the log."""

    number: int
    """Rises with each incident in the store."""
    id: str
    started: dict[str, Any]
    ended: dict[str, Any] | None
    dismissed: str | None
    """When it was dismissed, in ISO 8601."""
    look: Look | None = field(repr=False, compare=False)
    """What a dismissal recognises it by."""
    suppressed: int
    """How many later incidents its dismissal has silenced."""
    files: dict[str, Path]
    """Those of `evidence`, `raw` and `clip` that are still on disk."""

    @property
    def has_look(self) -> bool:
        """Whether a dismissal can recognise it again."""
        return self.look is not None

    @property
    def status(self) -> str:
        """`open`, `ended` or `dismissed`."""
        return "dismissed" if self.dismissed else "ended" if self.ended else "open"

    @property
    def message(self) -> str:
        """What happened, in plain words."""
        return message_of("incident_started", self.started)

    @property
    def ending(self) -> str | None:
        """Why it ended, in plain words."""
        return message_of("incident_ended", self.ended) if self.ended else None

    def to_dict(self) -> dict[str, Any]:
        """The line that `incidents list --json` prints."""
        started, latest = self.started, self.ended or self.started
        return {
            "incident": self.id,
            "status": self.status,
            "message": self.message,
            **{key: started.get(key) for key in ("camera", "time", "label", "cause", "frame", "video_time", "box")},
            **{key: latest.get(key) for key in ("seconds", "checks", "score", "reason")},
            "ended": self.ended and self.ended["time"],
            "dismissed": self.dismissed,
            "suppressed": self.suppressed,
            **{kind: str(self.files[kind]) if kind in self.files else None for kind in ("evidence", "raw", "clip")},
        }


class IncidentStore:
    """The incidents of one `--out` folder. Opening it reads in what the log holds and the database lacks.

    That is all of a log that release 0.1.0 wrote, or the last event before a kill. Without `create`, no file is made.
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

    def newest(self, most: int = -1, *, before: int | None = None) -> list[Incident]:
        """The newest first: all, or `most` of those whose `number` is under `before`."""
        condition = "WHERE ? IS NULL OR number < ? ORDER BY number DESC LIMIT ?"
        rows = self.database.execute(f"{_SELECT} {condition}", before, before, most)
        found = self._incidents(rows)
        if len(found) < len(rows) == most:  # Older incidents fill the places of damaged rows.
            found += self.newest(most - len(found), before=rows[-1]["number"])
        return found

    def unended(self) -> list[Incident]:
        """Those with no `incident_ended` yet, oldest first."""
        return self._select("ended IS NULL")

    def dismissed(self) -> list[Incident]:
        """Those whose dismissal is in force, oldest first."""
        return self._select("dismissed IS NOT NULL")

    def get(self, incident: str) -> Incident:
        """Raises `PatchcanaryError` if there is none with this id."""
        incident = incident.strip().lower()
        found = re.fullmatch(INCIDENT_ID, incident) and self._select("id = ?", incident)
        if not found:
            raise PatchcanaryError(f"there is no incident {incident!r}: `patchcanary incidents list` shows the ids")
        return found[0]

    def dismiss(self, incident: str) -> Incident:
        """Mark it as a false alarm, so that the same look at the same place of its camera starts no other."""
        found = self.get(incident)
        if not found.has_look and "evidence" in found.files:
            # Of an incident that was read from the log, only the pictures are left.
            pixels = read_image(found.files.get("raw", found.files["evidence"]))
            self.keep_look(found.id, Look.of(pixels, np.array(found.started["box"], np.float32)))
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        with self.database.transaction():
            self.database.execute("UPDATE incidents SET dismissed = coalesce(dismissed, ?) WHERE id = ?", now, found.id)
            self._copy_dismissals()
        return self.get(found.id)

    def covering(self, incident: str) -> list[Incident]:
        """The dismissed incidents that silence this one's look: itself, and any other of the same thing."""
        found = self.get(incident)
        picture = read_image(found.files["raw"]) if "raw" in found.files else None

        def covers(look: Look) -> bool:
            if picture is not None:
                return look.is_at(picture, np.array(found.started["box"], np.float32))
            if found.look is None:
                return False
            # Looks that were cut from two boxes cannot be compared, and an alarm too many is the safer mistake.
            return bool(geometry.iou(look.place[None], found.look.place[None]).item() >= _SAME_PLACE_IOU)

        others = (other for other in self.dismissed() if other.started["camera"] == found.started["camera"])
        return [other for other in others if other.id == found.id or (other.look and covers(other.look))]

    def undo_dismissal(self, incident: str) -> Incident:
        """Let its look start incidents again: lift all that `covering` gives. What was suppressed stays listed."""
        if lifted := self.covering(incident):
            with self.database.transaction():
                for other in lifted:
                    self.database.execute("UPDATE incidents SET dismissed = NULL WHERE id = ?", other.id)
                self._copy_dismissals()
        return self.get(incident)

    def dismissed_ids(self) -> set[str]:
        """Cheap enough to ask for several times a second."""
        return {row["id"] for row in self.database.execute("SELECT id FROM incidents WHERE dismissed IS NOT NULL")}

    def dismissals(self, camera: str) -> list[Dismissal]:
        """Those in force for one camera."""
        of_camera = (incident for incident in self.dismissed() if incident.started["camera"] == camera)
        return [Dismissal(incident.id, incident.look) for incident in of_camera if incident.look]

    def suppressed(self, incident: str | None = None, most: int = -1) -> list[dict[str, Any]]:
        """The `alarm_suppressed` events of one dismissal or of all, the newest first."""
        statement = "SELECT number, event FROM suppressed WHERE ? IS NULL OR incident = ? ORDER BY number DESC LIMIT ?"
        return [
            event
            for _, event in self.events_in("suppressed", self.database.execute(statement, incident, incident, most))
        ]

    def events_in(self, table: str, rows: list[sqlite3.Row]) -> Iterator[tuple[sqlite3.Row, dict[str, Any]]]:
        """Each row with the event in its `event` column. A damaged row is passed over with a warning."""
        for row in rows:
            if event := parse_event(row["event"]):
                yield row, event
            else:
                self.database.report_damage(table, row["number"])

    def keep_look(self, incident: str, look: Look) -> None:
        """Store what a dismissal needs, which must outlast the evidence pictures."""
        place, pixels = json.dumps(look.place.tolist()), look.pixels.tobytes()
        self.database.execute("UPDATE incidents SET place = ?, look = ? WHERE id = ?", place, pixels, incident)

    def add(self, event: dict[str, Any]) -> None:
        """Take in an event of any kind, more than once if need be."""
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

    def note_log_position(self, position: int) -> None:
        """The database holds all that the log does up to this byte."""
        self.database.change_notes({}, {_LOG_POSITION: position})

    def events_only_in_the_log(self) -> list[dict[str, Any]]:
        """Those that a run logged and could not store. A log that has become shorter was rotated, and has none."""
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
                self.note_log_position(size)
        # The store of an earlier release has no copy yet.
        if self._may_create and not (self.folder / DISMISSALS_NAME).exists() and self.dismissed_ids():
            with self.database.transaction():
                self._copy_dismissals()

    def _log_position(self) -> int:
        """It is -1 in a database that is new or was emptied."""
        position = self.database.notes().get(_LOG_POSITION)
        return position if isinstance(position, int) else -1

    def _copy_dismissals(self) -> None:
        columns = (
            "'id', id, 'started', started, 'ended', ended, 'place', place, 'look', hex(look), 'dismissed', dismissed"
        )
        statement = f"SELECT json_object({columns}) FROM incidents WHERE id = ?"
        lines = (f"{self.database.execute(statement, incident.id)[0][0]}\n" for incident in self.dismissed())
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

    def _select(self, condition: str, *values: object) -> list[Incident]:
        return self._incidents(self.database.execute(f"{_SELECT} WHERE {condition} ORDER BY number", *values))

    def _incidents(self, rows: list[sqlite3.Row]) -> list[Incident]:
        incidents = []
        for row in rows:
            try:
                incidents.append(self._incident(row))
            except (ValueError, TypeError, KeyError):
                self.database.report_damage("incidents", row["number"])
        return incidents

    def _incident(self, row: sqlite3.Row) -> Incident:
        started = checked_event(json.loads(row["started"]))
        ended = None if row["ended"] is None else checked_event(json.loads(row["ended"]))
        look = None if row["look"] is None else Look.from_bytes(json.loads(row["place"]), row["look"])
        if started["incident"] != row["id"] or (look and look.place.shape != (4,)):
            raise ValueError("the row's columns disagree")
        if row["dismissed"] is not None:
            datetime.fromisoformat(row["dismissed"])
        files = {kind: path for kind, path in evidence_files(self.folder, row["id"]).items() if path.is_file()}
        return Incident(row["number"], row["id"], started, ended, row["dismissed"], look, row["suppressed"], files)
