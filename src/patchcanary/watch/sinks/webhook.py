"""Each event as a JSON POST."""

import base64

from patchcanary.monitor.events import Event
from patchcanary.watch.sinks.http import JsonClient


class Webhook:
    """Call it with an event. It raises `PatchcanaryError` unless the receiver takes that."""

    def __init__(self, address: str) -> None:
        self._client, self._headers = JsonClient(address, None, "name its authority's file in SSL_CERT_FILE"), {}
        if login := self._client.login:
            self._headers["Authorization"] = f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"

    def __call__(self, event: Event) -> None:
        headers = self._headers | {"Idempotency-Key": f'"{event.id}"'}
        self._client.send("POST", "", event.line(), headers).require_success()
