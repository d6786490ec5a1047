"""Creases in cloth, as TC-EGA models them: a thin-plate spline through 5 x 5 points."""

from functools import lru_cache

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.interpolate import RBFInterpolator
from torch import Tensor
from torch.nn import functional

_KNOTS = 5


def crease(picture: Tensor, amount: float, rng: Generator) -> Tensor:
    """A (C, H, W) picture with each knot moved by up to `amount`, as a share of half its side."""
    height, width = picture.shape[1:]
    knots = _lattice(_KNOTS, _KNOTS) + rng.uniform(-amount, amount, (_KNOTS**2, 2))
    grid = (_spline(height, width) @ torch.from_numpy(knots).float()).view(1, height, width, 2)
    return functional.grid_sample(picture[None], grid, padding_mode="reflection", align_corners=True)[0]


@lru_cache(maxsize=8)
def _spline(height: int, width: int) -> Tensor:
    """Each knot's weight in each pixel. The spline is linear in the knots, so it is solved once for a size."""
    spline = RBFInterpolator(_lattice(_KNOTS, _KNOTS), np.eye(_KNOTS**2), kernel="thin_plate_spline")
    return torch.from_numpy(spline(_lattice(height, width))).float()


def _lattice(height: int, width: int) -> NDArray[np.float64]:
    return np.stack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), -1).reshape(-1, 2)
