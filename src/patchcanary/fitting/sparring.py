"""Reusable patches that learn to pass the segmenter while it learns to find them, from the same backward pass."""

import torch
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.fitting.darkroom import Dice, pasted, recoloured
from patchcanary.fitting.studio import SIDE, Studio, worn_on
from patchcanary.ops import boxes as geometry
from patchcanary.training.picture import LearnedPicture
from patchcanary.training.tensors import resize

_WEARERS_EACH, _RATE = 2, 0.01
_LIFETIMES = 60, 400
"""In steps, on average. The segmenter would learn a few long-lived patches by heart, and not their kind."""
_LEASHES = 0.15, 0.4
"""How far a pixel may stray. A patch that must still fool a detector cannot turn into plain cloth."""


class Sparring(nn.Module):
    origins: Tensor

    def __init__(self, studio: Studio, count: int) -> None:
        super().__init__()
        self.studio, self.count, device = studio, count, studio.rack.device
        self.register_buffer("origins", studio.rack[torch.arange(count) % len(studio.rack)].clone())
        self.patches = LearnedPicture(self.origins.flatten(0, 1), coarseness=0.25).to(device)
        self._optimiser = torch.optim.Adam(self.patches.parameters(), _RATE, (0.8, 0.95), eps=1e-14, maximize=True)
        ranks = torch.linspace(0, 1, count) if count > 1 else torch.tensor([0.5])
        self._lifetimes = (_LIFETIMES[0] * (_LIFETIMES[1] / _LIFETIMES[0]) ** ranks).tolist()
        self._leashes = (_LEASHES[0] + (_LEASHES[1] - _LEASHES[0]) * ranks).view(-1, 1, 1, 1).to(device)

    def shoot(self, dice: Dice, rng: Generator) -> tuple[Tensor, Tensor]:
        """Images in which the patches are worn, and their opacity. The loss on them must be followed by `learn`."""
        self._retire(rng)
        count, side, album = self.count * _WEARERS_EACH, self.studio.side, self.studio.album
        places = album.draw(count, dice, anywhere=0.1)
        spans = geometry.areas(places[:, 1:]).sqrt()[:, None] * dice.factor(0.9, 2.6, count, 1)
        clean, wearers = album.cut(places, spans.clamp(0.45 * side, 1.5 * side), side, dice, wander=0.15)
        patches = self.patches().unflatten(0, (-1, 3)).repeat(_WEARERS_EACH, 1, 1, 1)
        boxes = worn_on(wearers, dice, (0.15, 0.32), 0.08)
        boxes = geometry.around(geometry.centres(boxes), geometry.sizes(boxes).clamp(0.14 * side, 0.6 * side))
        return pasted(recoloured(clean, dice, 0.4, (0.5, 1.6)), patches, boxes, dice)

    @torch.no_grad()
    def learn(self) -> None:
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.patches.project()
        self._pictures.clamp_(self.origins - self._leashes, self.origins + self._leashes)

    @property
    def _pictures(self) -> Tensor:
        return self.patches.pixels.view(-1, 3, SIDE, SIDE)

    @torch.no_grad()
    def _retire(self, rng: Generator) -> None:
        for index, lifetime in enumerate(self._lifetimes):
            if rng.random() < 1 / lifetime:
                self.origins[index] = self._pictures[index] = resize(self.studio.textures.potent(rng), SIDE, SIDE)
