"""The stored incidents, and their review."""

import json
import re
import sqlite3
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.images import read_image
from patchcanary.monitor.dismissals import Dismissal, Look
from patchcanary.monitor.messages import message_of
from patchcanary.watch.store.database import DATABASE_NAME, Database
from patchcanary.watch.store.evidence import evidence_files
from patchcanary.watch.store.log import INCIDENT_EVENTS, INCIDENT_ID, LOG_NAME, log_size, read_events

_LOG_POSITION = "log position"
_SELECT = """SELECT number, id, started, ended, dismissed, look IS NOT NULL AS has_look,
    (SELECT count(*) FROM suppressed WHERE incident = incidents.id) AS suppressed FROM incidents"""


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
    has_look: bool
    """Whether a dismissal can recognise it again."""
    suppressed: int
    """How many later incidents its dismissal has silenced."""
    files: dict[str, Path]
    """Those of `evidence`, `raw` and `clip` that are still on disk."""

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

    def __init__(self, folder: Path, *, create: bool = True) -> None:
        self.folder = folder.absolute()
        self.database = Database(folder, create=create)
        try:
            self._catch_up()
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
        return [self._incident(row) for row in self.database.execute(f"{_SELECT} {condition}", before, before, most)]

    def get(self, incident: str) -> Incident:
        """Raises `PatchcanaryError` if there is none with this id."""
        incident = incident.strip().lower()
        rows = re.fullmatch(INCIDENT_ID, incident) and self.database.execute(f"{_SELECT} WHERE id = ?", incident)
        if not rows:
            raise PatchcanaryError(f"there is no incident {incident!r}: `patchcanary incidents list` shows the ids")
        return self._incident(rows[0])

    def dismiss(self, incident: str) -> Incident:
        """Mark it as a false alarm, so that the same look at the same place of its camera starts no other."""
        found = self.get(incident)
        if not found.has_look and "evidence" in found.files:
            # Of an incident that was read from the log, only the pictures are left.
            pixels = read_image(found.files.get("raw", found.files["evidence"]))
            self.keep_look(found.id, Look.of(pixels, np.array(found.started["box"], np.float32)))
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        self.database.execute("UPDATE incidents SET dismissed = coalesce(dismissed, ?) WHERE id = ?", now, found.id)
        return self.get(found.id)

    def undo_dismissal(self, incident: str) -> Incident:
        """Let its look start incidents again. What was suppressed meanwhile stays listed."""
        self.database.execute("UPDATE incidents SET dismissed = NULL WHERE id = ?", self.get(incident).id)
        return self.get(incident)

    def dismissed_ids(self) -> set[str]:
        """Cheap enough to ask for several times a second."""
        return {row["id"] for row in self.database.execute("SELECT id FROM incidents WHERE dismissed IS NOT NULL")}

    def dismissals(self, camera: str) -> list[Dismissal]:
        """Those in force for one camera."""
        statement = """SELECT id, place, look FROM incidents
            WHERE dismissed IS NOT NULL AND look IS NOT NULL AND json_extract(started, '$.camera') = ?"""
        rows = self.database.execute(statement, camera)
        return [Dismissal(row["id"], Look.from_bytes(json.loads(row["place"]), row["look"])) for row in rows]

    def suppressed(self, incident: str | None = None, most: int = -1) -> list[dict[str, Any]]:
        """The `alarm_suppressed` events of one dismissal or of all, the newest first."""
        statement = "SELECT event FROM suppressed WHERE ? IS NULL OR incident = ? ORDER BY number DESC LIMIT ?"
        return [json.loads(row["event"]) for row in self.database.execute(statement, incident, incident, most)]

    def keep_look(self, incident: str, look: Look) -> None:
        """Store what a dismissal needs, which must outlast the evidence pictures."""
        place, pixels = json.dumps(look.place.tolist()), look.pixels.tobytes()
        self.database.execute("UPDATE incidents SET place = ?, look = ? WHERE id = ?", place, pixels, incident)

    def add(self, event: dict[str, Any], run: str | None = None) -> None:
        """Take in an event of any kind, more than once if need be. `run` is the run that an incident is open in."""
        name, line = event["event"], json.dumps(event)
        if name in INCIDENT_EVENTS:
            statement = """INSERT INTO incidents (id, run, started) VALUES (?, ?, ?)
                ON CONFLICT (id) DO UPDATE SET run = coalesce(run, excluded.run)"""
            self.database.execute(statement, event["incident"], run, line)
        if name == "incident_ended":
            statement = "UPDATE incidents SET ended = coalesce(ended, ?) WHERE id = ?"
            self.database.execute(statement, line, event["incident"])
        if name == "alarm_suppressed":
            statement = "INSERT OR IGNORE INTO suppressed (id, incident, event) VALUES (?, ?, ?)"
            self.database.execute(statement, event["id"], event["dismissal"], line)

    def note_log_position(self, position: int) -> None:
        """The database holds all that the log does up to this byte."""
        self.database.keep_note(_LOG_POSITION, position)

    def _catch_up(self) -> None:
        if self.database.note(_LOG_POSITION, 0) == log_size(self.folder):
            return
        with self.database.transaction():
            position, size = self.database.note(_LOG_POSITION, 0), log_size(self.folder)
            # A log that has become shorter was rotated.
            is_continued = position <= size
            for event in read_events(self.folder, position if is_continued else 0) if size else ():
                self.add(event)
                if is_continued:
                    # A run that was killed between the log and the database still owes this to its sinks.
                    statement = "INSERT OR IGNORE INTO outbox (run, sink, id, event) SELECT id, sink, ?, ? FROM runs"
                    self.database.execute(statement, event["id"], json.dumps(event))
            self.note_log_position(size)

    def _incident(self, row: sqlite3.Row) -> Incident:
        started, ended = json.loads(row["started"]), json.loads(row["ended"] or "null")
        files = {kind: path for kind, path in evidence_files(self.folder, row["id"]).items() if path.is_file()}
        has_look = bool(row["has_look"])
        return Incident(row["number"], row["id"], started, ended, row["dismissed"], has_look, row["suppressed"], files)
