"""Errors whose message is one line that says what to do."""

import importlib
from types import ModuleType


class PatchcanaryError(Exception):
    """A problem that the user can fix."""


class BadImageError(PatchcanaryError, ValueError):
    """An image or a video that cannot be read."""


class UncheckedError(PatchcanaryError):
    """The outcome of a frame that was not checked was asked for."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise PatchcanaryError(
            f'{error.name} is not installed: run `pip install ".[{extra}]"` in the patchcanary folder'
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
