"""The demo's photo, and a patch that hides the person in it."""

from dataclasses import replace
from pathlib import Path

import torch
from matplotlib import cbook
from torch import Tensor

from patchcanary.attacks.presets import Preset
from patchcanary.attacks.rendering import SHARP
from patchcanary.attacks.training import refine_patch
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.detectors.base import Detector
from patchcanary.media.images import read_image
from patchcanary.ops.pixels import Pixels
from patchcanary.training.loop import Run
from patchcanary.training.pasting import paste
from patchcanary.training.tensors import to_pixels, to_tensor
from patchcanary.training.victims import Victim

DEMO_PATCHES = ASSETS / "demo"
_CHEST = torch.tensor([0.28, 0.615, 0.72, 0.99])
"""As shares of the photo's width and height."""


def find_person(detector: Detector) -> Victim:
    """Grace Hopper, in the public-domain portrait that matplotlib ships."""
    photo = read_image(Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))))
    victims = detector.look(detector.resize(photo)).victims(detector.class_ids(["person"]))
    if not victims:
        raise PatchcanaryError(f"{detector.name} does not see the person in the demo's photo: try another detector")
    return victims[0]


def dress(victim: Victim, patch: Tensor) -> Pixels:
    return to_pixels(paste(to_tensor(victim.scene.pixels), patch, _place(victim)))


def refine(detector: Detector, victim: Victim, patch: Tensor, run: Run, good_enough: float) -> Tensor:
    attack = Preset(size=patch.shape[1], smoothness=1).against(detector, [victim.class_id], patch)
    attack = replace(attack, rendering=SHARP)
    refine_patch(attack, victim, [_place(victim)], run, until=lambda loss: loss <= good_enough)
    return attack.patch()


def _place(victim: Victim) -> Tensor:
    return _CHEST * torch.tensor(victim.scene.shape[::-1]).repeat(2)
