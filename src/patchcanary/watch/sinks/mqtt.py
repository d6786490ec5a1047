"""Events on TOPIC/events, and whether we are checking frames on TOPIC/available, as Frigate has it."""

import hashlib
import logging
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from patchcanary.core.errors import PatchcanaryError, import_extra
from patchcanary.media.tls import explain_connection_error, tls_context
from patchcanary.monitor.events import Event

_TIMEOUT, _KEEPALIVE = 5, 15
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 8.0
_ONLY_OLDER_PROTOCOL = "Unsupported protocol version"

log = logging.getLogger(__name__)


class Mqtt:
    """Stays connected to the broker at `address`. Call it with an event to publish that.

    It speaks MQTT 5, because under 3.1.1 a broker acknowledges a message that it denies.
    """

    def __init__(self, address: str, topic: str, *, cameras: Sequence[str] = (), ca_file: Path | None = None) -> None:
        self._paho, self._address = import_extra("paho.mqtt.client", "watch"), urlsplit(address)
        self._events_topic, self.available_topic = f"{topic}/events", f"{topic}/available"
        self.topic = topic
        self._tls = tls_context(ca_file) if self._address.scheme == "mqtts" else None
        # With the same id, a new connection replaces a broken one, whose last will would otherwise come later and stay.
        identity = hashlib.sha256(repr((socket.gethostname(), topic, sorted(cameras))).encode()).hexdigest()
        self._client_id = f"patchcanary{identity[:12]}"
        self._protocol = self._paho.MQTTv5
        self._client: Any = None
        self._problem, self._wait = "not connected", _FIRST_WAIT
        self._available, self._announcing = True, threading.Lock()
        self._retained: dict[str, str | bytes] = {}
        self._denials: dict[int, str] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._stay_connected, daemon=True).start()

    @property
    def is_connected(self) -> bool:
        """Whether the broker has accepted the present connection."""
        return self._client is not None and self._client.is_connected()

    def __call__(self, event: Event) -> None:
        """Raises `PatchcanaryError` unless the broker takes the event."""
        if not self.is_connected:
            raise PatchcanaryError(self._problem)
        message = self._client.publish(self._events_topic, event.line(), qos=1)
        message.wait_for_publish(_TIMEOUT)
        if not message.is_published():
            raise PatchcanaryError("no answer")
        if denial := self._denials.pop(message.mid, None):
            raise PatchcanaryError(f"the broker denies it: {denial}")

    def retain(self, topic: str, payload: str | bytes) -> None:
        """Publish a retained message if it is news, and again after each reconnection. It does not wait."""
        with self._announcing:
            if self._retained.get(topic) != payload:
                self._retained[topic] = payload
                if self.is_connected:
                    self._client.publish(topic, payload, qos=1, retain=True)

    def set_available(self, available: bool) -> None:
        """Publish `online` or `offline` if that is news, and again after each reconnection."""
        if available != self._available:
            self._available = available
            self._announce()

    def close(self) -> None:
        """Leave `offline` behind."""
        self._available = False
        self._closed.set()
        if message := self._announce():
            with suppress(RuntimeError):  # The connection broke, so the broker sends the last will.
                message.wait_for_publish(1)
                if message.is_published():
                    self._client.disconnect()

    def _announce(self) -> Any:
        with self._announcing:
            state = "online" if self._available else "offline"
            return self._client.publish(self.available_topic, state, qos=1, retain=True) if self.is_connected else None

    def _stay_connected(self) -> None:
        """Each connection gets a new client. An old one would send again what it still holds, such as a stale state."""
        while not self._closed.is_set():
            ended = threading.Event()
            client = self._new_client(ended)
            try:
                client.connect(self._address.hostname, self._address.port or (8883 if self._tls else 1883), _KEEPALIVE)
            except (OSError, ValueError) as error:
                self._report(explain_connection_error(error, advice="give mqtt_ca_file"))
            else:
                self._client, self._denials = client, {}
                client.loop_start()
                ended.wait()
                client.loop_stop()
            self._closed.wait(self._wait)
            self._wait = min(2 * self._wait, _LONGEST_WAIT)

    def _new_client(self, ended: threading.Event) -> Any:
        version = self._paho.CallbackAPIVersion.VERSION2
        client = self._paho.Client(version, self._client_id, protocol=self._protocol, reconnect_on_failure=False)
        if self._address.username is not None:
            client.username_pw_set(unquote(self._address.username), unquote(self._address.password or ""))
        if self._tls:
            client.tls_set_context(self._tls)
        client.will_set(self.available_topic, "offline", qos=1, retain=True)
        was_refused = False

        def on_connect(client: Any, data: Any, flags: Any, reason: Any, properties: Any) -> None:
            nonlocal was_refused
            was_refused = reason.is_failure
            self._on_answer(reason)

        def on_disconnect(client: Any, data: Any, flags: Any, reason: Any, properties: Any) -> None:
            if not was_refused and not self._closed.is_set():
                self._report(f"the connection ended: {reason}")
            ended.set()

        client.on_connect, client.on_disconnect, client.on_publish = on_connect, on_disconnect, self._on_acknowledged
        return client

    def _on_answer(self, reason: Any) -> None:
        if not reason.is_failure:
            self._problem, self._wait = "not connected", _FIRST_WAIT
            # Before `online`, so that what an earlier run left behind is never taken for the present state.
            with self._announcing:
                for topic, payload in self._retained.items():
                    self._client.publish(topic, payload, qos=1, retain=True)
            self._announce()
        elif str(reason) == _ONLY_OLDER_PROTOCOL and self._protocol == self._paho.MQTTv5:
            self._protocol = self._paho.MQTTv311
            log.warning("The MQTT broker has no MQTT 5, so a message that it denies will look delivered")
        else:
            self._report(str(reason))

    def _on_acknowledged(self, client: Any, data: Any, message_id: int, reason: Any, properties: Any) -> None:
        self._denials.pop(message_id, None)
        if reason.is_failure:
            self._denials[message_id] = str(reason)
            roots = sorted({self.topic, *(topic.partition("/")[0] for topic in list(self._retained))})
            self._report(f"it denies a message under {' or '.join(roots)}: {reason}")

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            log.warning("Cannot use the MQTT broker (%s); trying again", problem)
