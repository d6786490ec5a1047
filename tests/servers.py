"""Real servers on loopback: MediaMTX fed by ffmpeg, Mosquitto, and a camera's web server."""

import base64
import hashlib
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from email.header import decode_header, make_header
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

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


class Certificate:
    """For `host`, signed by `issuer` or by itself."""

    def __init__(self, folder, name, host="IP:127.0.0.1", issuer=None):
        self.path, self.key = folder / f"{name}.pem", folder / f"{name}.key"
        command = [program("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-subj", f"/CN={name}", "-out", self.path, "-keyout", self.key]
        command += ["-addext", f"subjectAltName={host}"] if host else []
        command += ["-CA", issuer.path, "-CAkey", issuer.key] if issuer else []
        subprocess.run(command, check=True, capture_output=True)
        self.pin = hashlib.sha256(ssl.PEM_cert_to_DER_cert(self.path.read_text())).hexdigest()

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.path, self.key)
        return context


class Rtsp(Process):
    """With a `certificate`, it also serves rtsps and rtmps, each on a port of its own."""

    def __init__(self, folder, transport="tcp", certificate=None):
        self.transport, self.ports = transport, {scheme: free_port() for scheme in ("rtsp", "rtsps", "rtmps")}
        even_port = free_port() // 2 * 2
        settings = {
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
            "rtspAddress": f"127.0.0.1:{self.ports['rtsp']}",
            "rtspTransports": [transport],
            "rtpAddress": f"127.0.0.1:{even_port}",
            "rtcpAddress": f"127.0.0.1:{even_port + 1}",
            "authInternalUsers": [
                {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": "read"}, {"action": "publish"}]}
            ],
            "paths": {"all_others": {}},
        }
        if certificate:
            settings |= {"rtmp": True, "rtspEncryption": "optional", "rtmpEncryption": "strict"}
            for protocol in ("rtsp", "rtmp"):
                settings[f"{protocol}sAddress"] = f"127.0.0.1:{self.ports[protocol + 's']}"
                settings[f"{protocol}ServerCert"] = str(certificate.path)
                settings[f"{protocol}ServerKey"] = str(certificate.key)
        (folder / "mediamtx.yml").write_text(json.dumps(settings))
        super().__init__(program("mediamtx"), folder / "mediamtx.yml", port=self.ports["rtsp"])

    def address(self, name, password=PASSWORD, scheme="rtsp"):
        host = f"127.0.0.1:{self.ports[scheme.lower()]}"
        if scheme == "rtmps":
            return f"rtmps://{host}/{name}?user=viewer&pass={password}"
        return f"{scheme}://viewer:{password}@{host}/{name}"

    def publish(self, name, picture, width=320, noise=True):
        """Without a sensor's `noise`, the picture is frozen."""
        filters = f"scale={width}:-2,format=yuv420p" + ",noise=c0s=4:c0f=t" * noise
        source = "-re", "-loop", 1, "-framerate", 5, "-i", picture, "-vf", filters
        codec = "-c:v", "libx264", "-preset", "ultrafast", "-tune", "zerolatency", "-g", 3
        output = "-f", "rtsp", "-rtsp_transport", self.transport, self.address(name)
        return Process(program("ffmpeg"), *source, *codec, *output)


class Broker(Process):
    """With `acl`, only those rules' topics may be used. With a `certificate`, it speaks TLS."""

    def __init__(self, folder, *, acl=None, certificate=None, anonymous=True):
        port = free_port()
        # As root it would otherwise become a user who cannot read the folder.
        lines = ["user root", f"listener {port} 127.0.0.1", f"allow_anonymous {str(anonymous).lower()}"]
        if acl:
            (folder / "acl").write_text(acl)
            lines.append(f"acl_file {folder / 'acl'}")
        if certificate:
            lines += [f"certfile {certificate.path}", f"keyfile {certificate.key}"]
        (folder / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        super().__init__(program("mosquitto"), "-c", folder / "mosquitto.conf", port=port)

    def subscribe(self):
        """A list that fills with each message's topic and text."""
        from paho.mqtt import client as paho

        messages, subscribed = [], threading.Event()
        client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        client.on_message = lambda _, __, message: messages.append((message.topic, message.payload.decode("latin-1")))
        client.on_subscribe = lambda *_: subscribed.set()
        client.connect("127.0.0.1", self.port)
        client.subscribe("#", qos=1)
        client.loop_start()
        assert subscribed.wait(30)
        return messages, client


class Receiver:
    """A webhook's other end, which answers with `status` once it is `awake`. It serves ntfy's API as well.

    With `keeps_body_open`, it promises a body and never sends it.
    """

    def __init__(self, keeps_body_open=False):
        self.takes_pictures, self._closed = True, threading.Event()
        self.status, self.awake, self.events, self.headers = 200, threading.Event(), [], []
        self.awake.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                content, status = self.rfile.read(int(self.headers["Content-Length"])), receiver.status
                is_picture = content.startswith(b"\xff\xd8")
                event = {"picture": content} if is_picture else json.loads(content)
                if title := self.headers["X-Title"]:
                    event["title"] = str(make_header(decode_header(title)))
                status = 400 if is_picture and not receiver.takes_pictures else status
                receiver.awake.wait()
                receiver.headers.append(self.headers)
                receiver.events += [event] * (status == 200)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.send_header("Content-Length", "2" if keeps_body_open else "0")
                self.end_headers()
                if keeps_body_open:
                    receiver._closed.wait()

            def log_message(self, *arguments):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"http://hook:{PASSWORD}@127.0.0.1:{self.server.server_port}/in"
        self.ntfy = f"ntfy://hook:{PASSWORD}@127.0.0.1:{self.server.server_port}/topic?mode=private"
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.awake.set()
        self._closed.set()
        self.server.shutdown()
        self.server.server_close()


class Frigate:
    """A mock of Frigate 0.18's API for manual events, written from its source. `events` maps an id to its fields.

    With a `role`, it wants a login as its port 8971 does. It knows of a new event only after `lag` requests to end it.
    """

    def __init__(self, cameras, role=None, lag=0, certificate=None):
        self.cameras, self.role, self.lag, self.events = cameras, role, lag, {}
        frigate = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                is_json = content and self.headers.get_content_type() == "application/json"
                words = [self.command, *map(unquote, self.path.split("/")[1:])]
                status, answer = frigate._answer(words, json.loads(content) if is_json else None, self.headers)
                self.send_response(status)
                if words == ["POST", "api", "login"] and status == 200:
                    self.send_header("Set-Cookie", "frigate_token=jwt; HttpOnly; Path=/")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_PUT = do_POST

            def log_message(self, *arguments):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if certificate:
            self.server.socket = certificate.server_context().wrap_socket(self.server.socket, server_side=True)
        login = f"guard:{PASSWORD}@" if role else ""
        self.address = f"{'https' if certificate else 'http'}://{login}127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def _answer(self, words, body, headers):
        if words == ["POST", "api", "login"]:
            return 200 if body == {"user": "guard", "password": PASSWORD} else 401, {}
        if self.role and headers.get("Cookie") != "frigate_token=jwt":
            return 401, {}
        if self.role not in (None, "admin"):
            return 403, {}
        match words:
            case ["POST", "api", "events", camera, label, "create"] if camera in self.cameras:
                event_id, fields = f"{time.time()}-abc123", {"duration": 30} | (body or {})
                self.events[event_id] = fields | {"camera": camera, "label": label, "ends": 0}
                return 200, {"success": True, "event_id": event_id}
            case ["PUT", "api", "events", _, "end"] if body is None:
                return 422, {}
            case ["PUT", "api", "events", event_id, "end"] if event_id in self.events:
                self.lag -= 1
                self.events[event_id]["ends"] += self.lag < 0
                self.events[event_id]["end_time"] = body["end_time"]
                return 200 if self.lag < 0 else 404, {}
        return 404, {"success": False}


class WebServer:
    """A camera's web server. `pages` maps a path to (type, content or a function that gives it), or to a redirect.

    `login` is Basic, Digest or None. `requests` fills with the headers of each request that arrives.
    """

    def __init__(self, pages, certificate=None, login="Basic"):
        self.pages, self.requests, self.login = pages, [], login
        camera = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                camera.requests.append(self.headers)
                status, headers, content = camera._answer(self.path, self.headers)
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(content), "Accept-Ranges": "bytes"}.items():
                    self.send_header(name, value)
                with suppress(OSError):
                    self.end_headers()
                    self.wfile.write(content)

            def log_message(self, *arguments):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if certificate:
            self.server.socket = certificate.server_context().wrap_socket(self.server.socket, server_side=True)
        self.scheme = "https" if certificate else "http"
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()

    def address(self, path, password=PASSWORD):
        credentials = f"viewer:{password}@" if password else ""
        return f"{self.scheme}://{credentials}127.0.0.1:{self.server.server_port}{path}"

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def _answer(self, path, headers):
        if self.login and not self._is_logged_in(headers.get("Authorization", "")):
            return 401, {"WWW-Authenticate": f'{self.login} realm="camera", nonce="once"'}, b""
        if isinstance(page := self.pages[path], str):
            return 302, {"Location": page}, b""
        kind, content = page
        content = content() if callable(content) else content
        first_byte = int(headers.get("Range", "bytes=0-")[6:-1])
        return 206 if first_byte else 200, {"Content-Type": kind}, content[first_byte:]

    def _is_logged_in(self, header):
        def md5(text):
            return hashlib.md5(text.encode()).hexdigest()

        if self.login == "Basic":
            return header == "Basic " + base64.b64encode(f"viewer:{PASSWORD}".encode()).decode()
        path = header.partition('uri="')[2].partition('"')[0]
        return md5(f"{md5(f'viewer:camera:{PASSWORD}')}:once:{md5(f'GET:{path}')}") in header


class Relay:
    """A network in front of `port`. `cut` breaks it for the clients, while the server does not notice."""

    def __init__(self, port):
        self._listener, self._clients, self._servers = socket.create_server(("127.0.0.1", 0)), [], []
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def cut(self):
        self._clients[-1].shutdown(socket.SHUT_RDWR)

    def time_out_the_first(self):
        with suppress(OSError):
            self._servers[0].shutdown(socket.SHUT_RDWR)

    def close(self):
        for connection in (self._listener, *self._clients, *self._servers):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                self._clients.append(client := self._listener.accept()[0])
                self._servers.append(server := socket.create_connection(("127.0.0.1", port)))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    @staticmethod
    def _copy(source, target):
        with suppress(OSError):
            while data := source.recv(4096):
                target.sendall(data)
