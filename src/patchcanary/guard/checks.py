"""The three checks. Each sets up one experiment: a changed window, and how to read the detector's answer to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Detections, Predictions, log_odds
from patchcanary.core.detector import Detector
from patchcanary.core.pasting import paste
from patchcanary.core.scenes import Scene
from patchcanary.core.windows import Window
from patchcanary.guard.evidence import CANARY, REPAIR, WOODPECKER, Evidence, Fill
from patchcanary.guard.suspects import Suspect, explained
from patchcanary.probes.bank import Bank
from patchcanary.probes.presence import presence

_WINDOW_OVER_PATCH = 4.6
_DEADEST = 8.0
_SUREST = 0.7


@dataclass(frozen=True)
class Experiment:
    images: Tensor
    """(B, 3, H, W) windows."""
    read: Callable[[Predictions], Evidence | None]


@dataclass(frozen=True)
class Checks:
    """Every probe has a window to itself, so probes never cover each other."""

    detector: Detector
    protected: Sequence[int]
    scene: Scene

    def canary(self, bank: Bank, suspect: Suspect, rng: Generator) -> Experiment:
        """Are fragile objects still seen, each at its own place, on the suspect? Their mean is steadier than one."""
        canaries = bank.draw_canaries(rng, avoid={found.label for found in self.scene.detections})
        windows, places = zip(
            *(bank.canary_framing.stage(suspect.box, self.scene.shape, rng) for _ in canaries), strict=True
        )
        class_ids = torch.tensor(self.detector.class_ids(canary.label for canary in canaries))

        def read(predictions: Predictions) -> Evidence:
            deaths = -presence(predictions, torch.stack(places), class_ids).clamp(min=-_DEADEST)
            worst = int(deaths.argmax())
            return Evidence(CANARY, (float(deaths.mean()),), self._in_frame(windows[worst], places[worst]), suspect)

        staged = zip(windows, canaries, places, strict=True)
        return Experiment(
            torch.stack([paste(window.cut(self.scene.pixels), it.picture, place) for window, it, place in staged]), read
        )

    def woodpecker(self, bank: Bank, suspect: Suspect, rng: Generator) -> Experiment:
        """Does a protected object appear once a repairing patch is on the suspect?"""
        window, place = bank.woodpecker_framing.stage(suspect.box, self.scene.shape, rng)

        def read(predictions: Predictions) -> Evidence | None:
            return self._appearance(WOODPECKER, predictions, window, self._in_frame(window, place), suspect)

        return Experiment(paste(window.cut(self.scene.pixels), bank.draw_woodpecker(rng), place)[None], read)

    def repair(self, fill: Fill, side: int) -> Experiment:
        """Does a protected object appear once the mask is filled?"""
        patch = fill.region.box
        extent = min(_WINDOW_OVER_PATCH * float(geometry.areas(patch).sqrt()), max(self.scene.shape))
        window = Window.around(geometry.centres(patch), min(side / extent, 1.3), (side, side), self.scene.shape)
        sureness = float(log_odds(torch.tensor(min(fill.region.confidence, _SUREST))))

        def read(predictions: Predictions) -> Evidence | None:
            return self._appearance(REPAIR, predictions, window, patch, None, sureness)

        return Experiment(window.cut(fill.pixels)[None], read)

    def _in_frame(self, window: Window, boxes: Tensor) -> Tensor:
        return geometry.clip(window.to_frame(boxes), *self.scene.shape)

    def _appearance(
        self,
        check: str,
        predictions: Predictions,
        window: Window,
        changed: Tensor,
        suspect: Suspect | None,
        *cues: float,
    ) -> Evidence | None:
        """The best protected object that holds the `changed` box and was not detected before."""
        found = self.detector.select(predictions[0])
        found = found.with_boxes(self._in_frame(window, geometry.clip(found.boxes, window.height, window.width)))
        holds = geometry.ioa(changed[None], found.boxes)[0] >= 0.45
        # An object no larger than the change is the probe or the filling itself, mistaken for one.
        beyond = geometry.ioa(found.boxes, changed[None])[:, 0] < 0.75
        for index in (found.is_of(self.protected) & holds & beyond).nonzero():
            new = found.where(index)
            before = self.scene.detections.only(new.class_ids.tolist()).boxes
            before = before.clamp(window.box[:2].repeat(2), window.box[2:].repeat(2))
            if not explained(new.boxes, before) and geometry.ioa(new.boxes, before).sum() < 0.9:
                gain = float(new.scores) - self._score_before(new)
                disproved = self._disproved(new, predictions[0], window) if check == REPAIR else ()
                return Evidence(check, (gain, *cues), changed, suspect, new, disproved)
        return None

    def _score_before(self, new: Detections) -> float:
        weak = self.scene.weak.only(new.class_ids.tolist())
        return max(weak.scores[geometry.iou(weak.boxes, new.boxes)[:, 0] >= 0.5].tolist(), default=0.0)

    def _disproved(self, new: Detections, predictions: Predictions, window: Window) -> tuple[int, ...]:
        """Detections in the new object's place of which hardly a trace is left. A real chair would leave one."""
        before = self.scene.detections
        near = geometry.iou(before.boxes, window.to_frame(predictions.boxes)) >= 0.4
        traces = (predictions.scores.T[before.class_ids] * near).amax(1)
        in_place = geometry.iou(before.boxes, new.boxes)[:, 0] >= 0.4
        return tuple((in_place & (traces < self.detector.confidence / 4)).nonzero()[:, 0].tolist())
