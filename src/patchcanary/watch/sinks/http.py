"""JSON over HTTP, and the webhook sink. An address may hold a password, so no message here repeats one."""

import logging
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.tls import explain_connection_error, tls_context
from patchcanary.monitor.events import Event
from patchcanary.watch.sinks.delivery import Refused

_TIMEOUT_SECONDS = 10
_MALFORMED_EVENT_STATUSES = (400, 413, 415, 422)

logging.getLogger("httpx").setLevel(logging.WARNING)  # Below that level, httpx logs every address.


def new_client(tls: ssl.SSLContext) -> httpx.Client:
    """A client that keeps cookies. It follows no redirect, which could take a password elsewhere."""
    headers = {"Content-Type": "application/json", "User-Agent": "patchcanary"}
    return httpx.Client(verify=tls, timeout=_TIMEOUT_SECONDS, headers=headers)


def send(
    client: httpx.Client, method: str, url: str, advice: str, *, body_bytes: int = 0, **request: Any
) -> tuple[int, bytes]:
    """The answer's status and the start of its body. If none comes, the error gives `advice` about a certificate."""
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
