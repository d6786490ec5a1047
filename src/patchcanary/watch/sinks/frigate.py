"""Each incident as an event on Frigate's timeline, through its HTTP API."""

import json
import ssl
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.tls import tls_context
from patchcanary.monitor.events import Event
from patchcanary.watch.sinks.delivery import Refused
from patchcanary.watch.sinks.http import Answer, JsonClient

_LABEL = "patch"
_LATE = timedelta(seconds=30)
_TRIES_TO_END = 5
_DURATION_SECONDS = 30
"""Frigate starts no alert on a camera while an event is open, so each has an end that holds if ours never comes."""
_RED_BGR = (0, 0, 255)
_NEW_CERTIFICATE = "Frigate makes a new one at each upgrade, unless its /etc/letsencrypt/live/frigate is a volume"
_ADVICE: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "check the user and password in the frigate address",
    HTTPStatus.FORBIDDEN: "the user needs the admin role",
}


class Frigate:
    """Call it with an event. `cameras` maps our cameras' names to Frigate's, where they differ.

    The ids that Frigate gives are kept in `notes`, so that a later run can end what a killed one created.
    """

    def __init__(
        self,
        address: str,
        cameras: Mapping[str, str],
        notes: dict[str, Any],
        *,
        ca_file: Path | None = None,
        pin: str | None = None,
    ) -> None:
        self._address, self._ca_file, self._pin = address.rstrip("/").removesuffix("/api"), ca_file, pin
        self._cameras, self._notes = cameras, notes
        self._client: JsonClient | None = None
        self._failed_endings = 0

    def __call__(self, event: Event) -> None:
        """Raises `PatchcanaryError` if the event should be tried again."""
        key = f"frigate {event.details.get('incident')}"
        if event.name == "incident_started" and key not in self._notes:
            self._notes[key] = self._create(event)
        elif event.name == "incident_ended":
            if frigate_id := self._notes.get(key):
                self._end(str(frigate_id), event)
            self._notes.pop(key, None)

    def _create(self, event: Event) -> str | None:
        """Returns the id to end the event by. A late one keeps its duration, since its true end lies before it."""
        camera = self._cameras.get(str(event.camera), str(event.camera))
        sub_label = f"hidden {event.details.get('label') or 'object'}"
        # Frigate dates an event when it hears of it.
        if is_late := datetime.now(UTC) - event.time > _LATE:
            sub_label += f" at {event.time:%Y-%m-%d %H:%M:%S} UTC"
        body = {"sub_label": sub_label, "score": event.details["score"], "duration": _DURATION_SECONDS}
        body |= {"include_recording": True, "draw": {"boxes": _boxes(event.details)}}
        answer = self._send("POST", f"/api/events/{quote(camera, safe='')}/{_LABEL}/create", body)
        if answer.status == HTTPStatus.NOT_FOUND:
            raise Refused(f"it has no camera {camera!r}: give the camera a frigate_camera")
        answer.require_success(_ADVICE)
        try:
            frigate_id = str(json.loads(answer.body)["event_id"])
        except (ValueError, KeyError, TypeError):
            raise Refused("its answer has no event_id: check the frigate address") from None
        return None if is_late else frigate_id

    def _end(self, frigate_id: str, event: Event) -> None:
        is_late = datetime.now(UTC) - event.time > _LATE or event.details.get("reason") == "interrupted"
        ended = event.details.get("ended") if is_late else None
        body = {"end_time": datetime.fromisoformat(ended).timestamp() if ended else None}
        answer = self._send("PUT", f"/api/events/{quote(frigate_id, safe='')}/end", body)
        # Frigate stores an event a moment after it has answered, so an unknown one may only be new.
        self._failed_endings = self._failed_endings + 1 if answer.status == HTTPStatus.NOT_FOUND else 0
        if self._failed_endings >= _TRIES_TO_END:
            self._failed_endings = 0
            raise Refused(f"it no longer has the event {frigate_id}")
        answer.require_success(_ADVICE)

    def _send(self, method: str, path: str, body: Mapping[str, object]) -> Answer:
        # After a failure the client is made anew, so that a renewed certificate in the CA file needs no restart.
        client = self._client or JsonClient(self._address, self._tls(), "give frigate_ca_file or frigate_pin")
        self._client = None
        try:
            answer = client.send(method, path, json.dumps(body), wants_body=True)
            if answer.status == HTTPStatus.UNAUTHORIZED and client.login:
                user, password = client.login
                if client.send("POST", "/api/login", json.dumps({"user": user, "password": password})).is_success:
                    answer = client.send(method, path, json.dumps(body), wants_body=True)
        except PatchcanaryError as error:
            raise PatchcanaryError(f"{error}. {_NEW_CERTIFICATE}" if "certificate" in str(error) else error) from None
        self._client = client
        return answer

    def _tls(self) -> ssl.SSLContext:
        context = tls_context(self._ca_file, self._pin)
        # Frigate signs its own certificate for the name "*", which matches no host. A real authority keeps the check.
        authorities: list[Any] = context.get_ca_certs()
        if self._ca_file and all((("commonName", "*"),) in authority["subject"] for authority in authorities):
            context.check_hostname = False
        return context


def _boxes(details: Mapping[str, Any]) -> list[dict[str, object]]:
    """The incident's box as Frigate draws it: x, y, width and height in shares of the picture, and a percentage."""
    if "frame_size" not in details:
        return []
    width, height = details["frame_size"]
    left, top, right, bottom = details["box"]
    box = left / width, top / height, (right - left) / width, (bottom - top) / height
    return [{"box": [round(share, 4) for share in box], "color": _RED_BGR, "score": round(100 * details["score"])}]
