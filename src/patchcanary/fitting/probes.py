"""Growing canaries (Eq. 1-3) and woodpeckers (Eq. 4-6). Every loss is bounded below, which Eq. 1 as written is not."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from patchcanary.core.detections import Predictions, log_odds
from patchcanary.core.progress import no_progress
from patchcanary.detectors.base import Detector
from patchcanary.fitting.windows import Sample, TrainingWindows
from patchcanary.ops import boxes as geometry
from patchcanary.probes.bank import Canary
from patchcanary.probes.framing import Framing
from patchcanary.probes.presence import presence
from patchcanary.training.forward import predict_packed
from patchcanary.training.loop import Run, optimise
from patchcanary.training.pasting import paste
from patchcanary.training.picture import LearnedPicture

CANARY_BENIGN_WEIGHT, WOODPECKER_BENIGN_WEIGHT = 2.0, 2.5
# A faint canary lets the patch show through and act on it. An opaque one hides the very thing that should kill it.
CANARY_OPACITY, WOODPECKER_OPACITY = 0.35, 0.8
_EACH = 4
"""Clean windows in a step, and as many attacked ones. Every probe is shown on all of them."""
_RATE, _COARSENESS, _SOFTNESS = 0.012, 0.2, 0.3
_PACKED_SHARE = 0.35
_SPROUTING_RATE, _SPROUTING_SHARE = 0.04, 0.4


def train_canaries(
    detector: Detector, starts: Sequence[Canary], windows: TrainingWindows, framing: Framing, run: Run
) -> list[Canary]:
    """Each learns to be seen in clean windows and missed on a patch, at all five positions."""
    class_ids = torch.tensor(detector.class_ids(start.label for start in starts))
    sprouting = replace(
        run, budget=run.budget.share(_SPROUTING_SHARE / max(len(starts), 1)), checkpoint=None, progress=no_progress
    )
    resumed = run.checkpoint is not None and run.checkpoint.exists()
    pictures = [
        LearnedPicture(start.picture if resumed else _sprout(detector, start, windows, framing, sprouting), _COARSENESS)
        for start in starts
    ]

    def loss_at(rng: Generator, spent: float) -> Tensor:
        predictions, places = _show(detector, pictures, _clean_then_attacked(windows, framing, rng), rng)
        odds = presence(predictions, places, class_ids.repeat_interleave(2 * _EACH), softness=_SOFTNESS)
        clean, attacked = odds.view(len(pictures), 2, _EACH).unbind(1)
        return (CANARY_BENIGN_WEIGHT * functional.softplus(1 - clean) + functional.softplus(attacked + 1)).mean()

    grown = _grow(pictures, loss_at, run)
    return [Canary(start.label, picture) for start, picture in zip(starts, grown, strict=True)]


def _sprout(detector: Detector, start: Canary, windows: TrainingWindows, framing: Framing, run: Run) -> Tensor:
    """Large, cheap steps until the canary is seen at all. Before that, attacked windows teach it nothing."""
    picture, class_ids = LearnedPicture(start.picture), torch.tensor(detector.class_ids([start.label]) * 2)
    recent = deque([-math.inf] * 3, maxlen=3)

    def loss_at(rng: Generator, spent: float) -> Tensor:
        predictions, places = _show(detector, [picture], [windows.clean(framing, rng) for _ in class_ids], rng)
        odds = presence(predictions, places, class_ids, softness=_SOFTNESS)
        recent.append(odds.max().item())
        return -odds.mean()

    with torch.no_grad():
        loss_at(np.random.default_rng(run.seed), 0)
    if recent[-1] > -1:  # An earlier round's.
        return start.picture
    optimise(
        picture,
        loss_at,
        run,
        rate=_SPROUTING_RATE,
        after_step=lambda _: picture.project(),
        until=lambda: min(recent) > -1,
    )
    return picture().detach()


def _clean_then_attacked(windows: TrainingWindows, framing: Framing, rng: Generator) -> list[Sample]:
    return [stage(framing, rng) for stage in (windows.clean, windows.attacked) for _ in range(_EACH)]


def train_woodpeckers(
    detector: Detector, starts: Sequence[Tensor], windows: TrainingWindows, framing: Framing, run: Run
) -> list[Tensor]:
    """Each learns to bring the victim back, and to bring out nothing in clean windows."""
    pictures = [LearnedPicture(start, _COARSENESS) for start in starts]

    def loss_at(rng: Generator, spent: float) -> Tensor:
        samples = _clean_then_attacked(windows, framing, rng)
        predictions, _ = _show(detector, pictures, samples, rng)
        losses = [
            _missing(predictions[index : index + 1], sample)
            if index % len(samples) >= _EACH
            else WOODPECKER_BENIGN_WEIGHT * _invented(predictions[index], sample, windows.protected)
            for index, sample in enumerate(samples * len(pictures))
        ]
        return torch.stack(losses).mean()

    return _grow(pictures, loss_at, run)


def _missing(predictions: Predictions, sample: Sample) -> Tensor:
    odds = presence(predictions, sample.objects, torch.tensor([sample.class_id]), softness=_SOFTNESS)
    return functional.softplus(1 - odds)[0]


def _invented(predictions: Predictions, sample: Sample, protected: Sequence[int]) -> Tensor:
    boxes = predictions.boxes.detach()
    new = (geometry.ioa(sample.place[None], boxes)[0] >= 0.4) & ~geometry.explained(boxes, sample.objects)
    odds = log_odds(predictions.scores[:, list(protected)]).where(new[:, None], -30.0)
    return functional.softplus((odds / _SOFTNESS).flatten().logsumexp(0) * _SOFTNESS + 1)


def _show(
    detector: Detector, pictures: Sequence[LearnedPicture], samples: Sequence[Sample], rng: Generator
) -> tuple[Predictions, Tensor]:
    """Every sample with the first picture, then every sample with the next."""
    images = [paste(sample.image, it, sample.place) for it in (picture() for picture in pictures) for sample in samples]
    return _maybe_packed(detector, images, rng), torch.stack([sample.place for sample in samples]).repeat(
        len(pictures), 1
    )


def _maybe_packed(detector: Detector, images: Sequence[Tensor], rng: Generator) -> Predictions:
    """At times side by side, as an export of a fixed shape will show them, so that neighbours do not upset a probe."""
    if detector.fixed_shape or detector.stride == 1 or len(images) % _EACH or rng.random() > _PACKED_SHARE:
        return detector(torch.stack(list(images)))
    order, side = rng.permutation(len(images)), images[0].shape[1]
    canvas = len(images) // _EACH * side, _EACH * side
    found = predict_packed(detector, [images[index] for index in order], canvas)
    return Predictions.stack([found[index] for index in order.argsort()])


def _grow(pictures: Sequence[LearnedPicture], loss_at: Callable[[Generator, float], Tensor], run: Run) -> list[Tensor]:
    def project(spent: float) -> None:
        for picture in pictures:
            picture.project()

    if pictures:
        optimise(nn.ModuleList(pictures), loss_at, run, rate=_RATE, after_step=project)
    # Rounded as the guard file stores them, so that calibration sees what will be deployed.
    return [picture().detach().mul(255).round() / 255 for picture in pictures]
