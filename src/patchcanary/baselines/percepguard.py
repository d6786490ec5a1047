"""PercepGuard (Man et al. 2023): alarm when a track does not move like the class that the detector gives it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.random import Generator
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.baselines.redetection import verdict_from
from patchcanary.core.defence import Defence
from patchcanary.core.scene import Scene
from patchcanary.core.verdict import Finding, Verdict
from patchcanary.gradients.loop import Run, optimise
from patchcanary.gradients.tensors import seeded
from patchcanary.media.kitti import CLASSES, KittiTrack
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.sampling import pick

LENGTH = 8
"""The frames of a track that are judged."""
_REACH = 3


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
        """Above 0.5 when (T, 4) boxes, in shares of the frame, speak for another class than `label`."""
        chances = self(torch.as_tensor(boxes[None, -LENGTH:]).float())[0].softmax(0)
        own = torch.tensor([name == label for name in CLASSES])
        return float(1 + chances[~own].max() - (chances * own).sum()) / 2


def train_classifier(tracks: Sequence[KittiTrack], run: Run) -> TrackClassifier:
    """On random pieces of the tracks, as many of each class."""
    with seeded(run.seed):
        classifier = TrackClassifier()
    groups = [[it for it in tracks if it.label == name and len(it.boxes) >= LENGTH] for name in CLASSES]

    def loss_at(rng: Generator, spent: float) -> Tensor:
        chosen = [pick(group, rng) for group in groups if group for _ in range(12)]
        starts = [rng.integers(len(it.boxes) - LENGTH + 1) for it in chosen]
        pieces = np.stack([it.boxes[start : start + LENGTH] for it, start in zip(chosen, starts, strict=True)])
        wanted = torch.tensor([CLASSES.index(it.label) for it in chosen])
        return functional.cross_entropy(classifier(torch.from_numpy(pieces).float()), wanted)

    optimise(classifier, loss_at, run, rate=1e-2)
    return classifier


@dataclass
class PercepGuard(Defence):
    """Give it one camera's frames in order. It cannot see an object that is wholly hidden."""

    classifier: TrackClassifier
    tracks: list[Floats] = field(default_factory=list)
    """Each object's last (T, 4) boxes, in the source's pixels."""

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """One finding on each object that has been followed for long enough, and moves unlike its class."""
        found = scene.in_source(scene.detections)
        self._follow(found.boxes)
        frame = np.tile(scene.source_shape[::-1], 2)
        doubts = [
            Finding("percepguard", self.classifier.doubt(track / frame, it.label), it.box)
            for track, it in zip(self.tracks, found, strict=True)
            if len(track) == LENGTH and it.label in CLASSES
        ]
        return verdict_from(doubts, ("percepguard",), found)

    def _follow(self, boxes: Floats) -> None:
        """One track for each box: the one that it overlaps, or a new one."""
        # Grown, since a small object can move by more than its own width between frames.
        reach = geometry.around(geometry.centres(boxes), _REACH * geometry.sizes(boxes))
        overlaps = geometry.iou(geometry.stack(track[-1] for track in self.tracks), reach)
        tracks = [box[None] for box in boxes]
        for old, new in zip(*linear_sum_assignment(overlaps, maximize=True), strict=True):
            if overlaps[old, new] > 0:
                tracks[new] = np.concatenate([self.tracks[old], tracks[new]])[-LENGTH:]
        self.tracks = tracks
