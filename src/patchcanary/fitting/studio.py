"""Batches for the segmenter: photos with attack textures, pictures and harmless cards pasted on."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.fitting.album import Album
from patchcanary.fitting.darkroom import Dice, cropped, pasted, recoloured
from patchcanary.fitting.textures import Textures
from patchcanary.ops import boxes as geometry
from patchcanary.training.tensors import resize

SIDE = 96
"""Of every texture."""
_RACK_OVER_BATCH = 8


class Studio(nn.Module):
    rack: Tensor
    """Attack textures, a few of which are replaced at every step."""

    def __init__(self, album: Album, textures: Textures, side: int, batch: int, device: torch.device) -> None:
        super().__init__()
        self.album, self.textures, self.side, self.batch = album, textures, side, batch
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
        patches = self.patches(images, wearers, dice)
        # A few hundred photos are soon learned by heart, unless they never look the same twice.
        few = count // 8
        images[:few] = torch.lerp(images[:few], images[count - few :], dice.uniform(0, 0.5, few, 1, 1, 1))
        images = recoloured(images, dice, 0.65, (0.3, 1.8))
        strays = geometry.around(dice.uniform(0, side, count, 2), side * dice.factor(0.07, 0.45, count, 1))
        masks = torch.zeros_like(images[:, 0])
        for turn, (boxes, share) in enumerate(((strays, 0.3), (worn_on(wearers, dice, (0.1, 0.4), 0.15), 0.8)), 1):
            chosen = dice.some(count, share)
            # The same edges around a plain sheet, so that an edge alone means nothing.
            is_card = dice.coin(0.08, len(chosen), 1, 1, 1)
            textures = _cards(len(chosen), dice).where(is_card, patches[chosen - turn])
            images[chosen], opacity = pasted(images[chosen], textures, _stretched(boxes[chosen], dice), dice)
            masks[chosen] = torch.lerp(masks[chosen], (~is_card[:, 0]).float(), opacity)
        turned = dice.some(count, 0.2)
        images[turned], masks[turned] = images[turned].mT, masks[turned].mT
        return images, masks

    def patches(self, images: Tensor, subjects: Tensor, dice: Dice) -> Tensor:
        """Attack textures; and, for naturalistic patches, pictures of the subjects, some with an attack worked in."""
        count, each = len(images), (len(images), 1, 1, 1)
        hostile = self.rack[dice.indices(len(self.rack), count)]
        reach = geometry.areas(subjects).sqrt()[:, None] / self.side * dice.uniform(0.25, 0.6, count, 1)
        reach = reach.clamp(0.12, 0.5)
        centres = (geometry.centres(subjects) / self.side + dice.normal(0.3, count, 2) * reach).clamp(reach, 1 - reach)
        warp = dice.field(count, 2, SIDE) * (dice.uniform(0, 0.15, *each) * dice.coin(0.5, *each))
        pictures = cropped(images, centres, reach, SIDE, warp.permute(0, 2, 3, 1))
        spread, mean = torch.std_mean(pictures, (1, 2, 3), keepdim=True)
        vivid = (pictures - mean) * (dice.uniform(0.16, 0.38, *each) / (spread + 0.03)) + dice.uniform(0.3, 0.65, *each)
        pictures = vivid.where(dice.coin(0.7, *each) | (spread < 0.12), pictures)
        pictures = pictures + (hostile - 0.5) * (dice.uniform(0.05, 0.6, *each) * dice.coin(0.3, *each))
        return recoloured(hostile.where(dice.coin(0.3, *each), pictures.clamp(0, 1)), dice, 0.45, (0.3, 1.6))


def _stretched(boxes: Tensor, dice: Dice) -> Tensor:
    aspect = dice.factor(0.7, 1.4, len(boxes), 1).where(dice.coin(0.3, len(boxes), 1), 1)
    return geometry.around(
        geometry.centres(boxes), geometry.sizes(boxes).clamp(min=12) * torch.cat([aspect, 1 / aspect], 1)
    )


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
