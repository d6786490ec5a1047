"""The names of the checks, which ask why an object was missed."""

import itertools
from collections.abc import Iterable, Sequence

from patchcanary.core.errors import PatchcanaryError

CANARY, WOODPECKER, REPAIR = CHECKS = ("canary", "woodpecker", "repair")


def parse_checks(checks: str | Iterable[str]) -> tuple[str, ...]:
    """From text or a list to names in their standing order.

    >>> parse_checks("woodpecker, Canary")
    ('canary', 'woodpecker')
    """
    names = {name.strip().lower() for name in (checks.split(",") if isinstance(checks, str) else checks)} - {""}
    if not names or names - set(CHECKS):
        unknown = ", ".join(sorted(names - set(CHECKS)))
        raise PatchcanaryError(f"there is no check {unknown!r}: choose from {','.join(CHECKS)}")
    return tuple(check for check in CHECKS if check in names)


def sets_of(checks: Sequence[str]) -> list[tuple[str, ...]]:
    """Every choice of one or more of these checks."""
    return [chosen for count in range(len(checks)) for chosen in itertools.combinations(checks, count + 1)]
