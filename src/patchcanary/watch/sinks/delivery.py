"""A queue and a thread between the detection and one receiver."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from patchcanary.core.errors import PatchcanaryError
from patchcanary.monitor.events import Event

_FIRST_WAIT, _LONGEST_WAIT, _PATIENCE = 0.25, 15.0, 3.0
"""Seconds: the first and the longest pause between tries, and how long `close` waits for a silent receiver."""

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
