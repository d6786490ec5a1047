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
from patchcanary.core.pixels import GREY, resize
from patchcanary.probes.bank import Bank
from patchcanary.probes.presence import presence

TOLERANCE = 0.5
"""The largest mean change of an answer, in log-odds."""
_SCENES, _STORED_SIDE, _SHOWN_SIDE, _MARGIN = 3, 48, 192, 64
_FAINTEST = 1e-7


@dataclass(frozen=True)
class Fingerprint:
    scenes: Tensor
    """(S, 3, H, W) uint8. Stored, so that no later change to a random generator can alter them."""
    answers: Tensor
    """(S, classes): the log-odds of each class's best box."""

    @classmethod
    def take(cls, detector: Detector) -> "Fingerprint":
        rng = np.random.default_rng(0)
        noise = [torch.from_numpy(rng.standard_normal((_SCENES, 3, cells, cells))) for cells in (3, 6, 12, 24)]
        layers = [functional.interpolate(layer, _STORED_SIDE, mode="bicubic") for layer in noise]
        scenes = torch.stack(layers).sum(0).sigmoid().mul(255).byte()
        return cls(scenes, _answers(detector, scenes))

    def distance(self, detector: Detector) -> float:
        return float((_answers(detector, self.scenes) - self.answers).abs().mean())


def identity(detector: Detector) -> tuple[object, ...]:
    """Tells whether a job that is being resumed still has the same detector."""
    return detector.size, detector.confidence, round(float(Fingerprint.take(detector).answers.mean()), 2)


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
def _answers(detector: Detector, scenes: Tensor) -> Tensor:
    """One scene at a time, in a grey margin: an export of a fixed shape can then only add more grey."""
    images = (functional.pad(resize(it / 255, _SHOWN_SIDE, _SHOWN_SIDE), (_MARGIN,) * 4, value=GREY) for it in scenes)
    shown = torch.tensor([[_MARGIN] * 2 + [_MARGIN + _SHOWN_SIDE] * 2]).float()
    found = (detector(image[None])[0] for image in images)
    best = [(it.scores * (geometry.ioa(it.boxes, shown) > 0.5)).amax(0) for it in found]
    return log_odds(torch.stack(best).clamp(min=_FAINTEST))
