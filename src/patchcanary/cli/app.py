"""The command line's entry point, and the one place where errors become exit statuses."""

import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import distributions
from types import SimpleNamespace
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from patchcanary.cli import attack, bench, demo, fit, incidents, scan, selftest, serve, watch
from patchcanary.cli.terminal import NoteHandler, printable, redacted_output, secrets_in, tell
from patchcanary.core.errors import PatchcanaryError, first_line, require_pytorch, shortage

_NEED_PYTORCH = ("demo", "selftest", "fit", "bench", "train-segmenter", "attack")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (demo.demo, scan.scan, watch.watch, selftest.selftest, fit.fit, bench.bench, fit.train_segmenter):
    app.command()(command)
app.command()(serve.serve)
app.command()(watch.notify_test)
app.add_typer(incidents.app, name="incidents")
app.add_typer(attack.app, name="attack")


def _show_version(asked: bool) -> None:
    if asked:
        installed = [*distributions(name="patchcanary"), *distributions(name="patchcanary-slim")]
        print(f"{installed[0].name} {installed[0].version}" if installed else "patchcanary (not installed)")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Guard an unmodified object detector against adversarial patches."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit. Every failure exits 2, because 1 means "attacked"."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The console may lack a letter of a file's name.
    log = logging.getLogger("patchcanary")
    log.handlers = [NoteHandler()]
    log.setLevel(logging.DEBUG if os.environ.get("PATCHCANARY_DEBUG") else logging.INFO)
    outcome = SimpleNamespace(attacked=False)
    status: int | str | None = 2
    command_line = _adjusted(typer.main.get_command(app))
    secrets = secrets_in(sys.argv[1:] if arguments is None else arguments)
    if secrets:
        command_line.rich_markup_mode = None  # Typer's box around a usage error would break a secret across lines.
    with redacted_output(secrets):
        try:
            command_line(arguments, prog_name="patchcanary", obj=outcome)
        except SystemExit as stop:
            # Typer and Rich exit 1 on a closed pipe.
            status = 2 if stop.code == 1 else stop.code
        except Exception as error:
            log.debug("The command failed", exc_info=True)
            tell(f"error: {printable(_explain(error))}")
    if not _flush_output():
        status = 2
    sys.exit(1 if outcome.attacked else status)


def _adjusted(command: Any, names: tuple[str, ...] = ()) -> Any:
    """The command and those below it, with the changes that Typer has no setting for."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # Otherwise the help shows "<bool>", as if the flag took a value.
    if names and names[0] in _NEED_PYTORCH and command.callback:
        command.callback = partial(_run_with_pytorch, " ".join(names), command.callback)
    for name, child in getattr(command, "commands", {}).items():
        _adjusted(child, (*names, name))
    return command


def _run_with_pytorch(name: str, callback: Callable[..., None], /, **options: Any) -> None:
    require_pytorch(f"`patchcanary {name}`")
    callback(**options)


def _flush_output() -> bool:
    """Whether all results were written. A stream that fails is closed, or Python would retry it and exit with 120."""
    is_written = True
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            is_written &= stream is sys.stderr
            with suppress(OSError):
                stream.close()
    return is_written


def _explain(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{str(problem['loc'][-1]).replace('_', '-')} cannot be {problem['input']}: {problem['msg'].lower()}"
    if cause := shortage(error):
        return cause
    if isinstance(error, PatchcanaryError | OSError):
        return first_line(error)
    return f"internal {type(error).__name__}: {first_line(error)} (set PATCHCANARY_DEBUG=1 for the traceback)"
