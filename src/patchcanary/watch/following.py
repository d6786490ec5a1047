"""Which box in one frame is which in the next."""

from collections.abc import Sequence

import numpy as np

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats


def closeness(before: Floats, now: Floats, seconds: Floats) -> Floats:
    """(N, M), above 0 where a box of `before` could have walked to a box of `now` in its (N,) `seconds`."""
    extent = np.sqrt(geometry.areas(before)).clip(min=1)[:, None]
    distance = np.linalg.norm(geometry.centres(before)[:, None] - geometry.centres(now), axis=-1) / extent
    growth = np.abs(np.log2(np.sqrt(geometry.areas(now)).clip(min=1) / extent))
    reach = 0.7 + 2 * seconds.clip(max=1.5)
    return 1 - np.maximum(distance / reach[:, None], growth / 1.3)


def pair_up(before: Sequence[Floats], now: Floats, seconds: Sequence[float]) -> dict[int, int]:
    """For each of the (M, 4) boxes `now` that continues one of `before`, the index of that one."""
    if not before or not len(now):
        return {}
    from scipy.optimize import linear_sum_assignment

    near = closeness(geometry.stack(before), now, np.array(seconds)).clip(min=0)
    return {int(new): int(old) for old, new in zip(*linear_sum_assignment(-near), strict=True) if near[old, new] > 0}
