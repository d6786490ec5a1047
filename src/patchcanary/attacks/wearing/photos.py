"""Putting a patch on the people in a photo."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from pydantic import BaseModel

from patchcanary.attacks.wearing.placement import CENTRED, Wearing
from patchcanary.attacks.wearing.rendering import SHARP, Rendering
from patchcanary.detectors.base import Detector
from patchcanary.gradients.tensors import to_pixels, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import Trial, Trials, is_disguised
from patchcanary.protocol.victims import Victim
from patchcanary.repair.completion import Mask


def wear(
    pixels: Pixels,
    patch: Pixels,
    wearers: Floats,
    rng: Generator,
    *,
    rendering: Rendering = SHARP,
    placement: Wearing = CENTRED,
    prints: Sequence[Generator] = (),
) -> tuple[Pixels, Mask]:
    """The (H, W, 3) photo with an (h, w, 3 or 4) patch on each of the (N, 4) `wearers`, and the patches' (H, W) mask.

    `prints` gives each wearer's patch its own random draws. Otherwise `rng` makes those, as it does the sensor's.

    >>> photo, patch = np.zeros((160, 100, 3), np.uint8), np.full((8, 8, 3), 255, np.uint8)
    >>> worn, mask = wear(photo, patch, np.float32([[0, 0, 40, 160]]), np.random.default_rng(0))
    >>> int(mask.sum()), worn[70, 20].tolist()
    (1600, [255, 255, 255])
    """
    image, picture = to_tensor(pixels), to_tensor(patch)
    mask = np.zeros(pixels.shape[:2], bool)
    for wearer, draws in zip(wearers, prints or [rng] * len(wearers), strict=True):
        image, opacity = placement.draw(image, picture, wearer, rendering, draws)
        mask |= opacity.numpy() > 0.1
    return rendering.finish(to_pixels(image), rng), mask


def trials(
    detector: Detector,
    victims: Sequence[Victim],
    seed: int | Sequence[int] = 0,
    *,
    rendering: Rendering = SHARP,
    placement: Wearing = CENTRED,
) -> Trials:
    """The grey-card protocol for victims of one scene, who all wear the patch. It is drawn on the scene's source."""
    scene = victims[0].scene
    wearers = scene.to_source(geometry.stack(victim.box for victim in victims))

    def dress(patch: Pixels) -> tuple[Pixels, Mask]:
        rng = np.random.default_rng(seed)
        return wear(scene.source, patch, wearers, rng, rendering=rendering, placement=placement)

    return Trials(detector, dress)


_WORKS_FROM = 0.1


class Tally(BaseModel):
    """Counts of objects that wore the patch."""

    objects: int = 0
    by_card: int = 0
    """Hidden by a grey card. These never count for the patch."""
    by_noise: int = 0
    """Hidden by random pixels, and not by the card."""
    hidden: int = 0
    passed: float = 0
    """Hidden with no alarm from the defence under attack, as a mean over fresh draws."""
    unseen: float = 0
    """Of those, with no box in `missed` either."""
    misclassified: int | None = None
    """Hidden, and seen as the wrong class that was asked for."""

    def add(self, victim: Victim, trial: Trial, noise: Trial, wrong_class: int | None = None) -> None:
        """Count one victim, from the trials of the patch and of noise in its place."""
        outcome = trial.outcome(victim)
        self.objects += 1
        self.by_noise += noise.outcome(victim) == "hidden"
        self.by_card += outcome == "occluded"
        self.hidden += outcome == "hidden"
        if wrong_class is not None:
            disguised = is_disguised(victim, trial.scene.detections, wrong_class)
            self.misclassified = (self.misclassified or 0) + (outcome == "hidden" and disguised)

    @property
    def works(self) -> bool:
        """It succeeds on a tenth of the objects, and on more than either control does."""
        successes = self.hidden if self.misclassified is None else self.misclassified
        return successes > max(self.by_card, self.by_noise) and successes >= _WORKS_FROM * self.objects
