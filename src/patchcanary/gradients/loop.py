"""The optimisation loop that all training uses, and the checkpoints from which it resumes after a kill."""

import hashlib
import io
import json
import logging
import math
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.gradients.tensors import LearnedPicture

_SECONDS_BETWEEN_SAVES = 15

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever limit comes first. Only `steps` repeats exactly from run to run."""

    seconds: float = math.inf
    steps: float = math.inf

    def spent(self, seconds: float, steps: int) -> float:
        """The share of the budget that is used up, in 0..1."""
        if self.seconds <= 0 or self.steps <= 0:
            return 1.0
        return min(max(seconds / self.seconds, steps / self.steps), 1.0)

    def share(self, fraction: float) -> "Budget":
        """A budget with this fraction of both limits."""
        return Budget(self.seconds * fraction, self.steps * fraction)


@dataclass(frozen=True)
class Run:
    """How one stage of training is run. With a `checkpoint`, a killed run goes on from its last save."""

    stage: str
    budget: Budget
    seed: int = 0
    checkpoint: Path | None = None
    progress: Progress = no_progress


def optimise(
    model: nn.Module,
    loss_at: Callable[[Generator, float], Tensor],
    run: Run,
    *,
    rate: float,
    after_step: Callable[[float], None] = lambda spent: None,
    until: Callable[[], bool] = lambda: False,
    beside: nn.Module | None = None,
) -> int:
    """Minimise `loss_at(rng, share of the budget spent)` with Adam and a cosine decay. Returns the steps taken.

    Each `LearnedPicture` in the model is brought back into 0..1 after a step, before `after_step` is called.
    `beside` is a module that the caller updates itself. It is saved in the checkpoint and resumed with the model.
    """
    kept = nn.ModuleList([model, beside]) if beside else model
    optimiser = torch.optim.Adam(model.parameters(), lr=rate, betas=(0.9, 0.99))
    pictures = [module for module in model.modules() if isinstance(module, LearnedPicture)]
    step, seconds = 0, 0.0
    if run.checkpoint and run.checkpoint.exists():
        saved = torch.load(run.checkpoint, map_location="cpu", weights_only=True)
        kept.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
        step, seconds = saved["step"], saved["seconds"]
    started, saved_at = time.monotonic() - seconds, seconds
    while (spent := run.budget.spent(seconds, step)) < 1 and not until():
        run.progress(run.stage, spent)
        optimiser.param_groups[0]["lr"] = rate * (0.02 + 0.49 * (1 + math.cos(math.pi * spent)))
        optimiser.zero_grad()
        with torch.enable_grad():
            loss_at(np.random.default_rng([run.seed, step]), spent).backward()
        optimiser.step()
        for picture in pictures:
            picture.project()
        after_step(spent)
        step, seconds = step + 1, time.monotonic() - started
        if run.checkpoint and (seconds - saved_at > _SECONDS_BETWEEN_SAVES or run.budget.spent(seconds, step) >= 1):
            buffer = io.BytesIO()
            state = {"model": kept.state_dict(), "optimiser": optimiser.state_dict(), "step": step, "seconds": seconds}
            torch.save(state, buffer)
            write_atomically(run.checkpoint, buffer.getvalue(), private=True)
            saved_at = seconds
    run.progress(run.stage, 1.0)
    return step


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
        secret = self.folder / "seed"
        if seed is None and not secret.exists():
            write_atomically(secret, secrets.token_bytes(16), private=True)
        self.seed = int.from_bytes(secret.read_bytes()) if seed is None else seed

    def run(self, stage: str, budget: Budget) -> Run:
        """A stage of the job, with a checkpoint and a seed of its own."""
        checkpoint = self.folder / f"{stage.lower().replace(' ', '-')}.pt"
        return Run(stage, budget, self.seed + zlib.crc32(stage.encode()), checkpoint, self.progress)

    def clear(self) -> None:
        """Delete the checkpoints, once the output is written."""
        shutil.rmtree(self.folder)
        with suppress(OSError):  # Another job's checkpoints may be there.
            self.folder.parent.rmdir()
