"""Progress and notes, on standard error."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 20


def tell(text: str) -> None:
    """Print a note. A closed pipe or a full disk must not end the command."""
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """The text with control characters escaped, so that a file's name cannot move the cursor or forge a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def share(count: float, total: int) -> str:
    """A count out of a total.

    >>> share(3, 8)
    '3 of 8 (37.5%)'
    """
    return f"{count:g} of {total} ({count / total:.1%})" if total else "0 of 0"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], file: TextIO | None = None) -> None:
    """Print aligned columns, by default on standard output. No cell is cut or wrapped, so that an id can be copied."""
    lines = [headings, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip(), file=file)


class NoteHandler(logging.Handler):
    """Prints the library's log as notes."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print one record, on one line unless it has a traceback."""
        tell(self.format(record) if record.exc_info else printable(record.getMessage()))


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """A progress callback, which draws a bar on a terminal and prints a line now and then to a log."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    bar.speed_estimate_period, last_line = math.inf, 0.0
    task_id = bar.add_task("Starting", total=1)
    [task] = bar.tasks

    def report(stage: str, done: float) -> None:
        nonlocal last_line
        stage = printable(stage)
        is_new = stage != task.description
        if is_new or done < task.completed:
            bar.reset(task_id, description=stage)
        bar.update(task_id, completed=done)
        if not console.is_terminal and (is_new or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            left = task.time_remaining
            tell(f"{stage}: {done:.0%}, {timedelta(seconds=left)} left" if left else stage)
            last_line = time.monotonic()

    with bar:
        yield report
