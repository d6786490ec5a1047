"""Which box in one frame is which in the next."""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from patchcanary.core import boxes as geometry


def closeness(before: Tensor, now: Tensor, seconds: Tensor) -> Tensor:
    """(N, M), above 0 where a box of `before` could have walked to a box of `now` in its `seconds`."""
    extent = geometry.areas(before).sqrt().clamp(min=1)[:, None]
    distance = torch.cdist(geometry.centres(before), geometry.centres(now)) / extent
    growth = (geometry.areas(now).sqrt().clamp(min=1) / extent).log2().abs()
    return 1 - torch.maximum(distance / (0.7 + 2 * seconds.clamp(max=1.5))[:, None], growth / 1.3)


def pair_up(before: Sequence[Tensor], now: Tensor, seconds: Sequence[float]) -> dict[int, int]:
    """For each box of `now` that continues one of `before`, the index of that one."""
    if not before or not len(now):
        return {}
    near = closeness(torch.stack(list(before)), now, torch.tensor(seconds)).clamp(min=0)
    return {int(new): int(old) for old, new in zip(*linear_sum_assignment(-near), strict=True) if near[old, new] > 0}
