"""Disk space that is set aside for events which the log or the database cannot take."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from patchcanary.watch.store.log import checked_event

_RESERVE_BYTES = 512 * 1024

log = logging.getLogger(__name__)


class Entry(BaseModel):
    """An event, whether the log and the database have it, and the sinks that still await it or have received it."""

    event: Annotated[dict[str, Any], AfterValidator(checked_event)]
    owed: frozenset[str] = frozenset()
    delivered: frozenset[str] = frozenset()
    is_logged: bool = False
    is_stored: bool = False

    @property
    def is_saved(self) -> bool:
        """Whether both the log and the database have the event."""
        return self.is_logged and self.is_stored


class Reserve:
    """Holds a JSON line for each entry, up to a blank line. It is overwritten in place, which a full disk allows."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.reserve"
        self._written: bytes | None = None

    def read(self) -> list[Entry]:
        """The entries that the last run left."""
        entries = []
        for line in takewhile(bytes.strip, self._path.read_bytes().splitlines() if self._path.exists() else ()):
            try:
                entries.append(Entry.model_validate(json.loads(line)))
            except ValueError:
                log.warning("Skipped a damaged event in %s", self._path)
        return entries

    def write(self, entries: Iterable[Entry]) -> bool:
        """Replace the entries. Returns whether they all fitted."""
        content = "".join(f"{json.dumps(vars(entry), default=sorted)}\n" for entry in entries).encode() + b"\n"
        if content != self._written:
            self._written = None
            with suppress(OSError):
                self._path.touch()
                with self._path.open("r+b") as file:
                    file.write(content)
                    file.flush()
                    self._written = content
                    # The padding is really written, since a file system sets no blocks aside for a sparse file.
                    file.write(b" " * (_RESERVE_BYTES - file.seek(0, os.SEEK_END)))
        return content in (self._written, b"\n")
