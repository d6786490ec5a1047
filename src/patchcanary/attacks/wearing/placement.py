"""Where a patch sits on its wearer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.attacks.wearing.rendering import Rendering
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats

_RAISE = 0.05  # A patch sits above the centre by this share of the wearer's height.
_SPAN_OF_PIECES = 0.8  # Several pieces spread over this share of the wearer's length.


class Wearing(ABC):
    """A way to wear a patch. Training and testing draw with the same code, so that they cannot drift apart."""

    @abstractmethod
    def draw(
        self, image: Tensor, patch: Tensor, wearer: Floats, rendering: Rendering, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        """The (3, H, W) image with the (3 or 4, h, w) patch on the wearer's (4,) box, and its (H, W) opacity there."""


@dataclass(frozen=True)
class Places(Wearing):
    """A copy of the patch at each of these (4,) boxes, wherever the wearer is."""

    boxes: Sequence[Floats]

    def draw(
        self, image: Tensor, patch: Tensor, wearer: Floats, rendering: Rendering, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        mask = torch.zeros(image.shape[1:])
        for box in self.boxes:
            image, opacity = rendering.draw(image, patch, box, rng)
            mask = mask.maximum(opacity)
        return image, mask


@dataclass(frozen=True)
class Placement(Wearing):
    """A patch on the body. By default, as in the benchmark: a quarter of the box, centred, raised by 5% of its height.

    >>> Placement().box_on(np.float32([0, 0, 40, 160]), np.random.default_rng()).tolist()
    [0.0, 52.0, 40.0, 92.0]
    """

    area: tuple[float, float] = (0.25, 0.25)
    """The range of the patch's share of the box."""
    offset: float = 0.0
    """The largest random move, as a share of the box's width and height."""
    pieces: int = 1

    def draw(
        self, image: Tensor, patch: Tensor, wearer: Floats, rendering: Rendering, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        places = Places(self.boxes_on(wearer, rng, aspect=patch.shape[2] / patch.shape[1]))
        return places.draw(image, patch, wearer, rendering, rng)

    def box_on(self, wearer: Floats, rng: Generator, aspect: float = 1.0) -> Floats:
        """The patch's (4,) box. `aspect` is its width over its height."""
        side = np.sqrt(rng.uniform(*self.area) * geometry.areas(wearer))
        move = rng.uniform(-self.offset, self.offset, 2) - [0, _RAISE]
        centre = geometry.centres(wearer) + move * geometry.sizes(wearer)
        return geometry.around(centre, side * np.array([aspect**0.5, aspect**-0.5])).astype(np.float32)

    def boxes_on(self, wearer: Floats, rng: Generator, aspect: float = 1.0) -> list[Floats]:
        """One box for each of the `pieces`, which share the area and line up along the wearer's longer side."""
        whole = self.box_on(wearer, rng, aspect)
        extent = geometry.sizes(wearer)
        step = _SPAN_OF_PIECES * extent * (np.arange(2) == extent.argmax()) / self.pieces
        centres = (geometry.centres(whole) + (index - (self.pieces - 1) / 2) * step for index in range(self.pieces))
        return [geometry.around(centre, geometry.sizes(whole) / self.pieces**0.5) for centre in centres]


CENTRED = Placement()
OFF_CENTRE = Placement(offset=0.2)
