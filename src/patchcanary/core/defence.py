"""The interface that the guard shares with any other defence."""

from typing import Protocol

from numpy.random import Generator
from torch import Tensor

from patchcanary.core.scenes import Scene
from patchcanary.core.verdict import Verdict


class Defence(Protocol):
    def judge(self, scene: Scene, rng: Generator, suspects: Tensor | None = None) -> Verdict:
        """The verdict on a frame that the detector has looked at. `suspects` are extra (N, 4) source boxes."""
