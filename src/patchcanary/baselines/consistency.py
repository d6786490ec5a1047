"""Rivals that alarm on an inconsistency, and give no object back.

DetectorGuard (Xiang and Mittal 2021) finds objectness that no detection explains. PercepGuard (Man et al. 2023) finds
a track that does not move like its class.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.baselines.redetection import Training, Weights
from patchcanary.core.detections import Scene, probability
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.verdict import Defence, Finding, Status, Verdict
from patchcanary.gradients.loop import Budget, Run, optimise
from patchcanary.gradients.tensors import seeded, to_tensor
from patchcanary.media.labels import CLASSES, KittiTrack
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats, as_box
from patchcanary.ops.pixels import Pixels, shrink
from patchcanary.ops.sampling import pick

BACKBONE = "resnet18.a1_in1k"
_SIDE, _STEPS = 416, 3000  # The longer side of its input in pixels, and the length of its training.
_WINDOW, _MARGIN = 8, 3
"""In cells: the side of the window that logits are averaged over, and how far past its box a detection explains."""
_RADIUS, _NEIGHBOURS = 3, 24
"""The parameters of DBSCAN: a core cell has 24 neighbours within a radius of 3 cells."""
_FALSE_ALARMS = 0.1  # The threshold lets this share of the clean photos raise an alarm.
_DISC = np.hypot(*np.mgrid[-_RADIUS : _RADIUS + 1, -_RADIUS : _RADIUS + 1]) <= _RADIUS

LENGTH = 8
"""The number of frames of a track that are judged."""


class Predictor(nn.Module):
    """Local logits with a receptive field of 51 pixels and a stride of 8: the start of a ResNet, then 1 x 1 layers."""

    threshold: Tensor

    def __init__(self, *, pretrained: bool) -> None:
        import timm

        super().__init__()
        try:
            net = timm.create_model(BACKBONE, pretrained=pretrained)
        except (OSError, RuntimeError) as error:
            raise PatchcanaryError(f"detectorguard cannot download timm/{BACKBONE} ({first_line(error)})") from error
        first = net.get_submodule("layer2.0")
        parts = [net.get_submodule(name) for name in ("conv1", "bn1", "act1", "maxpool", "layer1")]
        self.backbone = nn.Sequential(*parts, *(first.get_submodule(name) for name in ("conv1", "bn1", "act1")))
        self.backbone.requires_grad_(False).eval()
        self.head = nn.Sequential(nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, 1))
        self.register_buffer("threshold", torch.tensor(1.0))

    @torch.no_grad()
    def features(self, pixels: Pixels) -> Tensor:
        """The (rows, columns, 128) features of the picture's cells."""
        normalised = (to_tensor(shrink(pixels, _SIDE)) - 0.45) / 0.226
        return self.backbone(normalised[None])[0].permute(1, 2, 0)

    @torch.no_grad()
    def objectness(self, pixels: Pixels) -> Tensor:
        """Clipped logits, averaged over every window that covers a cell."""
        local = self.head(self.features(pixels))[None, None, ..., 0].clamp(min=0)
        windows = functional.avg_pool2d(local, (min(_WINDOW, local.shape[2]), min(_WINDOW, local.shape[3])), 1)
        kernel = torch.ones(1, 1, local.shape[2] - windows.shape[2] + 1, local.shape[3] - windows.shape[3] + 1)
        return functional.conv_transpose2d(windows, kernel)[0, 0] / _WINDOW**2


@dataclass
class DetectorGuard(Defence):
    """DetectorGuard, which alarms but gives no object back. `protected` are the ids of the classes that it guards."""

    predictor: Predictor
    protected: Sequence[int]

    def train_weights(self, training: Training) -> Weights:
        """Train the predictor on half of the photos, and set its threshold on the other half."""
        scenes, run = training.scenes, replace(training.run, budget=Budget(steps=_STEPS))
        return train_predictor(scenes[::2], scenes[1::2] or scenes, self.protected, run).state_dict()

    def load_weights(self, weights: Weights) -> None:
        """Load the predictor's weights and threshold."""
        self.predictor.load_state_dict(weights)

    def levels(self, scene: Scene) -> Tensor:
        """For each cell, the highest threshold at which it is still the core of a DBSCAN cluster."""
        objectness = self.predictor.objectness(scene.pixels)
        explained = _cells_in(scene.detections.only(self.protected).boxes, scene, objectness, _MARGIN)
        objectness[explained] = 0
        squares = functional.unfold(objectness[None, None], len(_DISC), padding=_RADIUS)[0]
        neighbours = squares[torch.from_numpy(_DISC.ravel())]
        weakest_needed = neighbours.topk(_NEIGHBOURS, dim=0).values[-1]
        return weakest_needed.view_as(objectness).minimum(objectness)

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """A verdict with one finding on each cluster of unexplained cells."""
        levels = (self.levels(scene) / self.predictor.threshold).numpy()
        count, labels, blobs, _ = cv2.connectedComponentsWithStats((levels > 1).astype(np.uint8))
        cell = np.tile(np.divide(scene.source_shape, levels.shape)[::-1], 2)
        findings = []
        for label in range(1, count):
            x, y, width, height = blobs[label, :4]
            box = as_box(cell * [x, y, x + width, y + height])
            findings.append(Finding("detectorguard", probability(levels[labels == label].max() - 1), box))
        status: Status = "attacked" if findings else "clean"
        score = probability(levels.max() - 1)
        return Verdict(status, score, ("detectorguard",), scene.in_source(scene.detections), tuple(findings))


def train_predictor(scenes: Sequence[Scene], aside: Sequence[Scene], protected: Sequence[int], run: Run) -> Predictor:
    """Train a predictor with the detector's own boxes as labels, and set its threshold on the photos kept `aside`."""
    with seeded(run.seed):
        predictor = Predictor(pretrained=True)
    cells, labels = [], []
    for scene in scenes:
        features, boxes = predictor.features(scene.pixels), scene.detections.only(protected).boxes
        cores = geometry.around(geometry.centres(boxes), 0.7 * geometry.sizes(boxes))
        inside, near = _cells_in(cores, scene, features, 0), _cells_in(boxes, scene, features, 1)
        cells.append(features[inside | ~near])
        labels.append(inside[inside | ~near])
    samples, truth = torch.cat(cells), torch.cat(labels).float()

    def loss_at(rng: Generator, spent: float) -> Tensor:
        picks = torch.from_numpy(rng.integers(len(samples), size=1024))
        logits = predictor.head(samples[picks])[:, 0]
        return functional.binary_cross_entropy_with_logits(logits, truth[picks], pos_weight=1 / truth.mean() - 1)

    optimise(predictor.head, loss_at, run, rate=3e-3)
    peaks = torch.stack([DetectorGuard(predictor, protected).levels(scene).max() for scene in aside])
    predictor.threshold = peaks.quantile(1 - _FALSE_ALARMS).clamp(min=1e-3)
    return predictor


def _cells_in(boxes: Floats, scene: Scene, grid: Tensor, margin: int) -> Tensor:
    inside = torch.zeros(grid.shape[:2], dtype=torch.bool)
    for x1, y1, x2, y2 in (boxes * grid.shape[0] / scene.shape[0]).round().astype(int).tolist():
        inside[max(y1 - margin, 0) : y2 + margin, max(x1 - margin, 0) : x2 + margin] = True
    return inside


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
