"""Times and places in plain words, for the terminal and the page."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

_COLUMNS, _ROWS = ("left", "centre", "right"), ("top", "middle", "bottom")


def local_time(time: str) -> str:
    """An event's ISO 8601 time, in this machine's time zone."""
    return f"{datetime.fromisoformat(time).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def short_path(file: str) -> str:
    """An absolute path, from the current folder if it lies below that."""
    return file.removeprefix(f"{Path.cwd()}{os.sep}")


def place_in_words(box: Sequence[float], frame_size: Sequence[int]) -> str:
    """The part of a frame of this width and height that a box is centred in.

    >>> place_in_words([0, 60, 40, 100], (200, 100)), place_in_words([80, 10, 120, 90], (200, 100))
    ('bottom left', 'centre')
    """
    (left, top, right, bottom), (width, height) = box, frame_size
    shares = (left + right) / 2 / width, (top + bottom) / 2 / height
    column, row = (min(max(int(3 * share), 0), 2) for share in shares)
    return _COLUMNS[column] if row == 1 else f"{_ROWS[row]} {_COLUMNS[column]}"
