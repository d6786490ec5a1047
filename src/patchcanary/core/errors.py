"""Errors whose message is one line that says what to do."""

import errno
import importlib
import importlib.util
from types import ModuleType

_SLIM_EXTRAS = ("openvino", "watch", "supervision")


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
        package = "./slim" if extra in _SLIM_EXTRAS and not _has_pytorch() else "."
        raise PatchcanaryError(
            f'{error.name} is not installed: run `pip install "{package}[{extra}]"` in the patchcanary folder'
        ) from error


def require_pytorch(what: str) -> None:
    """Raise where `what`, which needs PyTorch, is asked of the slim package."""
    if not _has_pytorch():
        raise PatchcanaryError(
            f"{what} needs PyTorch, which patchcanary-slim leaves out: "
            "install the full package with `pip install .` in the patchcanary folder"
        )


def _has_pytorch() -> bool:
    return importlib.util.find_spec("torch") is not None


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def explained(error: Exception, guess: str) -> PatchcanaryError:
    """Another library's failure, put down to the `guess` unless the disk or the memory ran out."""
    return PatchcanaryError(shortage(error) or f"{guess} ({first_line(error)})")


def shortage(error: BaseException) -> str | None:
    """What ran out, if that is the error: the disk or the memory."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full ({error.strerror})"
    return "out of memory" if isinstance(error, MemoryError) else None
