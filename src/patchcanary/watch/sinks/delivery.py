"""A queue and a thread between the detection and one receiver."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from patchcanary.core.errors import PatchcanaryError
from patchcanary.monitor.events import Event

_MOST_WAITING = 10_000
_FIRST_WAIT, _LONGEST_WAIT, _PATIENCE = 0.25, 15.0, 3.0

log = logging.getLogger(__name__)


class Refused(PatchcanaryError):
    """The receiver will never take this event, so trying again would only hold up the next."""


class Delivery:
    """Sends in order, and tries each event again until it is taken."""

    def __init__(self, name: str, send: Callable[[Event], None]) -> None:
        self.name, self.failures, self._send = name, 0, send
        self._waiting: deque[Event] = deque(maxlen=_MOST_WAITING)
        self._added, self._hurry = threading.Event(), threading.Event()
        self._busy = self._closed = False
        self._progress_at = time.monotonic()
        threading.Thread(target=self._keep_sending, daemon=True).start()

    @property
    def backlog(self) -> int:
        """Events that are not yet delivered."""
        return len(self._waiting) + self._busy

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
        if self.backlog:
            log.warning("%d events did not reach the %s; they are in events.jsonl", self.backlog, self.name)
        self._closed = True
        self._added.set()

    def _keep_sending(self) -> None:
        while self._added.wait() and not self._closed:
            self._added.clear()
            while self._waiting and not self._closed:
                self._busy = True
                self._deliver(self._waiting.popleft())
                self._busy, self._progress_at = False, time.monotonic()

    def _deliver(self, event: Event) -> None:
        wait, told = _FIRST_WAIT, ""
        while not self._closed:
            try:
                return self._send(event)
            except Exception as error:
                self.failures += 1
                # Another library's text might hold the address.
                reason = str(error) if isinstance(error, PatchcanaryError) else type(error).__name__
                if isinstance(error, Refused):
                    return log.error("The %s refused an event (%s); it is in events.jsonl", self.name, reason)
                # Not at the first try, which may only have come before the connection.
                if wait > _FIRST_WAIT and reason != told:
                    told = reason
                    log.warning("The %s does not take events (%s); trying again", self.name, reason)
            if self._hurry.wait(wait):
                time.sleep(_FIRST_WAIT)
            wait = min(2 * wait, _LONGEST_WAIT)
        return None
