"""Where a long job keeps its checkpoints, so that the same command goes on after a kill."""

import hashlib
import json
import logging
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress
from patchcanary.gradients.loop import Budget, Run

log = logging.getLogger(__name__)


def digest(value: object) -> str:
    """A short hash that changes with any part of `value`, down to the last pixel of a picture in it."""

    def plain(part: object) -> object:
        if isinstance(part, Tensor | np.ndarray):
            array = np.ascontiguousarray(part.detach().cpu() if isinstance(part, Tensor) else part)
            return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
        if isinstance(part, bytes):
            return hashlib.sha256(part).hexdigest()
        return vars(part) if is_dataclass(part) else repr(part)

    return hashlib.sha256(json.dumps(value, default=plain).encode()).hexdigest()[:16]


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Lock `out`, so that a second job cannot spoil the checkpoints. The lock is released if the process is killed."""
    path = out.parent / f".{out.name}.lock"
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise PatchcanaryError(f"another run is making {out}: wait for it, or give --out another name") from None
    except OSError as error:
        raise PatchcanaryError(f"cannot write {out} ({error.strerror}): name another place") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes it on release.
            path.unlink()
        lock.release()


class Workspace:
    """A private checkpoint folder beside the output. `job` holds all the inputs: if one changes, work starts afresh."""

    def __init__(self, out: Path, job: object, seed: int | None, progress: Progress) -> None:
        if out.is_dir():
            raise PatchcanaryError(f"{out} is a folder: give --out a file name")
        self.folder = out.with_name(f"{out.name}.partial") / digest(job)
        self.progress = progress
        if any(self.folder.glob("*.pt")):
            log.info("Resuming from %s", self.folder.parent)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise PatchcanaryError(f"cannot write {out} ({error.strerror}): name another place") from error
        self.seed = self._secret_seed() if seed is None else seed

    def _secret_seed(self) -> int:
        path = self.folder / "seed"
        if not path.exists():
            write_atomically(path, secrets.token_bytes(16), private=True)
        return int.from_bytes(path.read_bytes())

    def run(self, stage: str, budget: Budget) -> Run:
        """A stage of the job, with a checkpoint and a seed of its own."""
        checkpoint = self.folder / f"{stage.lower().replace(' ', '-')}.pt"
        return Run(stage, budget, self.seed + zlib.crc32(stage.encode()), checkpoint, self.progress)

    def clear(self) -> None:
        """Delete the checkpoints, once the output is written."""
        shutil.rmtree(self.folder)
        with suppress(OSError):  # Another job's checkpoints may be there.
            self.folder.parent.rmdir()
