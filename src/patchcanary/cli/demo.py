"""`patchcanary demo`: `watch` on a shipped clip, and then the review of its incident."""

import shlex
import sys
import tempfile
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from patchcanary.cli.options import DEFAULT_DETECTOR, DetectorOptions, GuardPath, Notify, with_detector
from patchcanary.cli.terminal import printable, show_progress, tell
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS

if TYPE_CHECKING:
    from patchcanary.monitor.events import Event

CLIP = ASSETS / "demo.mp4"
_EVERY_FRAME = 1000
"""A rate of checks that skips no frame of the clip."""


@with_detector
def demo(
    model: DetectorOptions,
    notify: Notify = None,
    out: Annotated[Path, Option(metavar="DIR", help="Each run gets a folder in this one.")] = Path("patchcanary-demo"),
    guard: GuardPath = None,
) -> None:
    """Watch a short clip in which a patch hides someone, and open the incident's review in a browser."""
    from patchcanary.cli.watch import Display, status_table
    from patchcanary.watch.config import read_config
    from patchcanary.watch.loop import Watch
    from patchcanary.watch.web.server import require_web_libraries

    require_web_libraries()
    config = read_config([str(CLIP)], {"fps": _EVERY_FRAME, "notify": notify or []})
    tell(printable(f"Loading {model.detector or f'{DEFAULT_DETECTOR}, which is a download of 170 MB the first time'}"))
    loaded = model.load_guard(guard, seed=0)
    # In a folder of an earlier run, a dismissal would suppress the incident.
    out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=out))
    display, incidents = Display(as_json=False), []

    def show(event: "Event") -> None:
        if event.name == "incident_started":
            incidents.append(event.details["incident"])
            display.show(event)

    tell("In the clip, someone walks through a room, and after two seconds holds up an adversarial patch.")
    with (
        Watch(loaded, config.model_copy(update={"out": folder}), show) as watch,
        show_progress(lambda: status_table(watch.feeds)) as progress,
    ):
        watch.run(progress)
    if not incidents:
        raise PatchcanaryError("there was no incident: the clip's patch is made for DETR, YOLOv8n and YOLO11n")
    if sys.stdout.isatty():
        _review(folder, incidents[0])
    print(printable(f"To review it later: patchcanary incidents serve --out {shlex.quote(str(folder))}"))


def _review(folder: Path, incident: str) -> None:
    """Serve the page and open the incident in a browser, until Ctrl-C. Each link signs in once, so two are made."""
    from patchcanary.watch.web.server import serve_page

    with suppress(KeyboardInterrupt), serve_page(folder) as link_to:
        print(f"Opening {link_to(f'incidents/{incident}')}\nPress Ctrl-C to end the demo.", flush=True)
        webbrowser.open(link_to(f"incidents/{incident}"))
        while True:
            time.sleep(60)
