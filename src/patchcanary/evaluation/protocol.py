"""Dressing a victim in a patch, and telling whether the patch did anything that a grey card would not."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from patchcanary.attacks.placement import CENTRED, Placement
from patchcanary.attacks.rendering import LOOKS, RENDERINGS, wear
from patchcanary.core.detections import Detections
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Box
from patchcanary.training.victims import Victim

HIDDEN_IOU, RESTORED_IOU = 0.3, 0.5
CARD = "grey card"

Outcome = Literal["hidden", "seen", "occluded"]


@dataclass(frozen=True)
class Trial:
    """A victim wearing one patch. `hidden` is a successful attack; `occluded` means that a grey card hides it too."""

    victim: Victim
    patch: str
    rendering: str
    scene: Scene
    mask: Tensor
    outcome: Outcome


def grey_card(patch: Tensor) -> Tensor:
    """A card of the patch's size and outline."""
    return torch.cat([torch.full_like(patch[:3], 0.5), patch[3:]])


def noise_card(patch: Tensor) -> Tensor:
    """Random pixels in the patch's size and outline."""
    return torch.cat([torch.rand(patch[:3].shape, generator=torch.Generator().manual_seed(0)), patch[3:]])


def is_hidden(victim: Victim, detections: Detections) -> bool:
    return victim.confidence_in(detections, HIDDEN_IOU) == 0


def is_disguised(victim: Victim, detections: Detections, wrong_class: int) -> bool:
    return not is_hidden(Victim(victim.scene, victim.box, wrong_class), detections)


def is_on(victim: Victim, box: Box | Tensor) -> bool:
    """Whether a finding's centre lies on the victim."""
    centre = geometry.centres(torch.as_tensor(box))
    return bool((centre >= victim.box[:2]).all() and (centre <= victim.box[2:]).all())


def trials(
    detector: Detector,
    victim: Victim,
    patches: Mapping[str, Tensor],
    seed: int,
    *,
    renderings: Iterable[str] = tuple(RENDERINGS),
    placement: Placement = CENTRED,
) -> Iterator[Trial]:
    """Each patch in each rendering, after the grey card that is its control. All share one draw of the rendering."""

    def dressed(picture: Tensor, rendering: str) -> tuple[Scene, Tensor]:
        rng = np.random.default_rng(seed)
        style = LOOKS[rendering]
        pixels, mask = wear(victim.scene.pixels, picture, victim.box[None], rng, rendering=style, placement=placement)
        return detector.look(pixels), mask

    for rendering in renderings:
        occludes: dict[object, bool] = {}
        for name, patch in patches.items():
            outline = name if len(patch) == 4 else patch.shape[2] / patch.shape[1]
            if outline not in occludes:
                scene, mask = dressed(grey_card(patch), rendering)
                occludes[outline] = is_hidden(victim, scene.detections)
                if len(occludes) == 1:
                    yield Trial(victim, CARD, rendering, scene, mask, "occluded" if occludes[outline] else "seen")
            scene, mask = dressed(patch, rendering)
            hidden = is_hidden(victim, scene.detections)
            yield Trial(victim, name, rendering, scene, mask, outcome_of(hidden, occludes[outline]))


def outcome_of(hidden_by_patch: bool, hidden_by_card: bool) -> Outcome:
    return "occluded" if hidden_by_card else "hidden" if hidden_by_patch else "seen"
