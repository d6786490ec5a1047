"""Keeping results between runs. One is reused only under a key that holds all that it depends on, the code too."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any, Literal, get_args

from patchcanary.core.files import write_atomically
from patchcanary.detectors.base import Detector
from patchcanary.gradients.workspace import digest
from patchcanary.guard.fingerprint import identity

PACKAGE = Path(__file__).parents[1]

DETECTING = "ops", "core", "detectors", "protocol/trials.py", "training/victims.py"
"""The code that tells whether a victim is hidden in given pixels."""
ATTACKING = (
    *DETECTING,
    "media",
    "training",
    "attacks",
    "assets/patches",
    "bench/camera/clips.py",
    "bench/photos/per_image.py",
)
"""The code that makes a patch or a clip. The guard is no part of it, so that a new guard does not remake them."""
EVERYTHING = (".",)

Shelf = Literal["cases", "judgements", "confidences"]


@cache
def code_key(parts: tuple[str, ...]) -> str:
    """A hash of these files and folders of the package, and of the versions of the libraries that it can use."""
    libraries = {}
    for name in sorted({re.split(r"[^\w.-]", requirement)[0] for requirement in requires("patchcanary") or ()}):
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    return digest((libraries, files_key(PACKAGE / part for part in parts)))


def files_key(paths: Iterable[Path]) -> str:
    """A hash of the content of these files, and of all in these folders."""
    hashes = []
    for path in paths:
        for file in [path] if path.is_file() else sorted(path.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                with file.open("rb") as content:
                    hashes.append(hashlib.file_digest(content, "sha256").hexdigest())
    return digest(hashes)


def detector_key(detector: Detector, name: str | None) -> str:
    """A hash of a detector's answers and settings, and of its files if `name` is a path."""
    files = files_key([Path(name)] if name else [])
    return digest((identity(detector), files, detector.runtime, detector.half, detector.device))


class PhotoCache:
    """One photo's results. What the attacks did lies apart from what the defences made of it."""

    def __init__(self, folder: Path, photo_key: str) -> None:
        self._paths: dict[Shelf, Path] = {it: folder / it / f"{photo_key}.json" for it in get_args(Shelf)}
        self._stored: dict[Shelf, dict[str, Any]] = {
            shelf: json.loads(path.read_bytes()) if path.exists() else {} for shelf, path in self._paths.items()
        }
        self._new: dict[Shelf, dict[str, Any]] = {shelf: {} for shelf in self._paths}
        self._reused: set[tuple[Shelf, str]] = set()

    def get(self, shelf: Shelf, key: object, work: Callable[[], Any]) -> Any:
        """The JSON value that is kept under `key`, or else what `work` gives."""
        name = digest(key)
        if name in self._stored[shelf]:
            self._reused.add((shelf, name))
            return self._stored[shelf][name]
        if name not in self._new[shelf]:
            self._new[shelf][name] = work()
        return self._new[shelf][name]

    @property
    def reused(self) -> Counter[str]:
        """How many values on each shelf came from an earlier run."""
        return Counter(shelf for shelf, _ in self._reused)

    def save(self) -> None:
        """Write what is new."""
        for shelf, new in self._new.items():
            if new:
                write_atomically(self._paths[shelf], json.dumps(self._stored[shelf] | new).encode())
