"""`patchcanary incidents`."""

import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from patchcanary.cli.options import AsJson
from patchcanary.cli.terminal import print_table, printable, tell
from patchcanary.watch.wording import local_time

if TYPE_CHECKING:
    from patchcanary.watch.store.incidents import Incident

Out = Annotated[Path, Option(metavar="DIR", help="The --out folder of `watch`.")]
IncidentId = Annotated[str, Argument(metavar="INCIDENT", help="An id from `incidents list`.")]

_DEFAULT_OUT = Path("patchcanary-watch")

app = Typer(no_args_is_help=True, help="List the incidents that `watch` stored, and dismiss false ones.")


@app.command("list")
def list_incidents(
    out: Out = _DEFAULT_OUT,
    as_json: AsJson = False,
    suppressed: Annotated[bool, Option("--suppressed", help="List what dismissals have silenced instead.")] = False,
) -> None:
    """List the incidents, oldest first."""
    from patchcanary.watch.store.incidents import IncidentStore

    with closing(IncidentStore.existing(out, create=False)) as store:
        incidents, events = ([], store.suppressed()[::-1]) if suppressed else (store.newest()[::-1], [])
    if as_json:
        for line in events or [incident.to_dict() for incident in incidents]:
            print(json.dumps(line))
    elif incidents:
        _print_incidents(incidents)
    elif events:
        _print_suppressed(events)
    else:
        tell("Nothing was suppressed." if suppressed else "No incidents.")


@app.command()
def dismiss(incident: IncidentId, out: Out = _DEFAULT_OUT) -> None:
    """Mark a false alarm. The same look at the same place then starts no incident, with no restart."""
    from patchcanary.watch.store.incidents import IncidentStore

    with closing(IncidentStore.existing(out, create=True)) as store:
        found = store.dismiss(incident)
    if found.has_look:
        effect = f"The same look at the same place of {found.started['camera']} will start no incident."
    else:
        effect = "Its picture is no longer kept, so this silences nothing."
    print(printable(f"Dismissed {found.id}. {effect} `patchcanary incidents undo {found.id}` takes it back."))


@app.command()
def undo(incident: IncidentId, out: Out = _DEFAULT_OUT) -> None:
    """Take a dismissal back, and any other that silences the same thing."""
    from patchcanary.watch.store.incidents import IncidentStore

    with closing(IncidentStore.existing(out, create=False)) as store:
        found, lifted = store.get(incident), store.covering(incident)
        store.undo_dismissal(found.id)
    print(f"{found.id} is no longer dismissed." if found.dismissed else f"{found.id} was not dismissed.")
    if others := [other.id for other in lifted if other.id != found.id]:
        print(f"No longer dismissed either, since they silenced the same thing: {', '.join(others)}.")


def _print_incidents(incidents: Sequence["Incident"]) -> None:
    rows = [
        (it.id, local_time(it.started["time"]), it.started["camera"], it.status, str(it.suppressed or ""), it.message)
        for it in incidents
    ]
    print_table(("Incident", "Started", "Camera", "Status", "Suppressed", "What"), rows)


def _print_suppressed(events: Sequence[dict[str, Any]]) -> None:
    rows = [(local_time(event["time"]), event["camera"], event["dismissal"]) for event in events]
    print_table(("Time", "Camera", "Dismissed incident"), rows)
