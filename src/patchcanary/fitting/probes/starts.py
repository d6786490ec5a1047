"""What a guard's probes start from. Their classes, framing and first pixels are drawn from the fit's secret seed."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from patchcanary.baselines.paper import reframed
from patchcanary.core.detections import Scene
from patchcanary.detectors.base import Detector
from patchcanary.guard.settings import LookSettings
from patchcanary.ops.pixels import Pixels, resize
from patchcanary.probes import RARE_CLASSES, Bank, Canary, Framing, canary_framing, spare_classes, woodpecker_framing

# A faint canary lets the patch show through and act on it. An opaque one hides the very thing that should upset it.
_CANARY_OPACITY, _WOODPECKER_OPACITY = 0.35, 0.8
_STEP_FACTORS, _FILL_FACTORS = (0.7, 1.3), (0.9, 1.1)


def empty_bank(scale: float, rng: Generator) -> Bank:
    """A bank with no probes yet, whose positions and zoom are its own."""

    def varied(framing: Framing) -> Framing:
        step, fill = framing.step * rng.uniform(*_STEP_FACTORS), framing.fill * rng.uniform(*_FILL_FACTORS)
        return framing.model_copy(update={"step": step, "fill": fill})

    return Bank([], [], varied(canary_framing(scale)), varied(woodpecker_framing(scale)))


def canary_classes(
    detector: Detector, protected: Sequence[int], scenes: Sequence[Scene], public: Collection[str], rng: Generator
) -> list[str]:
    """The classes that a canary could take, to be used from the front.

    The best few come in random order, and of those the `public` ones last: a patch that was trained to keep one
    class of canary alive seldom keeps another.
    """
    seen = [class_id for scene in scenes for class_id in scene.detections.class_ids.tolist()]
    spare = spare_classes(detector.class_names, protected, seen)
    labels = list(dict.fromkeys(detector.class_names[class_id] for class_id in spare))
    best, rest = labels[: len(RARE_CLASSES)], labels[len(RARE_CLASSES) :]
    return sorted(best, key=lambda label: (label in public, rng.random())) + rest


def filled(
    bank: Bank, given: Sequence[Canary], labels: Sequence[str], canaries: int, woodpeckers: int, rng: Generator
) -> Bank:
    """The bank with the `given` pictures added, and with noise for the probes that these counts still lack."""
    # With the zoom limit of a second look, a probe never covers a small suspect whole.
    bank = reframed(bank, max_zoom=LookSettings().most_zoom)
    canary_side, woodpecker_side = bank.canary_framing.probe, bank.woodpecker_framing.probe

    def noise(side: int) -> Pixels:
        return rng.integers(64, 192, (side, side, 3), np.uint8)

    taken = {canary.label for canary in (*given, *bank.canaries)}
    lacking = max(canaries - len(given) - len(bank.canaries), 0)
    free = [label for label in labels if label not in taken]
    new = [*given, *(Canary(label, noise(canary_side)) for label in free[:lacking])]
    new = [Canary(canary.label, _translucent(canary.picture, canary_side, _CANARY_OPACITY)) for canary in new]
    pictures = [noise(woodpecker_side) for _ in range(woodpeckers - len(bank.woodpeckers))]
    pictures = [_translucent(picture, woodpecker_side, _WOODPECKER_OPACITY) for picture in pictures]
    return replace(bank, canaries=[*new, *bank.canaries], woodpeckers=[*bank.woodpeckers, *pictures])


def _translucent(picture: Pixels, side: int, opacity: float) -> Pixels:
    """A (side, side, 4) probe, from a picture that may have an opacity of its own."""
    picture = resize(picture, side, side)
    own = picture[..., 3] if picture.shape[2] == 4 else np.full((side, side), 255)
    return np.dstack([picture[..., :3], (opacity * own).astype(np.uint8)])
