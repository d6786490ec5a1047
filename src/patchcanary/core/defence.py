"""The interface that the guard shares with any other defence."""

from typing import Protocol

from numpy.random import Generator

from patchcanary.core.scene import Scene
from patchcanary.core.verdict import Verdict


class Defence(Protocol):
    """A patch defence. It takes a scene, so that the defences in a benchmark share one pass of the detector."""

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """The verdict on a frame that the detector has already run on."""
