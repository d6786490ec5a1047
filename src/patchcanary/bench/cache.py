"""Keeping results between runs. A key holds all that its result depends on, the code too."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any

from patchcanary.core.files import write_atomically
from patchcanary.detectors.base import Detector
from patchcanary.gradients.workspace import digest
from patchcanary.guard.fingerprint import identity

PACKAGE = Path(__file__).parents[1]

DETECTING = "ops", "core", "detectors", "protocol/trials.py", "protocol/victims.py"
"""The code that tells whether a victim is hidden in given pixels."""
ATTACKING = (*DETECTING, "media", "gradients", "attacks", "assets/patches")
"""The code that makes a patch or a clip. The guard is no part of it, so that a new guard does not remake them."""
EVERYTHING = (".",)


@cache
def code_key(*parts: str) -> str:
    """A hash of these files and folders of the package, and of the versions of the libraries that it can use."""
    libraries = {}
    for name in sorted({re.split(r"[^\w.-]", requirement)[0] for requirement in requires("patchcanary") or ()}):
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    return digest((libraries, files_key((PACKAGE / part).resolve(strict=True) for part in parts)))


def files_key(paths: Iterable[Path]) -> str:
    """A hash of the content of these files, and of all in these folders."""
    files = (file for path in paths for file in (path, *sorted(path.rglob("*"))))
    return digest([_file_hash(file) for file in files if file.is_file() and "__pycache__" not in file.parts])


def _file_hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def detector_key(detector: Detector, name: str | None) -> str:
    """A hash of a detector's answers and settings, and of its files if `name` is a path."""
    files = files_key([Path(name)] if name else [])
    return digest((identity(detector), files, detector.runtime, detector.half, detector.device))


class JsonCache:
    """Values that are kept in one file. `reused` has the kind and name of each that came from an earlier run."""

    def __init__(self, path: Path) -> None:
        self._path, self._stored = path, json.loads(path.read_bytes()) if path.exists() else {}
        self._new: dict[str, Any] = {}
        self.reused: set[tuple[str, str]] = set()

    def get(self, kind: str, key: object, work: Callable[[], Any]) -> Any:
        """The JSON value that is kept under this kind and key, or else what `work` gives."""
        if (name := digest((kind, key))) in self._stored:
            self.reused.add((kind, name))
            return self._stored[name]
        if name not in self._new:
            self._new[name] = work()
        return self._new[name]

    def save(self) -> None:
        """Write the file, if anything is new."""
        if self._new:
            write_atomically(self._path, json.dumps(self._stored | self._new).encode())
