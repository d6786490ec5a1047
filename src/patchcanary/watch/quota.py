"""A size limit on the files that `watch` keeps."""

import threading
from pathlib import Path
from re import Pattern


class Quota:
    """Keeps the files of `folder` whose names match `pattern` within `limit` bytes. It touches no other file."""

    def __init__(self, folder: Path, pattern: Pattern[str], limit: float) -> None:
        self.limit, self._lock = limit, threading.Lock()
        ours = [(path, path.stat()) for path in folder.glob("*") if pattern.fullmatch(path.name)]
        ours.sort(key=lambda file: (file[1].st_mtime, file[0].name))
        self._sizes = {path: status.st_size for path, status in ours}

    def add(self, path: Path) -> None:
        """Count a file that was just written or replaced, and delete the oldest files that no longer fit."""
        with self._lock:
            self._sizes.pop(path, None)
            self._sizes[path] = path.stat().st_size
            excess = sum(self._sizes.values()) - self.limit
            while excess > 0 and self._sizes:
                oldest = next(iter(self._sizes))
                excess -= self._sizes.pop(oldest)
                oldest.unlink(missing_ok=True)
