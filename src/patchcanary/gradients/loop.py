"""The optimisation loop that all training uses. It keeps to a budget, reports progress and resumes after a kill."""

import io
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress

_SECONDS_BETWEEN_SAVES = 15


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

    `beside` is a module that the caller updates itself. It is saved in the checkpoint and resumed with the model.
    """
    kept = nn.ModuleList([model, beside]) if beside else model
    optimiser = torch.optim.Adam(model.parameters(), lr=rate, betas=(0.9, 0.99))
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
