"""Converts pixels of more than 8 bits to 8, without flattening a picture that fills only a part of its range."""

import numpy as np
from numpy.typing import NDArray

from patchcanary.core.errors import BadImageError
from patchcanary.ops.pixels import Pixels

_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_ENOUGH_LEVELS = 48
_SAMPLES = 100_000


def to_eight_bits(values: NDArray[np.number]) -> Pixels:
    """Integers or floats of any shape and range, as uint8 of the same shape.

    White is the top of the smallest usual range that holds the values: 0..1 for floats, or 8, 10, 12, 14 or 16 bits.
    If that would flatten the picture, as it does a thermal camera's, its own range is stretched instead.

    >>> to_eight_bits(np.array([0, 2048, 4095], np.uint16)).tolist()
    [0, 128, 255]
    >>> to_eight_bits(np.array([7400, 7402, 7410], np.uint16)).tolist()
    [0, 51, 255]
    """
    if values.dtype == np.uint8:
        return values.view(np.uint8)
    if not np.isfinite(values).all():
        raise BadImageError("some of its values are not numbers: fill them in")
    sample = np.random.default_rng(0).choice(values.ravel(), _SAMPLES) if values.size > _SAMPLES else values.ravel()
    sample = sample.astype(np.float64)
    # The brightest and darkest tenths are left out, so that a fire or a dead pixel cannot pass for contrast.
    low, high = np.percentile(sample, 10, method="lower"), np.percentile(sample, 90, method="higher")
    levels = np.unique(sample[(sample >= low) & (sample <= high)])
    whites = _WHITES if values.dtype.kind == "f" else _WHITES[1:]
    darkest, brightest = float(values.min()), float(values.max())
    ranges = [(0.0, float(top)) for top in whites if darkest >= 0 and brightest <= top][:1]
    ranges.append(tuple(np.percentile(sample, [0.1, 99.9], method="nearest")))
    for black, white in ranges:
        if white > black and len(np.unique(_scaled(levels, black, white))) >= min(_ENOUGH_LEVELS, 0.75 * len(levels)):
            return _scaled(values, black, white)
    # Histogram equalisation is the last resort: each of the 256 levels gets as many pixels as the next.
    return np.searchsorted(np.quantile(sample, np.arange(1, 256) / 256), values).astype(np.uint8)


def _scaled(values: NDArray[np.number], black: float, white: float) -> Pixels:
    shares = (values.astype(np.float32) - np.float32(black)) / np.float32(white - black)
    return np.rint(shares.clip(0, 1) * 255).astype(np.uint8)
