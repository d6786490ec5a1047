"""Home Assistant's discovery against Mosquitto, and Frigate, a webhook and ntfy against mocks."""

import io
import json
import re
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from PIL import Image
from servers import PASSWORD, Broker, Certificate, Frigate, Receiver, wait_for
from watching import watching, write_clip

from patchcanary import PatchcanaryError, load_detector
from patchcanary.cli.options import DetectorOptions
from patchcanary.monitor.events import Event
from patchcanary.watch.feed import Feed
from patchcanary.watch.sinks import delivery
from patchcanary.watch.sinks import frigate as sink
from patchcanary.watch.sinks.delivery import Phone, PhoneDelivery, Refused


class HomeAssistant:
    """What Home Assistant would show if it started now, by the rules in its documentation."""

    def __init__(self, broker):
        messages, client = broker.subscribe()
        client.publish("all sent", "yes")
        wait_for(lambda: ("all sent", "yes") in messages)
        client.disconnect()
        self.retained = dict(messages)
        configs = {topic: text for topic, text in messages if topic.startswith("homeassistant/") and text}
        assert all(re.fullmatch(r"homeassistant/\w+/[\w-]+/[\w-]+/config", topic, re.ASCII) for topic in configs)
        self.entities = {
            (entity["device"]["name"], entity["name"]): entity for entity in map(json.loads, configs.values())
        }
        assert len({entity["unique_id"] for entity in self.entities.values()}) == len(configs)

    def state(self, device, name):
        entity = self.entities[device, name]
        if any(self.retained.get(source["topic"]) != "online" for source in entity.get("availability", [])):
            return "unavailable"
        states = {entity.get("payload_on", "ON"): "on", entity.get("payload_off", "OFF"): "off"}
        return states.get(self.retained.get(entity["state_topic"]), "unknown")


def test_home_assistant_gets_retained_sensors_and_evidence_for_each_camera(tiny, camera, scenes, tmp_path, keep):
    broker, names = keep(Broker(tmp_path)), ("Entrée/#1", "Entrée/#2")
    cameras = {names[0]: {"source": camera.source}, names[1]: {"source": camera.source.replace(PASSWORD, "wrong")}}
    settings = {"mqtt": f"mqtt://127.0.0.1:{broker.port}", "home_assistant": True}

    def states():
        home = HomeAssistant(broker)
        wanted = [
            ("patchcanary", "Not running"),
            *((name, sensor) for name in names for sensor in ("Attack", "Problem")),
        ]
        return [home.state(*key) for key in wanted if key in home.entities]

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
        assert home.entities[names[0], "Evidence"]["image_topic"] in HomeAssistant(broker).retained
    with watching(tiny, tmp_path, cameras={"hall": cameras[names[0]]}, **settings):
        wait_for(lambda: ("hall", "Attack") in HomeAssistant(broker).entities)
        wait_for(lambda: not [topic for topic in HomeAssistant(broker).retained if "Entr" in topic])


def test_an_incident_is_a_frigate_event_with_its_box_and_an_end_from_the_start(watch_files, scenes, tmp_path, keep):
    certificate = Certificate(tmp_path, "frigate", host="DNS:other")
    frigate = keep(Frigate(["front_door"], role="admin", lag=1, certificate=certificate))
    write_clip(tmp_path / "door.mp4", [scenes[1]] * 8)
    text = f'frigate = "{frigate.address}/"\nfrigate_pin = "{certificate.pin}"\n'
    (tmp_path / "c.toml").write_text(
        f'{text}[cameras."Front door"]\nsource = "door.mp4"\nfrigate_camera = "front_door"'
    )
    [box] = (event["box"] for event in watch_files(tmp_path / "c.toml")[1] if event["event"] == "incident_started")
    [event] = frigate.events.values()
    assert {"label": "patch", "sub_label": "hidden person", "duration": 30, "ends": 1}.items() <= event.items()
    (height, width), [drawn] = scenes[1].shape[:2], event["draw"]["boxes"]
    x, y, wide, high = drawn["box"]
    assert [x * width, y * height, (x + wide) * width, (y + high) * height] == pytest.approx(box, abs=0.1)


@pytest.mark.parametrize(
    ("options", "confidence", "side"),
    [
        ([], 0.25, 640),
        (["--frigate", "http://127.0.0.1:1"], 0.7, 1000),
        (["--frigate", "http://127.0.0.1:1", "--confidence", 0.25, "--size", 640], 0.25, 640),
    ],
)
def test_with_frigate_watch_judges_at_its_threshold_and_scale_unless_told(
    run, tmp_path, monkeypatch, options, confidence, side
):
    guards, function = [], load_detector(lambda image: ([], [], []), names=["person"])
    monkeypatch.setattr("patchcanary.cli.watch._run", lambda guard, *_, **__: guards.append(guard))
    monkeypatch.setattr(
        DetectorOptions, "load", lambda self: function.with_settings(size=self.size, confidence=self.confidence)
    )
    run("watch", "0", "--out", tmp_path, *options)
    [detector] = (guard.detector for guard in guards)
    assert (detector.confidence, detector.resized_shape(500, 1000)) == (confidence, (side / 2, side))
    assert detector.resized_shape(2000, 4000)[1] == (1280 if side == 1000 else 640)


def test_a_fixed_input_keeps_frigates_scale_for_its_examinations(tiny, scenes):
    fixed = tiny.with_settings()
    fixed.fixed_shape, fixed.defaults = (tiny.size, tiny.size), {"size": tiny.size}
    frame = scenes[0].repeat(2, axis=0).repeat(2, axis=1)
    scene = sink.as_frigate_sees(fixed).look(frame)
    assert scene.shape == frame.shape[:2]
    [person] = scene.detections.only([0])
    assert person.box == pytest.approx(2 * tiny.detect(scenes[0]).boxes[0], abs=8)


@pytest.fixture
def started():
    return Event("incident_started", "door", {"incident": "a", "score": 0.9}, datetime(2020, 1, 2, tzinfo=UTC))


def test_an_event_that_comes_late_to_frigate_says_when_and_is_created_once(keep, started):
    frigate, notes = keep(Frigate(["door"])), {}
    for _ in range(2):
        sink.Frigate(frigate.address, {}, notes)(started)
    assert [event["sub_label"] for event in frigate.events.values()] == ["hidden object at 2020-01-02 00:00:00 UTC"]


@pytest.mark.parametrize(
    ("cameras", "role", "password", "message"),
    [
        ([], "admin", PASSWORD, "no camera 'door'"),
        (["door"], "viewer", PASSWORD, "admin role"),
        (["door"], "admin", "wrong", "user and password"),
    ],
)
def test_what_frigate_refuses_is_explained(keep, started, cameras, role, password, message):
    address = keep(Frigate(cameras, role)).address.replace(PASSWORD, password)
    with pytest.raises(PatchcanaryError, match=message) as caught:
        sink.Frigate(address, {}, {})(started)
    assert isinstance(caught.value, Refused) == (not cameras)


def test_a_frigate_event_of_a_killed_run_ends_when_the_object_was_last_hidden(keep):
    frigate, notes = keep(Frigate(["door"])), {}
    sink.Frigate(frigate.address, {}, notes)(Event("incident_started", "door", {"incident": "a", "score": 0.9}))
    details = {"incident": "a", "reason": "interrupted", "ended": "2033-05-18T03:33:20.000+00:00"}
    sink.Frigate(frigate.address, {}, notes)(Event("incident_ended", "door", details))
    assert ([event["end_time"] for event in frigate.events.values()], notes) == ([2e9], {})


def test_frigates_own_certificate_is_verified_by_its_file_even_after_a_renewal(tmp_path, keep, started):
    (tmp_path / "new").mkdir()
    old, new = Certificate(tmp_path, "*", host=None), Certificate(tmp_path / "new", "*", host=None)
    frigate = keep(Frigate(["door"], certificate=new))
    send = sink.Frigate(frigate.address, {}, {}, ca_file=old.path)
    with pytest.raises(PatchcanaryError, match=r"not trusted.*at each upgrade"):
        send(started)
    with pytest.raises(PatchcanaryError, match=r"does not match the pin.*at each upgrade"):
        sink.Frigate(frigate.address, {}, {}, pin=old.pin)(started)
    old.path.write_bytes(new.path.read_bytes())
    send(started)
    assert len(frigate.events) == 1


def test_an_authority_in_frigate_ca_file_still_vouches_only_for_the_right_host(tmp_path, keep, started):
    authority = Certificate(tmp_path, "authority", host=None)
    frigate = keep(Frigate(["door"], certificate=Certificate(tmp_path, "*", host="DNS:other", issuer=authority)))
    with pytest.raises(PatchcanaryError, match="another host"):
        sink.Frigate(frigate.address, {}, {}, ca_file=authority.path)(started)


def test_a_webhook_that_leaves_its_body_open_gets_each_event_once(watch_files, scenes, tmp_path, keep):
    receiver = keep(Receiver(keeps_body_open=True))
    _, events = watch_files(write_clip(tmp_path / "door.mp4", [scenes[0]]), "--webhook", receiver.address)
    assert receiver.events == events


def test_a_notice_is_logged_and_published_but_is_no_incident_and_wakes_nobody(
    watch_files, run, scenes, tmp_path, keep, monkeypatch
):
    notice, poll = Event("object_missed", "door", {"label": "person", "box": [1.0, 2.0, 3.0, 4.0]}), Feed.poll
    notices = [notice]
    monkeypatch.setattr(Feed, "poll", lambda self: [*(notices.pop() for _ in notices[:1]), *poll(self)])
    webhook, phone, frigate, broker = map(keep, (Receiver(), Receiver(), Frigate(["door"]), Broker(tmp_path)))
    messages, client = broker.subscribe()
    arguments = write_clip(tmp_path / "door.mp4", [scenes[0]]), "--notify", phone.ntfy, "--frigate", frigate.address
    arguments += "--webhook", webhook.address, "--mqtt", f"mqtt://127.0.0.1:{broker.port}"
    webhook.status = 503
    monkeypatch.setattr(delivery, "_PATIENCE", 0.5)
    assert watch_files(*arguments)[0] == 0
    webhook.status = 200
    monkeypatch.setattr(delivery, "_PATIENCE", 30)
    watch_files(*arguments)
    assert notice.to_dict() in webhook.events
    assert notice.line() in (tmp_path / "out" / "events.jsonl").read_text()
    wait_for(lambda: ("patchcanary/events", notice.line()) in messages)
    client.disconnect()
    assert (phone.events, frigate.events, run("incidents", "list", "--out", tmp_path / "out")[1]) == ([], {}, "")
    notices.append(Event("object_missed", "door", notice.details))
    watch_files(*arguments, "--notify-notices")
    assert [push["title"] for push in phone.events] == [f"door: {notice.message}"]


def test_a_phone_gets_an_incident_with_its_picture_even_after_a_restart(
    watch_files, scenes, tmp_path, keep, monkeypatch, caplog
):
    caplog.set_level("DEBUG")
    up, down = keep(Receiver()), keep(Receiver())
    down.status, phones = 503, ("--notify", up.ntfy, "--notify", down.ntfy)
    monkeypatch.setattr(delivery, "_LONGEST_WAIT", 1)
    _, events = watch_files(write_clip(tmp_path / "Entrée.mp4", [scenes[1]] * 8), *phones)
    assert ("did not reach the notify2 sink" in caplog.text, down.events) == (True, [])
    assert PASSWORD not in caplog.text
    down.status = 200
    monkeypatch.setattr(delivery, "_LONGEST_WAIT", 30)
    watch_files(write_clip(tmp_path / "quiet.mp4", [scenes[0]]), *phones)
    [started], [push] = [event for event in events if event["event"] == "incident_started"], up.events
    assert down.events == [push]
    assert push["title"] == "Entrée: a person is hidden from the detector"
    assert push["picture"] == Path(started["evidence"]).read_bytes()


def test_a_burst_is_one_message_that_leads_with_the_incident_even_where_pictures_are_refused(tmp_path, keep):
    receiver, done = keep(Receiver()), []
    receiver.takes_pictures = False
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    events = [Event("camera_offline", f"camera{number}", {"reason": "no route"}) for number in range(10)]
    events += [Event("camera_online", "hall"), Event("incident_started", "door", {"evidence": str(tmp_path / "a.jpg")})]
    with closing(PhoneDelivery("notify1", Phone(receiver.ntfy), done.append, notices=False)) as phone:
        for event in events:
            phone.add(event)
        wait_for(lambda: done == events)
    [push] = receiver.events
    assert push["title"] == "door: an object is hidden from the detector (and 10 other alerts)"
    assert "camera0: the camera is offline: no route" in push["message"]
    assert push["message"].endswith("and 3 more")


def test_a_test_message_says_which_address_failed_and_repeats_none(run, tmp_path, keep, monkeypatch):
    up, down = keep(Receiver()), keep(Receiver())
    down.status = 403
    monkeypatch.setenv("PHONE", up.ntfy)
    (tmp_path / "c.toml").write_text(f'notify = ["{down.ntfy}", "${{PHONE}}"]\n[cameras.a]\nsource = 0')
    status, output, errors = run("notify-test", tmp_path / "c.toml")
    assert (status, output, "address 1: ntfy cannot" in errors) == (2, "Address 2: sent.\n", True)
    assert run("notify-test", up.ntfy)[0] == 0
    assert [Image.open(io.BytesIO(push["picture"])).format for push in up.events] == ["JPEG"] * 2
    for arguments in (["notify-test"], ["watch", "0", "--notify"]):
        status, _, mistake = run(*arguments, f"nfty://u:{PASSWORD}@127.0.0.1/topic")
        assert (status, "must be a whole Apprise address" in mistake, PASSWORD in errors + mistake) == (2, True, False)
