"""Events on TOPIC/events, and whether we are running on TOPIC/available, as Frigate has it."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from patchcanary.core.errors import PatchcanaryError, import_extra
from patchcanary.watch.events import Event

_TIMEOUT = 5


class Mqtt:
    def __init__(self, address: str, topic: str) -> None:
        paho, parts = import_extra("paho.mqtt.client", "watch"), urlsplit(address)
        self._topic, self._state = topic, "not connected"
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        if parts.username is not None:
            client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        if parts.scheme == "mqtts":
            client.tls_set()
        client.will_set(f"{topic}/available", "offline", qos=1, retain=True)
        client.on_connect = self._announce
        client.reconnect_delay_set(1, 8)
        client.connect_async(parts.hostname, parts.port or (8883 if parts.scheme == "mqtts" else 1883), keepalive=15)
        client.loop_start()

    def __call__(self, event: Event) -> None:
        if not self._client.is_connected():
            raise PatchcanaryError(self._state)
        message = self._client.publish(f"{self._topic}/events", event.line(), qos=1)
        message.wait_for_publish(_TIMEOUT)
        if not message.is_published():
            raise PatchcanaryError("no answer")

    def close(self) -> None:
        with suppress(RuntimeError):  # Not connected, so the broker has sent the last will.
            self._client.publish(f"{self._topic}/available", "offline", qos=1, retain=True).wait_for_publish(1)
        self._client.disconnect()

    def _announce(self, client: Any, data: Any, flags: Any, reason: Any, properties: Any) -> None:
        self._state = str(reason) if reason.is_failure else "not connected"
        if not reason.is_failure:
            client.publish(f"{self._topic}/available", "online", qos=1, retain=True)
