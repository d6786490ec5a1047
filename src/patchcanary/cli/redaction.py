"""Keeps the passwords in a command's arguments out of everything that the command prints."""

import glob
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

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


def secrets_in(arguments: Iterable[str]) -> list[str]:
    """Each password with the name before it, since a password alone may be a word that the output needs.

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
