"""Putting a patch on the people in a photo."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from patchcanary.attacks.placement import CENTRED, Wearing
from patchcanary.attacks.rendering import SHARP, Rendering
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import Trials
from patchcanary.repair.completion import Mask
from patchcanary.training.tensors import to_pixels, to_tensor
from patchcanary.training.victims import Victim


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
