"""BPDA and EOT (Athalye et al. 2018) on a defence that is only run, and never asked to cooperate.

The defence judges each step's frame. The pictures that it shows the detector are recorded, and the victim is hidden in
them as they are. On the way back, whatever changed their colours is taken to have changed nothing.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.alignment import Aligner, Alignment
from patchcanary.attacks.evasion import MARGIN
from patchcanary.attacks.objectives import Worn, best_odds, excess, predict, visibility
from patchcanary.attacks.querying import Query, Shown, record
from patchcanary.core.defence import Defence
from patchcanary.core.scene import Scene
from patchcanary.core.verdict import Verdict
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.protocol.trials import HIDDEN_IOU
from patchcanary.training.tensors import to_tensor
from patchcanary.training.workspace import digest

_PICTURES_IN_A_DRAW = 2
"""Only those in which the victim is plainest get a backward pass, so that a defence with 120 can be attacked."""
_DRAWS_IN_A_STEP, _REPEATS_TO_TRUST = 2, 4
"""A defence that has shown the same pictures in each draw of this many steps is drawn only once from then on."""


class _Sighting(NamedTuple):
    odds: float
    shown: Shown
    alignment: Alignment
    boxes: Tensor


@dataclass
class Bpda:
    """The objective that hides victims of these classes from the bare detector and in what the defence shows it."""

    defence: Defence
    detector: Detector
    class_ids: Sequence[int]
    _is_random: bool = False
    _repeats: int = 0

    def __call__(self, worn: Worn) -> Tensor:
        query, threshold = Query.of(worn, self.detector), MARGIN * self.detector.confidence
        scene, loss = query.look(self.detector), torch.zeros(())
        weak = scene.weak.only(self.class_ids)
        # A pass with gradients is most of the cost, so a victim who is well hidden gets none.
        if geometry.duplicates(weak.boxes[weak.scores > threshold], query.victims, overlap=0.2, inside=0.8).any():
            loss = visibility(predict(self.detector, worn.images), worn.victims, self.class_ids, threshold)
        draws, aligner = self._draws(scene, worn.rng), Aligner(scene.pixels)
        for verdict, shown in draws:
            sightings = self._sightings(aligner, shown, _aims(query.victims, verdict))
            for sighting in heapq.nlargest(_PICTURES_IN_A_DRAW, sightings, key=lambda it: it.odds):
                loss = loss + self._loss(query.image, sighting) / (len(draws) * len(query.victims))
        return loss

    def _draws(self, scene: Scene, rng: Generator) -> list[tuple[Verdict, list[Shown]]]:
        """The defence's verdict and pictures, once for each draw that differs."""
        count = _DRAWS_IN_A_STEP if self._is_random or self._repeats < _REPEATS_TO_TRUST else 1
        draws = [record(self.defence, scene, rng) for _ in range(count)]
        distinct = {digest([it.pixels for it in shown]): (verdict, shown) for verdict, shown in draws}
        self._is_random |= len(distinct) > 1
        self._repeats += any(shown for _, shown in draws)
        return list(distinct.values())

    def _sightings(self, aligner: Aligner, pictures: Sequence[Shown], aims: Floats) -> list[_Sighting]:
        """The pictures in which something at the (N, 4) `aims` is not yet well hidden."""
        sightings = []
        for shown in pictures:
            threshold = MARGIN * shown.detector.confidence
            if not (shown.predictions.scores[..., list(self.class_ids)] > threshold).any():
                continue
            if (alignment := aligner.find_in(shown.pixels)) is None:
                continue
            boxes = torch.from_numpy(alignment.boxes(aims))
            odds = best_odds(shown.predictions, boxes, self.class_ids)
            if (is_seen := odds.sigmoid() > threshold).any():
                sightings.append(_Sighting(float(odds.max()), shown, alignment, boxes[is_seen]))
        return sightings

    def _loss(self, image: Tensor, sighting: _Sighting) -> Tensor:
        detector, moved = sighting.shown.detector, sighting.alignment.warp(image)
        straight_through = to_tensor(sighting.shown.pixels) + moved - moved.detach()
        odds = best_odds(predict(detector, straight_through[None]), sighting.boxes, self.class_ids)
        return excess(odds, MARGIN * detector.confidence).sum()


def _aims(victims: Floats, verdict: Verdict) -> Floats:
    """The (B, 4) victims, and whatever else raised an alarm, such as a neighbour whom the patch hides too."""
    findings = geometry.stack(it.box for it in verdict.findings)
    return np.concatenate([victims, findings[(geometry.iou(findings, victims) < HIDDEN_IOU).all(1)]])
