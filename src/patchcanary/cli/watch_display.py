"""What `watch` shows in the terminal: a line for each event, the cameras' status, and a summary of the recordings."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.markup import escape
from rich.progress import Progress as ProgressBar
from rich.table import Table
from rich.text import Text

from patchcanary.cli.terminal import print_table, printable, show_progress
from patchcanary.core.progress import Progress
from patchcanary.core.wording import clip_time, counted, place_in_words, short_path
from patchcanary.monitor.events import Event
from patchcanary.watch.feed import Feed
from patchcanary.watch.readers import FileReader

_COLOURS = {"clean": "green", "attacked": "bold red"}


class Display:
    """Prints events, and remembers the incidents of recordings for `sum_up`."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._rows: defaultdict[str | None, dict[str, list[str]]] = defaultdict(dict)
        """By camera and incident: the cells of a row of the summary."""

    def show(self, event: Event) -> None:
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

    def sum_up(self, feeds: Sequence[Feed]) -> None:
        """Print for each recording its incidents and what went unchecked. The quiet recordings come first."""
        file = sys.stderr if self._as_json else sys.stdout
        for feed in sorted(feeds, key=lambda feed: (bool(self._rows[feed.name]), not feed.was_checked_whole)):
            if feed.recording:
                print(f"\n{printable(_summary(feed, feed.recording))}", file=file)
                if rows := self._rows[feed.name].values():
                    print_table(("From", "To", "Where", "What", "Incident"), rows, file)


@contextmanager
def showing_status(feeds: Sequence[Feed]) -> Iterator[Progress]:
    """Keep a table of the cameras and a progress bar at the bottom of the terminal. A log gets progress as lines."""
    if not (console := Console(stderr=True)).is_terminal:
        with show_progress() as progress:
            yield progress
        return
    bar = ProgressBar(console=console)
    task = bar.add_task("", total=1, visible=False)
    # Events that go to a pipe or a file must not be drawn on the terminal instead.
    options: dict[str, Any] = {"refresh_per_second": 2, "redirect_stdout": Console().is_terminal, "transient": True}
    with Live(get_renderable=lambda: Group(status_table(feeds), bar), console=console, **options):
        yield lambda stage, share: bar.update(task, description=escape(stage), completed=share, visible=share < 1)


def status_table(feeds: Sequence[Feed]) -> Table:
    """One row for each live camera, and for each recording that is being read."""
    table = Table("Camera", "Status", "Checks/s", "Frames", "Incidents", "", box=None)
    for feed in feeds:
        if feed.is_active:
            status = Text(feed.status, _COLOURS.get(feed.status, "yellow"))
            counts = f"{feed.rate:.1f}", str(feed.reader.received), str(feed.counts["incident_started"])
            table.add_row(Text(feed.name), status, *counts, Text(feed.problem or ""))
    return table


def _summary(feed: Feed, reader: FileReader) -> str:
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
