"""Where a patch sits on its wearer."""

from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.ops import boxes as geometry

_RAISE = 0.05


@dataclass(frozen=True)
class Placement:
    """The default is the benchmark's: a quarter of the box's area, centred, raised by 5% of its height."""

    area: tuple[float, float] = (0.25, 0.25)
    """The range of the patch's share of the box."""
    offset: float = 0.0
    """The largest random move, as a share of the box's width and height."""
    pieces: int = 1

    def box_on(self, wearer: Tensor, rng: Generator, aspect: float = 1.0) -> Tensor:
        """The patch's box. `aspect` is its width over its height."""
        side = (rng.uniform(*self.area) * geometry.areas(wearer)).sqrt()
        move = torch.tensor(rng.uniform(-self.offset, self.offset, 2) - [0, _RAISE], dtype=torch.float32)
        centre = geometry.centres(wearer) + move * geometry.sizes(wearer)
        return geometry.around(centre, side * torch.tensor([aspect**0.5, aspect**-0.5]))

    def boxes_on(self, wearer: Tensor, rng: Generator, aspect: float = 1.0) -> list[Tensor]:
        """One box for each of the `pieces`, which share the area and line up along the wearer's longer side."""
        whole = self.box_on(wearer, rng, aspect)
        extent = geometry.sizes(wearer)
        step = 0.8 * extent * (torch.arange(2) == extent.argmax()) / self.pieces
        centres = (geometry.centres(whole) + (index - (self.pieces - 1) / 2) * step for index in range(self.pieces))
        return [geometry.around(centre, geometry.sizes(whole) / self.pieces**0.5) for centre in centres]


CENTRED = Placement()
