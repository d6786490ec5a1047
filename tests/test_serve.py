"""`serve`, with clients that speak as Frigate's ZMQ detector does."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import pytest
import tiny as drawn
import zmq
from servers import free_port, wait_for
from test_slim import LEFT_OUT

from patchcanary import Guard, PatchcanaryError, Verdict
from patchcanary.attacks.applier import wear
from patchcanary.core.detections import Detections
from patchcanary.core.verdict import Finding
from patchcanary.media.sources import load_photos
from patchcanary.ops import boxes as geometry
from patchcanary.serve import (
    LARGEST_MESSAGE_BYTES,
    CropChecker,
    Server,
    checked_endpoint,
    encode_answer,
    for_frigate,
    read_request,
    screening,
)

ALARM = len(drawn.NAMES)
HANDSHAKE = [b'{"model_request": true, "model_name": "yolo.onnx"}']


def request(tensor):
    header = {"shape": tensor.shape, "dtype": tensor.dtype.name, "model_type": "yologeneric"}
    return [json.dumps(header).encode(), tensor.tobytes()]


def rows_in(answer):
    """The rows that Frigate reads: those before the first low score."""
    rows = np.frombuffer(answer, np.float32).reshape(20, 6)
    return rows[np.logical_and.accumulate(rows[:, 1] >= 0.4)]


def ask(client, parts):
    client.send_multipart(parts)
    return client.recv()


@pytest.fixture
def connect():
    with ExitStack() as stack:
        context = stack.enter_context(zmq.Context())

        def new_client(endpoint):
            client = stack.enter_context(context.socket(zmq.REQ))
            client.linger, client.rcvtimeo = 0, 60_000
            client.connect(endpoint)
            return client

        yield new_client


@pytest.fixture
def serving(tiny):
    """Starts a server of the tiny detector on a thread, and gives it with its endpoint."""
    loop, endpoint = asyncio.new_event_loop(), f"tcp://127.0.0.1:{free_port()}"

    def start(guard, deadline):
        server = Server(CropChecker(guard, tiny, deadline))
        task = loop.create_task(server.run(endpoint))

        def run():
            with suppress(asyncio.CancelledError):
                loop.run_until_complete(task)

        (thread := threading.Thread(target=run)).start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, task.cancel)
        return server, endpoint

    with ExitStack() as stack:
        stack.callback(loop.close)
        yield start


def test_the_slim_command_restores_a_hidden_person_at_the_crops_size(tiny, tiny_onnx, scenes, connect, tmp_path):
    endpoint, options = f"ipc://{tmp_path}/s", [word for word in tiny_onnx if word not in ("--size", str(tiny.size))]
    slim = f"import sys; sys.modules.update(dict.fromkeys({LEFT_OUT})); from patchcanary.cli import main; main()"
    command = [sys.executable, "-c", slim, "serve", endpoint, *options, "--deadline", "60", "--seed", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = connect(endpoint)
            assert json.loads(ask(client, HANDSHAKE)) == {"model_available": True, "model_loaded": True}
            clean, attacked = (rows_in(ask(client, request(pixels[None]))) for pixels in scenes)
        finally:
            process.terminate()
        log = process.stderr.read()
    [person], (height, width) = tiny.detect(scenes[0]), drawn.SHAPE
    x1, y1, x2, y2 = person.box
    expected = [0, person.score, y1 / height, x1 / width, y2 / height, x2 / width]
    assert clean.tolist() == [pytest.approx(expected, abs=1e-3)]
    counted = {row[0]: row[2:] for row in attacked if row[1] > 0.7}
    assert counted.keys() - set(tiny.detect(scenes[1]).class_ids) == {0, ALARM}
    assert geometry.iou(counted[0][None], clean[:, 2:]) > 0.5
    assert (process.returncode, log.splitlines()[-1]) == (0, "1 clean, 1 attacked, 0 unchecked, 0 refused")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (1, 2, 0, 3), (1, 2, 3, 0)])
@pytest.mark.parametrize(("dtype", "largest"), [(np.uint8, 255), (np.float32, 1), (np.float32, 255)])
def test_each_of_frigates_layouts_and_types_gives_the_same_crop(axes, dtype, largest):
    crop = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    tensor = (crop[None].transpose(axes) / (255 / largest)).astype(dtype)
    assert np.array_equal(read_request(request(tensor)), crop)


def test_bad_requests_are_refused_in_one_line_of_log_and_the_server_goes_on(tiny, serving, connect, scenes, caplog):
    server, endpoint = serving(Guard.load(tiny, seed=0), 60)
    client, good = connect(endpoint), request(scenes[0][None])
    shapes = (2, 64, 64, 3), (1, 64, 64, 4), (1, 64, 64), (1, 8, 8, 3), (1, 64, 2000, 3), (64, 3, 64), (0,), ()
    bad = [
        *([header, good[1]] for header in (b"", b"[]", b"\xff", b"[" * 10**5, b'{"shape": [-1], "dtype": "uint8"}')),
        *(request(np.zeros(shape, np.uint8)) for shape in shapes),
        *(request(np.full((1, 3, 64, 64), value, np.float32)) for value in (np.nan, np.inf, -1, 256)),
        [b'{"shape": [1, 64, 64, 3], "dtype": "object"}', bytes(64 * 64 * 3 * 8)],
        [b'{"model_data": true, "model_name": "../a.onnx"}', b"weights"],
        *(good[:1], [good[0], good[1][:-1]], [*good, b"more"]),
    ]
    assert all(json.loads(ask(client, parts)).keys() == {"error"} for parts in bad)
    oversized = connect(endpoint)
    with oversized.get_monitor_socket(zmq.EVENT_DISCONNECTED) as disconnections:
        oversized.send_multipart([good[0], bytes(LARGEST_MESSAGE_BYTES + 1)])
        assert disconnections.poll(60_000)
    assert [len(rows_in(ask(client, good))), ALARM in rows_in(ask(client, request(scenes[1])))[:, 0]] == [1, True]
    assert server.counts == {"refused": len(bad), "clean": 1, "attacked": 1}
    assert [caplog.text.count(f"A crop was {outcome}:") for outcome in ("refused", "attacked")] == [1, 1]


def test_a_stuck_examination_delays_no_answer_and_late_work_is_dropped(tiny, serving, connect, scenes, caplog):
    guard, released, started, stopped = Guard.load(tiny), threading.Event(), [], threading.Event()

    def stuck(scene, rng):
        started.append(scene)
        released.wait(60)
        with pytest.raises(TimeoutError):
            guard.detector.look(scene.pixels)
        stopped.set()

    guard.judge = stuck
    server, endpoint = serving(guard, 0.15)
    clients = [connect(endpoint) for _ in range(2)]
    wait_for(lambda: ask(clients[0], request(scenes[0][None])) and started)
    for client, pixels in zip(clients, scenes, strict=True):
        client.send_multipart(request(pixels[None]))
    scores = [rows_in(client.recv())[:, 1] for client in clients]
    released.set()
    assert stopped.wait(60)
    assert scores == [pytest.approx(tiny.with_settings(confidence=0.4).detect(pixels).scores) for pixels in scenes]
    assert (len(started), server.counts.keys()) == (1, {"unchecked"})
    assert caplog.text.count("unchecked: no verdict within 0.15 s") == 1


def test_a_client_that_times_out_reconnects_as_frigate_does_and_gets_no_stale_answer(tiny, serving, connect, scenes):
    server, endpoint = serving(Guard.load(tiny, seed=0), 60)
    ask(impatient := connect(endpoint), HANDSHAKE)
    impatient.send_multipart(request(scenes[1][None]))
    impatient.close(linger=60_000)
    wait_for(server.counts.total)
    assert json.loads(ask(client := connect(endpoint), HANDSHAKE))["model_loaded"]
    assert rows_in(ask(client, request(scenes[0][None])))[:, 0].tolist() == [0]


def test_crops_that_frigate_has_given_up_on_do_not_pile_up_behind_a_slow_detector(tiny, scenes, monkeypatch):
    guard, looks, look = Guard.load(tiny), [], type(tiny).look

    def slow_look(self, pixels):
        looks.append(threading.Event().wait(0.6))
        return look(self, pixels)

    async def check_five(checker):
        return await asyncio.gather(*(checker.check(scenes[0]) for _ in range(5)))

    monkeypatch.setattr(type(tiny), "look", slow_look)
    monkeypatch.setattr("patchcanary.serve.TIMEOUT_SECONDS", 0.5)
    results = asyncio.run(check_five(CropChecker(guard, tiny, 0.001)))
    assert [(verdict.status, len(found)) for verdict, found in results] == [("unchecked", 1), *[("unchecked", 0)] * 4]
    assert len(looks) == 1


def test_weak_boxes_pass_unchanged_but_a_wearers_is_replaced_and_no_crowd_pushes_out_an_alarm(tiny):
    guard, wearer = Guard.load(tiny.with_settings(confidence=0.7)), [0, 0, 40, 100]
    weak = Detections.of([[60, 0, 100, 100], wearer, wearer], [0.6, 0.5, 0.45], [0, 0, 2], drawn.NAMES)
    restored = Detections.of([wearer], [0.1], [0], drawn.NAMES, restored=True)
    verdict = Verdict("attacked", detections=restored, findings=(Finding("repair", 0.6, (10, 30, 30, 50)),))
    rows = rows_in(encode_answer(for_frigate(verdict, weak, guard), (100, 200)))
    assert rows[:, :2] == pytest.approx(np.array([[ALARM, 0.88], [0, 0.73], [0, 0.6], [2, 0.45]]))
    assert rows[0, 2:] == pytest.approx([0.3, 0.05, 0.5, 0.15])
    crowd = Detections.of([[60, 0, 100, 100]] * 30, [0.99] * 30, [1] * 30, drawn.NAMES)
    found = for_frigate(replace(verdict, detections=crowd + restored), crowd, guard)
    assert rows_in(encode_answer(found, (100, 200)))[:, 0].tolist() == [1] * 18 + [ALARM, 0]


def test_screening_restores_wearers_and_examines_few_ordinary_people(yolo, shared, patch):
    guard = Guard.load(yolo.with_settings(size=320, confidence=0.7), seed=0)
    screened, rng = screening(guard), np.random.default_rng(0)
    clean = [photo.pixels for photo in load_photos([shared / "data/fashion/images/dev"], guard.detector.resize, 6)]
    worn = [wear(pixels, patch, guard.detector.detect(pixels).only([0]).boxes[:1], rng)[0] for pixels in clean]
    hidden = [pixels for pixels in worn if not len(guard.detector.detect(pixels).only([0]))]
    assert len(hidden) >= 3
    assert all(verdict.detections.restored.any() for verdict in screened(hidden))
    assert not any(verdict.attacked for verdict in screened(clean))
    crowds = [photo.pixels for photo in load_photos([shared / "data/cctv/dev"], guard.detector.resize, 6)]
    suspects = [sum(len(verdict.candidates) for verdict in check(crowds)) for check in (screened, guard)]
    assert suspects[0] < suspects[1] / 2
    assert [guard.at_size(size).calibrated for size in (640, 416)] == [True, False]


def test_only_loopback_and_a_free_path_are_bound_unasked(tmp_path):
    assert checked_endpoint("tcp://localhost:5555") == "tcp://127.0.0.1:5555"
    assert checked_endpoint("tcp://*:5555", allow_remote=True) == "tcp://*:5555"
    (tmp_path / "file").touch()
    mistakes = {
        "--allow-remote": ["tcp://*:5555", "tcp://0.0.0.0:5555", "tcp://[::]:5555", "tcp://127.0.0.1.example:5555"],
        "must be": ["5555", "ipc://", "tcp://127.0.0.1", "tcp://127.0.0.1:70000", "udp://127.0.0.1:5555"],
        "another path": [f"ipc://{tmp_path}/file", f"ipc://{tmp_path}/s"],
    }
    with socket.create_server(f"{tmp_path}/s", family=socket.AF_UNIX):
        for advice, endpoints in mistakes.items():
            for endpoint in endpoints:
                with pytest.raises(PatchcanaryError, match=advice):
                    checked_endpoint(endpoint)
    assert checked_endpoint(f"ipc://{tmp_path}/s") == f"ipc://{tmp_path}/s"
