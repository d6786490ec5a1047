"""The probes that a guard draws from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from numpy.random import Generator

from patchcanary.ops.pixels import Pixels
from patchcanary.ops.sampling import pick
from patchcanary.probes.framing import Framing

RARE_CLASSES = ("zebra", "giraffe", "elephant", "cow", "toaster", "boat", "bear", "sheep")
_PLACEHOLDERS = ("n/a", "background", "__background__", "")


@dataclass(frozen=True)
class Canary:
    """An (H, W, 4) RGBA picture that the detector only just sees as an object of the class `label`."""

    label: str
    picture: Pixels


@dataclass(frozen=True)
class Bank:
    """The canaries, the (H, W, 4) RGBA woodpeckers, and the framing that each kind was trained for."""

    canaries: Sequence[Canary]
    woodpeckers: Sequence[Pixels]
    canary_framing: Framing
    woodpecker_framing: Framing

    def draw_canaries(self, count: int, rng: Generator, avoid: Collection[str] = ()) -> list[Canary]:
        """If it can, none of a class in `avoid`: a real zebra could pass for a canary that has died."""
        choices = [canary for canary in self.canaries if canary.label not in avoid] or self.canaries
        # Every choice takes a turn before any takes a second.
        order = rng.permutation(len(choices))
        return [choices[order[turn % len(order)]] for turn in range(count)]

    def draw_woodpecker(self, rng: Generator) -> Pixels:
        """Any one of them."""
        return pick(self.woodpeckers, rng)


def spare_classes(class_names: Sequence[str], protected: Collection[int], seen: Sequence[int]) -> list[int]:
    """Classes that a canary could take, best first: the paper's own, then the rarest among the class ids `seen`."""

    def rank(class_id: int) -> tuple[int, int]:
        name = class_names[class_id].casefold()
        return RARE_CLASSES.index(name) if name in RARE_CLASSES else len(RARE_CLASSES), seen.count(class_id)

    named = (class_id for class_id, name in enumerate(class_names) if name.casefold() not in _PLACEHOLDERS)
    return sorted((class_id for class_id in named if class_id not in protected), key=rank)
