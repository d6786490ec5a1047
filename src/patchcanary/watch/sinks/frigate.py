"""Each incident as an event on Frigate's timeline, through its HTTP API."""

import json
import logging
import ssl
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.media.connections import tls_context
from patchcanary.monitor.events import Event
from patchcanary.serve import LARGEST_SIDE, THRESHOLD
from patchcanary.watch.sinks.delivery import Refused, new_client, require_success, send

_LATE = timedelta(seconds=30)
_TRIES_TO_END, _LONGEST_ANSWER_BYTES, _RED_BGR = 5, 65536, (0, 0, 255)
_DURATION_SECONDS = 30
"""An event ends after this long if its true end never comes, since Frigate starts no alert while one is open."""
_NEW_CERTIFICATE = "Frigate makes a new one at each upgrade, unless its /etc/letsencrypt/live/frigate is a volume"
_ADVICE = {401: "check the user and password in the frigate address", 403: "the user needs the admin role"}

log = logging.getLogger(__name__)


def as_frigate_sees(detector: Detector) -> Detector:
    """The detector at Frigate's threshold and scale, except where the user chose a confidence or a size."""
    detector = detector.with_settings(confidence=THRESHOLD if "confidence" in detector.defaults else None)
    if "size" in detector.defaults:
        # Frigate cuts its crops from the stream unscaled, unless the object is too large for one.
        detector.unscaled_up_to = LARGEST_SIDE
        log.info("Judging as Frigate does: at the stream's own scale, and a confidence of %g", detector.confidence)
        if detector.fixed_shape:
            log.warning("%s has a fixed input, so it catches fewer attacks than a dynamic export", detector.name)
    return detector


class Frigate:
    """A sink that creates and ends Frigate's events. `cameras` maps our camera names to Frigate's, where they differ.

    Frigate's event ids are kept in `notes`, so that a later run can end the events of one that was killed.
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
        url = httpx.URL(address.rstrip("/").removesuffix("/api"))
        self._api = f"{str(url.copy_with(userinfo=b'')).rstrip('/')}/api"
        self._login = {"user": url.username, "password": url.password} if url.userinfo else None
        self._cameras, self._notes, self._ca_file, self._pin = cameras, notes, ca_file, pin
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
        """Create Frigate's event, and return the id by which to end it later.

        A late event gives None and is never ended: Frigate dates it now, so its true end would lie before its start.
        """
        camera = self._cameras.get(str(event.camera), str(event.camera))
        sub_label = f"hidden {event.details.get('label') or 'object'}"
        if is_late := datetime.now(UTC) - event.time > _LATE:
            sub_label += f" at {event.time:%Y-%m-%d %H:%M:%S} UTC"
        body = {"sub_label": sub_label, "score": event.details["score"], "duration": _DURATION_SECONDS}
        body |= {"include_recording": True, "draw": {"boxes": _boxes_to_draw(event.details)}}
        status, answer = self._request("POST", f"/events/{quote(camera, safe='')}/patch/create", body)
        if status == HTTPStatus.NOT_FOUND:
            raise Refused(f"Frigate has no camera {camera!r}: give the camera a frigate_camera")
        require_success(status, _ADVICE)
        try:
            frigate_id = str(json.loads(answer)["event_id"])
        except (ValueError, KeyError, TypeError):
            raise Refused("the answer has no event_id: check the frigate address") from None
        return None if is_late else frigate_id

    def _end(self, frigate_id: str, event: Event) -> None:
        is_late = datetime.now(UTC) - event.time > _LATE or event.details.get("reason") == "interrupted"
        ended = event.details.get("ended") if is_late else None
        body = {"end_time": datetime.fromisoformat(ended).timestamp() if ended else None}
        status, _ = self._request("PUT", f"/events/{quote(frigate_id, safe='')}/end", body)
        # Frigate stores an event a moment after it has answered, so an unknown event may only be new.
        self._failed_endings = self._failed_endings + 1 if status == HTTPStatus.NOT_FOUND else 0
        if self._failed_endings >= _TRIES_TO_END:
            self._failed_endings = 0
            raise Refused(f"Frigate no longer has the event {frigate_id}")
        require_success(status, _ADVICE)

    def _request(self, method: str, path: str, body: Mapping[str, object]) -> tuple[int, bytes]:
        # Each request gets a new client, so that a renewed certificate in the CA file needs no restart.
        with new_client(self._tls()) as client:
            call = partial(send, client, advice="give frigate_ca_file or frigate_pin", body_bytes=_LONGEST_ANSWER_BYTES)
            try:
                status, answer = call(method, self._api + path, json=body)
            except PatchcanaryError as error:
                if "certificate" in str(error):
                    raise PatchcanaryError(f"{error}. {_NEW_CERTIFICATE}") from None
                raise
            if status == HTTPStatus.UNAUTHORIZED and self._login:
                call("POST", f"{self._api}/login", json=self._login)
                return call(method, self._api + path, json=body)
            return status, answer

    def _tls(self) -> ssl.SSLContext:
        context = tls_context(self._ca_file, self._pin)
        # Frigate signs its own certificate for the name "*", which matches no host. A real authority keeps the check.
        authorities: list[Any] = context.get_ca_certs()
        if self._ca_file and all((("commonName", "*"),) in authority["subject"] for authority in authorities):
            context.check_hostname = False
        return context


def _boxes_to_draw(details: Mapping[str, Any]) -> list[dict[str, object]]:
    """The incident's box as Frigate draws it: x, y, width and height in shares of the picture, and a percentage."""
    if "frame_size" not in details:
        return []
    width, height = details["frame_size"]
    left, top, right, bottom = details["box"]
    box = left / width, top / height, (right - left) / width, (bottom - top) / height
    return [{"box": [round(share, 4) for share in box], "color": _RED_BGR, "score": round(100 * details["score"])}]
