"""Home Assistant's discovery against Mosquitto, and Frigate against a mock. Neither program itself is run."""

import io
import json
import re
from datetime import UTC, datetime

import pytest
from PIL import Image
from servers import PASSWORD, Broker, Certificate, Frigate, wait_for
from watching import watching, write_clip

from patchcanary import PatchcanaryError
from patchcanary.media.tls import tls_context
from patchcanary.monitor.events import Event
from patchcanary.watch.sinks import frigate as sink
from patchcanary.watch.sinks.delivery import Refused
from patchcanary.watch.store.database import Database


class HomeAssistant:
    """What Home Assistant would show if it started now, by the rules in its documentation."""

    def __init__(self, broker):
        messages, client = broker.subscribe()
        client.publish("all sent", "yes")
        wait_for(lambda: ("all sent", "yes") in messages)
        client.disconnect()
        self.retained = dict(messages)
        configs = {topic: text for topic, text in messages if topic.startswith("homeassistant/") and text}
        assert all(re.fullmatch(r"homeassistant/\w+/[\w-]+/[\w-]+/config", it, re.ASCII) for it in configs)
        self.entities = {(it["device"]["name"], it["name"]): it for it in map(json.loads, configs.values())}
        assert len({it["unique_id"] for it in self.entities.values()}) == len(configs)

    def state(self, device, name):
        entity = self.entities[device, name]
        if any(self.retained.get(it["topic"]) != "online" for it in entity.get("availability", [])):
            return "unavailable"
        states = {entity.get("payload_on", "ON"): "on", entity.get("payload_off", "OFF"): "off"}
        return states.get(self.retained.get(entity["state_topic"]), "unknown")


def test_home_assistant_gets_retained_sensors_and_evidence_for_each_camera(tiny, camera, scenes, tmp_path, keep):
    broker, names = keep(Broker(tmp_path)), ("Entrée/#1", "Entrée/#2")
    cameras = {names[0]: {"source": camera.source}, names[1]: {"source": camera.source.replace(PASSWORD, "wrong")}}
    settings = {"mqtt": f"mqtt://127.0.0.1:{broker.port}", "home_assistant": True}

    def states():
        home = HomeAssistant(broker)
        wanted = [("patchcanary", "Not running"), *((name, it) for name in names for it in ("Attack", "Problem"))]
        return [home.state(*it) for it in wanted if it in home.entities]

    with watching(tiny, tmp_path, cameras=cameras, **settings):
        wait_for(lambda: states() == ["off", "on", "off", "unavailable", "on"])
        broker.close()
        broker.start()
        wait_for(lambda: states() == ["off", "on", "off", "unavailable", "on"])
        home = HomeAssistant(broker)
        jpeg = home.retained[home.entities[names[0], "Evidence"]["image_topic"]].encode("latin-1")
        assert Image.open(io.BytesIO(jpeg)).size == scenes[1].shape[1::-1]
    wait_for(lambda: states() == ["on", *["unavailable"] * 4])
    camera.picture = scenes[0]
    with watching(tiny, tmp_path, cameras={names[0]: cameras[names[0]]}, **settings):
        wait_for(lambda: states() == ["off", "off", "off"])


def test_an_incident_is_a_frigate_event_that_lasts_until_it_is_ended(watch_files, scenes, tmp_path, keep):
    certificate = Certificate(tmp_path, "frigate", host="DNS:other")
    frigate = keep(Frigate(["front_door"], role="admin", lag=1, certificate=certificate))
    write_clip(tmp_path / "door.mp4", [scenes[1]] * 8)
    text = f'frigate = "{frigate.address}/"\nfrigate_pin = "{certificate.pin}"\n'
    (tmp_path / "c.toml").write_text(
        f'{text}[cameras."Front door"]\nsource = "door.mp4"\nfrigate_camera = "front_door"'
    )
    watch_files(tmp_path / "c.toml")
    [event] = frigate.events.values()
    assert {"label": "patch", "sub_label": "hidden person", "duration": None, "ends": 1}.items() <= event.items()


@pytest.fixture
def started():
    return Event("incident_started", "door", {"incident": "a", "score": 0.9}, datetime(2020, 1, 2, tzinfo=UTC))


def test_an_event_that_comes_late_to_frigate_says_when_and_is_created_once(tmp_path, keep, started):
    frigate, database = keep(Frigate(["door"])), keep(Database(tmp_path))
    for _ in range(2):
        sink.Frigate(frigate.address, {}, database, tls_context())(started)
    assert [it["sub_label"] for it in frigate.events.values()] == ["hidden object at 2020-01-02 00:00:00 UTC"]


@pytest.mark.parametrize(
    ("cameras", "role", "password", "message"),
    [
        ([], "admin", PASSWORD, "no camera 'door'"),
        (["door"], "viewer", PASSWORD, "admin role"),
        (["door"], "admin", "wrong", "user and password"),
    ],
)
def test_what_frigate_refuses_is_explained(tmp_path, keep, started, cameras, role, password, message):
    address = keep(Frigate(cameras, role)).address.replace(PASSWORD, password)
    with pytest.raises(PatchcanaryError, match=message) as caught:
        sink.Frigate(address, {}, keep(Database(tmp_path)), tls_context())(started)
    assert isinstance(caught.value, Refused) == (not cameras)
