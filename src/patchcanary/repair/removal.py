"""The patches of an attacked frame, to be taken out when somebody asks for the picture."""

from collections.abc import Sequence
from dataclasses import dataclass

from patchcanary.ops.pixels import Pixels
from patchcanary.repair.completion import Mask
from patchcanary.repair.fillers import Filler
from patchcanary.repair.regions import Region


@dataclass(frozen=True)
class Removal:
    """Call it with the source image. `regions` are in that image's pixels."""

    regions: Sequence[Region]
    filler: Filler

    def masks(self, shape: tuple[int, int]) -> list[Mask]:
        """One (H, W) mask for each patch."""
        return [region.mask(shape) for region in self.regions]

    def __call__(self, pixels: Pixels) -> Pixels:
        for mask in self.masks((pixels.shape[0], pixels.shape[1])):
            pixels = self.filler(pixels, mask)
        return pixels
