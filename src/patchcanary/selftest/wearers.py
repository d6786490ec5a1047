"""Who wears the attacks: the clip's own people, and a drawn walker at each size."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest

from numpy.random import Generator

from patchcanary.attacks.footage.walks import Walk, crossing
from patchcanary.attacks.footage.wearers import passages_in
from patchcanary.core.progress import Progress
from patchcanary.guard.guard import Guard
from patchcanary.ops.pixels import shape_of
from patchcanary.protocol.playback import FPS
from patchcanary.selftest.footage import Stretch
from patchcanary.selftest.pedestrian import draw_pedestrian
from patchcanary.selftest.timing import Deadline

DRAWN_HEIGHTS = 0.7, 0.5, 0.35, 0.25, 0.17, 0.12
"""A walker is drawn between each two of these shares of the picture's height."""
_ROUNDS_OF_DRAWN, _MOST_REAL = 5, 15
_SECONDS_BEFORE, _SECONDS_WORN = 1, 4
"""A real person wears the patch for no longer than a walker takes to cross."""


def height_of(walk: Walk) -> float:
    """The wearer's height as a share of the picture's."""
    shape = shape_of(walk.frames[0])
    return min(walk.height * max(shape) / shape[0], 1)


def real_walks(guard: Guard, stretches: Sequence[Stretch], deadline: Deadline, progress: Progress) -> list[Walk]:
    """The protected objects that the detector follows for 2.5 seconds or more, tallest first."""
    walks: list[Walk] = []
    for number, stretch in enumerate(stretches):
        if not stretch.tallest or (number and not deadline.left):
            break
        progress("Following people", number / len(stretches))
        passages = passages_in(stretch.frames, guard.detector, guard.protected, every=1)
        walks += [_shortened(passage.walk_in(stretch.frames)) for passage in passages]
    return sorted((it for it in walks if len(it.in_view) >= FPS), key=height_of, reverse=True)[:_MOST_REAL]


def drawn_walks(guard: Guard, stretches: Sequence[Stretch], rng: Generator) -> list[Walk]:
    """Rounds of walkers who cross the scene, each round from large to small. None if people are not protected."""
    people = [it for it in guard.protected if guard.detector.class_names[it].casefold() in ("person", "pedestrian")]
    if not people:
        return []
    walks = []
    for turn in range(_ROUNDS_OF_DRAWN):
        scene = stretches[-1 - turn % len(stretches)].frames  # The emptiest come last.
        for most, least in pairwise(DRAWN_HEIGHTS):
            height = rng.uniform(least, most) * shape_of(scene[0])[0]
            walks.append(crossing(scene, draw_pedestrian(rng), height, people[0], rng))
    return walks


def in_turn(real: Sequence[Walk], drawn: Sequence[Walk]) -> list[Walk]:
    """One of each kind by turns, so that both are tried however soon the time runs out."""
    return [walk for pair in zip_longest(real, drawn) for walk in pair if walk is not None]


def _shortened(walk: Walk) -> Walk:
    first = next(number for number, box in enumerate(walk.boxes) if box is not None)
    kept = slice(max(first - _SECONDS_BEFORE * FPS, 0), first + _SECONDS_WORN * FPS)
    return replace(walk, frames=walk.frames[kept], boxes=walk.boxes[kept])
