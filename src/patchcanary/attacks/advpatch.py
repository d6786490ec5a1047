"""AdvPatch (Thys et al. 2019): free pixels, trained to hide an object or to give it a wrong class."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from patchcanary.attacks.objectives import hide, misclassify
from patchcanary.attacks.training import Attack
from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.picture import LearnedPicture
from patchcanary.core.pixels import resize


class AdvPatch(BaseModel, frozen=True):
    size: int = Field(default=64, ge=8, le=600)
    """The patch's side in pixels."""
    smoothness: float = Field(default=2.5, ge=0)
    printability: float = Field(default=0.01, ge=0)
    wrong_class: str | None = None
    seed: int = Field(default=0, ge=0)

    def wrong_class_id(self, detector: Detector, class_ids: Sequence[int]) -> int | None:
        if self.wrong_class is None:
            return None
        [wrong] = detector.class_ids([self.wrong_class])
        if wrong in class_ids:
            raise PatchcanaryError(f"{self.wrong_class!r} is a class under attack: name another as the wrong class")
        return wrong

    def against(self, detector: Detector, class_ids: Sequence[int], start: Tensor | None = None) -> Attack:
        """The attack, starting from the picture `start` or from faint noise."""
        if start is None:
            start = torch.from_numpy(np.random.default_rng(self.seed).uniform(0.4, 0.6, (3, self.size, self.size)))
        wrong = self.wrong_class_id(detector, class_ids)
        return Attack(
            LearnedPicture(resize(start[:3].float(), self.size, self.size)),
            hide(detector, class_ids) if wrong is None else misclassify(detector, class_ids, wrong),
            smoothness=self.smoothness,
            printability=self.printability,
        )
