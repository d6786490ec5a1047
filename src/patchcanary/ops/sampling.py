"""Random choices."""

from collections.abc import Sequence
from typing import TypeVar

from numpy.random import Generator

Item = TypeVar("Item")


def pick(items: Sequence[Item], rng: Generator) -> Item:
    """A random one of the items. `rng.choice` would turn them into an array."""
    return items[int(rng.integers(len(items)))]
