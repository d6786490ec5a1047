"""The callback that reports a long job's progress."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called with the name of a stage and the share of it that is done."""


def no_progress(stage: str, done: float) -> None:
    """Report nothing."""
