"""What `watch` shows in the terminal: a line for each event, the cameras' status, and a summary of the files."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from patchcanary.cli.terminal import print_table, printable
from patchcanary.core.wording import clip_time, counted
from patchcanary.ops.pixels import shape_of
from patchcanary.watch.wording import place_in_words

if TYPE_CHECKING:
    from patchcanary.monitor.events import Event
    from patchcanary.watch.feed import Feed

_COLOURS = {"clean": "green", "attacked": "bold red", "ended": "dim"}


@dataclass
class _Row:
    """One incident of a file, in words."""

    start: str
    end: str
    where: str
    what: str
    incident: str


class Display:
    """Prints events. A file's are timed as in its clip, and its incidents are kept for `sum_up`."""

    def __init__(self, *, as_json: bool) -> None:
        self.cameras: Sequence[Feed] = ()
        self._as_json = as_json
        self._rows: defaultdict[str, dict[str, _Row]] = defaultdict(dict)

    def show(self, event: "Event") -> None:
        """Print one line, which says what happened before any detail."""
        camera = next((it for it in self.cameras if it.name == event.camera), None)
        time, where = f"{event.time.astimezone():%H:%M:%S}", ""
        if event.name == "incident_started" and camera and camera.latest and camera.latest.image is not None:
            where = place_in_words(event.details["box"], shape_of(camera.latest.image))
        if camera and not camera.reader.is_live and event.details.get("reason") != "interrupted":
            time = clip_time(camera.reader.position_of(event.details.get("video_time")))
            rows, incident = self._rows[camera.name], event.details.get("incident", "")
            if event.name == "incident_started":
                rows[incident] = _Row(time, "", where, event.message, incident)
            elif incident in rows:
                rows[incident].end = time
        line = "  ".join(filter(None, (time, event.camera, _describe(event, where))))
        print(event.line() if self._as_json else printable(line), flush=True)

    def sum_up(self) -> None:
        """For each file: when and where something was hidden, and what went unchecked."""
        file = sys.stderr if self._as_json else sys.stdout
        for camera in (it for it in self.cameras if not it.reader.is_live):
            count, suppressed = camera.counts["incident_started"], camera.counts["alarm_suppressed"]
            found = counted(count, "incident") if count else "no incident"
            found += f", {counted(notices, 'notice')}" if (notices := camera.counts["object_missed"]) else ""
            found += f", {counted(suppressed, 'alarm')} suppressed by a dismissal" if suppressed else ""
            print(f"\n{printable(f'{camera.name}: {found}. {_coverage(camera)}')}", file=file)
            if rows := self._rows[camera.name].values():
                print_table(("From", "To", "Where", "What", "Incident"), map(astuple, rows), file)


@contextmanager
def showing_status(cameras: Sequence["Feed"]) -> Iterator[None]:
    """Keep a table of the cameras at the bottom of the terminal, if there is one."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield
        return
    # Lines for a pipe or a file must not be drawn on the terminal instead.
    options = {"refresh_per_second": 2, "redirect_stdout": Console().is_terminal, "transient": True}
    with Live(get_renderable=lambda: status_table(cameras), console=console, **options):  # type: ignore[arg-type]
        yield


def status_table(cameras: Sequence["Feed"]) -> Table:
    """One row for each camera, with a bar while it learns or reads a file."""
    table = Table("Camera", "Status", "Checks/s", "Frames", "Incidents", "", "", box=None)
    for camera in cameras:
        status = Text(camera.status, _COLOURS.get(camera.status, "yellow"))
        counts = f"{camera.rate:.1f}", str(camera.reader.received), str(camera.counts["incident_started"])
        done = camera.share_learned if camera.is_learning else camera.reader.share_done
        if camera.reader.error or done is None:
            table.add_row(Text(camera.name), status, *counts, Text(camera.reader.error or ""))
        else:
            table.add_row(Text(camera.name), status, *counts, ProgressBar(1, done, width=16), f"{done:.0%}")
    return table


def _coverage(camera: "Feed") -> str:
    counts, reader = camera.counts, camera.reader
    checked = counts["clean"] + counts["attacked"]
    text = f"Checked {checked} of {counted(reader.received, 'frame')}, in {clip_time(reader.position)} of video."
    gaps = [f"{counted(counts[kind], 'frame')} {kind}" for kind in ("unchecked", "blind") if counts[kind]]
    if reader.error or camera.status != "ended":
        gaps.append(reader.error or "it was stopped before the end")
    if not camera.was_checked_whole:
        text += f" NOT ALL WAS CHECKED: {'; '.join(gaps) or 'it shows nothing'}."
    return text


def _describe(event: "Event", where: str) -> str:
    details, text, notes = event.details, event.message, []
    if event.name == "incident_started":
        text = f"INCIDENT: {text}, at the {where} of the picture" if where else f"INCIDENT: {text}"
        notes = [f"checks {', '.join(details['checks'])}"] if details["checks"] else []
        notes += [f"evidence {details['evidence']}"] if details["evidence"] else []
    if incident := details.get("incident") or details.get("dismissal"):
        text += f" ({'; '.join([f'incident {incident}', *notes])})"
    return text
