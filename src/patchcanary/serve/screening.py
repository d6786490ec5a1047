"""A quicker search for suspects, for a guard that must keep up with Frigate."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace

from patchcanary.guard.examiner import Examiner
from patchcanary.guard.guard import Guard
from patchcanary.guard.suspects import Frame, Sightings

SEARCH_SIDE, LEAST_DRESSED_ODDS = 192, 1.0


class _ScreeningExaminer(Examiner):
    def searched(self, frames: Sequence[Frame], checks: Collection[str]) -> list[Frame]:
        # With no checks named, the segmenter skips the whole frame. It still judges a crop of each suspect.
        return [replace(frame, searched=_dressed(frame.searched)) for frame in super().searched(frames, checks=())]


def _dressed(sightings: Sightings | None) -> Sightings | None:
    if sightings is None:
        return None
    is_dressed = sightings.dressed > LEAST_DRESSED_ODDS
    return Sightings(sightings.objects.where(is_dressed), sightings.dressed[is_dressed])


def screening(guard: Guard) -> Guard:
    """A guard whose only suspects are the objects that the hardened copy, in one small pass, sees wearing an attack.

    At Frigate's threshold many ordinary people are undetected, and examining them all takes several times as long.
    A guard whose copy cannot tell what an object wears is returned as it is.
    """
    if not guard.examiner.copy or guard.examiner.copy.hardening.dressed_class is None:
        return guard
    settings = guard.settings.changed(suspects={"search": True, "search_side": SEARCH_SIDE, "weak_boxes": False})
    screened = copy.copy(guard)
    screened.examiner = _ScreeningExaminer(**vars(guard.examiner) | {"settings": settings})
    return screened
