"""The command line's entry point, and the one place where errors become exit statuses."""

import logging
import os
import sys
from importlib.metadata import version
from types import SimpleNamespace
from typing import Annotated

import typer
from pydantic import ValidationError

from patchcanary.cli import attack, bench, demo, fit, scan, watch
from patchcanary.cli.terminal import NoteHandler, printable, tell
from patchcanary.core.errors import PatchcanaryError, first_line

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (demo.demo, scan.scan, watch.watch, fit.fit, bench.bench, fit.train_segmenter):
    app.command()(command)
app.add_typer(attack.app, name="attack")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"patchcanary {version('patchcanary')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Guard an unmodified object detector against adversarial patches."""


def main(arguments: list[str] | None = None) -> None:
    """Every failure exits 2, because 1 means "attacked"."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log = logging.getLogger("patchcanary")
    log.handlers = [NoteHandler()]
    log.setLevel(logging.DEBUG if os.environ.get("PATCHCANARY_DEBUG") else logging.INFO)
    outcome = SimpleNamespace(attacked=False)
    status: int | str | None = 2
    try:
        app(arguments, prog_name="patchcanary", obj=outcome)
    except SystemExit as stop:
        # Typer and Rich exit 1 on a closed pipe.
        status = 2 if stop.code == 1 else stop.code
    except Exception as error:
        log.debug("The command failed", exc_info=True)
        tell(f"error: {printable(_explain(error))}")
    sys.exit(1 if outcome.attacked else status)


def _explain(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{str(problem['loc'][-1]).replace('_', '-')} cannot be {problem['input']}: {problem['msg'].lower()}"
    if isinstance(error, PatchcanaryError | OSError):
        return first_line(error)
    return f"internal {type(error).__name__}: {first_line(error)} (set PATCHCANARY_DEBUG=1 for the traceback)"
