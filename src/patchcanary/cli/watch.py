"""`patchcanary watch`."""

import atexit
import faulthandler
import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from patchcanary.cli.incidents import serve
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
from patchcanary.cli.terminal import tell

if TYPE_CHECKING:
    from patchcanary.guard.guard import Guard
    from patchcanary.watch.config import WatchConfig
    from patchcanary.watch.loop import Watch

_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGBREAK")
_LONGEST_FREEZE_SECONDS = 30
_STANDARD_ERROR = 2


@with_detector
def watch(
    model: DetectorOptions,
    context: Context,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...|CONFIG.toml", help="Videos, folders, rtsp:// addresses or webcams.")
    ],
    camera: Annotated[str | None, Option(metavar="NAME", help="Read the files in order, as one camera.")] = None,
    guard: GuardPath = None,
    as_json: AsJson = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the log, incidents and evidence. Default: patchcanary-watch.")
    ] = None,
    fps: Annotated[float | None, Option(help="Frames to check a second. Default for files: 6.")] = None,
    video: Annotated[bool, Option("--video", help="Also write an annotated video of each camera.")] = False,
    video_megabytes: Annotated[float | None, Option(help="The most that --video keeps. Default: 5000.")] = None,
    ca_file: Annotated[Path | None, Option(metavar="PEM", help="Trust these certificates for the cameras.")] = None,
    notify: Annotated[
        list[str] | None, Option(metavar="APPRISE_URL", help="Alert a phone, as ntfys://HOST/TOPIC. May be repeated.")
    ] = None,
    notify_notices: Annotated[bool, Option("--notify-notices", help="Also send --notify the notices.")] = False,
    webhook: Annotated[str | None, Option(metavar="URL", help="POST each event here.")] = None,
    mqtt: Annotated[str | None, Option(metavar="URL", help="Publish events to mqtt://USER:PASSWORD@HOST.")] = None,
    mqtt_ca_file: Annotated[Path | None, Option(metavar="PEM", help="Trust these for mqtts://.")] = None,
    home_assistant: Annotated[
        bool, Option("--home-assistant", help="Announce sensors and evidence pictures on --mqtt.")
    ] = False,
    frigate: Annotated[str | None, Option(metavar="URL", help="Put incidents on this Frigate's timeline.")] = None,
    web_port: Annotated[int | None, Option(help="Serve the page of cameras and incidents. It needs a token.")] = None,
    web_host: Annotated[str | None, Option(help="The address to serve it on. Default: 127.0.0.1.")] = None,
    metrics_port: Annotated[int | None, Option(help="Serve /metrics and /health on loopback.")] = None,
    checks: Checks = None,
    protect: Protect = None,
    false_alarms: FalseAlarms = None,
    seed: OptionalSeed = None,
) -> None:
    """Turn cameras and video into incidents. On files it exits 1 after one, and 2 if any part went unchecked."""
    given = locals() | asdict(model)
    from patchcanary.watch.config import WatchConfig, read_config
    from patchcanary.watch.sinks.frigate import as_frigate_sees

    # An option that was not given must leave the TOML file's key of the same name alone.
    keys = [*WatchConfig.model_fields, *asdict(model)]
    options = {key: given[key] for key in keys if given.get(key) not in (None, []) and given[key] is not False}
    config = read_config(sources, options, DetectorOptions, camera)
    model = DetectorOptions(**config.model_dump(include=set(asdict(model))))
    settings = config.model_dump(include={"checks", "protect", "false_alarms"})
    loaded = model.load_guard(config.guard, as_frigate_sees if config.frigate else None, seed=seed, **settings)
    _run(loaded, config, context, as_json=as_json)


def _run(guard: "Guard", config: "WatchConfig", context: Context, *, as_json: bool) -> None:
    from patchcanary.cli.watch_display import Display, showing_status
    from patchcanary.watch.loop import Watch

    display, status = Display(as_json=as_json), 2
    running = Watch(guard, config, display.show)
    # A model's runtime may wait on exit for the threads of a hung check, or crash. Everything is written by then.
    atexit.register(lambda: running.is_checking and os._exit(1 if context.obj.attacked else status))
    with _stopped_by_signals(running), _ended_if_frozen(_LONGEST_FREEZE_SECONDS), running:
        with showing_status(running.feeds) as progress:
            running.run(progress)
        # A signal is how a live run ends. A recording that a signal cuts short has not been checked.
        if running.stopped_at and not all(feed.recording for feed in running.feeds):
            status = 0
        else:
            context.obj.attacked = any(feed.counts["incident_started"] for feed in running.feeds)
            status = 0 if all(feed.was_checked_whole for feed in running.feeds) else 2
    with suppress(OSError):  # A closed pipe must not change the exit status.
        display.sum_up(running.feeds)
    if config.web_port and not running.stopped_at:
        if sys.stdout.isatty():
            serve(config.out, config.web_port, config.web_host)
        else:
            tell(f"To open the page again: patchcanary incidents serve --out {shlex.quote(str(config.out))}")
    raise Exit(status)


@contextmanager
def _stopped_by_signals(running: "Watch") -> Iterator[None]:
    hang_up = getattr(signal, "SIGHUP", None)

    def stop(number: int, _: object) -> None:
        running.stop()
        # A second signal kills at once, except a hang-up, which a closing terminal sends twice.
        if number != hang_up:
            signal.signal(number, signal.SIG_DFL)

    numbers = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
    if hang_up and signal.getsignal(hang_up) == signal.SIG_IGN:  # nohup has turned it off.
        numbers.remove(hang_up)
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


@contextmanager
def _ended_if_frozen(seconds: float) -> Iterator[None]:
    """End the process with a traceback once no Python code has run for this long.

    Native code that hangs while it holds the interpreter's lock stops every other thread and every signal handler.
    """
    finished = threading.Event()

    def keep_postponing() -> None:
        while not finished.is_set():
            faulthandler.dump_traceback_later(seconds, exit=True, file=_STANDARD_ERROR)
            finished.wait(1)
        faulthandler.cancel_dump_traceback_later()

    thread = threading.Thread(target=keep_postponing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
