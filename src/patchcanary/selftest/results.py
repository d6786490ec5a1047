"""What a selftest found. `Results` is `selftest.json`, whose keys docs/formats.md explains."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any, Literal

from pydantic import BaseModel
from scipy.stats import binomtest

from patchcanary.protocol.trials import Outcome

HEIGHT_STEPS = 1.0, 0.5, 0.35, 0.25, 0.17, 0.12, 0.0
"""The limits of the ranges of sizes, as shares of the picture's height."""
ENOUGH_ATTACKS, ENOUGH_OF_A_SIZE, ENOUGH_SECONDS = 10, 5, 3600
"""Under these, a figure is marked `too_few`."""
_PROTECTED_SHARE = 2 / 3


class Attempt(BaseModel):
    """The attack on one wearer. It worked if the `outcome` is `hidden`, and only then is the guard shown it."""

    wearer: Literal["real", "drawn"]
    height: float
    """The wearer's height, as a share of the picture's."""
    outcome: Outcome = "seen"
    patch: str | None = None
    caught: bool | None = None
    delay: float | None = None


class Results(BaseModel):
    """A whole selftest. Release 0.2.0 wrote no `verdict`, `findings` or `next_steps`."""

    format: int = 1
    verdict: Literal["ready", "ready with limits", "not shown"] | None = None
    findings: list[str] = []
    next_steps: list[str] = []
    setup: dict[str, Any]
    attacks: dict[str, Any]
    sizes: list[dict[str, Any]]
    smallest_protected: dict[str, Any] | None
    clean: dict[str, Any]
    speed: dict[str, Any]
    training: Literal["not needed", "done", "not possible"]
    notes: list[str]
    attempts: list[Attempt]


def tallies(attempts: Sequence[Attempt], picture_height: int) -> dict[str, Any]:
    """The keys `attacks`, `sizes` and `smallest_protected`.

    Going down from the largest size, protection ends before the first at which under two attacks in three are caught.

    >>> caught = {0.6: True, 0.4: True, 0.3: False, 0.2: True}
    >>> tried = [Attempt(wearer="drawn", height=height, outcome="hidden", caught=caught[height]) for height in caught]
    >>> tallies(tried, 1080)["smallest_protected"]
    {'height': 0.4, 'pixels': 432, 'too_few': True}
    """
    sizes, smallest, is_protected = [], None, True
    for most, least in pairwise(HEIGHT_STEPS):
        if own := [attempt for attempt in attempts if least < attempt.height <= most]:
            sizes.append(size := _counts(own, ENOUGH_OF_A_SIZE) | {"least": least, "most": most})
            is_protected &= size["caught"] >= _PROTECTED_SHARE * size["worked"]
            if is_protected and size["worked"]:
                height = min(attempt.height for attempt in own if attempt.caught)
                smallest = {"height": height, "pixels": round(height * picture_height), "too_few": size["too_few"]}
    attacks = _counts(attempts, ENOUGH_ATTACKS)
    low, high = binomtest(attacks["caught"], attacks["worked"]).proportion_ci() if attacks["worked"] else (None, None)
    delays = [attempt.delay for attempt in attempts if attempt.delay is not None]
    attacks |= {"low": low, "high": high, "median_delay": median(delays) if delays else None}
    return {"attacks": attacks, "sizes": sizes, "smallest_protected": smallest}


def _counts(attempts: Sequence[Attempt], enough: int) -> dict[str, Any]:
    outcomes, caught = [attempt.outcome for attempt in attempts], sum(bool(attempt.caught) for attempt in attempts)
    counts = {"tried": len(attempts), "occluded": outcomes.count("occluded"), "worked": outcomes.count("hidden")}
    return counts | {"caught": caught, "too_few": counts["worked"] < enough}
