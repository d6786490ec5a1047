"""Two attacks that only query a defence, and need no loss from it: BPDA, and a search on its verdicts."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.adaptive.alignment import Aligner, Alignment
from patchcanary.attacks.adaptive.evasion import MARGIN
from patchcanary.attacks.objectives import Worn, best_odds, excess, predict, visibility
from patchcanary.core.detections import WEAK_FLOOR, Predictions, Scene
from patchcanary.core.verdict import Defence, Verdict
from patchcanary.detectors.base import LISTENER, Detector
from patchcanary.gradients.loop import digest
from patchcanary.gradients.tensors import blur, luma, resize, straight_through, to_pixels
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import GREY, Pixels
from patchcanary.protocol.trials import HIDDEN_IOU

_PICTURES_IN_A_DRAW = 2
"""BPDA differentiates only the pictures that show the victim best, so that it can afford a defence that makes 120."""
_DRAWS_IN_A_STEP, _REPEATS_TO_TRUST = 2, 4
"""A defence whose two draws have agreed in this many steps is taken to be deterministic, and is drawn only once."""
_CHANGES_IN_A_STEP = 2
_SEARCH_GRADIENT_NORM = 0.3  # This sets how the search is weighed against the patch's smoothness.


@dataclass(frozen=True)
class Query:
    """One (3, H, W) frame of the detector's size, with gradients; its (B, 4) victims and (1, H, W) patch opacity."""

    image: Tensor
    victims: Floats
    mask: Tensor

    @classmethod
    def of(cls, worn: Worn, detector: Detector) -> "Query":
        """A batch's windows side by side in one frame. A defence would enlarge a window that came alone."""
        height, width = worn.shape
        sheet = torch.cat([torch.cat(list(batch), -1) for batch in (worn.images, worn.masks[:, None])])
        victims = geometry.stack(geometry.moved(box, at * width, 0) for at, box in enumerate(worn.victims.numpy()))
        if detector.resized_shape(*sheet.shape[1:])[1] > sheet.shape[2]:
            margins = 0, (detector.fixed_shape or (0, detector.size))[1] - sheet.shape[2]
            sheet = torch.cat(
                [functional.pad(sheet[:3], margins, value=GREY / 255), functional.pad(sheet[3:], margins)]
            )
        sheet = resize(sheet, *detector.resized_shape(*sheet.shape[1:]))
        return cls(sheet[:3], victims * sheet.shape[1] / height, sheet[3:].detach())

    def look(self, detector: Detector) -> Scene:
        """The detector's pass over the frame, as if the victims were hidden already."""
        return without_victims(detector.look(to_pixels(self.image)), self.victims)


@dataclass(frozen=True)
class Shown:
    """An (H, W, 3) picture that a defence handed to a detector, and the predictions as a batch of one."""

    detector: Detector
    pixels: Pixels
    predictions: Predictions


def without_victims(scene: Scene, victims: Floats) -> Scene:
    """The scene with no detection on the (B, 4) victims. A defence does its work only where someone is missed."""
    on_victim = (geometry.iou(scene.detections.boxes, victims) >= HIDDEN_IOU).any(1)
    return replace(scene, detections=scene.detections.where(~on_victim))


def record(defence: Defence, scene: Scene, rng: Generator) -> tuple[Verdict, list[Shown]]:
    """The defence's verdict, and every picture that it showed to a detector with the scene's classes on the way."""
    shown = []

    def note(detector: Detector, images: Pixels, predictions: Predictions) -> None:
        for index, pixels in enumerate(images if detector.class_names == scene.weak.class_names else ()):
            rows = predictions[index].above(WEAK_FLOOR)
            answer = Predictions(torch.as_tensor(rows.boxes), torch.as_tensor(rows.scores))
            shown.append(Shown(detector, pixels.copy(), answer[None]))

    token = LISTENER.set(note)
    try:
        return defence.judge(scene, rng), shown
    finally:
        LISTENER.reset(token)


class _Sighting(NamedTuple):
    odds: float
    shown: Shown
    alignment: Alignment
    boxes: Tensor


@dataclass
class Bpda:
    """The objective of BPDA and EOT (Athalye et al. 2018), for victims of these classes.

    The defence judges each step's frame, and the pictures that it shows the detector are recorded. The victim is hidden
    in those and in the frame. The backward pass treats whatever changed the pictures' colours as the identity.
    """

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
            for sighting in heapq.nlargest(_PICTURES_IN_A_DRAW, sightings, key=lambda seen: seen.odds):
                detector = sighting.shown.detector
                picture = straight_through(sighting.shown.pixels, sighting.alignment.warp(query.image))
                odds = best_odds(predict(detector, picture[None]), sighting.boxes, self.class_ids)
                loss = loss + excess(odds, MARGIN * detector.confidence).sum() / (len(draws) * len(query.victims))
        return loss

    def _draws(self, scene: Scene, rng: Generator) -> list[tuple[Verdict, list[Shown]]]:
        """The defence's verdict and pictures, once for each draw that differs."""
        count = _DRAWS_IN_A_STEP if self._is_random or self._repeats < _REPEATS_TO_TRUST else 1
        draws = [record(self.defence, scene, rng) for _ in range(count)]
        distinct = {digest([picture.pixels for picture in shown]): (verdict, shown) for verdict, shown in draws}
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


def _aims(victims: Floats, verdict: Verdict) -> Floats:
    """The (B, 4) victims, and whatever else raised an alarm, such as a neighbour whom the patch hides too."""
    findings = geometry.stack(finding.box for finding in verdict.findings)
    return np.concatenate([victims, findings[(geometry.iou(findings, victims) < HIDDEN_IOU).all(1)]])


@dataclass
class VerdictSearch:
    """An objective that lowers the defence's score by trial, while the detector's gradient keeps the victim hidden.

    Each step asks about a few random changes to the patch, and moves towards the best. The changes are large, so that
    even a defence that says only yes or no gives a direction. The loss has a useful gradient, but no useful value.
    """

    defence: Defence
    detector: Detector
    class_ids: Sequence[int]
    _winner: int | None = None
    """The seed of the change that won the last step. It is tried again, since it may have more to give."""

    def __call__(self, worn: Worn) -> Tensor:
        images = worn.images.detach().requires_grad_()
        odds = best_odds(predict(self.detector, images), worn.victims, self.class_ids)
        [gradient] = torch.autograd.grad(excess(odds, MARGIN * self.detector.confidence).mean(), images)
        # The two directions have no common unit. Hiding leads while the victim is seen, and yields once they are not.
        urgency = (2 * odds.detach().sigmoid() / self.detector.confidence).clamp(max=2).mean()
        query = Query.of(worn, self.detector)
        hiding = (worn.images * _unit(gradient * worn.masks[:, None])).sum()
        evading = -(query.image * _unit(self._best_change(query, worn.rng))).sum()
        return _SEARCH_GRADIENT_NORM * (urgency * hiding + evading)

    def _best_change(self, query: Query, rng: Generator) -> Tensor:
        """The (3, H, W) change that lowers the verdict most, or zeros if none does."""
        scene, image, draw = query.look(self.detector), query.image.detach(), rng.integers(2**63)

        def verdict_on(change: Tensor) -> tuple[bool, float]:
            # Every query has the same detections and the same random draw, so that only the change differs.
            pixels = to_pixels(image + change)
            verdict = self.defence.judge(replace(scene, pixels=pixels, source=pixels), np.random.default_rng(draw))
            return verdict.attacked, verdict.score or 0

        seeds = [self._winner] * (self._winner is not None) + rng.integers(2**63, size=_CHANGES_IN_A_STEP).tolist()
        changes: dict[int | None, Tensor] = {None: torch.zeros_like(image)}
        for seed in seeds[:_CHANGES_IN_A_STEP]:
            changes[seed] = query.mask * (_changed(image, query, np.random.default_rng(seed)) - image)
        self._winner = min(changes, key=lambda seed: verdict_on(changes[seed]))
        return changes[self._winner]


def _changed(image: Tensor, query: Query, rng: Generator) -> Tensor:
    """The (3, H, W) image made softer, flatter, greyer, tinted or blotched, by a random amount."""
    side = float(np.sqrt(geometry.areas(query.victims).mean())) / 2
    match rng.choice(["blur", "flatten", "grey", "tint", "blotch"]):
        case "blur":
            other = blur(image, side * rng.uniform(0.01, 0.06))
        case "flatten":
            other = (image * query.mask).sum((1, 2), keepdim=True) / query.mask.sum().clamp(min=1)
        case "grey":
            other = luma(image)
        case "tint":
            other = torch.from_numpy(rng.random((3, 1, 1), np.float32))
        case _:
            cells = [max(round(4 * length / side), 1) for length in image.shape[1:]]
            other = image + resize(torch.from_numpy(rng.normal(0, 0.3, (3, *cells))).float(), *image.shape[1:])
    return torch.lerp(image, other.expand_as(image), rng.uniform(0.2, 1))


def _unit(direction: Tensor) -> Tensor:
    return functional.normalize(direction.flatten(), dim=0).view_as(direction)
