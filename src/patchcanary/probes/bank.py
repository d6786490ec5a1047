"""The probes that a guard draws from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from numpy.random import Generator
from torch import Tensor

from patchcanary.core.chance import pick
from patchcanary.probes.framing import Framing

RARE_CLASSES = ("zebra", "giraffe", "elephant", "cow", "toaster", "boat", "bear", "sheep")
CANARIES_PER_SUSPECT = 3
_PLACEHOLDERS = ("n/a", "background", "__background__", "")


@dataclass(frozen=True)
class Canary:
    label: str
    picture: Tensor


@dataclass(frozen=True)
class Bank:
    canaries: Sequence[Canary]
    woodpeckers: Sequence[Tensor]
    canary_framing: Framing
    woodpecker_framing: Framing

    def draw_canaries(self, rng: Generator, avoid: Collection[str] = ()) -> list[Canary]:
        """If it can, none of a class in `avoid`: a real zebra could pass for a canary that has died."""
        choices = [canary for canary in self.canaries if canary.label not in avoid] or self.canaries
        # Every choice takes a turn before any takes a second.
        order = rng.permutation(len(choices))
        return [choices[order[turn % len(order)]] for turn in range(CANARIES_PER_SUSPECT)]

    def draw_woodpecker(self, rng: Generator) -> Tensor:
        return pick(self.woodpeckers, rng)


def spare_classes(class_names: Sequence[str], protected: Collection[int], seen: Sequence[int]) -> list[int]:
    """Classes that a canary could take, best first: the paper's own, then the rarest among the class ids `seen`."""

    def rank(class_id: int) -> tuple[int, int]:
        name = class_names[class_id].casefold()
        return RARE_CLASSES.index(name) if name in RARE_CLASSES else len(RARE_CLASSES), seen.count(class_id)

    named = (class_id for class_id, name in enumerate(class_names) if name.casefold() not in _PLACEHOLDERS)
    return sorted((class_id for class_id in named if class_id not in protected), key=rank)
