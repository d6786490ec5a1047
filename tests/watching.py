"""Running `watch` in tests."""

import itertools
import json
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import tiny as drawn
from servers import WebServer, wait_for

from patchcanary import Guard
from patchcanary.cli.options import DetectorOptions
from patchcanary.ops.pixels import encode_jpeg


@pytest.fixture
def keep():
    """Closes what it is given after the test."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture(scope="session")
def scenes(tiny, tiny_patch):
    """A picture of a person, and the same with a patch that hides them and that the guard catches."""
    guard = Guard.load(tiny)
    for seed in range(40):
        clean, box = drawn.photo(seed)
        attacked = drawn.wear(clean, box, tiny_patch)
        verdicts = guard([noisy(attacked, 2, draw) for draw in range(4)])
        if all(verdict.attacked and max(found.odds for found in verdict.candidates) > 2 for verdict in verdicts):
            return clean, attacked
    raise AssertionError("the guard catches no attack")


@pytest.fixture
def watch_files(run, tiny, tmp_path, monkeypatch):
    """The command with the tiny detector: its exit status and its events."""
    monkeypatch.setattr(DetectorOptions, "load", lambda self: tiny)

    def call(*arguments):
        status, output, _ = run("watch", *arguments, "--json", "--seed", 0, "--out", tmp_path / "out")
        return status, [json.loads(line) for line in output.splitlines()]

    return call


@pytest.fixture
def camera(scenes, keep):
    """A snapshot camera at `source`, which shows whatever its `picture` is, with a sensor's noise."""
    draws = itertools.count()
    server = keep(WebServer({"/": ("image/jpeg", lambda: encode_jpeg(noisy(live.picture, 2, next(draws))))}))
    live = SimpleNamespace(source=server.address("/"), picture=scenes[1], close=server.close)
    return live


def noisy(pixels, sigma, seed):
    noise = np.random.default_rng(seed).normal(0, sigma, pixels.shape[:2])
    return (pixels + noise[..., None]).clip(0, 255).astype(np.uint8)


def write_clip(path, pictures, rate=5, **options):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate, options={"preset": "ultrafast", "crf": "16", **options})
        stream.height, stream.width = pictures[0].shape[:2]
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, frame.time_base = index, Fraction(1, rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


class Events(list):
    """Events as dictionaries."""

    def of(self, camera, *names):
        return [event for event in list(self) if event["camera"] == camera and (not names or event["event"] in names)]

    def wait(self, camera, name):
        return wait_for(lambda: self.of(camera, name))[0]


@contextmanager
def watching(detector, folder, **settings):
    """A `Watch` that runs on a thread, and its `Events`."""
    from patchcanary.watch.config import WatchConfig
    from patchcanary.watch.loop import Watch

    events = Events()
    config = WatchConfig.model_validate({"out": folder / "out", "fps": 4, **settings})
    with Watch(Guard.load(detector), config, lambda event: events.append(json.loads(event.line()))) as watch:
        thread = threading.Thread(target=watch.run)
        thread.start()
        try:
            yield watch, events
        finally:
            watch.stop()
            thread.join()


@contextmanager
def watch_process(folder, *arguments, hang="never", **options):
    """The command in a process of its own, and a function that reads its events."""
    log = folder / "out" / "events.jsonl"
    words = sys.executable, Path(__file__).with_name("hanging.py"), hang, *arguments, "--json", "--out", log.parent

    def events():
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return Events(map(json.loads, lines))

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([str(word) for word in words], **pipes, **options) as process:
        try:
            yield process, events
        finally:
            process.kill()
