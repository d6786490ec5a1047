"""Making a defence from a class or a function, with settings that are given as text."""

import importlib
import inspect
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.verdict import Defence
from patchcanary.detectors.base import Detector

Factory = Callable[..., Defence]
"""Called with a detector, the protected class ids, and each setting as a keyword."""


def import_factory(path: str) -> Factory:
    """Import the class or function that `MODULE:FACTORY` names. The current folder is added to the import path."""
    module_name, _, name = path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module_name), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(error) from error


def settings_for(factory: Factory, options: dict[str, str]) -> dict[str, Any]:
    """Take out of `options` those that the factory has, each as the type of its annotation or else of its default.

    >>> def factory(detector, protected, size=5, soft: bool = True, **others): ...
    >>> settings_for(factory, {"size": "7", "soft": "false", "gain": "0.5", "mode": "wrap"})
    {'size': 7, 'soft': False, 'gain': 0.5, 'mode': 'wrap'}
    """
    parameters = list(_signature(factory).parameters.values()) if options else []
    named = {parameter.name: parameter for parameter in parameters[2:]}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return {key: _typed(key, options.pop(key), named.get(key)) for key in list(options) if takes_any or key in named}


def build(factory: Factory, detector: Detector, protected: Sequence[int], settings: dict[str, Any]) -> Defence:
    """Call the factory. Raises a `ValueError` if it does not take these arguments, or does not return a defence."""
    try:
        inspect.signature(factory).bind(detector, protected, **settings)
    except TypeError as error:
        raise ValueError(f"it is made with (detector, protected) and the settings after `;`, but {error}") from error
    if not callable(getattr(defence := factory(detector, protected, **settings), "judge", None)):
        raise ValueError("what it gives has no judge(scene, rng)")
    return defence


@contextmanager
def failures_located(name: str) -> Iterator[None]:
    """Report an exception from a user's defence, named `MODULE:FACTORY`, with the file and line in their code."""
    try:
        yield
    except Exception as error:
        module, is_users, _ = name.partition(";")[0].strip().partition(":")
        frames = list(traceback.walk_tb(error.__traceback__))
        package = module.split(".")[0]
        own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__", "").split(".")[0] == package]
        is_own_check = isinstance(error, ValueError) and not own
        if not is_users or is_own_check or isinstance(error, PatchcanaryError):
            raise
        frame, line = (own or frames)[-1]
        place = f"{frame.f_code.co_filename}, line {line}"
        raise PatchcanaryError(f"the defence {name!r} failed at {place}: {first_line(error)}") from error


def _signature(factory: Factory) -> inspect.Signature:
    """The factory's signature. Its annotations stay text if one names a type that only the type checker imports."""
    try:
        return inspect.signature(factory, eval_str=True)
    except NameError:
        return inspect.signature(factory)


def _typed(key: str, text: str, parameter: inspect.Parameter | None) -> Any:
    """Convert a setting's text to the parameter's type. With no type to go by, it is read as JSON if it can be."""
    readings: list[Any] = [text]
    with suppress(ValueError):
        readings.insert(0, json.loads(text))
    kind: Any = Any
    if parameter and parameter.annotation is not parameter.empty and not isinstance(parameter.annotation, str):
        kind = parameter.annotation
    elif parameter and parameter.default is not parameter.empty and parameter.default is not None:
        kind = int | float if type(parameter.default) is int else type(parameter.default)
    for reading in readings:
        with suppress(ValidationError):
            return TypeAdapter(kind).validate_python(reading)
    raise ValueError(f"{key} must be {inspect.formatannotation(kind)}, not {text!r}")
