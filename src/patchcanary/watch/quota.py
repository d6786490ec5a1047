"""A size limit on the files that `watch` keeps."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Quota:
    """Keeps the files of `folder` whose names match `pattern` within `limit` bytes. It touches no others."""

    def __init__(self, folder: Path, pattern: re.Pattern[str], limit: float) -> None:
        self._limit, self._lock = limit, threading.RLock()
        ours = [(path, path.stat()) for path in folder.glob("*") if pattern.fullmatch(path.name)]
        ours.sort(key=lambda file: (file[1].st_mtime, file[0].name))
        self._sizes = {path: status.st_size for path, status in ours}

    @contextmanager
    def room_for(self, path: Path, size: int) -> Iterator[None]:
        """Delete the oldest files, so that the block can write `size` bytes to `path`, which may replace a file."""
        with self._lock:
            self._sizes.pop(path, None)
            try:
                self._trim(size)
                yield
            finally:
                if path.exists():
                    self.add(path)

    def add(self, path: Path) -> None:
        """Count a file that is now complete, and delete the oldest ones that it leaves no room for."""
        with self._lock:
            self._sizes[path] = path.stat().st_size
            self._trim(0)

    def _trim(self, wanted: int) -> None:
        excess = sum(self._sizes.values()) + wanted - self._limit
        while excess > 0 and self._sizes:
            oldest = next(iter(self._sizes))
            excess -= self._sizes.pop(oldest)
            oldest.unlink(missing_ok=True)
