"""Times and places in plain words, for the terminal and the page."""

from collections.abc import Sequence
from datetime import datetime

_COLUMNS, _ROWS = ("left", "centre", "right"), ("top", "middle", "bottom")


def local_time(time: str) -> str:
    """An event's ISO 8601 time, in this machine's time zone."""
    return f"{datetime.fromisoformat(time).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def place_in_words(box: Sequence[float], shape: tuple[int, int]) -> str:
    """The third, each way, of a picture of this height and width that a box is centred in.

    >>> place_in_words([0, 60, 40, 100], (100, 200)), place_in_words([80, 10, 120, 90], (100, 200))
    ('bottom left', 'centre')
    """
    (left, top, right, bottom), (height, width) = box, shape
    shares = (left + right) / 2 / width, (top + bottom) / 2 / height
    column, row = (min(max(int(3 * share), 0), 2) for share in shares)
    return _COLUMNS[column] if row == 1 else f"{_ROWS[row]} {_COLUMNS[column]}"
