"""Delivering events to webhooks and phones, each by a queue and a thread. No message repeats a secret address."""

import logging
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from patchcanary.core.errors import PatchcanaryError, import_extra
from patchcanary.core.wording import counted, local_time
from patchcanary.media.connections import explain_connection_error, tls_context
from patchcanary.monitor.events import Event

_FIRST_WAIT, _LONGEST_WAIT, _PATIENCE = 0.25, 15.0, 3.0
"""Seconds: the first and the longest pause between tries, and how long `close` waits for a silent receiver."""
_HTTP_TIMEOUT_SECONDS = 10
_MALFORMED_EVENT_STATUSES = (400, 413, 415, 422)
_ALERTS = ("incident_started", "camera_offline", "camera_blind", "check_failed")
_GATHER_SECONDS, _GAP_SECONDS = 1.0, 15.0
"""How long a message waits for others to join it, and the least time between two messages."""
_MOST_LINES, _TRIES_WITH_PICTURE = 8, 3

log = logging.getLogger(__name__)


class Refused(PatchcanaryError):
    """The receiver will never take this event, so trying again would only hold up the next."""


class Delivery:
    """Sends events in order. Each is retried until the receiver takes or refuses it, and then goes to `on_done`."""

    def __init__(
        self, name: str, send: Callable[[Event], None], on_done: Callable[[Event], None] | None = None
    ) -> None:
        self.name, self.failures, self._send, self._on_done = name, 0, send, on_done
        self._waiting: deque[Event] = deque()
        self._added, self._closing = threading.Event(), threading.Event()
        self._closed, self._progress_at = False, time.monotonic()
        threading.Thread(target=self._keep_sending, daemon=True).start()

    @property
    def backlog(self) -> int:
        """The number of events that are not yet delivered."""
        return len(self._waiting)

    def add(self, event: Event) -> None:
        """Queue an event, without waiting."""
        self._waiting.append(event)
        self._added.set()

    def close(self) -> None:
        """Wait a limited time for the backlog, while the receiver keeps taking events."""
        self._progress_at = started = time.monotonic()
        self._closing.set()
        while self.backlog and time.monotonic() < min(self._progress_at + _PATIENCE, started + _LONGEST_WAIT):
            time.sleep(0.01)
        if self.backlog and not self._on_done:
            log.warning("%d events did not reach the %s sink; they are in events.jsonl", self.backlog, self.name)
        self._closed = True
        self._added.set()

    def _keep_sending(self) -> None:
        while self._added.wait() and not self._closed:
            self._added.clear()
            while self._waiting and not self._closed:
                self._send_next()
                self._progress_at = time.monotonic()

    def _send_next(self) -> None:
        if self._deliver(lambda: self._send(self._waiting[0])):
            self._mark_done(1)

    def _mark_done(self, count: int) -> None:
        for _ in range(count):
            if self._on_done:
                self._on_done(self._waiting[0])
            self._waiting.popleft()

    def _deliver(self, send: Callable[[], None]) -> bool:
        """Whether the receiver took or refused the event before `close` ended the tries."""
        wait, logged_reason = _FIRST_WAIT, ""
        while not self._closed:
            try:
                send()
                return True
            except Exception as error:
                self.failures += 1
                # Another library's message might hold the address, which is a secret.
                reason = str(error) if isinstance(error, PatchcanaryError) else type(error).__name__
                if isinstance(error, Refused):
                    log.error("The %s sink refused an event (%s); it is in events.jsonl", self.name, reason)
                    return True
                # The first failure is not logged, because the connection may still be opening.
                if wait > _FIRST_WAIT and reason != logged_reason:
                    logged_reason = reason
                    log.warning("The %s sink does not take events (%s); trying again", self.name, reason)
            if self._closing.wait(wait):
                time.sleep(_FIRST_WAIT)
            wait = min(2 * wait, _LONGEST_WAIT)
        return False


def new_client(tls: ssl.SSLContext) -> httpx.Client:
    """A client that keeps cookies. It follows no redirect, which could take a password elsewhere."""
    headers = {"Content-Type": "application/json", "User-Agent": "patchcanary"}
    return httpx.Client(verify=tls, timeout=_HTTP_TIMEOUT_SECONDS, headers=headers)


def send(
    client: httpx.Client, method: str, url: str, advice: str, *, body_bytes: int = 0, **request: Any
) -> tuple[int, bytes]:
    """Make a request, and return its status and up to `body_bytes` of the answer's body.

    Raises `PatchcanaryError` if no answer comes. Its message ends with `advice` if the certificate is not trusted.
    """
    try:
        with client.stream(method, url, **request) as response:
            # The status says that the request was taken, so a body that never ends must not get it sent again.
            with suppress(httpx.HTTPError):
                return response.status_code, next(response.iter_bytes(body_bytes), b"") if body_bytes else b""
            return response.status_code, b""
    except httpx.HTTPError as error:
        raise PatchcanaryError(explain_connection_error(error, advice)) from None


def require_success(status: int, advice: Mapping[int, str] = {}) -> None:
    """Raise `Refused` if the HTTP status blames the event, or `PatchcanaryError` if another try may work."""
    if status >= 300:
        message = f"HTTP {status}: {advice[status]}" if status in advice else f"HTTP {status}"
        raise Refused(message) if status in _MALFORMED_EVENT_STATUSES else PatchcanaryError(message)


def post_to_webhook(address: str, event: Event) -> None:
    """POST an event as JSON. A user and password in the address become Basic authentication."""
    headers, advice = {"Idempotency-Key": f'"{event.id}"'}, "name its authority's file in SSL_CERT_FILE"
    with new_client(tls_context()) as client:
        require_success(send(client, "POST", address, advice, content=event.line(), headers=headers)[0])


def apprise_service(address: str) -> Any:
    """Apprise's object for an address, or None if the service is unknown or the address is incomplete."""
    apprise = import_extra("apprise", "watch")
    # Apprise logs hosts, topics and the answers of servers.
    logging.getLogger("apprise").propagate = False
    # Apprise's default icons are links, which would make the phone call a third party.
    asset = apprise.AppriseAsset(app_id="patchcanary", image_url_mask="", image_url_logo="", async_mode=False)
    return apprise.Apprise.instantiate(address, asset=asset)


class Phone:
    """Sends messages through the notification service that one Apprise address names."""

    def __init__(self, address: str) -> None:
        self._service = apprise_service(address)
        self._apprise = import_extra("apprise", "watch").Apprise(self._service)

    def send(self, title: str, text: str, picture: Path | None = None) -> None:
        """Raises `PatchcanaryError` unless the service takes the message."""
        attachment = str(picture) if picture and self._service.attachment_support else None
        if not self._apprise.notify(text, title, "warning", body_format="text", attach=attachment):
            raise PatchcanaryError(f"{self._service.service_name} cannot be reached, or refuses the address")


class PhoneDelivery(Delivery):
    """Sends only the events that someone must act on. All waiting events go out as one message."""

    def __init__(self, name: str, phone: Phone, on_done: Callable[[Event], None], *, notices: bool) -> None:
        self._phone, self._wanted = phone, (*_ALERTS, "object_missed") if notices else _ALERTS
        self._sent_at, self._failures_before = time.monotonic() - _GAP_SECONDS, 0
        super().__init__(name, lambda event: None, on_done)

    def _send_next(self) -> None:
        if self._waiting[0].name not in self._wanted:
            self._mark_done(1)
            return
        self._closing.wait(max(_GATHER_SECONDS, self._sent_at + _GAP_SECONDS - time.monotonic()))
        self._failures_before = self.failures
        self._deliver(self._send_burst)

    def _send_burst(self) -> None:
        waiting = self._waiting.copy()
        events = [event for event in waiting if event.name in self._wanted]
        # Incidents lead, so that no flood of other events can push one out of the message.
        events.sort(key=lambda event: event.name != "incident_started")
        pictures = [Path(path) for event in events if (path := event.details.get("evidence")) and Path(path).is_file()]
        try:
            self._phone.send(*_title_and_text(events), next(iter(pictures), None))
        except PatchcanaryError:
            if not pictures or (self.failures - self._failures_before + 1) % _TRIES_WITH_PICTURE:
                raise
            # A server that takes no pictures must still raise the alarm.
            self._phone.send(*_title_and_text(events))
        self._sent_at = time.monotonic()
        self._mark_done(len(waiting))


def _title_and_text(events: Sequence[Event]) -> tuple[str, str]:
    lines = [f"{local_time(event.time.isoformat())}  {event.camera}: {event.message}" for event in events[:_MOST_LINES]]
    if len(events) > _MOST_LINES:
        lines.append(f"and {len(events) - _MOST_LINES} more")
    others = f" (and {counted(len(events) - 1, 'other alert')})" if len(events) > 1 else ""
    return f"{events[0].camera}: {events[0].message}{others}", "\n".join(lines)
