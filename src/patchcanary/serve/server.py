"""The socket that Frigate's ZMQ detectors connect to."""

import asyncio
import json
import logging
import re
import signal
import socket
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from patchcanary.core.errors import PatchcanaryError, import_extra
from patchcanary.ops.pixels import shape_of
from patchcanary.serve.answers import CropChecker
from patchcanary.serve.protocol import LARGEST_MESSAGE_BYTES, MODEL_READY, encode_answer, read_request

_MOST_REQUESTS_AT_ONCE, _MOST_QUEUED_FOR_A_CLIENT = 16, 2
_SECONDS_BETWEEN_LINES = 60
"""The least time between two log lines about the same outcome."""

log = logging.getLogger(__name__)


def checked_endpoint(endpoint: str, *, allow_remote: bool = False) -> str:
    """The endpoint as ZeroMQ takes it. Raises if binding would replace a file, or open a port to others unasked."""
    if endpoint.startswith("ipc://") and (path := Path(endpoint.removeprefix("ipc://"))).name:
        # ZeroMQ deletes whatever is at the path, even another server's socket.
        with socket.socket(socket.AF_UNIX) as probe:
            if path.exists() and (not path.is_socket() or probe.connect_ex(str(path)) == 0):
                raise PatchcanaryError(f"{path} is a file or a socket in use: give another path")
        return endpoint
    if not (address := re.fullmatch(r"tcp://([^;/]+):(\d+)", endpoint)) or not 0 < int(address[2]) < 65536:
        raise PatchcanaryError("the endpoint must be ipc://PATH or tcp://HOST:PORT, such as tcp://127.0.0.1:5555")
    host = "127.0.0.1" if address[1] == "localhost" else address[1]
    if not allow_remote and not re.fullmatch(r"127(\.\d+){3}|\[::1]", host):
        raise PatchcanaryError(
            "Frigate's protocol has no authentication, so anyone who reaches this address could test patches on the "
            "guard: use 127.0.0.1 or ipc://PATH, or add --allow-remote on a network that you trust"
        )
    return f"tcp://{host}:{address[2]}"


class Server:
    """Answers any number of Frigate's detectors, and counts their requests by outcome."""

    def __init__(self, checker: CropChecker) -> None:
        self.counts: Counter[str] = Counter()
        self._checker = checker
        self._quiet_until: dict[str, float] = {}

    def totals(self) -> str:
        """The counts so far, in words."""
        return ", ".join(f"{self.counts[name]} {name}" for name in ("clean", "attacked", "unchecked", "refused"))

    async def run_until_signal(self, endpoint: str) -> None:
        """`run`, until the process is interrupted or terminated."""
        serving = asyncio.create_task(self.run(endpoint))
        for number in (signal.SIGINT, signal.SIGTERM):
            serving.get_loop().add_signal_handler(number, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving

    async def run(self, endpoint: str) -> None:
        """Serve on an endpoint from `checked_endpoint`, until the task is cancelled."""
        zmq = import_extra("zmq", "zmq")
        with import_extra("zmq.asyncio", "zmq").Context() as context, context.socket(zmq.ROUTER) as router:
            router.maxmsgsize, router.rcvhwm = LARGEST_MESSAGE_BYTES, _MOST_QUEUED_FOR_A_CLIENT
            router.linger, router.ipv6 = 0, endpoint.startswith("tcp://[")
            try:
                router.bind(endpoint)
            except zmq.ZMQError as error:
                raise PatchcanaryError(f"cannot listen on {endpoint}: {zmq.strerror(error.errno)}") from None
            alarm_class = len(self._checker.guard.detector.class_names)
            log.info("Serving on %s. An alarm is class %d: add that to Frigate's labelmap.", endpoint, alarm_class)
            await asyncio.gather(*(self._serve(router) for _ in range(_MOST_REQUESTS_AT_ONCE)))

    async def _serve(self, router: Any) -> None:
        while True:
            parts = await router.recv_multipart()
            # An empty part ends the return address. An answer to a client that has left is dropped.
            start = parts.index(b"") + 1 if b"" in parts else 1
            await router.send_multipart([*parts[:start], await self._answer(parts[start:])])
            await asyncio.sleep(0)  # A flood of bad requests never waits, and would keep the deadlines from firing.

    async def _answer(self, request: list[bytes]) -> bytes:
        try:
            if (crop := read_request(request)) is None:
                return MODEL_READY
            verdict, detections = await self._checker.check(crop)
            outcome, cause = str(verdict.status), verdict.error or "a patch hides something"
            answer = encode_answer(detections, shape_of(crop))
        except PatchcanaryError as error:
            outcome, cause, answer = "refused", str(error), json.dumps({"error": str(error)}).encode()
        self.counts[outcome] += 1
        if outcome != "clean" and time.monotonic() >= self._quiet_until.get(outcome, 0):
            self._quiet_until[outcome] = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.warning("A crop was %s: %s. So far: %s", outcome, cause, self.totals())
        return answer
