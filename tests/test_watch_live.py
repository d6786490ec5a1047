"""Cameras and receivers that fail, for real."""

import base64
import json
import os
import signal
import threading
import urllib.error
import urllib.request
from functools import partial

import psutil
import pytest
from PIL import Image
from servers import PASSWORD, Broker, Receiver, Rtsp, free_port, wait_for
from watching import watch_process, watching, write_clip

from patchcanary import Guard, PatchcanaryError
from patchcanary.monitor.events import Event
from patchcanary.watch.config import WatchConfig
from patchcanary.watch.loop import Watch
from patchcanary.watch.sinks.delivery import Delivery, post_to_webhook


@pytest.fixture
def picture(tmp_path, scenes):
    Image.fromarray(scenes[0]).save(tmp_path / "still.png")
    return tmp_path / "still.png"


def fetch(port, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}{path}"
        ) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_a_stream_that_dies_and_returns_at_another_size_never_stops_the_other(tiny, tmp_path, picture, keep):
    server, port = keep(Rtsp(tmp_path)), free_port()
    first, _ = (keep(server.publish(name, picture)) for name in "ab")
    cameras = {name: {"source": server.address(name)} for name in "ab"}
    with watching(tiny, tmp_path, cameras=cameras, metrics_port=port, video=True, timeout=3) as (watch, events):

        def events_of(camera):
            return [event["event"] for event in events.of(camera, "camera_online", "camera_offline")]

        a, b = watch.feeds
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
        assert {link.laddr.ip for link in psutil.Process().net_connections() if link.laddr.port == port} == {
            "127.0.0.1"
        }
        server.stall()
        wait_for(lambda: b.status == "offline")
        server.resume()
        wait_for(lambda: events_of("b")[-2:] == ["camera_offline", "camera_online"])
    assert len(list((tmp_path / "out" / "video").iterdir())) == 2


def test_a_frozen_stream_is_blind_and_a_still_room_is_not(tiny, tmp_path, picture, keep):
    server, port = keep(Rtsp(tmp_path)), free_port()
    keep(server.publish("room", picture))
    frozen = keep(server.publish("frozen", picture, noise=False))
    cameras = {name: {"source": server.address(name), "frozen_seconds": 2} for name in ("room", "frozen")}
    with watching(tiny, tmp_path, cameras=cameras, metrics_port=port) as (watch, events):
        assert events.wait("frozen", "camera_blind")["reason"] == "frozen"
        status, health = fetch(port, "/health")
        assert (status, json.loads(health)["cameras"]["frozen"]) == (503, "blind")
        assert 'patchcanary_camera_up{camera_name="frozen"} 0.0' in fetch(port, "/metrics")[1]
        frozen.close()
        keep(server.publish("frozen", picture))
        events.wait("frozen", "view_restored")
        assert watch.feeds[0].counts["clean"] and not events.of("room", "camera_blind")


def test_a_detector_that_hangs_is_told_of_until_it_answers(tiny, tmp_path, picture, keep):
    server, broker, free = keep(Rtsp(tmp_path)), keep(Broker(tmp_path)), threading.Event()
    feed, (messages, client) = keep(server.publish("a", picture)), broker.subscribe()
    settings = {"cameras": {"a": {"source": server.address("a")}}, "mqtt": f"mqtt://127.0.0.1:{broker.port}"}

    def availability():
        return [text for topic, text in messages if topic.endswith("available")][-1:]

    with watching(tiny, tmp_path, **settings, check_timeout=3) as (watch, events):
        [camera] = watch.feeds
        wait_for(lambda: camera.status == "clean" and availability() == ["online"])
        with tiny.network.register_forward_pre_hook(lambda *_: free.wait() and None):
            try:
                events.wait("a", "falling_behind")
                assert "has not answered" in events.wait("a", "check_failed")["reason"]
                assert (camera.status, camera.is_healthy) == ("unchecked", False)
                wait_for(lambda: availability() == ["offline"])
                feed.close()
                wait_for(lambda: events.of("a")[-1]["event"] == "camera_offline")
            finally:
                free.set()
        feed.start()
        events.wait("a", "check_recovered")
        wait_for(lambda: availability() == ["online"])
    client.disconnect()


def test_a_detector_that_never_answers_ends_the_run(tiny, scenes, tmp_path):
    cameras, free = {"a": {"source": str(write_clip(tmp_path / "a.mp4", [scenes[0]]))}}, threading.Event()
    config = WatchConfig.model_validate({"cameras": cameras, "out": tmp_path, "check_timeout": 0.05})
    with (
        Watch(Guard.load(tiny), config) as watch,
        tiny.network.register_forward_pre_hook(lambda *_: free.wait() and None),
    ):
        with pytest.raises(PatchcanaryError, match="has hung"):
            watch.run()
        free.set()
        wait_for(lambda: not watch.is_checking)


def test_sigterm_ends_a_run_whose_detector_hangs_in_native_code(tiny_onnx, scenes, tmp_path):
    write_clip(tmp_path / "a.mp4", [scenes[0]] * 2)
    (tmp_path / "c.toml").write_text('check_timeout = 1\n[cameras.a]\nsource = "a.mp4"')
    with watch_process(tmp_path, *tiny_onnx, tmp_path / "c.toml", hang="native") as (process, events):
        wait_for(lambda: events().of("a", "check_failed"), 120)
        process.send_signal(signal.SIGTERM)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, events()[-1]["event"], "error" in errors) == (2, "watch_stopped", False)


def test_a_detector_that_stops_all_of_python_ends_the_process_with_a_traceback(tiny_onnx, scenes, tmp_path):
    video = write_clip(tmp_path / "a.mp4", [scenes[0]])
    with watch_process(tmp_path, *tiny_onnx, video, hang="interpreter") as (process, _):
        assert "in _hang" in process.communicate(timeout=120)[1]
    assert process.returncode


def test_no_password_shows_and_a_hang_up_ends_the_incidents(tiny_onnx, scenes, tmp_path, keep):
    server, port, wrong = keep(Rtsp(tmp_path)), free_port(), "wr0ng-pw"
    Image.fromarray(scenes[1]).save(tmp_path / "attacked.png")
    keep(server.publish("a", tmp_path / "attacked.png", width=scenes[1].shape[1]))
    arguments = [server.address("a"), server.address("a", wrong), "--fps", 3, "--metrics-port", port]
    arguments += ["--webhook", f"http://u:{wrong}@127.0.0.1:{free_port()}/"]
    arguments += ["--mqtt", f"mqtt://u:{wrong}@127.0.0.1:{free_port()}"]
    options = {"env": os.environ | {"PATCHCANARY_DEBUG": "1"}}
    # The tests themselves may run under nohup.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with watch_process(tmp_path, *tiny_onnx, *arguments, **options) as (process, events):
        wait_for(lambda: events().of("camera1", "incident_started") and events().of("camera2", "camera_offline"), 120)
        pages = fetch(port, "/metrics")[1] + fetch(port, "/health")[1]
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: events()[-1]["event"] == "watch_stopped")
        process.send_signal(signal.SIGHUP)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, [json.loads(line) for line in output.splitlines()]) == (0, events())
    assert events().of("camera1", "incident_ended")[-1]["reason"] == "watch_stopped"
    assert "did not reach the webhook" in errors
    assert not any(secret in output + errors + pages for secret in (PASSWORD, wrong))


@pytest.mark.parametrize("status", [503, 302])
def test_a_webhook_gets_every_event_in_order_once_it_takes_them(keep, status):
    receiver = keep(Receiver())
    receiver.status = status
    receiver.awake.clear()
    delivery, events = keep(Delivery("webhook", partial(post_to_webhook, receiver.address))), [Event("a"), Event("b")]
    for event in events:
        delivery.add(event)
    assert not receiver.events
    receiver.awake.set()
    wait_for(lambda: delivery.failures)
    receiver.status = 200
    wait_for(lambda: not delivery.backlog)
    assert [event["id"] for event in receiver.events] == [event.id for event in events]
    assert base64.b64decode(receiver.headers[0]["Authorization"].split()[1]) == f"hook:{PASSWORD}".encode()


def test_an_event_that_is_refused_does_not_hold_up_the_next(keep):
    receiver = keep(Receiver())
    receiver.status, delivery = 400, keep(Delivery("webhook", partial(post_to_webhook, receiver.address)))
    delivery.add(Event("a"))
    wait_for(lambda: delivery.failures)
    receiver.status = 200
    delivery.add(Event("b"))
    assert wait_for(lambda: receiver.events)[0]["event"] == "b"
