"""What stays on disk: the event log and the evidence pictures."""

import logging
import os
import re
from pathlib import Path

import cv2

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.monitor.events import Event
from patchcanary.ops.pixels import Pixels
from patchcanary.watch.quota import Quota

_EVIDENCE = re.compile(r"incident-[0-9a-f]{12}\.jpg")

log = logging.getLogger(__name__)


class Archive:
    """The files in `folder`. A full disk is reported and costs no event: the other outputs still get it."""

    def __init__(self, folder: Path, megabytes: float) -> None:
        self._folder = folder / "evidence"
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o750)
            self._folder.mkdir(exist_ok=True, mode=0o750)
            self._log = (folder / "events.jsonl").open("a+b", buffering=0)
        except OSError as error:
            raise PatchcanaryError(f"cannot write to {folder} ({error.strerror}): give --out another folder") from error
        self._quota = Quota(self._folder, _EVIDENCE, megabytes * 1e6)

    def record(self, event: Event) -> None:
        """One write for a whole line, so that a kill cannot cut it. A line that a full disk cut is ended first."""
        try:
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 1, 0))
            ending = b"" if self._log.read(1) in (b"", b"\n") else b"\n"
            self._log.write(ending + f"{event.line()}\n".encode())
        except OSError as error:
            log.error("Cannot write the event log: %s", error.strerror)

    def keep(self, incident: str, picture: Pixels) -> str | None:
        """Save an (H, W, 3) RGB picture, and give its path. The oldest ones make room for it."""
        path = self._folder / f"incident-{incident}.jpg"
        content = cv2.imencode(".jpg", picture[..., ::-1])[1].tobytes()
        try:
            if not self._quota.make_room(len(content)):
                return None
            write_atomically(path, content)
            self._quota.add(path)
        except OSError as error:
            log.error("Cannot save the evidence picture: %s", error.strerror)
            return None
        return str(path.absolute())

    def close(self) -> None:
        """Close the event log."""
        self._log.close()
