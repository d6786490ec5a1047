"""The training photos on one device, and batches of windows cut from them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.core.scene import Scene
from patchcanary.fitting.darkroom import Dice, cropped
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import GREY, shrink

_SPARE_DETAIL = 4 / 3
_SMALLEST_OBJECT = 0.045


class Album:
    """Lengths are in the pixels of a photo whose longer side is `size`. A place is a photo's number and a box in it."""

    def __init__(self, scenes: Sequence[Scene], size: int, device: torch.device) -> None:
        self.size, stored = size, round(size * _SPARE_DETAIL)
        pixels = torch.full((len(scenes), 3, stored, stored), round(255 * GREY), dtype=torch.uint8)
        for page, scene in zip(pixels, scenes, strict=True):
            photo = torch.from_numpy(shrink(scene.pixels, stored)).permute(2, 0, 1)
            page[:, : photo.shape[1], : photo.shape[2]] = photo
        self._scenes, self._pixels = scenes, pixels.to(device)
        self._extents = torch.tensor(
            [[size * it / max(s.shape) for it in s.shape[::-1]] for s in scenes], device=device
        )
        found = [(it.detections.boxes, _SMALLEST_OBJECT * max(it.shape)) for it in scenes]
        self.objects = self.places([boxes[geometry.areas(boxes) > least**2] for boxes, least in found])

    def places(self, boxes: Sequence[Tensor]) -> Tensor:
        """(N, 5), from each scene's boxes in its own pixels."""
        rows = [
            functional.pad(it * self.size / max(scene.shape), (1, 0), value=number)
            for number, (scene, it) in enumerate(zip(self._scenes, boxes, strict=True))
        ]
        return torch.cat(rows).to(self._pixels.device)

    def draw(self, count: int, dice: Dice, anywhere: float) -> Tensor:
        """Places of objects, and in this share of the draws any place at all."""
        numbers = dice.indices(len(self._pixels), count)
        centres, extent = dice.uniform(0.1, 0.9, count, 2) * self._extents[numbers], dice.factor(0.1, 0.8, count, 1)
        spots = torch.cat([numbers[:, None], geometry.around(centres, self.size * extent.expand(-1, 2))], 1)
        if not len(self.objects):
            return spots
        # By size, or the many small objects would crowd out the few that are worth hiding.
        chosen = dice.weighted(geometry.areas(self.objects[:, 1:]) ** 0.25, count)
        return spots.where(dice.coin(anywhere, count, 1), self.objects[chosen])

    def cut(self, places: Tensor, spans: Tensor, side: int, dice: Dice, *, wander: float) -> tuple[Tensor, Tensor]:
        """Windows that span (N, 1) `spans` near the places, half of them mirrored, and the places' boxes in them."""
        count, numbers, boxes = len(places), places[:, 0].long(), places[:, 1:]
        centres = geometry.centres(boxes) + spans * dice.uniform(-wander, wander, count, 2)
        slack = self._extents[numbers] - spans
        centres = (centres - spans / 2).clamp(slack.clamp(max=0), slack.clamp(min=0)) + spans / 2
        reach = spans / 2 * torch.cat([1 - 2 * dice.coin(0.5, count, 1), torch.ones_like(spans)], 1)
        images = cropped(self._pixels[numbers].float(), centres / self.size, reach / self.size, side)
        middles = ((geometry.centres(boxes) - centres) / reach + 1) * side / 2
        return images / 255, geometry.around(middles, geometry.sizes(boxes) * side / spans)
