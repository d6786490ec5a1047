"""What stays on disk: the event log and the evidence pictures."""

import logging
import os
import re
from collections import deque
from pathlib import Path

import cv2

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.pixels import Pixels
from patchcanary.watch.events import Event

_EVIDENCE = re.compile(r"incident-[0-9a-f]{12}\.jpg")

log = logging.getLogger(__name__)


class Archive:
    """A full disk is reported and costs no event: the other outputs still get it."""

    def __init__(self, folder: Path, megabytes: float) -> None:
        self._folder, self._limit = folder / "evidence", megabytes * 1e6
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o750)
            self._folder.mkdir(exist_ok=True, mode=0o750)
            self._log = (folder / "events.jsonl").open("a+b", buffering=0)
        except OSError as error:
            raise PatchcanaryError(f"cannot write to {folder} ({error.strerror}): give --out another folder") from error
        # Only our own pictures count, and only they are ever deleted.
        ours = sorted((it for it in self._folder.iterdir() if _EVIDENCE.fullmatch(it.name)), key=os.path.getmtime)
        self._pictures = deque((path, path.stat().st_size) for path in ours)

    def record(self, event: Event) -> None:
        """One write for a whole line, so that a kill cannot cut it. A line that a full disk cut is ended first."""
        try:
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 1, 0))
            ending = b"" if self._log.read(1) in (b"", b"\n") else b"\n"
            self._log.write(ending + f"{event.line()}\n".encode())
        except OSError as error:
            log.error("Cannot write the event log: %s", error.strerror)

    def keep(self, incident: str, picture: Pixels) -> str | None:
        """The picture's path. The oldest ones make room for it."""
        path, content = self._folder / f"incident-{incident}.jpg", cv2.imencode(".jpg", picture[..., ::-1])[1].tobytes()
        if len(content) > self._limit:
            return None
        try:
            while sum(size for _, size in self._pictures) + len(content) > self._limit:
                self._pictures.popleft()[0].unlink(missing_ok=True)
            write_atomically(path, content)
        except OSError as error:
            log.error("Cannot save the evidence picture: %s", error.strerror)
            return None
        self._pictures.append((path, len(content)))
        return str(path.absolute())

    def close(self) -> None:
        self._log.close()
