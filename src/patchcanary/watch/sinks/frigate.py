"""Each incident as an event on Frigate's timeline, through its HTTP API."""

import json
import ssl
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from urllib.parse import quote

from patchcanary.monitor.events import Event
from patchcanary.watch.sinks.delivery import Refused
from patchcanary.watch.sinks.http import Answer, JsonClient
from patchcanary.watch.store.database import Database

_LABEL = "patch"
_LATE = timedelta(seconds=30)
_TRIES_TO_END = 5
_ADVICE: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "check the user and password in the frigate address",
    HTTPStatus.FORBIDDEN: "the user needs the admin role",
}


class Frigate:
    """Call it with an event. `cameras` maps our cameras' names to Frigate's, where they differ.

    The ids that Frigate gives are kept in `database`, so that a later run can end what a killed one created.
    """

    def __init__(self, address: str, cameras: Mapping[str, str], database: Database, tls: ssl.SSLContext) -> None:
        self._client = JsonClient(address.rstrip("/").removesuffix("/api"), tls, "give frigate_ca_file or frigate_pin")
        self._cameras, self._database = cameras, database
        self._created: dict[str, str] = {}
        self._failed_endings = 0

    def __call__(self, event: Event) -> None:
        """Raises `PatchcanaryError` if the event should be tried again."""
        if event.name == "incident_started" and not self._frigate_id(event):
            self._create(event)
        elif event.name == "incident_ended" and (frigate_id := self._frigate_id(event)):
            self._end(frigate_id)

    def _frigate_id(self, event: Event) -> str | None:
        incident = event.details["incident"]
        return self._created.get(incident) or self._database.note(f"frigate {incident}")

    def _create(self, event: Event) -> None:
        camera = self._cameras.get(str(event.camera), str(event.camera))
        sub_label = f"hidden {event.details.get('label') or 'object'}"
        # Frigate dates an event when it hears of it.
        if datetime.now(UTC) - event.time > _LATE:
            sub_label += f" at {event.time:%Y-%m-%d %H:%M:%S} UTC"
        # Without a duration of null, Frigate ends the event after 30 seconds.
        body = {"sub_label": sub_label, "score": event.details["score"], "duration": None, "include_recording": True}
        answer = self._send("POST", f"/api/events/{quote(camera, safe='')}/{_LABEL}/create", body)
        if answer.status == HTTPStatus.NOT_FOUND:
            raise Refused(f"it has no camera {camera!r}: give the camera a frigate_camera")
        answer.require_success(_ADVICE)
        try:
            frigate_id = str(json.loads(answer.body)["event_id"])
        except (ValueError, KeyError, TypeError):
            raise Refused("its answer has no event_id: check the frigate address") from None
        # In memory first, so that a full disk cannot make each new try create another event.
        self._created[event.details["incident"]] = frigate_id
        self._database.keep_note(f"frigate {event.details['incident']}", frigate_id)

    def _end(self, frigate_id: str) -> None:
        answer = self._send("PUT", f"/api/events/{quote(frigate_id, safe='')}/end", {"end_time": None})
        # Frigate stores an event a moment after it has answered, so an unknown one may only be new.
        self._failed_endings = self._failed_endings + 1 if answer.status == HTTPStatus.NOT_FOUND else 0
        if self._failed_endings >= _TRIES_TO_END:
            self._failed_endings = 0
            raise Refused(f"it no longer has the event {frigate_id}")
        answer.require_success(_ADVICE)

    def _send(self, method: str, path: str, body: Mapping[str, object]) -> Answer:
        answer = self._client.send(method, path, json.dumps(body))
        if answer.status == HTTPStatus.UNAUTHORIZED and self._client.login:
            user, password = self._client.login
            login = self._client.send("POST", "/api/login", json.dumps({"user": user, "password": password}))
            answer = self._client.send(method, path, json.dumps(body)) if login.is_success else answer
        return answer
