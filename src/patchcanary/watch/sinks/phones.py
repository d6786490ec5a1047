"""Plain messages to phones and mailboxes, through Apprise. An address is a secret, so no message here repeats one."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from patchcanary.core.errors import PatchcanaryError, import_extra
from patchcanary.core.wording import counted
from patchcanary.monitor.events import Event
from patchcanary.watch.sinks.delivery import Delivery
from patchcanary.watch.wording import local_time

_ALERTS = ("incident_started", "camera_offline", "camera_blind", "check_failed")
_GATHER_SECONDS, _GAP_SECONDS = 1.0, 15.0
"""How long a message waits for others to join it, and the least time between two messages."""
_MOST_LINES, _TRIES_WITH_PICTURE = 8, 3


def apprise_service(address: str) -> Any:
    """Apprise's object for an address, or None if the service is unknown or the address is incomplete."""
    apprise = import_extra("apprise", "watch")
    # Apprise logs hosts, topics and the answers of servers.
    logging.getLogger("apprise").propagate = False
    # Apprise's default icons are links, which would make the phone call a third party.
    asset = apprise.AppriseAsset(app_id="patchcanary", image_url_mask="", image_url_logo="", async_mode=False)
    return apprise.Apprise.instantiate(address, asset=asset)


class Phone:
    """The service at one Apprise address."""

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
