"""Where a long job keeps its checkpoints, so that the same command goes on after a kill."""

import hashlib
import logging
import secrets
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.training import Budget, Progress, Run

log = logging.getLogger(__name__)


def key_of(job: object) -> str:
    return hashlib.sha256(repr(job).encode()).hexdigest()[:10]


class Workspace:
    """A private folder beside the output. `job` is all that the result depends on: another job starts afresh."""

    def __init__(self, out: Path, job: object, seed: int | None, progress: Progress) -> None:
        if out.is_dir():
            raise PatchcanaryError(f"{out} is a folder: give --out a file name")
        self.folder = out.with_name(f"{out.name}.partial") / key_of(job)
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
        checkpoint = self.folder / f"{stage.lower().replace(' ', '-')}.pt"
        return Run(stage, budget, self.seed + zlib.crc32(stage.encode()), checkpoint, self.progress)

    def clear(self) -> None:
        shutil.rmtree(self.folder)
        with suppress(OSError):  # Another job's checkpoints may be there.
            self.folder.parent.rmdir()
