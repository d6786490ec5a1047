"""Training the hardened copy: it sees dressed objects, and learns the detector's own answers to the undressed ones."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torchvision.ops import generalized_box_iou_loss

from patchcanary.core.detections import log_odds
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.detectors.weight_change import LayerChange, WeightChange
from patchcanary.fitting.adversarial import AdversarialPatches, Adversary
from patchcanary.fitting.cutouts import Cutout
from patchcanary.fitting.pairs import Pair, Pairs
from patchcanary.fitting.textures import Textures
from patchcanary.ops import boxes as geometry
from patchcanary.ops.sampling import pick
from patchcanary.training.forward import predict
from patchcanary.training.loop import Run, optimise

DRESSED_OFFSET = 7
_SMALL = (((96, 64), 9, (30, 85)), ((128, 96), 5, (60, 120)), ((128, 96), 5, (60, 120)))
_LARGE = (
    *[((192, 128), 3, (100, 180))] * 3,
    *[((288, 160), 2, (170, 280))] * 2,
    ((448, 256), 1, (260, 520)),
    ((160, 224), 2, (40, 130)),
)
"""A step has one batch of each table: the windows' shape, their number, and the range of the object's longer side."""
_RATE = 3e-3
"""As a share of the size of each layer's weights, which differs a hundredfold once batch norm is folded in."""
_BIAS_SIZE = 0.25
_BOX_WEIGHT, _DRESSED_WEIGHT = 2.0, 0.25
_ADVERSARY = Adversary(rate=0.02, lifetimes=(120, 600), radii=(0.35, 0.8), kept=24)
_PATCHES = 4


class _Added(nn.Module):
    """Adds a learned change, in units of `size`, to a frozen tensor."""

    def __init__(self, like: Tensor, size: float) -> None:
        super().__init__()
        self.size, self.change = size, nn.Parameter(torch.zeros_like(like))

    def forward(self, original: Tensor) -> Tensor:
        return original + self.size * self.change

    def to_numpy(self) -> np.ndarray:
        return (self.size * self.change).detach().cpu().contiguous().numpy()


def harden(
    detector: Detector,
    protected: Sequence[int],
    dressed_class: int | None,
    cutouts: Sequence[Cutout],
    scenes: Sequence[Scene],
    textures: Textures,
    run: Run,
    start: WeightChange | None = None,
) -> WeightChange:
    """The change that makes the hardened copy. Its score for `dressed_class` comes to say who wears an attack."""
    student = copy.deepcopy(detector)
    layers = [layer for network in vars(student).values() if isinstance(network, nn.Module) for layer in network.modules() if isinstance(layer, nn.Conv2d) and layer.bias is not None]
    originals = [layer.weight.detach().cpu().numpy() for layer in layers]
    changes = nn.ModuleList(_make_learnable(layer) for layer in layers)
    adversarial = AdversarialPatches(textures, _PATCHES, np.random.default_rng(run.seed), _ADVERSARY)
    pairs = Pairs(cutouts, scenes, adversarial.textures)

    def loss_at(rng: Generator, spent: float) -> Tensor:
        adversarial.restart_some(rng)
        patches, kinds = adversarial(), (pick(_SMALL, rng), pick(_LARGE, rng))
        batches = [[pairs.draw(shape, sides, patches, rng) for _ in range(count)] for shape, count, sides in kinds]
        with parametrize.cached():
            return torch.stack([_loss(detector, student, protected, dressed_class, batch) for batch in batches]).sum()

    optimise(changes, loss_at, run, rate=_RATE, after_step=lambda spent: adversarial.step(), beside=adversarial)
    trained = zip(originals, changes, strict=True)
    return WeightChange([LayerChange.of(original, weight.to_numpy(), bias.to_numpy()) for original, (weight, bias) in trained])


def _make_learnable(layer: nn.Conv2d) -> nn.ModuleList:
    """Let a layer's weight and bias change, and return the two changes."""
    weight, bias = _Added(layer.weight, float(layer.weight.square().mean().sqrt())), _Added(layer.bias, _BIAS_SIZE)
    parametrize.register_parametrization(layer, "weight", weight)
    parametrize.register_parametrization(layer, "bias", bias)
    return nn.ModuleList([weight, bias])


def _loss(
    teacher: Detector, student: Detector, protected: Sequence[int], dressed_class: int | None, pairs: Sequence[Pair]
) -> Tensor:
    """How far each row's score and box are from the teacher's, and how badly the attackers are told from the others."""
    with torch.no_grad():
        wanted = predict(teacher, torch.stack([pair.undressed for pair in pairs]))
    found = predict(student, torch.stack([pair.dressed for pair in pairs]))
    targets = wanted.scores[..., protected]
    loss = functional.binary_cross_entropy_with_logits(log_odds(found.scores[..., protected]), targets, reduction="sum")
    weights = targets.amax(-1)
    rows = weights > 0.05
    misfit = generalized_box_iou_loss(found.boxes[rows], wanted.boxes[rows])
    loss = loss + _BOX_WEIGHT * (weights[rows] * misfit).sum()
    if dressed_class is None:
        return loss
    attackers = torch.from_numpy(geometry.stack(pair.attacker for pair in pairs))[:, None]
    overlap = geometry.iou(geometry.clip(wanted.boxes, *pairs[0].dressed.shape[1:]), attackers)[..., 0][rows]
    # A row that overlaps the attacker a little may describe them or their neighbour, so it teaches nothing.
    is_attacker, is_known = overlap > 0.5, (overlap > 0.5) | (overlap < 0.1)
    odds = log_odds(found.scores[..., dressed_class][rows]) + DRESSED_OFFSET
    surprise = functional.binary_cross_entropy_with_logits(odds, is_attacker.float(), reduction="none")
    return loss + _DRESSED_WEIGHT * (surprise * is_known * weights[rows].sqrt()).sum()
