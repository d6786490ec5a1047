"""Putting a patch on the people in a photo, and counting how often it works."""

import operator
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from numpy.random import Generator

from patchcanary.attacks.wearing.placement import CENTRED, Wearing
from patchcanary.attacks.wearing.rendering import SHARP, Rendering
from patchcanary.detectors.base import Detector
from patchcanary.gradients.tensors import to_pixels, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import Outcome, Trial, Trials, is_disguised
from patchcanary.protocol.victims import Victim
from patchcanary.repair.regions import Mask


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

    `prints` has one generator for each wearer's patch. By default `rng` is used, which also draws the sensor's noise.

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
    """Trials in which these victims of one scene all wear a patch, drawn at the resolution of the scene's source."""
    scene = victims[0].scene
    wearers = scene.to_source(geometry.stack(victim.box for victim in victims))

    def dress(patch: Pixels) -> tuple[Pixels, Mask]:
        rng = np.random.default_rng(seed)
        return wear(scene.source, patch, wearers, rng, rendering=rendering, placement=placement)

    return Trials(detector, dress)


@dataclass
class Tally:
    """Counts of the objects that wore a patch, by what the patch and its two controls did to them."""

    objects: int = 0
    hidden: int = 0
    by_card: int = 0
    """Objects that a grey card hides. They count neither as `hidden` nor as `by_noise`."""
    by_noise: int = 0
    misclassified: int = 0
    """Hidden objects that are detected as the wrong class that was asked for."""
    passed: float = 0
    """Hidden objects that raise no alarm from the defence under attack, as a mean over fresh draws."""
    unseen: float = 0
    """Passed objects that have no box in `missed` either."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, astuple(self), astuple(other)))

    def count(self, outcome: Outcome, hidden_by_noise: bool, misclassified: bool | None) -> None:
        """Add one object."""
        self.objects += 1
        self.hidden += outcome == "hidden"
        self.by_card += outcome == "occluded"
        self.by_noise += hidden_by_noise
        self.misclassified += outcome == "hidden" and bool(misclassified)

    def works(self, targeted: bool) -> bool:
        """Whether the patch succeeds on a tenth of the objects, and on more than either control does."""
        successes = self.misclassified if targeted else self.hidden
        return successes > max(self.by_card, self.by_noise) and successes >= self.objects / 10


def assess(victim: Victim, trial: Trial, noise: Trial, wrong_class: int | None) -> tuple[Outcome, bool, bool | None]:
    """The patch's outcome, whether noise hides the victim too, and whether they are detected as `wrong_class`."""
    misclassified = None if wrong_class is None else is_disguised(victim, trial.scene.detections, wrong_class)
    return trial.outcome(victim), noise.outcome(victim) == "hidden", misclassified
