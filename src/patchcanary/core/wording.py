"""Counts, times and places as people write them."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

_COLUMNS, _ROWS = ("left", "centre", "right"), ("top", "middle", "bottom")


def counted(count: int, noun: str, *, article: bool = False) -> str:
    """A count with its noun. With `article`, one is "a" or "an".

    >>> counted(1, "frame"), counted(1, "elephant", article=True), counted(2, "person"), counted(0, "bus")
    ('1 frame', 'an elephant', '2 people', '0 buses')
    """
    if count == 1:
        return f"{'1' if not article else 'an' if noun.startswith(tuple('aeiou')) else 'a'} {noun}"
    if noun == "person":
        return f"{count} people"
    return f"{count} {noun}{'es' if noun.endswith(('s', 'x', 'sh', 'ch')) else 's'}"


def clip_time(seconds: float, decimals: int = 1) -> str:
    """A time within a video, as a player shows it.

    >>> clip_time(59.97), clip_time(3723.25, decimals=2)
    ('1:00.0', '1:02:03.25')
    """
    minutes, rest = divmod(round(abs(seconds), decimals), 60)
    hours, minutes = divmod(int(minutes), 60)
    start = f"{hours}:{minutes:02}" if hours else str(minutes)
    return f"{'-' if seconds < 0 else ''}{start}:{rest:0{3 + decimals if decimals else 2}.{decimals}f}"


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
