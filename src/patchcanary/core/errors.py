"""The project's errors. Each message is one line that tells the user what to do."""

import errno
import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_SLIM_EXTRAS = ("openvino", "tflite", "watch", "supervision", "zmq")


class PatchcanaryError(Exception):
    """A problem that the user can fix."""


class BadImageError(PatchcanaryError, ValueError):
    """An image or a video that cannot be read."""


class UncheckedError(PatchcanaryError):
    """Raised on reading the outcome of a frame that was not checked."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = "./slim" if extra in _SLIM_EXTRAS and not _has_pytorch() else "."
        raise PatchcanaryError(
            f'{error.name} is not installed: run `pip install "{package}[{extra}]"` in the patchcanary folder'
        ) from error


def require_pytorch(what: str) -> None:
    """Raise if PyTorch is not installed. `what` names the feature that needs it."""
    if not _has_pytorch():
        raise PatchcanaryError(
            f"{what} needs PyTorch, which patchcanary-slim leaves out: "
            "install the full package with `pip install .` in the patchcanary folder"
        )


def _has_pytorch() -> bool:
    return importlib.util.find_spec("torch") is not None


def first_line(error: BaseException) -> str:
    """The first line of an error's message, or else the name of its type."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def blaming(likely_cause: str) -> Iterator[None]:
    """Turn another library's failure into an error that names the `likely_cause`, unless disk or memory ran out."""
    try:
        yield
    except PatchcanaryError:
        raise
    except Exception as error:
        raise PatchcanaryError(shortage(error) or f"{likely_cause} ({first_line(error)})") from error


def shortage(error: BaseException) -> str | None:
    """A message if the error means that the disk or the memory ran out, and otherwise None."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full ({error.strerror})"
    return "out of memory" if isinstance(error, MemoryError) else None
