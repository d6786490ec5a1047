"""Each camera as a device in Home Assistant, through MQTT discovery."""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from patchcanary.monitor.events import as_text
from patchcanary.ops.pixels import Pixels, encode_jpeg, shrink
from patchcanary.watch.feed import Feed
from patchcanary.watch.sinks.mqtt import Mqtt

_PICTURE_SIDE = 1280
_CHECKED_STATUSES = ("clean", "attacked", "behind")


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
        self._slugs, self._announced = set(map(slug, cameras)), self._run_entity()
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

    def _run_entity(self) -> dict[str, str]:
        """A sensor that the broker itself turns on, through the last will, when the process dies."""
        entity = {"name": "Not running", "device_class": "problem", "state_topic": self._mqtt.available_topic}
        entity |= {"payload_on": "offline", "payload_off": "online"}
        return self._discovery("binary_sensor", "not_running", entity, self._node, self._mqtt.topic)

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
