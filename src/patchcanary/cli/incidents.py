"""`patchcanary incidents`."""

import json
import time
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from patchcanary.cli.options import AsJson
from patchcanary.cli.terminal import print_table, printable, tell
from patchcanary.core.wording import clip_time, local_time, short_path

if TYPE_CHECKING:
    from patchcanary.watch.store.incidents import IncidentStore, StoredIncident

Out = Annotated[Path, Option(metavar="DIR", help="The --out folder of `watch`.")]
IncidentId = Annotated[str, Argument(metavar="INCIDENT", help="An id from `incidents list`.")]

_DEFAULT_OUT = Path("patchcanary-watch")

app = Typer(no_args_is_help=True, help="Review the incidents that `watch` stored, and dismiss false ones.")


@app.command("list")
def list_incidents(
    out: Out = _DEFAULT_OUT,
    as_json: AsJson = False,
    suppressed: Annotated[bool, Option("--suppressed", help="List what dismissals have silenced instead.")] = False,
) -> None:
    """List the incidents, oldest first."""
    with _open(out, create=False) as store:
        incidents, alarms = ([], store.suppressed()[::-1]) if suppressed else (store.all(), [])
    if as_json:
        for line in alarms or [incident.to_dict() for incident in incidents]:
            print(json.dumps(line))
    elif alarms:
        rows = [(_when(alarm), alarm["camera"], alarm["dismissal"]) for alarm in alarms]
        print_table(("When", "Camera", "Dismissed incident"), rows)
    elif incidents:
        print_table(("Incident", "Started", "Camera", "Status", "Suppressed", "What"), map(_incident_row, incidents))
    else:
        tell("Nothing was suppressed." if suppressed else "No incidents.")


@app.command()
def dismiss(incident: IncidentId, out: Out = _DEFAULT_OUT) -> None:
    """Mark a false alarm. The same look at the same place then starts no incident, with no restart."""
    with _open(out, create=True) as store:
        found = store.dismiss(incident)
    if found.look:
        effect = f"The same look at the same place of {found.started['camera']} will start no incident."
    else:
        effect = "Its picture is no longer kept, so this silences nothing."
    print(printable(f"Dismissed {found.id}. {effect} `patchcanary incidents undo {found.id}` takes it back."))


@app.command()
def undo(incident: IncidentId, out: Out = _DEFAULT_OUT) -> None:
    """Take a dismissal back, and any other that silences the same thing."""
    with _open(out, create=False) as store:
        lifted = store.undo_dismissal(found := store.get(incident))
    print(f"{found.id} is no longer dismissed." if found.dismissed else f"{found.id} was not dismissed.")
    if others := [other for other in lifted if other != found.id]:
        print(f"No longer dismissed either, since they silenced the same thing: {', '.join(others)}.")


@app.command()
def serve(
    out: Out = _DEFAULT_OUT,
    web_port: Annotated[int, Option(min=1, max=65535, help="The port to serve the page on.")] = 8080,
    web_host: Annotated[str, Option(help="The address to serve it on.")] = "127.0.0.1",
) -> None:
    """Serve the page of a finished run, until Ctrl-C."""
    from patchcanary.watch.web.server import serve_page

    with suppress(KeyboardInterrupt), serve_page(out, web_host, web_port):
        tell("Press Ctrl-C to close it.")
        while True:
            time.sleep(60)


def _open(out: Path, *, create: bool) -> AbstractContextManager["IncidentStore"]:
    from patchcanary.watch.store.incidents import IncidentStore

    return closing(IncidentStore.existing(out, create=create))


def _incident_row(incident: "StoredIncident") -> tuple[str, ...]:
    line = incident.to_dict()
    return incident.id, _when(line), line["camera"], incident.status, str(incident.suppressed or ""), line["message"]


def _when(event: dict[str, Any]) -> str:
    """An event's file and position if it comes from a recording, and else its time."""
    if event.get("position") is None:
        return local_time(event["time"])
    return f"{short_path(event['file'])} at {clip_time(event['position'])}"
