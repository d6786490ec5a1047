"""Recognising a detector by its answers, so that an export or a rounded copy passes and another model does not."""

from dataclasses import dataclass

import cv2
import numpy as np

from patchcanary.core.detections import log_odds, probability
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import GREY, Pixels, paste
from patchcanary.probes import Bank, presence

_MOST_SHIFT = 1.4
"""How far all answers may move together, in log-odds. Rounding the weights moves them by up to half of this."""
_MOST_SCATTER, _MOST_SCATTER_AT_ANOTHER_SIZE = 0.7, 0.85
"""The largest mean change of an answer beyond that. Other models of the same classes lie at 1 or more."""
_ANSWERS, _FEWEST_SCENES, _MOST_SCENES = 32, 2, 8
"""A detector with few classes is shown more scenes, to gather about this many answers."""
_STORED_SIDE, _SHOWN_SIDE = 48, 192
_FAINTEST = 1e-7


@dataclass(frozen=True)
class Fingerprint:
    """A detector's answers to a few generated scenes."""

    scenes: Pixels
    """(S, H, W, 3) pictures. They are stored, so that no later change to a random generator can alter them."""
    answers: Floats
    """(S, classes): the log-odds of each class's best box."""
    side: int
    """The side of the grey square around each scene: a fixed export's input size, since padding sways answers."""

    @classmethod
    def take(cls, detector: Detector, side: int | None = None) -> "Fingerprint":
        """Show the scenes to a detector."""
        rng, side = np.random.default_rng(0), side or min(max(detector.size, 256), 640)

        def noise(cells: int) -> Floats:
            return cv2.resize(
                rng.standard_normal((cells, cells, 3)), (_STORED_SIDE,) * 2, interpolation=cv2.INTER_CUBIC
            )

        count = np.clip(_ANSWERS // len(detector.class_names), _FEWEST_SCENES, _MOST_SCENES)
        fields = np.stack([sum(map(noise, (3, 6, 12, 24))) for _ in range(count)])
        scenes = (255 / (1 + np.exp(-fields))).astype(np.uint8)
        return cls(scenes, _answers(detector, scenes, side), side)

    def matches(self, detector: Detector) -> bool:
        """Whether this detector answers much the same."""
        alike = detector.fixed_shape in (None, (self.side, self.side))
        changes = _answers(detector, self.scenes, self.side) - self.answers
        shift, scatter = abs(changes.mean()), np.abs(changes - changes.mean()).mean()
        return bool(shift <= _MOST_SHIFT and scatter <= (_MOST_SCATTER if alike else _MOST_SCATTER_AT_ANOTHER_SIZE))


def identity(detector: Detector) -> tuple[object, ...]:
    """A key that tells whether a resumed job still has the same detector."""
    settings = detector.size, detector.confidence, detector.fixed_shape, detector.nms_iou, detector.class_names
    return *settings, (10 * Fingerprint.take(detector, 256).answers).round().astype(int).tolist()


def unseen_canaries(detector: Detector, bank: Bank) -> list[str]:
    """The canaries that the detector misses on plain backgrounds, where nothing should harm them."""
    side, probe = bank.canary_framing.window or _SHOWN_SIDE, bank.canary_framing.probe
    backgrounds = [np.full((side, side, 3), grey, np.uint8) for grey in (51, 102, 153)]
    place = geometry.around(np.full(2, side / 2, np.float32), probe)
    shown = [paste(image, canary.picture, place) for canary in bank.canaries for image in backgrounds]
    answers = iter(detector.on_windows(shown))
    missed = []
    for canary in bank.canaries:
        class_id = detector.class_id(canary.label)
        own = [next(answers) for _ in backgrounds]
        odds = max(presence(answer.boxes, answer.scores[:, class_id], place).max(initial=-np.inf) for answer in own)
        if probability(odds) <= detector.confidence:
            missed.append(canary.label)
    return missed


def _answers(detector: Detector, scenes: Pixels, side: int) -> Floats:
    height, width = (max(min(length, side), _SHOWN_SIDE) for length in detector.fixed_shape or (side, side))
    # The scene lies on the grid of the coarsest cells, whatever the square's size.
    corner = (np.array([width, height], np.float32) - _SHOWN_SIDE) // 64 * 32
    shown, grey = np.concatenate([corner, corner + _SHOWN_SIDE]), np.full((height, width, 3), GREY, np.uint8)
    found = (detector.on_windows([paste(grey, scene, shown)])[0] for scene in scenes)
    best = [(answer.scores * (geometry.ioa(answer.boxes, shown[None]) > 0.5)).max(0, initial=0) for answer in found]
    return log_odds(np.stack(best).clip(min=_FAINTEST))
