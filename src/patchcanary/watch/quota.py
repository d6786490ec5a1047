"""A size limit on the files that `watch` keeps."""

import re
import threading
from collections import deque
from pathlib import Path


class Quota:
    """Keeps the files of `folder` whose names match `pattern` within `limit` bytes. It touches no others."""

    def __init__(self, folder: Path, pattern: re.Pattern[str], limit: float) -> None:
        self._limit, self._lock = limit, threading.Lock()
        ours = [(path, path.stat()) for path in folder.iterdir() if pattern.fullmatch(path.name)]
        ours.sort(key=lambda file: (file[1].st_mtime, file[0].name))
        self._files = deque((path, status.st_size) for path, status in ours)
        self._used = sum(size for _, size in self._files)

    def make_room(self, size: int) -> bool:
        """Delete the oldest files until `size` more bytes fit. False, with nothing deleted, if they never can."""
        if size > self._limit:
            return False
        with self._lock:
            while self._used + size > self._limit:
                path, freed = self._files.popleft()
                self._used -= freed
                path.unlink(missing_ok=True)
        return True

    def add(self, path: Path) -> None:
        """Count a file that is now complete."""
        size = path.stat().st_size
        with self._lock:
            self._files.append((path, size))
            self._used += size
