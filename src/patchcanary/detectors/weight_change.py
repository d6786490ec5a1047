"""A change to the weights of a detector's convolutions. It holds none of the weights themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchcanary.ops.boxes import Floats

Arrays = dict[str, NDArray[Any]]

_SIGNATURE_LENGTH = 31
_LARGEST_MISMATCH = 0.2
"""Relative to a signature's norm. Weights rounded to 8 bits differ by about 0.01, and another layer's by 1."""


@dataclass(frozen=True)
class LayerChange:
    """The change to one convolution. A signature of its weights identifies it, because exporters rename layers."""

    signature: Floats
    steps: NDArray[np.int8]
    """The change to the weights, in units of `step_sizes`, which has one value for each output channel."""
    step_sizes: Floats
    bias: Floats
    """Empty for a layer that has no bias."""

    @classmethod
    def of(cls, original: Floats, weight: Floats, bias: Floats) -> "LayerChange":
        """The change that adds `weight` and `bias` to the layer with these `original` weights, rounded to 8 bits."""
        step_sizes = np.abs(weight).max((1, 2, 3), keepdims=True) / 127 + 1e-12
        return cls(_signature(original), (weight / step_sizes).round().astype(np.int8), step_sizes, bias)

    @property
    def weight(self) -> Floats:
        """The change to the weights."""
        return self.steps * self.step_sizes

    def fits(self, shape: tuple[int, ...], signature: Floats) -> bool:
        """Whether weights of this shape and signature are this layer's, or a rounded copy of them."""
        mismatch = np.linalg.norm(signature - self.signature)
        return shape == self.steps.shape and bool(mismatch <= _LARGEST_MISMATCH * np.linalg.norm(self.signature))


@dataclass(frozen=True)
class WeightChange:
    """The changes to all the layers of one model."""

    layers: Sequence[LayerChange]

    def matched(self, weights: Sequence[Floats]) -> list[tuple[int, LayerChange]] | None:
        """Each layer's change with the index of its weights, or None if the model lacks one of the layers."""
        known = [(weight.shape, _signature(weight)) for weight in weights]
        pairs = [(index, layer) for layer in self.layers for index, traits in enumerate(known) if layer.fits(*traits)]
        return pairs if len({id(layer) for _, layer in pairs}) == len(self.layers) else None

    def to_arrays(self) -> Arrays:
        """The arrays to store, by name."""
        numbered = enumerate(self.layers)
        return {f"{index}.{name}": array for index, layer in numbered for name, array in vars(layer).items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "WeightChange":
        """The inverse of `to_arrays`."""
        names = [field.name for field in fields(LayerChange)]
        count = sum(name.endswith(".signature") for name in arrays)
        return cls([LayerChange(*(arrays[f"{index}.{name}"] for name in names)) for index in range(count)])


def _signature(weight: Floats) -> Floats:
    """The sums of interleaved groups of a layer's weights."""
    flat = weight.astype(np.float32).ravel()
    return np.pad(flat, (0, -len(flat) % _SIGNATURE_LENGTH)).reshape(-1, _SIGNATURE_LENGTH).sum(0)
