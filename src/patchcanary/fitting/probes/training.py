"""Training canaries (Eq. 1-3) and woodpeckers (Eq. 4-6). Every loss is bounded below, which Eq. 1 as written is not."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.core.detections import Predictions, log_odds
from patchcanary.core.progress import no_progress
from patchcanary.detectors.base import Detector
from patchcanary.fitting.probes.windows import ProbeWindows, Sample
from patchcanary.gradients.forward import predict, predict_packed, stack
from patchcanary.gradients.loop import Run, optimise
from patchcanary.gradients.tensors import LearnedPicture, paste, soft_maximum, to_pixels, to_tensor
from patchcanary.guard.settings import OverlapSettings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.probes import Canary, Framing, presence

_CANARY_CLEAN_WEIGHT, _WOODPECKER_CLEAN_WEIGHT = 2.0, 2.5
_EACH = 4
"""The number of clean windows in a step, and of attacked ones. Every probe is shown on all of them."""
_RATE, _COARSENESS = 0.012, 0.2
_PACKED_SHARE = 0.35
_WARM_UP_RATE, _WARM_UP_SHARE, _SEEN = 0.04, 0.4, -1
"""A canary's warm-up ends once its log-odds pass `_SEEN`."""


def train_canaries(
    detector: Detector, starts: Sequence[Canary], windows: ProbeWindows, framing: Framing, run: Run
) -> list[Canary]:
    """Train each canary to be seen in clean windows and missed on an attack, at every position of the framing."""
    class_ids = torch.tensor([detector.class_id(start.label) for start in starts]).repeat_interleave(2 * _EACH)
    warm_up = replace(run, budget=run.budget.share(_WARM_UP_SHARE / len(starts)), checkpoint=None, progress=no_progress)
    resumed = run.checkpoint is not None and run.checkpoint.exists()
    run.progress(run.stage, 0)
    firsts = [
        to_tensor(canary.picture) if resumed else _warmed_up(detector, canary, windows, framing, warm_up)
        for canary in starts
    ]
    pictures = [LearnedPicture(first, _COARSENESS) for first in firsts]

    def loss_at(rng: Generator, spent: float) -> Tensor:
        predictions, places = _show(detector, pictures, _clean_then_attacked(windows, framing, rng), rng)
        clean, attacked = _canary_odds(predictions, places, class_ids).view(len(pictures), 2, _EACH).unbind(1)
        return (_CANARY_CLEAN_WEIGHT * functional.softplus(1 - clean) + functional.softplus(attacked + 1)).mean()

    optimise(nn.ModuleList(pictures), loss_at, run, rate=_RATE)
    return [Canary(start.label, to_pixels(picture())) for start, picture in zip(starts, pictures, strict=True)]


def train_woodpeckers(
    detector: Detector, starts: Sequence[Pixels], windows: ProbeWindows, framing: Framing, run: Run
) -> list[Pixels]:
    """Train each (H, W, 4) picture to bring the victim back, and to bring out nothing in clean windows."""
    pictures = [LearnedPicture(to_tensor(start), _COARSENESS) for start in starts]

    def loss_at(rng: Generator, spent: float) -> Tensor:
        samples = _clean_then_attacked(windows, framing, rng)
        predictions, _ = _show(detector, pictures, samples, rng)
        scores = predictions.scores[..., list(windows.protected)].amax(-1)
        losses = [
            _victim_missed(predictions.boxes[index], scores[index], sample)
            if index % len(samples) >= _EACH
            else _WOODPECKER_CLEAN_WEIGHT * _object_invented(predictions.boxes[index].detach(), scores[index], sample)
            for index, sample in enumerate(samples * len(pictures))
        ]
        return torch.stack(losses).mean()

    optimise(nn.ModuleList(pictures), loss_at, run, rate=_RATE)
    return [to_pixels(picture()) for picture in pictures]


def _warmed_up(detector: Detector, start: Canary, windows: ProbeWindows, framing: Framing, run: Run) -> Tensor:
    """The canary after large steps on clean windows, until it is seen. Before that, attacks teach it nothing."""
    picture, class_ids = LearnedPicture(to_tensor(start.picture)), torch.tensor([detector.class_id(start.label)] * 2)
    recent = deque([-math.inf] * 3, maxlen=3)

    def loss_at(rng: Generator, spent: float) -> Tensor:
        predictions, places = _show(detector, [picture], [windows.clean(framing, rng) for _ in class_ids], rng)
        odds = _canary_odds(predictions, places, class_ids)
        recent.append(odds.max().item())
        return -odds.mean()

    with torch.no_grad():
        for number in range(len(recent)):
            loss_at(np.random.default_rng([run.seed, number]), 0)
    if max(recent) < _SEEN:  # A canary from an earlier guard is seen already.
        optimise(picture, loss_at, run, rate=_WARM_UP_RATE, until=lambda: min(recent) > _SEEN)
    return picture().detach()


def _canary_odds(predictions: Predictions, places: Tensor, class_ids: Tensor) -> Tensor:
    """(B,) log-odds of each image's class at its (B, 4) place."""
    scores = predictions.scores[torch.arange(len(places)), :, class_ids]
    return soft_maximum(presence(predictions.boxes, scores, places))


def _victim_missed(boxes: Tensor, scores: Tensor, sample: Sample) -> Tensor:
    return functional.softplus(1 - soft_maximum(presence(boxes, scores, sample.objects[0])))


def _object_invented(boxes: Tensor, scores: Tensor, sample: Sample) -> Tensor:
    overlaps = OverlapSettings()
    is_real = geometry.duplicates(boxes, sample.objects, overlap=overlaps.same, inside=overlaps.part).any(1)
    wears_probe = geometry.ioa(sample.place[None], boxes)[0] >= 0.4
    return functional.softplus(soft_maximum(log_odds(scores).where(wears_probe & ~is_real, -30.0)) + 1)


def _clean_then_attacked(windows: ProbeWindows, framing: Framing, rng: Generator) -> list[Sample]:
    return [draw(framing, rng) for draw in (windows.clean, windows.attacked) for _ in range(_EACH)]


def _show(
    detector: Detector, pictures: Sequence[LearnedPicture], samples: Sequence[Sample], rng: Generator
) -> tuple[Predictions, Tensor]:
    """The predictions and the probes' places: for every sample with the first picture, then with the next."""
    probes = [picture() for picture in pictures]
    images = [paste(sample.image, probe, sample.place) for probe in probes for sample in samples]
    places = torch.stack([sample.place for _ in probes for sample in samples])
    return _maybe_packed(detector, images, rng), places


def _maybe_packed(detector: Detector, images: Sequence[Tensor], rng: Generator) -> Predictions:
    """The predictions for the images. At times they share a sheet, as in a fixed-shape export, so probes learn that."""
    if detector.fixed_shape or detector.stride == 1 or len(images) % _EACH or rng.random() > _PACKED_SHARE:
        return predict(detector, torch.stack(list(images)))
    order, side = rng.permutation(len(images)), images[0].shape[1]
    canvas = len(images) // _EACH * side, _EACH * side
    found = predict_packed(detector, [images[index] for index in order], canvas)
    return stack([found[index] for index in order.argsort()])
