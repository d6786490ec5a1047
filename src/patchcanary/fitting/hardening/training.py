"""Training the hardened copy: it sees dressed objects, and learns the detector's own answers to the undressed ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.utils.data import default_collate
from torchvision.ops import generalized_box_iou_loss

from patchcanary.attacks.objectives import best_odds, excess
from patchcanary.attacks.reusable.sources import total_variation
from patchcanary.core.detections import Predictions, log_odds
from patchcanary.detectors.base import Detector
from patchcanary.detectors.pytorch import convolutions, with_own_networks
from patchcanary.detectors.weight_change import LayerChange, WeightChange
from patchcanary.fitting.data.textures import SIDE, Textures
from patchcanary.fitting.hardening.pairs import Pair, Pairs
from patchcanary.gradients.forward import predict
from patchcanary.gradients.loop import Run, optimise
from patchcanary.gradients.tensors import LearnedPicture, resize
from patchcanary.guard.hardened import Hardening, dressed_odds
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Shape
from patchcanary.ops.sampling import pick

_LIVE_SIDE, _LIVE_RATE, _SMOOTHNESS = 64, 0.03, 1.5
_GARMENT_SHARE = 0.6
_RETIRED = 32
_STEPS_BETWEEN_COPIES, _LIFETIME = 40, 400
"""The mean number of an attack's own steps between snapshots of it, and between restarts. Without restarts, the
hardened copy would learn one attack by heart."""


class LiveAttacks(nn.Module):
    """The two attacks in training. Snapshots of them join the `textures`, so that the copy does not forget them."""

    retired: Tensor

    def __init__(self, textures: Textures, rng: Generator) -> None:
        super().__init__()
        self.register_buffer("retired", torch.stack([textures.potent(rng) for _ in range(_RETIRED)]))
        # The textures get views of the buffer, so they have each attack as soon as it retires.
        self.textures = textures.with_patches(list(self.retired))
        self.live = nn.ModuleList(LearnedPicture(self._start(rng)) for _ in range(2))
        self._optimiser = torch.optim.Adam(self.live.parameters(), _LIVE_RATE, (0.9, 0.99))
        self._drawn = 0

    def draw(self, rng: Generator) -> tuple[Tensor, bool]:
        """This step's (3, h, w) live attack, with gradients, and whether it is the garment."""
        is_garment = rng.random() < _GARMENT_SHARE
        self._drawn = int(is_garment)
        picture = self.live[self._drawn]
        with torch.no_grad():
            if rng.random() < 1 / _STEPS_BETWEEN_COPIES:
                self.retired[int(rng.integers(_RETIRED))] = resize(picture(), SIDE, SIDE)
            if rng.random() < 1 / _LIFETIME:
                picture.get_parameter("pixels").copy_(self._start(rng))
        return picture(), is_garment

    def learn(self, exposure: Tensor) -> None:
        """Update the drawn attack by its own loss. The graph is kept, since the copy's loss goes through it too."""
        picture = self.live[self._drawn]
        assert isinstance(picture, LearnedPicture)
        loss = exposure + _SMOOTHNESS * total_variation(picture())
        self._optimiser.zero_grad()  # This drops the gradient that the copy's last step left here.
        loss.backward(inputs=list(picture.parameters()), retain_graph=True)
        self._optimiser.step()
        picture.project()

    def _start(self, rng: Generator) -> Tensor:
        texture = self.textures.potent(rng) if rng.random() < 0.75 else self.textures.naturalistic(rng)
        return resize(texture, _LIVE_SIDE, _LIVE_SIDE)


@dataclass(frozen=True)
class _BatchSize:
    """The windows' shape, their number, and the range of the object's longer side, in pixels."""

    shape: Shape
    count: int
    sides: tuple[float, float]


_SMALL = (_BatchSize((96, 64), 9, (30, 85)), *[_BatchSize((128, 96), 5, (60, 120))] * 2)
_LARGE = (
    *[_BatchSize((192, 128), 3, (100, 180))] * 3,
    *[_BatchSize((288, 160), 2, (170, 280))] * 2,
    _BatchSize((448, 256), 1, (260, 520)),
    _BatchSize((160, 224), 2, (40, 130)),
)
"""A step has one batch from each table. One of the two wears the live attack."""
_COVERED = _BatchSize((192, 128), 10, (125, 175))
"""A step's third batch, which has the shape and scale of the guard's larger second look."""
_RATE = 2.5e-3
"""The learning rate, as a share of each layer's RMS weight, which varies a hundredfold once batch norm is folded in."""
_BIAS_SIZE = 0.25
_BOX_WEIGHT, _DRESSED_WEIGHT = 2.0, 0.25
_LEAST_TAUGHT = 0.05
"""A row's box and its dressed score are learned only where the detector scores it over this."""


class _Added(nn.Module):
    """Adds a learned change, in units of `size`, to a frozen tensor."""

    def __init__(self, original: Tensor, size: float, start: np.ndarray | None) -> None:
        super().__init__()
        self.size, self.change = size, nn.Parameter(torch.zeros_like(original))
        if start is not None:
            self.change.data += torch.from_numpy(start).to(original) / size

    def forward(self, original: Tensor) -> Tensor:
        return original + self.size * self.change

    def to_numpy(self) -> np.ndarray:
        return (self.size * self.change).detach().cpu().contiguous().numpy()


@dataclass(frozen=True)
class Hardener:
    """Trains a copy of the detector. Its score for the `dressed_class` comes to say who wears an attack."""

    detector: Detector
    protected: Sequence[int]
    dressed_class: int | None

    def train(self, pairs: Pairs, run: Run, start: WeightChange | None = None) -> Hardening:
        """Train from the detector's own weights, or on from an earlier change to them."""
        # An ONNX file becomes a network only once it is asked for a gradient.
        predict(self.detector, torch.zeros(1, 3, 128, 128, requires_grad=True))
        student = with_own_networks(self.detector)
        layers = convolutions(student)
        originals = [layer.weight.detach().cpu().numpy() for layer in layers]
        earlier = dict((start and start.matched(originals)) or ())
        changes = [_make_learnable(layer, earlier.get(index)) for index, layer in enumerate(layers)]
        attacks = LiveAttacks(pairs.textures, np.random.default_rng(run.seed))
        pairs = replace(pairs, textures=attacks.textures)

        def loss_at(rng: Generator, spent: float) -> Tensor:
            small, large = pick(_SMALL, rng), pick(_LARGE, rng)
            attacked, mixed = (small, large) if rng.random() < 0.5 else (large, small)
            live = attacks.draw(rng)
            with parametrize.cached():
                batch = self._batch(attacked, lambda: pairs.attacked(attacked.shape, attacked.sides, *live, rng))
                found = predict(student, batch.dressed)
                attacks.learn(self._exposure(found, batch))
                others = self._batch(mixed, lambda: pairs.mixed(mixed.shape, mixed.sides, rng))
                covers = self._batch(_COVERED, lambda: pairs.covered(_COVERED.shape, _COVERED.sides, rng))
                losses = (self._loss(predict(student, part.dressed), part) for part in (others, covers))
                return sum(losses, self._loss(found, batch))

        learned = nn.ModuleList(added for change in changes for added in change)
        optimise(learned, loss_at, run, rate=_RATE, beside=attacks)
        change = [
            LayerChange.of(original, weight.to_numpy(), bias[0].to_numpy() if bias else np.zeros(0, np.float32))
            for original, (weight, *bias) in zip(originals, changes, strict=True)
        ]
        return Hardening(WeightChange(change), self.dressed_class)

    def _batch(self, size: _BatchSize, draw: Callable[[], Pair]) -> Pair:
        """A batch of windows. A fixed input gets one sheet that is full of them, so that its rows stay in order."""
        if not self.detector.fixed_shape:
            batch = default_collate([draw() for _ in range(size.count)])
        else:
            rows, columns = np.maximum(np.floor_divide(self.detector.fixed_shape, size.shape), 1).tolist()
            batch = default_collate([draw() for _ in range(rows * columns)]).tiled(columns)
        batch.dressed.requires_grad_()
        return batch

    def _exposure(self, found: Predictions, batch: Pair) -> Tensor:
        """The live attack's loss: the copy's scores for its wearers, and their dressed scores."""
        odds = (best_odds(found, attackers, self.protected) for attackers in batch.attackers.unbind(1))
        losses = [excess(own, _LEAST_TAUGHT).mean() for own in odds]
        if self.dressed_class is not None:
            weights = found.scores[..., self.protected].amax(-1).detach()
            dressed = functional.softplus(dressed_odds(found.scores[..., self.dressed_class]))
            losses = [
                loss + _DRESSED_WEIGHT * (weights * dressed).sum() / weights.sum().clamp(min=1) for loss in losses
            ]
        return torch.stack(losses).mean()

    def _loss(self, found: Predictions, batch: Pair) -> Tensor:
        """The copy's loss: each row's error in score and box against the detector, and in its dressed score."""
        with torch.no_grad():
            wanted = predict(self.detector, batch.undressed)
        odds, targets = log_odds(found.scores[..., self.protected]), wanted.scores[..., self.protected]
        loss = functional.binary_cross_entropy_with_logits(odds, targets, reduction="sum")
        rows = targets.amax(-1) > _LEAST_TAUGHT
        weights = targets.amax(-1)[rows]
        loss = loss + _BOX_WEIGHT * (weights * generalized_box_iou_loss(found.boxes[rows], wanted.boxes[rows])).sum()
        if self.dressed_class is None:
            return loss
        overlap = geometry.iou(geometry.clip(wanted.boxes, *batch.dressed.shape[2:]), batch.attackers).amax(-1)[rows]
        # A row that overlaps an attacker a little may describe them or their neighbour, so it teaches nothing.
        is_attacker, is_known = overlap > 0.5, (overlap > 0.5) | (overlap < 0.1)
        dressed = dressed_odds(found.scores[..., self.dressed_class][rows])
        surprise = functional.binary_cross_entropy_with_logits(dressed, is_attacker.float(), reduction="none")
        return loss + _DRESSED_WEIGHT * (surprise * is_known * weights.sqrt()).sum()


def _make_learnable(layer: nn.Conv2d, start: LayerChange | None) -> list[_Added]:
    """Let a layer's weight change, and its bias if it has one. Returns those changes."""
    size = max(float(layer.weight.square().mean().sqrt()), 1e-6)
    changes = {"weight": _Added(layer.weight, size, start.weight if start else None)}
    if layer.bias is not None:
        changes["bias"] = _Added(layer.bias, _BIAS_SIZE, start.bias if start else None)
    for name, change in changes.items():
        parametrize.register_parametrization(layer, name, change)
    return list(changes.values())
