"""The demo's photo, and a patch that hides the person in it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib import cbook

from patchcanary.attacks.reusable.presets import Preset
from patchcanary.attacks.reusable.training import refine_patch
from patchcanary.attacks.wearing.photos import trials
from patchcanary.attacks.wearing.placement import Places
from patchcanary.attacks.wearing.rendering import SHARP
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Run
from patchcanary.media.images import read_image
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import Trial
from patchcanary.protocol.victims import Victim, victims_in

DEMO_PATCHES = ASSETS / "demo"
_CHEST = np.array([0.28, 0.615, 0.72, 0.99], np.float32)
"""As shares of the photo's width and height."""


def find_person(detector: Detector) -> Victim:
    """Grace Hopper, in the public-domain portrait that matplotlib ships."""
    photo = read_image(Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))))
    victims = victims_in(detector.look(detector.resize(photo)), detector.class_ids(["person"]))
    if not victims:
        raise PatchcanaryError(f"{detector.name} does not see the person in the demo's photo: try another detector")
    return victims[0]


def dress(detector: Detector, victim: Victim, patch: Pixels) -> Trial:
    """The photo with an (h, w, 3) patch on the chest."""
    return trials(detector, [victim], placement=_chest(victim)).of(patch)


def refine(detector: Detector, victim: Victim, patch: Pixels, run: Run, good_enough: float) -> Pixels:
    """The patch, trained on this photo until the hiding loss is `good_enough`."""
    attack = Preset(size=len(patch), smoothness=1).against(detector, [victim.class_id], patch)
    attack = replace(attack, rendering=SHARP, placement=_chest(victim))
    refine_patch(attack, victim, run, until=lambda loss: loss <= good_enough)
    return attack.patch()


def _chest(victim: Victim) -> Places:
    return Places([_CHEST * np.tile(victim.scene.shape[::-1], 2)])
