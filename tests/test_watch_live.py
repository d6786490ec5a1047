"""Cameras and receivers that fail, for real."""

import base64
import json
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest
from PIL import Image
from servers import PASSWORD, Broker, Receiver, Rtsp, free_port, wait_for

from patchcanary import Guard
from patchcanary.watch.config import WatchConfig
from patchcanary.watch.events import Event
from patchcanary.watch.loop import Watch
from patchcanary.watch.sinks.delivery import Delivery
from patchcanary.watch.sinks.mqtt import Mqtt
from patchcanary.watch.sinks.webhook import Webhook


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def picture(tmp_path, portrait):
    Image.fromarray(portrait).save(tmp_path / "still.png")
    return tmp_path / "still.png"


@contextmanager
def watching(detector, folder, **settings):
    events, guard = [], Guard.load(detector)
    guard.examiner.detector.size = 160
    with Watch(
        guard, WatchConfig.model_validate({"out": folder, "fps": 2, "timeout": 2, **settings}), events.append
    ) as it:
        thread = threading.Thread(target=it.run)
        thread.start()
        try:
            yield (
                it,
                lambda camera: [event.name for event in events if event.camera == camera and "camera" in event.name],
            )
        finally:
            it.stop()
            thread.join()


def fetch(port, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}") as it:
            return it.status, it.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_a_stream_that_dies_and_returns_at_another_size_never_stops_the_other(yolo, tmp_path, picture, keep):
    server, port = keep(Rtsp(tmp_path)), free_port()
    first, _ = (keep(server.publish(name, picture)) for name in "ab")
    cameras = {name: {"source": server.address(name)} for name in "ab"}
    with watching(yolo, tmp_path / "out", cameras=cameras, metrics_port=port, video=True) as (watch, events_of):
        a, b = watch.posts
        wait_for(lambda: fetch(port, "/health")[0] == 200)
        settled = events_of("b")
        first.close()
        wait_for(lambda: a.status == "offline")
        status, health = fetch(port, "/health")
        assert (status, json.loads(health)["cameras"]["a"]) == (503, "offline")
        assert 'patchcanary_camera_up{camera_name="a"} 0.0' in fetch(port, "/metrics")[1]
        checked = b.counts["clean"]
        wait_for(lambda: b.counts["clean"] > checked + 1)
        keep(server.publish("a", picture, width=200))
        wait_for(lambda: events_of("a")[-3:] == ["camera_online", "camera_offline", "camera_online"])
        assert (events_of("b"), a.counts["unchecked"]) == (settled, 0)
        assert 'patchcanary_reconnects_total{camera_name="a"} 1.0' in fetch(port, "/metrics")[1]
        assert {it.laddr.ip for it in psutil.Process().net_connections() if it.laddr.port == port} == {"127.0.0.1"}
        server.stall()
        wait_for(lambda: b.status == "offline")
        server.resume()
        wait_for(lambda: events_of("b")[-2:] == ["camera_offline", "camera_online"])
    assert len(list((tmp_path / "out" / "video").iterdir())) == 2


def test_an_overloaded_camera_is_not_called_clean(yolo, tmp_path, picture, keep):
    server, free = keep(Rtsp(tmp_path)), threading.Event()
    keep(server.publish("a", picture))
    with watching(yolo, tmp_path / "out", cameras={"a": {"source": server.address("a")}}, fps=10) as (watch, _):
        [post], check_all = watch.posts, watch.guard.check_all
        wait_for(lambda: post.status == "clean")
        watch.guard.check_all = lambda *arguments: free.wait() and check_all(*arguments)
        try:
            wait_for(lambda: post.status == "behind")
            assert not post.is_healthy
        finally:
            free.set()
        wait_for(lambda: post.counts["falling_behind"])


def test_no_password_shows_and_sigterm_ends_it_cleanly(yolo_path, tmp_path, picture, keep):
    server, port, wrong = keep(Rtsp(tmp_path)), free_port(), "wr0ng-pw"
    keep(server.publish("a", picture))
    sinks = (
        "--webhook",
        f"http://u:{wrong}@127.0.0.1:{free_port()}/",
        "--mqtt",
        f"mqtt://u:{wrong}@127.0.0.1:{free_port()}",
    )
    command = [sys.executable, "-m", "patchcanary", "watch", server.address("a"), server.address("a", wrong), *sinks]
    command += ["--detector", yolo_path, "--json", "--fps", "1", "--metrics-port", str(port), "--out", tmp_path / "out"]
    log, debugging = tmp_path / "out" / "events.jsonl", psutil.Process().environ() | {"PATCHCANARY_DEBUG": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=debugging) as process:
        try:
            wait_for(lambda: log.exists() and "camera_online" in log.read_text() and "401" in log.read_text(), 120)
            pages = fetch(port, "/metrics")[1] + fetch(port, "/health")[1]
        finally:
            process.send_signal(signal.SIGTERM)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (0, log.read_text())
    assert json.loads(output.splitlines()[-1])["event"] == "watch_stopped"
    assert "did not reach the webhook" in errors
    assert not any(secret in output + errors + pages for secret in (PASSWORD, wrong))


@pytest.mark.parametrize("status", [503, 302])
def test_a_webhook_gets_every_event_in_order_once_it_takes_them(keep, status):
    receiver = keep(Receiver())
    receiver.status = status
    receiver.awake.clear()
    delivery, events = keep(Delivery("webhook", Webhook(receiver.address))), [Event("a"), Event("b")]
    for event in events:
        delivery.add(event)
    assert not receiver.events
    receiver.awake.set()
    wait_for(lambda: delivery.failures)
    receiver.status = 200
    wait_for(lambda: not delivery.backlog)
    assert [it["id"] for it in receiver.events] == [it.id for it in events]
    assert base64.b64decode(receiver.headers[0]["Authorization"].split()[1]) == f"hook:{PASSWORD}".encode()


def test_an_event_that_is_refused_does_not_hold_up_the_next(keep):
    receiver = keep(Receiver())
    receiver.status, delivery = 400, keep(Delivery("webhook", Webhook(receiver.address)))
    delivery.add(Event("a"))
    wait_for(lambda: delivery.failures)
    receiver.status = 200
    delivery.add(Event("b"))
    assert wait_for(lambda: receiver.events)[0]["event"] == "b"


def test_events_wait_for_a_broker_that_was_stopped(tmp_path, keep):
    broker, subscribed = keep(Broker(tmp_path)), threading.Event()
    mqtt = Mqtt(f"mqtt://127.0.0.1:{broker.port}", "guard")
    delivery = keep(Delivery("mqtt", lambda event: (delivery.failures and subscribed.wait(), mqtt(event))))
    wait_for(mqtt._client.is_connected)
    broker.close()
    wait_for(lambda: not mqtt._client.is_connected())
    delivery.add(event := Event("incident_started", "door"))
    wait_for(lambda: delivery.failures)
    broker.start()
    messages, client = broker.subscribe()
    subscribed.set()
    wait_for(lambda: ("guard/events", event.line()) in messages)
    assert ("guard/available", "online") in messages
    mqtt.close()
    wait_for(lambda: messages[-1] == ("guard/available", "offline"))
    client.disconnect()
