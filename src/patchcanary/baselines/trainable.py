"""The training hook, which the rivals and a user's own defence share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from patchcanary.core.detections import Scene
from patchcanary.gradients.loop import Run
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.victims import Victim

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Training:
    """The material that a defence may learn from. It holds no test photo."""

    scenes: Sequence[Scene]
    """The clean training photos, with the detector's pass over each."""
    victims: Sequence[Victim]
    """The clear, large objects of the protected classes in them. There is at least one."""
    patches: Sequence[Pixels]
    """The shipped attack patches, each (h, w, 3)."""
    run: Run
    """The `seed` and the `budget.seconds` to train with. `gradients.loop.optimise` keeps to both."""


@runtime_checkable
class Trainable(Protocol):
    """A defence that is trained once. Each process then makes its own copy, and gives it the weights."""

    def train_weights(self, training: Training) -> Weights:
        """Train, and return everything that was learned as named tensors."""

    def load_weights(self, weights: Weights) -> None:
        """Load what `train_weights` returned. The tensors are on the CPU."""
