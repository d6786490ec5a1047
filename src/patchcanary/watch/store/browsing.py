"""The questions that the page asks of the store. None of them writes."""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice

from patchcanary.core.errors import PatchcanaryError
from patchcanary.watch.store.database import StoreError
from patchcanary.watch.store.incidents import Incident, IncidentStore

Period = tuple[datetime, datetime]

_IS_OPEN = "ended IS NULL AND dismissed IS NULL"
# Without `json_valid`, one damaged row would fail the whole query.
_CAMERA, _TIME = (f"iif(json_valid(started), json_extract(started, '$.{key}'), NULL)" for key in ("camera", "time"))


def open_incidents(store: IncidentStore) -> list[Incident]:
    """Those that have neither ended nor been dismissed, the newest first."""
    return list(_select(store, f"{_IS_OPEN} ORDER BY number DESC"))


def earlier_incidents(
    store: IncidentStore, most: int, *, camera: str | None, period: Period | None, before: float | None
) -> list[Incident]:
    """Those that are not open, the newest first: of `camera`, started in `period`, and numbered under `before`."""
    since, until = (time.isoformat() for time in period) if period else (None, None)
    condition = f"""NOT ({_IS_OPEN}) AND (?1 IS NULL OR number < ?1) AND (?2 IS NULL OR {_CAMERA} = ?2)
        AND (?3 IS NULL OR julianday({_TIME}) >= julianday(?3) AND julianday({_TIME}) < julianday(?4))"""
    return list(islice(_select(store, f"{condition} ORDER BY number DESC", before, camera, since, until), most))


def dismissals_in_force(store: IncidentStore) -> list[Incident]:
    """The dismissed incidents that silence something, the latest dismissal first."""
    return list(_select(store, "dismissed IS NOT NULL AND look IS NOT NULL ORDER BY dismissed DESC"))


def camera_names(store: IncidentStore) -> set[str]:
    """Every camera that has an incident, whether or not it is still watched."""
    rows = store.database.execute(f"SELECT DISTINCT {_CAMERA} FROM incidents")
    return {row[0] for row in rows if isinstance(row[0], str)}


def _select(store: IncidentStore, condition: str, *values: object) -> Iterator[Incident]:
    for row in store.database.execute(f"SELECT id FROM incidents WHERE {condition}", *values):
        try:
            yield store.get(row["id"])
        except StoreError:
            raise
        except PatchcanaryError:  # The store passes over a damaged row, and warns of it.
            continue
