"""`patchcanary watch`, with its events, status and summary in the terminal, and `notify-test` for its phones."""

import atexit
import faulthandler
import os
import shlex
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from rich.text import Text
from typer import Argument, Context, Exit, Option

from patchcanary.cli import options
from patchcanary.cli.incidents import serve
from patchcanary.cli.options import DetectorOptions, with_detector
from patchcanary.cli.terminal import print_table, printable, show_progress, tell
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.core.wording import clip_time, counted, place_in_words, short_path

if TYPE_CHECKING:
    from patchcanary.guard.guard import Guard
    from patchcanary.monitor.events import Event
    from patchcanary.watch.config import WatchConfig
    from patchcanary.watch.feed import Feed
    from patchcanary.watch.loop import Watch
    from patchcanary.watch.readers import FileReader

_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGBREAK")
_LONGEST_FREEZE_SECONDS = 30
_STANDARD_ERROR = 2

_COLOURS = {"clean": "green", "attacked": "bold red"}


@with_detector
def watch(
    model: DetectorOptions,
    context: Context,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...|CONFIG.toml", help="Videos, folders, rtsp:// addresses or webcams.")
    ],
    camera: Annotated[str | None, Option(metavar="NAME", help="Read the files in order, as one camera.")] = None,
    guard: options.GuardPath = None,
    as_json: options.AsJson = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the log, incidents and evidence. Default: patchcanary-watch.")
    ] = None,
    fps: Annotated[float | None, Option(help="Frames to check a second. Default for files: 6.")] = None,
    video: Annotated[bool, Option("--video", help="Also write an annotated video of each camera.")] = False,
    video_megabytes: Annotated[float | None, Option(help="The most that --video keeps. Default: 5000.")] = None,
    ca_file: Annotated[Path | None, Option(metavar="PEM", help="Trust these certificates for the cameras.")] = None,
    notify: options.Notify = None,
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
    checks: options.Checks = None,
    protect: options.Protect = None,
    false_alarms: options.FalseAlarms = None,
    seed: options.OptionalSeed = None,
) -> None:
    """Turn cameras and video into incidents. On files it exits 1 after one, and 2 if any part went unchecked."""
    given = locals() | asdict(model)
    from patchcanary.watch.config import WatchConfig, read_config
    from patchcanary.watch.sinks.frigate import as_frigate_sees

    # An option that was not given must leave the TOML file's key of the same name alone.
    keys = [*WatchConfig.model_fields, *asdict(model)]
    chosen = {key: given[key] for key in keys if given.get(key) not in (None, []) and given[key] is not False}
    config = read_config(sources, chosen, DetectorOptions, camera)
    model = DetectorOptions(**config.model_dump(include=set(asdict(model))))
    settings = config.model_dump(include={"checks", "protect", "false_alarms"})
    loaded = model.load_guard(config.guard, as_frigate_sees if config.frigate else None, seed=seed, **settings)
    _run(loaded, config, context, as_json=as_json)


def _run(guard: "Guard", config: "WatchConfig", context: Context, *, as_json: bool) -> None:
    from patchcanary.watch.loop import Watch

    display, status = Display(as_json=as_json), 2
    running = Watch(guard, config, display.show)
    # A model's runtime may wait on exit for the threads of a hung check, or crash. Everything is written by then.
    atexit.register(lambda: running.is_checking and os._exit(1 if context.obj.attacked else status))
    with _stopped_by_signals(running), _ended_if_frozen(_LONGEST_FREEZE_SECONDS), running:
        with show_progress(lambda: status_table(running.feeds)) as progress:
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


class Display:
    """Prints events, and remembers the incidents of recordings for `sum_up`."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._rows: defaultdict[str | None, dict[str, list[str]]] = defaultdict(dict)
        """By camera and incident: the cells of a row of the summary."""

    def show(self, event: "Event") -> None:
        """Print one line, which says what happened before any detail."""
        details, text, notes = event.details, event.message, []
        time, incident = f"{event.time.astimezone():%H:%M:%S}", details.get("incident") or details.get("dismissal")
        if "position" in details and details.get("reason") != "interrupted":
            file = "" if Path(details["file"]).stem == event.camera else f"{short_path(details['file'])} at "
            time = file + clip_time(details["position"])
        if event.name == "incident_started":
            where = place_in_words(details["box"], details["frame_size"])
            text = f"INCIDENT: {text}, at the {where} of the picture"
            notes += [f"checks {', '.join(details['checks'])}"] if details["checks"] else []
            notes += [f"evidence {short_path(details['evidence'])}"] if details["evidence"] else []
            if "position" in details:
                self._rows[event.camera][details["incident"]] = [time, "", where, event.message, details["incident"]]
        elif event.name == "object_missed":
            text = f"notice: {text}"
        elif event.name == "incident_ended" and (row := self._rows[event.camera].get(details["incident"])):
            row[1] = time
        text += f" ({'; '.join([f'incident {incident}', *notes])})" if incident else ""
        line = "  ".join(filter(None, (time, event.camera, text)))
        print(event.line() if self._as_json else printable(line), flush=True)

    def sum_up(self, feeds: "Sequence[Feed]") -> None:
        """Print for each recording its incidents and what went unchecked. The quiet recordings come first."""
        file = sys.stderr if self._as_json else sys.stdout
        for feed in sorted(feeds, key=lambda feed: (bool(self._rows[feed.name]), not feed.was_checked_whole)):
            if feed.recording:
                print(f"\n{printable(_summary(feed, feed.recording))}", file=file)
                if rows := self._rows[feed.name].values():
                    print_table(("From", "To", "Where", "What", "Incident"), rows, file)


def status_table(feeds: "Sequence[Feed]") -> Table:
    """One row for each live camera, and for each recording that is being read."""
    table = Table("Camera", "Status", "Checks/s", "Frames", "Incidents", "", box=None)
    for feed in feeds:
        if feed.is_active:
            status = Text(feed.status, _COLOURS.get(feed.status, "yellow"))
            counts = f"{feed.rate:.1f}", str(feed.reader.received), str(feed.counts["incident_started"])
            table.add_row(Text(feed.name), status, *counts, Text(feed.problem or ""))
    return table


def _summary(feed: "Feed", reader: "FileReader") -> str:
    counts = feed.counts
    found = counted(counts["incident_started"], "incident") if counts["incident_started"] else "no incident"
    found += f", {counted(notices, 'notice')}" if (notices := counts["object_missed"]) else ""
    found += f", {counted(alarms, 'alarm')} suppressed by a dismissal" if (alarms := counts["alarm_suppressed"]) else ""
    checked = f"{counts['clean'] + counts['attacked']} of {counted(reader.received, 'frame')}"
    files = f" in {len(reader.files)} files" if len(reader.files) > 1 else ""
    text = f"{feed.name}: {found}. Checked {checked}, in {clip_time(reader.seconds)} of video{files}."
    gaps = [f"{counted(counts[kind], 'frame')} {kind}" for kind in ("unchecked", "blind") if counts[kind]]
    gaps += [f"{short_path(file)}: {reason}" for file, reason in reader.unreadable]
    if feed.status != "ended":
        gaps.append(reader.error or "it was stopped before the end")
    return text if feed.was_checked_whole else f"{text} NOT ALL WAS CHECKED: {'; '.join(gaps) or 'it shows nothing'}."


def notify_test(
    targets: Annotated[
        list[str], Argument(metavar="APPRISE_URL...|CONFIG.toml", help="Addresses, or a `watch` file with `notify`.")
    ],
) -> None:
    """Send a test message with a picture to each phone that `watch` would alert."""
    from patchcanary.watch.sinks.delivery import Phone

    has_failed = False
    for number, address in enumerate(_addresses(targets), 1):
        try:
            Phone(address).send("patchcanary: a test", "Alerts arrive here, with a picture.", ASSETS / "person.jpg")
            print(f"Address {number}: sent.")
        except PatchcanaryError as error:
            tell(f"error: address {number}: {error}")
            has_failed = True
    raise Exit(2 if has_failed else 0)


def _addresses(targets: list[str]) -> list[str]:
    from patchcanary.watch.config import phone_address, read_config

    if "://" not in targets[0] and targets[0].lower().endswith(".toml"):
        if not (addresses := read_config(targets, {}, DetectorOptions).notify):
            raise PatchcanaryError(f'{targets[0]} has no address: add notify = ["APPRISE_URL"]')
        return addresses
    try:
        return [phone_address(target) for target in targets]
    except ValueError as error:
        raise PatchcanaryError(f"an address {error}") from None
