"""What a command prints: progress and notes on standard error, tables, and no password from its arguments."""

import glob
import json
import logging
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from typing import Any, TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 20

_OPTION_NAME = re.compile(r"--[\w-]+=")
_ADDRESS_SIGN = re.compile(r":/|//|[@?]")
_SECRET = re.compile(
    r"""
      (?<=/) [^:/]* : .* (?=@)                   # USER:PASSWORD@, after a scheme however mistyped
    | ^ [^:/]{2,} : (?!/) [^=]* (?=@)            # the same with no scheme, but not MODULE:NAME;KEY=A@B
    | (?<=[?&/_]) (?:\w*pass\w*|pwd|token) = [^&]+  # a password that the camera takes as a parameter
    """,
    re.VERBOSE | re.IGNORECASE,
)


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
def show_progress(status: Callable[[], RenderableType] | None = None) -> Iterator[Callable[[str, float], None]]:
    """A progress callback. A terminal gets a bar, below what `status` returns, and a log gets a line now and then."""
    console, last_line = Console(stderr=True), 0.0
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, speed_estimate_period=math.inf)
    task_id = bar.add_task("Starting", total=1, visible=not status)
    [task] = bar.tasks

    def report(stage: str, done: float) -> None:
        nonlocal last_line
        stage = printable(stage)
        is_new = stage != task.description
        if is_new or done < task.completed:
            bar.reset(task_id, description=stage)
        bar.update(task_id, completed=done, visible=done < 1)
        if not console.is_terminal and (is_new or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            left = task.time_remaining
            tell(f"{stage}: {done:.0%}, {timedelta(seconds=left)} left" if left else stage)
            last_line = time.monotonic()

    # Results that go to a pipe or a file must not be drawn on the terminal instead.
    settings: dict[str, Any] = {"refresh_per_second": 2, "redirect_stdout": Console().is_terminal, "transient": True}
    live = Live(get_renderable=lambda: Group(status(), bar) if status else bar, console=console, **settings)
    with live if console.is_terminal else nullcontext():
        yield report


def secrets_in(arguments: Iterable[str]) -> list[str]:
    """The passwords in the arguments. Each keeps the name before it, since alone it may be an ordinary word.

    >>> secrets_in(["rtsp:/admin:p@ss@door/1", "--out=http://door/snap?user=a&pwd=b", "canary@0.05"])
    ['admin:p@ss', 'pwd=b']
    """
    values = (_OPTION_NAME.sub("", argument, count=1) for argument in arguments)
    # The name of a file that exists is part of the results.
    addresses = (value for value in values if _ADDRESS_SIGN.search(value) and not glob.glob(value))  # noqa: PTH207
    return [secret for address in addresses for secret in _SECRET.findall(address)]


@contextmanager
def redacted_output(secrets: Iterable[str]) -> Iterator[None]:
    """Make standard output and standard error show `***` in place of the secrets."""
    spellings = sorted({spelling for secret in secrets for spelling in _spellings(secret)}, key=len, reverse=True)
    if not spellings:
        yield
        return
    pattern = re.compile("|".join(map(re.escape, spellings)), re.IGNORECASE)
    output: Any = sys.stdout and _Redacted(sys.stdout, pattern)
    errors: Any = sys.stderr and _Redacted(sys.stderr, pattern)
    with redirect_stdout(output), redirect_stderr(errors):
        yield


def _spellings(secret: str) -> Iterator[str]:
    """The forms that a secret may be printed in: read as a path or a list, and quoted as Python or JSON does."""
    for text in (secret, re.sub("/+", "/", secret), re.split("[,;]", secret)[0]):
        if ":" in text or "=" in text:
            yield from (text, repr(text)[1:-1], json.dumps(text)[1:-1])


class _Redacted:
    """A text stream that writes to another, with `***` in place of the secrets."""

    def __init__(self, stream: TextIO, secrets: re.Pattern[str]) -> None:
        self._stream, self._secrets = stream, secrets

    def write(self, text: str) -> int:
        self._stream.write(self._secrets.sub("***", text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # Typer would write to it directly on a console that takes only ASCII.
            raise AttributeError(name)
        return getattr(self._stream, name)
