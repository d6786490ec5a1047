"""Real servers on loopback: MediaMTX fed by ffmpeg, and Mosquitto."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

PASSWORD = "s3cret-pw"


def program(name):
    path = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    return path or pytest.skip(f"needs the program {name}: see docs/contributing.md")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    def __init__(self, *command, port=None):
        self.command, self.port = [str(word) for word in command], port
        self.start()

    def start(self):
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(self.command, stdin=quiet, stdout=quiet, stderr=quiet)
        wait_for(lambda: self.port is None or is_listening(self.port))

    def stall(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        self.process.kill()
        self.process.wait()


class Rtsp(Process):
    def __init__(self, folder):
        port = free_port()
        settings = {
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
            "rtspAddress": f"127.0.0.1:{port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [
                {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": "read"}, {"action": "publish"}]}
            ],
            "paths": {"all_others": {}},
        }
        (folder / "mediamtx.yml").write_text(json.dumps(settings))
        super().__init__(program("mediamtx"), folder / "mediamtx.yml", port=port)

    def address(self, name, password=PASSWORD):
        return f"rtsp://viewer:{password}@127.0.0.1:{self.port}/{name}"

    def publish(self, name, picture, width=320):
        source = "-re", "-loop", 1, "-framerate", 5, "-i", picture, "-vf", f"scale={width}:-2"
        codec = "-c:v", "libx264", "-preset", "ultrafast", "-tune", "zerolatency", "-g", 3, "-pix_fmt", "yuv420p"
        return Process(program("ffmpeg"), *source, *codec, "-f", "rtsp", "-rtsp_transport", "tcp", self.address(name))


class Broker(Process):
    def __init__(self, folder):
        port = free_port()
        (folder / "mosquitto.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
        super().__init__(program("mosquitto"), "-c", folder / "mosquitto.conf", port=port)

    def subscribe(self):
        """A list that fills with each message's topic and text."""
        from paho.mqtt import client as paho

        messages, subscribed = [], threading.Event()
        client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        client.on_message = lambda _, __, message: messages.append((message.topic, message.payload.decode()))
        client.on_subscribe = lambda *_: subscribed.set()
        client.connect("127.0.0.1", self.port)
        client.subscribe("#", qos=1)
        client.loop_start()
        assert subscribed.wait(30)
        return messages, client


class Receiver:
    """A webhook's other end, which answers with `status` once it is `awake`."""

    def __init__(self):
        self.status, self.awake, self.events, self.headers = 200, threading.Event(), [], []
        self.awake.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                event, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), receiver.status
                receiver.awake.wait()
                receiver.headers.append(self.headers)
                receiver.events += [event] * (status == 200)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"http://hook:{PASSWORD}@127.0.0.1:{self.server.server_port}/in"
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.awake.set()
        self.server.shutdown()
        self.server.server_close()
