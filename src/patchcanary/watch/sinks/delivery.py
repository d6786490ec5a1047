"""A queue and a thread between the detection and one receiver."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from patchcanary.core.errors import PatchcanaryError
from patchcanary.monitor.events import Event

_FIRST_WAIT, _LONGEST_WAIT, _PATIENCE = 0.25, 15.0, 3.0

log = logging.getLogger(__name__)


class Refused(PatchcanaryError):
    """The receiver will never take this event, so trying again would only hold up the next."""


class Delivery:
    """Sends in order, and tries each event again until it is taken or refused.

    `on_done` is then called with the event, before the next is sent.
    """

    def __init__(
        self, name: str, send: Callable[[Event], None], on_done: Callable[[Event], None] | None = None
    ) -> None:
        self.name, self.failures, self._send, self._on_done = name, 0, send, on_done
        self._waiting: deque[Event] = deque()
        self._added, self._hurry = threading.Event(), threading.Event()
        self._closed = False
        self._progress_at = time.monotonic()
        threading.Thread(target=self._keep_sending, daemon=True).start()

    @property
    def backlog(self) -> int:
        """Events that are not yet delivered."""
        return len(self._waiting)

    def add(self, event: Event) -> None:
        """Queue an event, without waiting."""
        self._waiting.append(event)
        self._added.set()

    def close(self) -> None:
        """Wait while the receiver keeps taking events, but not for long."""
        self._progress_at = started = time.monotonic()
        self._hurry.set()
        while (
            self.backlog
            and time.monotonic() - self._progress_at < _PATIENCE
            and time.monotonic() - started < _LONGEST_WAIT
        ):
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
            self._finish(1)

    def _finish(self, count: int) -> None:
        for _ in range(count):
            if self._on_done:
                self._on_done(self._waiting[0])
            self._waiting.popleft()

    def _deliver(self, send: Callable[[], None]) -> bool:
        """False if it was closed before the receiver took or refused the event."""
        wait, told = _FIRST_WAIT, ""
        while not self._closed:
            try:
                send()
                return True
            except Exception as error:
                self.failures += 1
                # Another library's text might hold the address.
                reason = str(error) if isinstance(error, PatchcanaryError) else type(error).__name__
                if isinstance(error, Refused):
                    log.error("The %s sink refused an event (%s); it is in events.jsonl", self.name, reason)
                    return True
                # Not at the first try, which may only have come before the connection.
                if wait > _FIRST_WAIT and reason != told:
                    told = reason
                    log.warning("The %s sink does not take events (%s); trying again", self.name, reason)
            if self._hurry.wait(wait):
                time.sleep(_FIRST_WAIT)
            wait = min(2 * wait, _LONGEST_WAIT)
        return False
