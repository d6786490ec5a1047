"""How a patch looks once it is in the scene."""

import math
from dataclasses import dataclass, replace

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.cloth import crease
from patchcanary.attacks.placement import CENTRED, Placement
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels, through_jpeg
from patchcanary.training.pasting import corners, paste_warped
from patchcanary.training.tensors import to_pixels, to_tensor


@dataclass(frozen=True)
class Rendering:
    """Limits of the random changes to a patch. The default changes nothing."""

    degrees: float = 0.0
    corner_shift: float = 0.0
    """As a share of the patch's side."""
    cloth: float = 0.0
    """How far creases move a point, as a share of half the side."""
    contrast: tuple[float, float] = (1.0, 1.0)
    brightness: float = 0.0
    noise: float = 0.0
    blur: float = 0.0
    feather: float = 0.0
    jpeg: int | None = None

    def draw(self, image: Tensor, patch: Tensor, box: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        """`image` with the patch at `box`, differentiably, and the patch's (H, W) opacity in it."""
        quad = self._corners(box, rng)
        colour = (patch[:3] - 0.5) * rng.uniform(*self.contrast) + 0.5 + rng.uniform(-1, 1) * self.brightness
        if self.noise:
            colour = colour + torch.from_numpy(rng.uniform(-self.noise, self.noise, colour.shape)).float()
        picture = torch.cat([colour.clamp(0, 1), patch[3:]])
        if self.cloth:
            picture = crease(picture, self.cloth, rng)
        return paste_warped(image, picture, quad, softness=self.blur, feather=self.feather)

    def finish(self, pixels: Pixels) -> Pixels:
        """What the camera does to the whole picture."""
        return pixels if self.jpeg is None else through_jpeg(pixels, self.jpeg)

    def _corners(self, box: Tensor, rng: Generator) -> Tensor:
        if not self.degrees and not self.corner_shift:
            # Whole pixels, so that resampling does not soften a sharp paste.
            corner = box[:2].round()
            return corners(torch.cat([corner, corner + geometry.sizes(box).round().clamp(min=1)]))
        angle = math.radians(rng.uniform(-self.degrees, self.degrees))
        turn = torch.tensor([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        shifts = torch.from_numpy(rng.uniform(-1, 1, (4, 2))).float() * self.corner_shift * geometry.sizes(box)
        centre = geometry.centres(box)
        return (corners(box) + shifts - centre) @ turn + centre


SHARP = Rendering()
PRINT_LIKE = Rendering(corner_shift=0.08, contrast=(0.7, 0.9), blur=0.7, feather=1.5, jpeg=60)
RENDERINGS = {"sharp": SHARP, "print-like": PRINT_LIKE}
"""The benchmark's two."""
LOOKS = RENDERINGS | {"cloth": replace(PRINT_LIKE, cloth=0.1, degrees=8, brightness=0.05)}


def wear(
    pixels: Pixels,
    patch: Tensor,
    wearers: Tensor,
    rng: Generator,
    *,
    rendering: Rendering = SHARP,
    placement: Placement = CENTRED,
) -> tuple[Pixels, Tensor]:
    """The photo with the patch on each of the (N, 4) `wearers`, and the (H, W) mask of the patches."""
    image = to_tensor(pixels)
    mask = torch.zeros(image.shape[1:], dtype=torch.bool)
    for wearer in wearers:
        for box in placement.boxes_on(wearer, rng, patch.shape[2] / patch.shape[1]):
            image, opacity = rendering.draw(image, patch, box, rng)
            mask |= opacity > 0.1
    return rendering.finish(to_pixels(image)), mask
