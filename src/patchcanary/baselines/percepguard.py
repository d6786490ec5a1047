"""PercepGuard (Man et al. 2023): alarm when a track does not move like the class that the detector gives it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.gradients.loop import Run, optimise
from patchcanary.gradients.tensors import seeded
from patchcanary.media.labels import CLASSES, KittiTrack
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.sampling import pick

LENGTH = 8
"""The number of frames of a track that are judged."""


class TrackClassifier(nn.Module):
    """Tells an object's class from how its box moves."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.out = nn.LSTM(4, 50, batch_first=True), nn.Linear(50, len(CLASSES))

    def forward(self, boxes: Tensor) -> Tensor:
        """From (B, T, 4) boxes, in shares of the frame, to class logits. Sizes enter as logarithms."""
        steps = torch.cat([4 * geometry.centres(boxes) - 2, (geometry.sizes(boxes) + 1e-3).log() + 2], -1)
        return self.out(self.lstm(steps)[0][:, -1])

    @torch.no_grad()
    def doubt(self, boxes: Floats, label: str) -> float:
        """A score that is over 0.5 when the (T, 4) boxes, in shares of the frame, move unlike the class `label`."""
        chances = self(torch.as_tensor(boxes[None, -LENGTH:]).float())[0].softmax(0)
        own = torch.tensor([name == label for name in CLASSES])
        return float(1 + chances[~own].max() - (chances * own).sum()) / 2


def train_classifier(tracks: Sequence[KittiTrack], run: Run) -> TrackClassifier:
    """Train on random pieces of the tracks, with equally many of each class in a batch."""
    with seeded(run.seed):
        classifier = TrackClassifier()
    groups = [[track for track in tracks if track.label == name and len(track.boxes) >= LENGTH] for name in CLASSES]

    def loss_at(rng: Generator, spent: float) -> Tensor:
        chosen = [pick(group, rng) for group in groups if group for _ in range(12)]
        pieces = np.stack([track.boxes[rng.integers(len(track.boxes) - LENGTH + 1) :][:LENGTH] for track in chosen])
        wanted = torch.tensor([CLASSES.index(track.label) for track in chosen])
        return functional.cross_entropy(classifier(torch.from_numpy(pieces).float()), wanted)

    optimise(classifier, loss_at, run, rate=1e-2)
    return classifier
