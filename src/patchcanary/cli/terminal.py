"""Progress and notes, on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_SECONDS_BETWEEN_LINES = 20


def tell(text: str) -> None:
    """Print a note. A closed pipe or a full disk there must not end the command."""
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """A file or class name must not be able to move the cursor or forge a line."""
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


class _Clock:
    """The time left in the current stage, from its pace so far."""

    stage, started, done_at_start = "", 0.0, 0.0

    def left(self, stage: str, done: float) -> str:
        if stage != self.stage or done < self.done_at_start:
            self.stage, self.started, self.done_at_start = stage, time.monotonic(), done
        if done <= self.done_at_start:
            return ""
        seconds = (time.monotonic() - self.started) * (1 - done) / (done - self.done_at_start)
        return f"{timedelta(seconds=round(seconds))} left"


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal; in a log, a line now and then."""
    console, clock = Console(stderr=True), _Clock()
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[left]}"),
    )
    last_line = 0.0
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Starting", total=1, left="")

        def report(stage: str, done: float) -> None:
            nonlocal last_line
            stage = printable(stage)
            is_new = stage != clock.stage
            left = clock.left(stage, done)
            bar.update(task, description=stage, completed=done, left=left)
            if not console.is_terminal and (is_new or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
                tell(f"{stage}: {done:.0%}, {left}" if left else stage)
                last_line = time.monotonic()

        yield report
