"""`patchcanary watch`."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text
from typer import Argument, Context, Exit, Option

from patchcanary.cli.options import (
    AsJson,
    Checks,
    DetectorOptions,
    FalseAlarms,
    GuardPath,
    OptionalSeed,
    Protect,
    with_detector,
)
from patchcanary.cli.terminal import printable, show_progress

if TYPE_CHECKING:
    from patchcanary.watch.events import Event
    from patchcanary.watch.loop import Watch
    from patchcanary.watch.post import Post

_COLOURS = {"clean": "green", "attacked": "bold red", "ended": "dim"}


@with_detector
def watch(
    model: DetectorOptions,
    context: Context,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...|CONFIG.toml", help="Videos, rtsp:// addresses or webcam numbers.")
    ],
    guard: GuardPath = None,
    as_json: AsJson = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the log and evidence. Default: patchcanary-watch.")
    ] = None,
    fps: Annotated[float | None, Option(help="Check about this many frames a second of each, at random.")] = None,
    video: Annotated[bool, Option("--video", help="Also write an annotated video of each camera.")] = False,
    webhook: Annotated[str | None, Option(metavar="URL", help="POST each event here.")] = None,
    mqtt: Annotated[str | None, Option(metavar="URL", help="Publish events to mqtt://USER:PASSWORD@HOST.")] = None,
    metrics_port: Annotated[int | None, Option(help="Serve /metrics and /health on loopback.")] = None,
    checks: Checks = None,
    protect: Protect = None,
    false_alarms: FalseAlarms = None,
    seed: OptionalSeed = None,
) -> None:
    """Turn cameras and video into incidents. On files it exits 1 after one, and 2 if any part went unchecked."""
    from patchcanary.guard.guard import Guard
    from patchcanary.watch.config import read_config
    from patchcanary.watch.loop import Watch

    given: dict[str, object] = {
        "guard": guard,
        "out": out,
        "fps": fps,
        "webhook": webhook,
        "mqtt": mqtt,
        "metrics_port": metrics_port,
    }
    given |= {"video": video or None, "checks": checks, "protect": protect or None, "false_alarms": false_alarms}
    config = read_config(sources, {key: it for key, it in given.items() if it is not None})
    detector = replace(model, **{key: it or getattr(config, key) for key, it in vars(model).items()}).load()
    loaded = Guard.load(
        detector,
        config.guard,
        checks=config.checks,
        protect=config.protect,
        false_alarms=config.false_alarms,
        seed=seed,
    )

    def show(event: "Event") -> None:
        print(event.line() if as_json else printable(_describe(event)), flush=True)

    with ExitStack() as stack:
        with show_progress() as progress:
            running = Watch(loaded, config, show, progress)
            stack.enter_context(_stopped_by_signals(running))
            stack.enter_context(running)
        with _showing_status(running.posts):
            running.run()
    # A signal is how a live run ends. A file that it cuts short has not been checked.
    if not (running.stopped and any(post.reader.is_live for post in running.posts)):
        context.obj.attacked = any(post.counts["incident_started"] for post in running.posts)
        whole = (it.reader.finished and not (it.reader.error or it.counts["unchecked"]) for it in running.posts)
        raise Exit(0 if all(whole) else 2)


@contextmanager
def _stopped_by_signals(running: "Watch") -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        running.stop()
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait.

    before = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _showing_status(posts: Sequence["Post"]) -> Iterator[None]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield
        return
    # Lines for a pipe or a file must not be drawn on the terminal instead.
    options = {"refresh_per_second": 2, "redirect_stdout": Console().is_terminal}
    with Live(get_renderable=lambda: status_table(posts), console=console, **options):  # type: ignore[arg-type]
        yield


def status_table(posts: Sequence["Post"]) -> Table:
    table = Table("Camera", "Status", "Checks/s", "Frames", "Incidents", "", box=None)
    for post in posts:
        status = Text(post.status, _COLOURS.get(post.status, "yellow"))
        counts = f"{post.rate:.1f}", str(post.reader.received), str(post.counts["incident_started"])
        table.add_row(Text(post.name), status, *counts, Text(post.reader.error or ""))
    return table


def _describe(event: "Event") -> str:
    shown = {key: value for key, value in event.details.items() if value is not None and key not in ("frame", "score")}
    details = ", ".join(f"{key} {' '.join(map(str, it)) if isinstance(it, list) else it}" for key, it in shown.items())
    name = event.name.upper() if event.name == "incident_started" else event.name
    return "  ".join(filter(None, (f"{event.time.astimezone():%H:%M:%S}", event.camera, name, details)))
