"""The MQTT sink: events on TOPIC/events, `online` or `offline` on TOPIC/available, and Home Assistant's discovery."""

import hashlib
import json
import logging
import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from patchcanary.core.errors import PatchcanaryError, import_extra
from patchcanary.media.connections import explain_connection_error, tls_context
from patchcanary.monitor.events import Event, as_text
from patchcanary.ops.pixels import Pixels, encode_jpeg, shrink
from patchcanary.watch.feed import Feed

_TIMEOUT, _KEEPALIVE = 5, 15
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 8.0
_NOT_CONNECTED, _ONLY_OLDER_PROTOCOL = "not connected", "Unsupported protocol version"
_PICTURE_SIDE = 1280
_CHECKED_STATUSES = ("clean", "attacked", "behind")

log = logging.getLogger(__name__)


class Mqtt:
    """Stays connected to the broker at `address`. Call it with an event to publish the event.

    The client speaks MQTT 5, because under 3.1.1 a broker acknowledges a message that it denies.
    """

    def __init__(self, address: str, topic: str, *, cameras: Sequence[str] = (), ca_file: Path | None = None) -> None:
        self._paho, self._address = import_extra("paho.mqtt.client", "watch"), urlsplit(address)
        self.topic, self.available_topic = topic, f"{topic}/available"
        self._tls = tls_context(ca_file) if self._address.scheme == "mqtts" else None
        # With the same id, a new connection replaces a broken one, whose last will would otherwise come later and stay.
        identity = hashlib.sha256(repr((socket.gethostname(), topic, sorted(cameras))).encode()).hexdigest()
        self._client_id = f"patchcanary{identity[:12]}"
        self._protocol = self._paho.MQTTv5
        self._client: Any = None
        self._problem, self._wait = _NOT_CONNECTED, _FIRST_WAIT
        self._retained: dict[str, str | bytes] = {self.available_topic: "online"}
        self._denials: dict[int, str] = {}
        self._closed, self._retaining = threading.Event(), threading.Lock()
        threading.Thread(target=self._stay_connected, daemon=True).start()

    @property
    def is_connected(self) -> bool:
        """Whether the broker has accepted the present connection."""
        return self._client is not None and self._client.is_connected()

    def __call__(self, event: Event) -> None:
        """Raises `PatchcanaryError` unless the broker takes the event."""
        if not self.is_connected:
            raise PatchcanaryError(self._problem)
        message = self._client.publish(f"{self.topic}/events", event.line(), qos=1)
        message.wait_for_publish(_TIMEOUT)
        if not message.is_published():
            raise PatchcanaryError("no answer")
        if denial := self._denials.pop(message.mid, None):
            raise PatchcanaryError(f"the broker denies the event: {denial}")

    def retain(self, topic: str, payload: str | bytes) -> Any:
        """Publish a retained message if it has changed, and again after each reconnection. This does not wait."""
        with self._retaining:
            is_new, self._retained[topic] = self._retained.get(topic) != payload, payload
            return self._client.publish(topic, payload, qos=1, retain=True) if is_new and self.is_connected else None

    def set_available(self, available: bool) -> None:
        """Publish `online` or `offline`."""
        if not self._closed.is_set():
            self.retain(self.available_topic, "online" if available else "offline")

    def close(self) -> None:
        """Publish `offline`, and disconnect. If that fails, the broker publishes the same as the last will."""
        self._closed.set()
        if message := self.retain(self.available_topic, "offline"):
            with suppress(RuntimeError):
                message.wait_for_publish(1)
                if message.is_published():
                    self._client.disconnect()

    def _stay_connected(self) -> None:
        """Each connection gets a new client, because an old client would resend its stale messages."""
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
        client.on_connect, client.on_publish = self._on_connect_reply, self._on_acknowledged
        client.on_disconnect = partial(self._on_disconnect, ended)
        return client

    def _on_disconnect(self, ended: threading.Event, client: Any, data: Any, flags: Any, reason: Any, *_: Any) -> None:
        # After a refused connection, the refusal is the problem to report.
        if self._problem == _NOT_CONNECTED and not self._closed.is_set():
            self._report(f"the connection ended: {reason}")
        ended.set()

    def _on_connect_reply(self, client: Any, data: Any, flags: Any, reason: Any, properties: Any) -> None:
        if not reason.is_failure:
            self._problem, self._wait = _NOT_CONNECTED, _FIRST_WAIT
            # `online` goes last, so that the states of an earlier run are never taken for the present ones.
            with self._retaining:
                for topic in sorted(self._retained, key=lambda topic: topic == self.available_topic):
                    self._client.publish(topic, self._retained[topic], qos=1, retain=True)
        elif str(reason) == _ONLY_OLDER_PROTOCOL and self._protocol == self._paho.MQTTv5:
            self._protocol, self._problem = self._paho.MQTTv311, str(reason)
            log.warning("The MQTT broker has no MQTT 5, so a message that it denies will look delivered")
        else:
            self._report(str(reason))

    def _on_acknowledged(self, client: Any, data: Any, message_id: int, reason: Any, properties: Any) -> None:
        self._denials.pop(message_id, None)
        if reason.is_failure:
            self._denials[message_id] = str(reason)
            roots = sorted({self.topic, *(topic.partition("/")[0] for topic in list(self._retained))})
            self._report(f"the broker denies a message under {' or '.join(roots)}: {reason}")

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            log.warning("Cannot use the MQTT broker (%s); trying again", problem)


def slug(name: str) -> str:
    """A name in the letters that a discovery topic allows. Different names stay different.

    >>> slug("lobby"), slug("Loading bay")
    ('lobby', 'Loading_bay-48a122c3')
    """
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class HomeAssistant:
    """Announces `cameras` under the discovery `prefix`, and keeps their sensors up to date in retained messages."""

    def __init__(self, mqtt: Mqtt, prefix: str, cameras: Sequence[str]) -> None:
        self._mqtt, self._prefix, self._node = mqtt, prefix, slug(mqtt.topic)
        self._slugs = set(map(slug, cameras))
        # The broker itself turns this sensor on, through the last will, when the process dies.
        stopped = {"name": "Not running", "device_class": "problem", "state_topic": mqtt.available_topic}
        stopped |= {"payload_on": "offline", "payload_off": "online"}
        self._announced = self._discovery("binary_sensor", "not_running", stopped, self._node, mqtt.topic)
        for camera in cameras:
            self._announced |= self._camera_entities(camera)
        for topic, message in self._announced.items():
            mqtt.retain(topic, message)

    def withdraw_removed(self, notes: dict[str, Any]) -> None:
        """Clear the retained messages of cameras that are no longer watched. `notes` lists what was announced."""
        key = f"home assistant {self._mqtt.topic}"
        notes[key] = sorted({*notes.get(key, []), *self._announced})
        for topic in set(notes[key]) - set(self._announced):
            self._mqtt.retain(topic, "")
            if (camera := re.search(r"/([^/]+)_evidence/config$", topic)) and camera[1] not in self._slugs:
                for ending in ("evidence", "evidence_attributes", "attack", "problem", "attributes", "available"):
                    self._mqtt.retain(f"{self._topic_of(camera[1])}/{ending}", "")

    def update(self, feed: Feed) -> None:
        """Publish what has changed in a camera's state."""
        status, topic = feed.status, self._topic_of(feed.name)
        is_attacked = bool(feed.incidents)
        self._mqtt.retain(f"{topic}/attack", "ON" if is_attacked else "OFF")
        self._mqtt.retain(f"{topic}/problem", "OFF" if feed.is_healthy else "ON")
        self._mqtt.retain(f"{topic}/attributes", json.dumps({"status": status}))
        # "No attack" is only true of a camera that is being checked.
        self._mqtt.retain(f"{topic}/available", "online" if is_attacked or status in _CHECKED_STATUSES else "offline")

    def show_evidence(self, camera: str, picture: Pixels) -> None:
        """Publish an (H, W, 3) RGB picture as the camera's latest evidence."""
        small = shrink(picture, min(_PICTURE_SIDE, max(picture.shape[:2])))
        # Home Assistant dates a picture when it arrives, which a retained picture does again at each restart.
        attributes = json.dumps({"taken": as_text(datetime.now(UTC))})
        self._mqtt.retain(f"{self._topic_of(camera)}/evidence_attributes", attributes)
        self._mqtt.retain(f"{self._topic_of(camera)}/evidence", encode_jpeg(small, quality=85))

    def _camera_entities(self, camera: str) -> dict[str, str]:
        topic, name, running = self._topic_of(camera), slug(camera), {"topic": self._mqtt.available_topic}
        attack: dict[str, Any] = {"name": "Attack", "device_class": "tamper", "state_topic": f"{topic}/attack"}
        attack |= {"availability": [running, {"topic": f"{topic}/available"}], "availability_mode": "all"}
        problem: dict[str, Any] = {"name": "Problem", "device_class": "problem", "state_topic": f"{topic}/problem"}
        problem |= {"json_attributes_topic": f"{topic}/attributes", "availability": [running]}
        evidence = {"name": "Evidence", "image_topic": f"{topic}/evidence", "content_type": "image/jpeg"}
        evidence |= {"json_attributes_topic": f"{topic}/evidence_attributes"}
        device = f"{self._node}_{name}", camera
        return (
            self._discovery("binary_sensor", f"{name}_attack", attack, *device)
            | self._discovery("binary_sensor", f"{name}_problem", problem, *device)
            | self._discovery("image", f"{name}_evidence", evidence, *device)
        )

    def _discovery(self, kind: str, name: str, entity: dict[str, Any], device_id: str, device: str) -> dict[str, str]:
        """The topic and the message that announce an entity of a device."""
        entity = entity | {"unique_id": f"{self._node}_{name}", "origin": {"name": "patchcanary"}, "qos": 1}
        entity["device"] = {"identifiers": [device_id], "name": device, "manufacturer": "patchcanary"}
        return {f"{self._prefix}/{kind}/{self._node}/{name}/config": json.dumps(entity)}

    def _topic_of(self, camera: str) -> str:
        return f"{self._mqtt.topic}/cameras/{slug(camera)}"
