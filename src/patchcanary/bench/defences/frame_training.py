"""Training the Universal Defensive Frame: a patch attacks the framed picture and the frame shields it, in turns."""

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.attacks.objectives import visibility
from patchcanary.attacks.wearing import CENTRED, SHARP
from patchcanary.baselines.filters import Udf, grey_frame
from patchcanary.baselines.redetection import Training, Weights
from patchcanary.core.detections import Detections, Predictions, log_odds
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Run, optimise
from patchcanary.gradients.tensors import LearnedPicture, soft_maximum, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.ops.sampling import pick
from patchcanary.probes import presence
from patchcanary.protocol.trials import Victim

_STEPS_IN_A_TURN = 10
"""The frame takes two turns for each one of the patch."""
_ATTACKED_SHARE = 0.75
_ABSENT = -30.0


class TrainableUdf(Udf):
    """UDF with the training hook. It is here since its training needs the attacks, which build on the baselines."""

    def __init__(self, detector: Detector, protected: Sequence[int]) -> None:
        super().__init__(detector, protected, grey_frame(detector))

    def train_weights(self, training: Training) -> Weights:
        """The (3, size, size) `frame`."""
        return {"frame": train_frame(self.detector, self.protected, training.victims, training.patches, training.run)}

    def load_weights(self, weights: Weights) -> None:
        """Take the trained frame."""
        self.frame = weights["frame"]


def train_frame(
    detector: Detector, protected: Sequence[int], victims: Sequence[Victim], patches: Sequence[Pixels], run: Run
) -> Tensor:
    """A (3, size, size) frame that keeps objects visible under these patches and a trained one, and invents none."""
    pictures, steps = [to_tensor(patch)[:3] for patch in patches], itertools.count(1)
    frame, rival = LearnedPicture(grey_frame(detector)), LearnedPicture(pictures[0])

    @cache
    def clean_objects(index: int) -> Detections:
        return Udf(detector, protected, grey_frame(detector)).detect_again(victims[index].scene).only(protected)

    def loss_at(rng: Generator, spent: float) -> Tensor:
        index, is_attacking = int(rng.integers(len(victims))), next(steps) // _STEPS_IN_A_TURN % 3 == 2
        box, image = victims[index].box, to_tensor(victims[index].scene.pixels)
        patch = rival() if is_attacking else pick([rival().detach(), *pictures], rng)
        worn, _ = CENTRED.draw(image, patch, box, SHARP, rng)
        if is_attacking:
            found = Udf(detector, protected, frame().detach()).predict(worn)
            return visibility(found, torch.tensor(box[None]), protected, detector.confidence)
        found = Udf(detector, protected, frame()).predict(worn if rng.random() < _ATTACKED_SHARE else image)
        return _shielding_loss(found[0], clean_objects(index), box, protected)

    optimise(nn.ModuleList([frame, rival]), loss_at, run, rate=0.03)
    return frame().detach()


def _shielding_loss(found: Predictions, clean: Detections, victim: geometry.Floats, protected: Sequence[int]) -> Tensor:
    """The loss for clean objects that are lost and for new ones. They are matched by box, since rows may differ."""
    odds = presence(found.boxes[None], found.scores.T[clean.class_ids.tolist()], torch.tensor(clean.boxes))
    missing = functional.softplus(1 - soft_maximum(odds)).sum()
    real = torch.tensor(np.concatenate([clean.boxes, victim[None]]))
    is_new = ~geometry.duplicates(found.boxes.detach(), real, overlap=0.45, inside=0.8).any(1)
    invented = log_odds(found.scores[:, list(protected)].amax(1)).where(is_new, _ABSENT).max()
    return missing + functional.softplus(invented + 1)
