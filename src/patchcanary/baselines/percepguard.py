"""PercepGuard (Man et al. 2023): alarm when a track does not move like the class that the detector gives it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.core.defence import Defence
from patchcanary.core.scene import Scene
from patchcanary.core.verdict import Finding, Verdict
from patchcanary.media.kitti import CLASSES, Track
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import as_box
from patchcanary.ops.sampling import pick
from patchcanary.training.loop import Run, optimise
from patchcanary.training.tensors import seeded
from patchcanary.watch.following import pair_up

LENGTH = 8


class TrackClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.out = nn.LSTM(4, 50, batch_first=True), nn.Linear(50, len(CLASSES))

    def forward(self, boxes: Tensor) -> Tensor:
        """From (B, T, 4) boxes, in shares of the frame, to class logits. Sizes enter as logarithms."""
        steps = torch.cat([4 * geometry.centres(boxes) - 2, (geometry.sizes(boxes) + 1e-3).log() + 2], -1)
        return self.out(self.lstm(steps)[0][:, -1])

    @torch.no_grad()
    def doubt(self, boxes: Tensor, label: str) -> float:
        """Above 0.5 when the motion speaks for another class than `label`."""
        chances = self(boxes[None, -LENGTH:])[0].softmax(0)
        own = torch.tensor([name == label for name in CLASSES])
        return float(1 + chances[~own].max() - (chances * own).sum()) / 2


def train_classifier(tracks: Sequence[Track], run: Run) -> TrackClassifier:
    with seeded(run.seed):
        classifier = TrackClassifier()
    groups = [[it for it in tracks if it.label == name and len(it.boxes) >= LENGTH] for name in CLASSES]

    def loss_at(rng: Generator, spent: float) -> Tensor:
        chosen = [pick(group, rng) for group in groups if group for _ in range(12)]
        pieces = [it.boxes[(start := int(rng.integers(len(it.boxes) - LENGTH + 1))) : start + LENGTH] for it in chosen]
        wanted = torch.tensor([CLASSES.index(it.label) for it in chosen])
        return functional.cross_entropy(classifier(torch.stack(pieces)), wanted)

    optimise(classifier, loss_at, run, rate=1e-2)
    return classifier


@dataclass
class PercepGuard(Defence):
    """Give it one camera's frames in order. It cannot see an object that is wholly hidden."""

    classifier: TrackClassifier
    tracks: list[Tensor] = field(default_factory=list)

    def judge(self, scene: Scene, rng: Generator, suspects: Tensor | None = None) -> Verdict:
        found = scene.in_source(scene.detections)
        pairs = pair_up([track[-1] for track in self.tracks], found.boxes, [0.0] * len(self.tracks))
        self.tracks = [
            torch.cat([self.tracks[pairs[index]][1 - LENGTH :], box[None]]) if index in pairs else box[None]
            for index, box in enumerate(found.boxes)
        ]
        frame = torch.tensor(scene.source_shape[::-1] * 2)
        doubts = [
            Finding("percepguard", self.classifier.doubt(track / frame, it.label), as_box(track[-1]))
            for track, it in zip(self.tracks, found, strict=True)
            if len(track) == LENGTH and it.label in CLASSES
        ]
        findings = tuple(it for it in doubts if it.score > 0.5)
        score = max((it.score for it in doubts), default=0.0)
        return Verdict("attacked" if findings else "clean", score, ("percepguard",), found, findings)
