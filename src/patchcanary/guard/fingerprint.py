"""Recognising a detector by its answers, so that an export or a quantised copy passes and another model does not."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import log_odds
from patchcanary.core.detector import Detector
from patchcanary.core.pasting import paste
from patchcanary.core.pixels import GREY
from patchcanary.probes.bank import Bank
from patchcanary.probes.presence import presence

_TOLERANCE, _TOLERANCE_AT_ANOTHER_SIZE = 0.45, 0.8
"""The largest mean change of an answer, in log-odds."""
_SCENES, _STORED_SIDE, _SHOWN_SIDE = 2, 48, 192
_FAINTEST = 1e-7


@dataclass(frozen=True)
class Fingerprint:
    scenes: Tensor
    """(S, 3, H, W) uint8. Stored, so that no later change to a random generator can alter them."""
    answers: Tensor
    """(S, classes): the log-odds of each class's best box."""
    side: int
    """Of the grey square around each scene. As large as a fixed export's input, since padding sways answers."""

    @classmethod
    def take(cls, detector: Detector, side: int | None = None) -> "Fingerprint":
        rng, side = np.random.default_rng(0), side or min(max(detector.size, 256), 640)
        noise = [torch.from_numpy(rng.standard_normal((_SCENES, 3, cells, cells))) for cells in (3, 6, 12, 24)]
        layers = [functional.interpolate(layer, _STORED_SIDE, mode="bicubic") for layer in noise]
        scenes = torch.stack(layers).sum(0).sigmoid().mul(255).byte()
        return cls(scenes, _answers(detector, scenes, side), side)

    def matches(self, detector: Detector) -> bool:
        alike = detector.fixed_shape in (None, (self.side, self.side))
        distance = float((_answers(detector, self.scenes, self.side) - self.answers).abs().mean())
        return distance <= (_TOLERANCE if alike else _TOLERANCE_AT_ANOTHER_SIZE)


def identity(detector: Detector) -> tuple[object, ...]:
    """Tells whether a job that is being resumed still has the same detector."""
    settings = detector.size, detector.confidence, detector.fixed_shape, detector.nms_iou, detector.class_names
    return *settings, Fingerprint.take(detector, 256).answers.mul(10).round().int().tolist()


@torch.no_grad()
def unseen_canaries(detector: Detector, bank: Bank) -> list[str]:
    """The canaries that the detector misses on plain backgrounds, where nothing should harm them."""
    side, probe = bank.canary_framing.window or _SHOWN_SIDE, bank.canary_framing.probe
    backgrounds = [torch.full((3, side, side), grey) for grey in (0.2, 0.4, 0.6)]
    places = geometry.around(torch.full((len(backgrounds), 2), side / 2), probe)
    missed = []
    for canary in bank.canaries:
        predictions = detector(torch.stack([paste(image, canary.picture, places[0]) for image in backgrounds]))
        odds = presence(predictions, places, torch.tensor(detector.class_ids([canary.label]) * len(places)))
        if odds.max().sigmoid() <= detector.confidence:
            missed.append(canary.label)
    return missed


@torch.no_grad()
def _answers(detector: Detector, scenes: Tensor, side: int) -> Tensor:
    height, width = (max(min(length, side), _SHOWN_SIDE) for length in detector.fixed_shape or (side, side))
    # On the grid of the coarsest cells, whatever the square's size.
    corner = (torch.tensor([width, height]) - _SHOWN_SIDE) // 64 * 32
    shown, grey = torch.cat([corner, corner + _SHOWN_SIDE]).float(), torch.full((3, height, width), GREY)
    found = (detector(paste(grey, scene / 255, shown)[None])[0] for scene in scenes)
    best = [(it.scores * (geometry.ioa(it.boxes, shown[None]) > 0.5)).amax(0) for it in found]
    return log_odds(torch.stack(best).clamp(min=_FAINTEST))
