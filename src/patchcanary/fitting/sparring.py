"""Reusable patches that learn to pass the segmenter and the detector while the segmenter learns to find them."""

from collections.abc import Sequence

import torch
from numpy.random import Generator
from torch import Tensor, nn

from patchcanary.attacks.objectives import visibility
from patchcanary.core import boxes as geometry
from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.picture import LearnedPicture
from patchcanary.core.scenes import Scene
from patchcanary.fitting.darkroom import Dice, pasted, recoloured
from patchcanary.fitting.studio import SIDE, Studio, worn_on
from patchcanary.repair.segmenter import Segmenter, exposure

_WEARERS_EACH, _RATE = 2, 0.03
_LIFETIME = 800
"""The mean number of steps before a patch starts afresh, and looks for another way past."""


class Sparring(nn.Module):
    def __init__(
        self, detector: Detector, protected: Sequence[int], scenes: Sequence[Scene], studio: Studio, count: int
    ) -> None:
        super().__init__()
        self.detector, self.protected, self.studio, self.count = detector, protected, studio, count
        self.victims = studio.album.places([geometry.stack(it.box for it in s.victims(protected)) for s in scenes])
        if not len(self.victims):
            raise PatchcanaryError("no photo has a clear, large object to wear a patch: add some, or give --sparring 0")
        self.patches = LearnedPicture(studio.rack[torch.arange(count) % len(studio.rack)].flatten(0, 1))
        self.patches.to(detector.device)
        self._optimiser = torch.optim.Adam(self.patches.parameters(), _RATE, betas=(0.8, 0.99))
        # From patches that care most about the detector to those that care most about the segmenter.
        self._stealth = torch.logspace(-0.7, 0.7, count, device=detector.device).repeat(_WEARERS_EACH)

    def bout(self, segmenter: Segmenter, dice: Dice, rng: Generator) -> tuple[Tensor, Tensor]:
        """One step for every patch. Returns the images in which they were worn, and their opacity."""
        count, side = self.count * _WEARERS_EACH, self.studio.side
        places = self.victims[dice.indices(len(self.victims), count)]
        least = geometry.sizes(places[:, 1:]).amax(1, keepdim=True) * dice.uniform(0.85, 1.15, count, 1)
        spans = (side * dice.factor(0.55, 1.1, count, 1)).maximum(least)
        clean, wearers = self.studio.album.cut(places, spans, side, dice, wander=0.05)
        patches = self.patches().unflatten(0, (-1, 3))
        images, masks = pasted(
            recoloured(clean, dice, 0.3, (0.6, 1.4)),
            patches.repeat(_WEARERS_EACH, 1, 1, 1),
            worn_on(wearers, dice, (0.18, 0.32), 0.05),
            dice,
        )
        wearers = wearers.clamp(0, side)
        seen = visibility(self.detector(images), wearers, self.protected, 0.1 * self.detector.confidence)
        found = exposure(segmenter.eval()(images).float(), masks)
        self._optimiser.zero_grad()
        (seen + (self._stealth * found).mean()).backward(inputs=list(self.patches.parameters()))
        self._optimiser.step()
        self.patches.project()
        self._retire(clean, wearers, dice, rng)
        return images.detach(), masks

    @torch.no_grad()
    def _retire(self, images: Tensor, subjects: Tensor, dice: Dice, rng: Generator) -> None:
        """The segmenter goes on meeting old patches, or the two would only chase each other in circles."""
        patches, chosen = self.patches.pixels.view(-1, 3, SIDE, SIDE), int(rng.integers(self.count))
        self.studio.hang(patches[chosen], rng)
        if rng.random() < self.count / _LIFETIME:
            patches[chosen] = self.studio.patches(images[:1], subjects[:1], dice)[0]
