"""Batches for the segmenter: photos with attack textures, pictures and harmless cards pasted on."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.core import boxes as geometry
from patchcanary.core.pixels import resize
from patchcanary.core.scenes import Scene
from patchcanary.fitting.album import Album
from patchcanary.fitting.darkroom import Dice, pasted, recoloured
from patchcanary.fitting.textures import Textures

SIDE = 96
"""Of every texture."""
_RACK_OVER_BATCH = 6


class Studio(nn.Module):
    rack: Tensor
    """Attack textures, a few of which are replaced at every step."""

    def __init__(
        self, scenes: Sequence[Scene], textures: Textures, size: int, batch: int, device: torch.device
    ) -> None:
        super().__init__()
        self.album, self.textures, self.batch = Album(scenes, size, device), textures, batch
        self.side = 32 * max(round(size / 48), 1)
        rng = np.random.default_rng(0)
        hostile = [resize(textures.hostile(rng), SIDE, SIDE) for _ in range(_RACK_OVER_BATCH * batch)]
        self.register_buffer("rack", torch.stack(hostile).to(device))

    def hang(self, texture: Tensor, rng: Generator) -> None:
        self.rack[int(rng.integers(len(self.rack)))] = resize(texture.detach(), SIDE, SIDE)

    def shoot(self, dice: Dice, rng: Generator) -> tuple[Tensor, Tensor]:
        """Images, and the opacity of the patches in them."""
        self.hang(self.textures.hostile(rng), rng)
        count, side = self.batch, self.side
        places = self.album.draw(count, dice, anywhere=0.25)
        least = 0.75 * geometry.areas(places[:, 1:]).sqrt()[:, None]
        spans = (side * dice.factor(0.55, 1.5, count, 1)).maximum(least)
        images, wearers = self.album.cut(places, spans, side, dice, wander=0.3)
        # A few hundred photos are soon learned by heart, unless they never look the same twice.
        images = torch.lerp(
            images, images.roll(1, 0), dice.uniform(0, 0.5, count, 1, 1, 1) * dice.coin(0.15, count, 1, 1, 1)
        )
        images = recoloured(images, dice, 0.65, (0.3, 1.8))
        strays = geometry.around(dice.uniform(0, side, count, 2), side * dice.factor(0.06, 0.4, count, 1).expand(-1, 2))
        masks = torch.zeros_like(images[:, 0])
        for boxes, odds in ((strays, 0.35), (worn_on(wearers, dice, (0.1, 0.4), 0.15), 0.8)):
            # The same edges around a plain sheet, so that an edge alone means nothing.
            is_card = dice.coin(0.08, count, 1, 1, 1)
            textures = _cards(count, dice).where(is_card, self.patches(count, dice))
            aspect = dice.factor(0.7, 1.4, count, 1).where(dice.coin(0.3, count, 1), 1)
            centres = geometry.centres(boxes).where(dice.coin(odds, count, 1), -9.0 * side)
            boxes = geometry.around(centres, geometry.sizes(boxes).clamp(min=12) * torch.cat([aspect, 1 / aspect], 1))
            images, opacity = pasted(images, textures, boxes, dice)
            masks = torch.lerp(masks, (~is_card[:, 0]).float(), opacity)
        turned = dice.coin(0.2, count, 1, 1)
        return images.mT.where(turned[:, None], images), masks.mT.where(turned, masks)

    def patches(self, count: int, dice: Dice) -> Tensor:
        """Attack textures; and stand-ins for naturalistic patches: pictures, at times with an attack worked in."""
        each = count, 1, 1, 1
        hostile = self.rack[dice.indices(len(self.rack), count)]
        hostile = hostile.mT.where(dice.coin(0.3, *each), hostile)
        places = self.album.draw(count, dice, anywhere=0.3)
        spans = geometry.areas(places[:, 1:]).sqrt()[:, None] * dice.uniform(0.45, 1.2, count, 1)
        spans = spans.clamp(0.12 * self.album.size, 0.5 * self.album.size)
        warp = dice.field(count, 2, SIDE).permute(0, 2, 3, 1) * dice.uniform(0, 0.15, *each) * dice.coin(0.5, *each)
        pictures, _ = self.album.cut(places, spans, SIDE, dice, wander=0.25, warp=warp)
        spread, mean = torch.std_mean(pictures, (1, 2, 3), keepdim=True)
        vivid = (pictures - mean) / (spread + 0.03) * dice.uniform(0.16, 0.38, *each) + dice.uniform(0.3, 0.65, *each)
        pictures = vivid.where(dice.coin(0.7, *each) | (spread < 0.12), pictures)
        pictures = pictures + (hostile - 0.5) * dice.uniform(0.05, 0.6, *each) * dice.coin(0.3, *each)
        return recoloured(hostile.where(dice.coin(0.3, *each), pictures.clamp(0, 1)), dice, 0.45, (0.3, 1.6))


def worn_on(wearers: Tensor, dice: Dice, area: tuple[float, float], offset: float) -> Tensor:
    """A square on each wearer, with a share of its area in this range."""
    count = len(wearers)
    sides = (geometry.areas(wearers)[:, None] * dice.uniform(*area, count, 1)).sqrt()
    moves = dice.uniform(-offset, offset, count, 2)
    moves[:, 1] -= 0.05
    return geometry.around(geometry.centres(wearers) + moves * geometry.sizes(wearers), sides.expand(-1, 2))


def _cards(count: int, dice: Dice) -> Tensor:
    colour = dice.uniform(0, 1, count, 3, 1, 1)
    colour = torch.lerp(colour.mean(1, keepdim=True), colour, dice.uniform(0, 1, count, 1, 1, 1))
    return (colour + dice.field(count, 1, SIDE) * dice.uniform(0, 0.03, count, 1, 1, 1)).clamp(0, 1)
