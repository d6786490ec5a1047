"""A thread for the guard, so that a detector that hangs cannot silence the events or the signals."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class Worker:
    """Runs calls in order on one thread. Unlike with `ThreadPoolExecutor`, Python does not wait for it on exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        self._thread = threading.Thread(target=self._keep_working, daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        """Whether a call has not returned."""
        return self._last is not None and not self._last.done()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Start `call` after those before it."""
        self._last = Future()
        self._calls.put((call, self._last))
        return self._last

    def close(self) -> None:
        """End the thread. A call that has not returned is not waited for."""
        self._calls.put(None)
        if not self.is_busy:
            self._thread.join()

    def _keep_working(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
