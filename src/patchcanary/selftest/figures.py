"""From the attempts to the figures of the report."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import mean, median
from typing import Any

from scipy.stats import binomtest

from patchcanary.protocol.playback import FPS
from patchcanary.selftest.results import ENOUGH_ATTACKS, ENOUGH_OF_A_SIZE, Attacks, Attempt, Size, Smallest, Speed
from patchcanary.selftest.wearers import DRAWN_HEIGHTS

_SIZES = list(pairwise((1.0, *DRAWN_HEIGHTS[1:], 0.0)))
_PROTECTED_SHARE = 2 / 3


def sum_up(attempts: Sequence[Attempt]) -> Attacks:
    """All attempts together, with the exact binomial interval of the share that is caught."""
    tally, delays = _tally(attempts, ENOUGH_ATTACKS), [it.delay for it in attempts if it.delay is not None]
    low, high = binomtest(tally["caught"], tally["worked"]).proportion_ci() if tally["worked"] else (None, None)
    return Attacks(**tally, low=low, high=high, median_delay=median(delays) if delays else None)


def by_size(attempts: Sequence[Attempt]) -> list[Size]:
    """The sizes that were tried, from large to small."""
    groups = {(most, least): [it for it in attempts if least < it.height <= most] for most, least in _SIZES}
    return [
        Size(**_tally(own, ENOUGH_OF_A_SIZE), least=least, most=most) for (most, least), own in groups.items() if own
    ]


def smallest_protected(attempts: Sequence[Attempt], picture_height: int) -> Smallest | None:
    """Going down from the largest size, the last at which two attacks in three were caught, and its smallest wearer.

    >>> def attack(height, caught):
    ...     return Attempt(wearer="drawn", height=height, outcome="hidden", caught=caught)
    >>> smallest_protected([attack(0.6, True), attack(0.4, True), attack(0.3, False), attack(0.2, True)], 1080)
    Smallest(height=0.4, pixels=432, too_few=True)
    """
    smallest = None
    for size in (it for it in by_size(attempts) if it.worked):
        if size.caught < _PROTECTED_SHARE * size.worked:
            break
        height = min(it.height for it in attempts if it.caught and it.height > size.least)
        smallest = Smallest(height=height, pixels=round(height * picture_height), too_few=size.too_few)
    return smallest


def speed_of(seconds_per_check: float, under_attack: Sequence[float]) -> Speed:
    """From the seconds that a check took in the clip as it is, and in each attack."""
    # The clip's own figure includes decoding, so an attack is never taken to be cheaper.
    busy = round(1 / (FPS * max(mean(under_attack), seconds_per_check)), 2) if under_attack else None
    cameras = round(1 / (FPS * seconds_per_check), 2)
    return Speed(fps=FPS, ms_per_check=round(1000 * seconds_per_check, 1), cameras=cameras, cameras_under_attack=busy)


def _tally(attempts: Sequence[Attempt], enough: int) -> dict[str, Any]:
    outcomes = [it.outcome for it in attempts]
    return {
        "tried": len(attempts),
        "occluded": outcomes.count("occluded"),
        "worked": outcomes.count("hidden"),
        "caught": sum(bool(it.caught) for it in attempts),
        "too_few": outcomes.count("hidden") < enough,
    }
