"""The objective of an attacker who has the guard file. The guard's own code draws each window that is attacked."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.objectives import Worn, best_odds, excess, on_victim, predict
from patchcanary.detectors.base import Detector
from patchcanary.gradients.segmenter import SegmenterNetwork, exposure
from patchcanary.gradients.tensors import blur, cut, in_bfloat16, paste, resize, straight_through, to_pixels, to_tensor
from patchcanary.guard import windows
from patchcanary.guard.guard import Guard
from patchcanary.guard.hardened import HardenedCopy, dressed_odds
from patchcanary.guard.repainting import FILTERS, PAINTS, Repainting, Way, cover_of
from patchcanary.guard.settings import CANARY, REPAIR, WOODPECKER
from patchcanary.guard.suspects import Suspect
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import GREY, Pixels, Window
from patchcanary.ops.sampling import pick
from patchcanary.probes import Framing, presence
from patchcanary.repair.fillers import Inpainting
from patchcanary.repair.regions import Mask

CANDIDATES, SEGMENTER, LOOKS, COPY = "candidates", "segmenter", "looks", "copy"
PARTS = (CANARY, WOODPECKER, CANDIDATES, SEGMENTER, LOOKS, COPY)
"""The choices of `--evade`. `looks` stands for the second looks and every repainting."""
MARGIN = 0.4
"""An attack pushes a score down to this share of the threshold that the score must stay under."""

_WEIGHTS = {COPY: 1.0, "dressed": 0.4, CANDIDATES: 0.2, SEGMENTER: 0.4, CANARY: 0.15, WOODPECKER: 0.1, LOOKS: 0.2}
_WEIGHTS |= {"cover": 0.5}
_INPAINTING_REACH = 6.0  # The backward pass treats inpainting as a blur with this sigma in pixels.
_BOX_ERROR = 0.06  # A suspect's box misses the victim's by up to this share of its size.
_FAINT_SIGHTING = 0.1
_HIDDEN_SHARE, _BALANCING_RATE, _BALANCE_LIMITS = 0.5, 0.05, (0.25, 4.0)
"""The weight of evading moves, within these limits, so that about this share of the victims stays hidden."""


@dataclass(frozen=True)
class View:
    """A (3, H, W) window with gradients, and the (4,) box in it of the victim, or of a canary of `canary_class`."""

    image: Tensor
    box: Floats
    canary_class: int | None = None


def repainted(image: Tensor, victim: Floats, window: Window, repainting: Repainting) -> View:
    """A repainted window. The backward pass treats a filter as a blur, and paint as the mean colour under it."""
    view, area = cut(window, image), torch.from_numpy(repainting.area)
    if repainting.way in FILTERS:
        smooth = blur(view, repainting.kernel / 4)
    else:
        share = 0.6 if repainting.way == "two tones" else 0
        smooth = share * (view * area).sum((1, 2), keepdim=True) / area.sum().clamp(min=1)
    exact = repainting.apply(to_pixels(view))
    return View(straight_through(exact, smooth.where(area, view)), window.from_frame(victim))


def filled(image: Tensor, victim: Floats, window: Window, hole: Mask) -> View:
    """A window with its (H, W) `hole` inpainted. The gradient in the hole goes to the pixels around it."""
    view, kept = cut(window, image), torch.from_numpy(~hole)[None]
    spread = blur(view * kept, _INPAINTING_REACH) / (blur(kept.float(), _INPAINTING_REACH) + 1e-3)
    exact = Inpainting()(to_pixels(view), hole)
    return View(straight_through(exact, view.where(kept, spread)), window.from_frame(victim))


def probed(
    image: Tensor, victim: Floats, probe: Pixels, framing: Framing, rng: Generator, canary_class: int | None = None
) -> View:
    """A window with a woodpecker on the victim, or with a canary of this class."""
    window, place = framing.stage(victim, (image.shape[1], image.shape[2]), rng)
    shown = paste(cut(window, image), to_tensor(probe), torch.tensor(place))
    return View(shown, window.from_frame(victim) if canary_class is None else place, canary_class)


def odds_in(detector: Detector, views: Sequence[View], protected: Sequence[int]) -> list[Tensor]:
    """The log-odds of each view's victim or canary. Views of one shape share a batch."""
    groups = defaultdict(list)
    for index, view in enumerate(views):
        groups[view.image.shape].append(index)
    odds = {}
    for group in groups.values():
        predictions = predict(detector, torch.stack([views[index].image for index in group]))
        for row, index in enumerate(group):
            found, view = predictions[row : row + 1], views[index]
            box = torch.tensor(view.box, dtype=torch.float32)[None]
            if view.canary_class is None:
                odds[index] = best_odds(found, box, protected)
            else:
                odds[index] = (3 * presence(found.boxes, found.scores[..., view.canary_class], box)).logsumexp(1) / 3
    return [odds[index][0] for index in range(len(views))]


def segmenter_loss(network: SegmenterNetwork, images: Tensor, masks: Tensor, zoom: float = 1) -> Tensor:
    """How plainly the segmenter sees the patches with these (B, H, W) masks, in (B, 3, H, W) images at this zoom."""
    height, width = (round(zoom * length) for length in images.shape[2:])
    with in_bfloat16("cpu", wanted=True):
        logits = network(torch.stack([resize(image, height, width) for image in images]))
    return exposure(logits, masks).mean()


class GuardEvasion:
    """The objective that hides the victim and evades these `parts` of a guard, averaged over its random draws."""

    def __init__(self, guard: Guard, parts: Collection[str] = PARTS) -> None:
        self.guard, self.settings, self.copy = guard, guard.settings, guard.examiner.copy
        needs = {CANARY: CANARY, WOODPECKER: WOODPECKER, SEGMENTER: REPAIR}
        self.parts = {part for part in parts if part not in needs or needs[part] in guard.checks}
        self.segmenter = SegmenterNetwork.from_weights(guard.examiner.segmenter.weights).requires_grad_(False)
        self.balance = 1.0

    def __call__(self, worn: Worn) -> Tensor:
        detector = self.guard.detector
        # A box on the head alone does not report the victim, so it need not be hidden.
        odds = best_odds(predict(detector, worn.images), worn.victims, self.guard.protected, parts=False)
        self._rebalance(hidden_share=(odds.sigmoid() < detector.confidence).float().mean().item())
        # The experiments cost several times the rest, so the best hidden victim stands for them all.
        evasion = self._whole_frame(worn, odds) + self._examination(worn, int(odds.argmin()))
        return excess(odds, MARGIN * detector.confidence).mean() + self.balance * evasion

    def _rebalance(self, hidden_share: float) -> None:
        """Evading gets as much weight as hiding can spare: a patch that hides nobody passes any guard."""
        balance = self.balance * math.exp(_BALANCING_RATE * (hidden_share - _HIDDEN_SHARE))
        self.balance = float(np.clip(balance, *_BALANCE_LIMITS))

    def _whole_frame(self, worn: Worn, odds: Tensor) -> Tensor:
        """The loss from the sources of suspects, for victims with these (B,) log-odds in the detector's own pass."""
        detector, settings, loss = self.guard.detector, self.settings.suspects, torch.zeros(())
        if SEGMENTER in self.parts:
            zoom = self.segmenter.size / detector.size
            loss = _WEIGHTS[SEGMENTER] * segmenter_loss(self.segmenter, worn.images, worn.masks, zoom)
        if CANDIDATES in self.parts:
            loss = loss + _WEIGHTS[CANDIDATES] * excess(odds, MARGIN * settings.weak_score).mean()
        else:
            # The victim is kept only just hidden: the lower their score, the more every experiment gains over it.
            loss = loss + _WEIGHTS[CANDIDATES] * excess(-odds, 1 - MARGIN * detector.confidence).mean()
        if self.copy and COPY in self.parts:
            # The copy sees the victim in the search and again at the detector's own scale, so the steps take turns.
            at_own_scale = worn.rng.random() < 0.5
            loss = loss + (self._copy(self.copy, worn.images, worn.victims) if at_own_scale else self._search(worn))
        elif not self.copy and CANDIDATES in self.parts and settings.search and not detector.fixed_shape:
            loss = loss + self._search(worn)
        return loss

    def _search(self, worn: Worn) -> Tensor:
        """The loss from the search of the whole frame, by the copy or else by the detector."""
        settings = self.settings.suspects
        zoom = windows.search_zoom(self.guard.detector, settings, has_copy=bool(self.copy))
        window = windows.search_window(worn.shape, zoom, settings, worn.rng)
        images = torch.stack([cut(window, image) for image in worn.images])
        victims = torch.from_numpy(window.from_frame(worn.victims.numpy())).float()
        if self.copy:
            return self._copy(self.copy, images, victims)
        odds = best_odds(predict(self.guard.detector, images), victims, self.guard.protected)
        return _WEIGHTS[COPY] * excess(odds, MARGIN * settings.search_score).mean()

    def _copy(self, copy: HardenedCopy, images: Tensor, victims: Tensor) -> Tensor:
        """Hide the (B, 4) victims from the hardened copy, and where it sees them, have it take them for undressed."""
        found, dressed_class = predict(copy.detector, images), copy.hardening.dressed_class
        odds = best_odds(found, victims, self.guard.protected)
        loss = _WEIGHTS[COPY] * excess(odds, MARGIN * self.settings.suspects.search_score).mean()
        if dressed_class is None:
            return loss
        weights = (found.scores[..., self.guard.protected].amax(-1) * on_victim(found, victims)[..., 0]).detach()
        dressed = (weights * dressed_odds(found.scores[..., dressed_class])).sum(1) / weights.sum(1).clamp(min=1e-6)
        return loss + _WEIGHTS["dressed"] * functional.softplus(dressed + 2).mean()

    def _examination(self, worn: Worn, index: int) -> Tensor:
        """The loss from one draw of the experiments on one victim: canaries must survive, and the victim hide."""
        image, victim, rng = worn.images[index], worn.victims[index].numpy(), worn.rng
        error = rng.uniform(-_BOX_ERROR, _BOX_ERROR, 4) * np.tile(geometry.sizes(victim), 2)
        suspect, loss = Suspect.at((victim + error).astype(np.float32), self.settings.suspects), torch.zeros(())
        if SEGMENTER in self.parts:
            crop = windows.crop_window(suspect.patch.box, worn.shape, self.settings, rng)
            mask = cut(crop, worn.masks[index][None], beyond=0)
            loss = _WEIGHTS[SEGMENTER] * segmenter_loss(self.segmenter, cut(crop, image)[None], mask)
        if self.copy and COPY in self.parts:
            loss = loss + self._cover(self.copy, image, suspect, rng)
        planned = self._probes(image, suspect, rng)
        if LOOKS in self.parts:
            planned += self._repaintings(image, suspect, rng)
        shown = odds_in(self.guard.detector, [view for _, view in planned], self.guard.protected)
        for (part, _), odds in zip(planned, shown, strict=True):
            term = functional.softplus(1 - odds) if part == CANARY else excess(odds, _FAINT_SIGHTING)
            loss = loss + _WEIGHTS[part] * term
        return loss

    def _cover(self, copy: HardenedCopy, image: Tensor, suspect: Suspect, rng: Generator) -> Tensor:
        """The loss from the copy's look at the covered body. Only what the cover leaves free has a gradient."""
        looks = self.settings.looks
        window = windows.look_window(suspect.box, (image.shape[1], image.shape[2]), looks.windows[0], looks, rng)
        is_covered = torch.from_numpy(cover_of(suspect.box).seen_in(window))
        view = View(cut(window, image).masked_fill(is_covered, GREY / 255), window.from_frame(suspect.box))
        return _WEIGHTS["cover"] * excess(odds_in(copy.detector, [view], self.guard.protected)[0], _FAINT_SIGHTING)

    def _repaintings(self, image: Tensor, suspect: Suspect, rng: Generator) -> list[tuple[str, View]]:
        """Views of a second look and of a repainting at the detector's own scale, each done in a random way."""
        looks, shape = self.settings.looks, (image.shape[1], image.shape[2])
        rescaled = windows.look_window(suspect.box, shape, pick(looks.windows, rng), looks, rng)
        own_scale = windows.own_scale_window(suspect.box, shape, self.guard.detector, self.settings, rng)

        def view(window: Window, ways: tuple[Way, ...]) -> tuple[str, View]:
            if rng.random() < 0.4:
                return LOOKS, filled(image, suspect.box, window, suspect.patch.seen_in(window))
            repainting = Repainting.draw(pick(ways, rng), suspect, window, to_pixels(cut(window, image)), looks, rng)
            return LOOKS, repainted(image, suspect.box, window, repainting)

        return [view(rescaled, FILTERS), view(own_scale, PAINTS)]

    def _probes(self, image: Tensor, suspect: Suspect, rng: Generator) -> list[tuple[str, View]]:
        bank, planned = self.guard.examiner.bank, []
        if bank and WOODPECKER in self.parts:
            view = probed(image, suspect.box, bank.draw_woodpecker(rng), bank.woodpecker_framing, rng)
            planned.append((WOODPECKER, view))
        if bank and CANARY in self.parts:
            for canary in bank.draw_canaries(2, rng):
                class_id = self.guard.detector.class_id(canary.label)
                view = probed(image, suspect.box, canary.picture, bank.canary_framing, rng, class_id)
                planned.append((CANARY, view))
        return planned
