"""Each kind of live source, and whom it trusts."""

import errno
import io
import itertools
import socket
import subprocess
import threading
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image
from servers import PASSWORD, Certificate, Process, Rtsp, WebServer, program, wait_for
from watching import noisy, watching, write_clip

from patchcanary import BadImageError
from patchcanary.media.connections import tls_context
from patchcanary.media.streams import read_stream


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    authority = Certificate(folder, "authority")
    return SimpleNamespace(
        authority=authority,
        signed=Certificate(folder, "signed", issuer=authority),
        elsewhere=Certificate(folder, "elsewhere", "DNS:camera.invalid", authority),
        own=Certificate(folder, "own"),
    )


@pytest.fixture(scope="module")
def pages(tmp_path_factory, scenes):
    folder, seeds = tmp_path_factory.mktemp("pages"), itertools.count()

    def jpeg():
        Image.fromarray(noisy(scenes[0], 2, next(seeds))).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    clip = write_clip(folder / "clip.mp4", [noisy(scenes[0], 8, seed) for seed in range(20)], g="5")
    hls = "-c", "copy", "-hls_time", "1", "-hls_playlist_type", "vod", folder / "live.m3u8"
    subprocess.run([program("ffmpeg"), "-v", "error", "-i", clip, *hls], check=True)
    parts = (b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + jpeg() + b"\r\n" for _ in range(20))
    return {f"/{path.name}": ("application/octet-stream", path.read_bytes()) for path in folder.iterdir()} | {
        "/snapshot": ("image/jpeg", jpeg),
        "/mislabelled": ("text/html", jpeg),
        "/mjpeg": ("multipart/x-mixed-replace; boundary=frame", b"".join(parts)),
    }


def pictures(source, count=8, **trust):
    frames = (frame for frame in read_stream(source, 20, tls=tls_context(**trust), snapshots_a_second=100) if frame)
    return [frame.pixels() for frame in itertools.islice(frames, count)]


def outcomes(tiny, folder, cameras, **settings):
    """For each camera, `online` or the reason why it is offline."""
    with watching(tiny, folder, cameras=cameras, **settings) as (_, events):
        wait_for(lambda: all(events.of(name) for name in cameras))
    assert PASSWORD not in str(events) and "127.0.0.1" not in str(events)
    return {name: events.of(name)[0].get("reason", "online") for name in cameras}


def published(server, scenes, folder, keep):
    Image.fromarray(scenes[0]).save(folder / "still.png")
    keep(server.publish("a", folder / "still.png"))

    def is_ready():
        probe = program("ffprobe"), "-analyzeduration", "1", "-rtsp_transport", server.transport, server.address("a")
        return subprocess.run(probe, capture_output=True).returncode == 0

    wait_for(is_ready)
    return server


@pytest.mark.parametrize("path", ["/snapshot", "/mislabelled", "/mjpeg", "/live.m3u8", "/clip.mp4"])
@pytest.mark.parametrize("login", ["Basic", "Digest"])
def test_each_kind_of_web_source_gives_fresh_pictures(pages, certificates, scenes, keep, path, login):
    server = keep(WebServer(pages, certificates.signed, login))
    found = pictures(server.address(path).replace("https", "HTTPS"), ca_file=certificates.authority.path)
    assert len({picture.tobytes() for picture in found}) == 8
    assert all(np.abs(picture.astype(int) - scenes[0]).mean() < 10 for picture in found)


@pytest.mark.parametrize("path", ["/snapshot", "/mjpeg"])
def test_an_https_camera_is_sent_nothing_until_it_is_trusted(tiny, pages, certificates, tmp_path, keep, path):
    own, authority = certificates.own, certificates.authority.path
    as_openssl_prints = "sha256 Fingerprint=" + bytes.fromhex(certificates.elsewhere.pin).hex(":").upper()
    cases = {
        "self-signed": (own, {}, "not trusted (self"),
        "unknown authority": (certificates.signed, {}, "not trusted"),
        "other authority": (own, {"ca_file": authority}, "not trusted"),
        "other host": (certificates.elsewhere, {"ca_file": authority}, "for another host"),
        "other pin": (certificates.signed, {"pin": own.pin}, "does not match the pin"),
        "authority": (certificates.signed, {"ca_file": authority}, "online"),
        "itself": (own, {"ca_file": own.path}, "online"),
        "pinned": (certificates.elsewhere, {"pin": as_openssl_prints}, "online"),
    }
    # A stream that ends at once could be offline again before its first frame is checked.
    cases = {name: case for name, case in cases.items() if path == "/snapshot" or case[2] != "online"}
    servers = {name: keep(WebServer(pages, certificate)) for name, (certificate, _, _) in cases.items()}
    cameras = {name: {"source": servers[name].address(path), **trust} for name, (_, trust, _) in cases.items()}
    for name, outcome in outcomes(tiny, tmp_path, cameras, timeout=30).items():
        assert cases[name][2] in outcome, name
        assert bool(servers[name].requests) == (outcome == "online")


@pytest.mark.parametrize("by", ["redirect", "playlist"])
@pytest.mark.parametrize(("target", "refusal"), [("signed", None), ("own", "not trusted"), (None, "less secure")])
def test_an_address_that_a_camera_leads_to_is_verified_and_gets_no_password(
    pages, certificates, keep, by, target, refusal
):
    other = keep(WebServer(pages, target and getattr(certificates, target), login=None))
    playlist = pages["/live.m3u8"][1].replace(b"live", other.address("/live", None).encode())
    page = other.address("/live.m3u8", None) if by == "redirect" else ("application/vnd.apple.mpegurl", playlist)
    source = keep(WebServer({"/start": page}, certificates.signed)).address("/start")
    if refusal:
        with pytest.raises(BadImageError, match=refusal):
            pictures(source, ca_file=certificates.authority.path)
        assert not other.requests
    else:
        assert len(pictures(source, ca_file=certificates.authority.path)) == 8
        assert not any("Authorization" in headers for headers in other.requests)


def test_a_playlist_cannot_name_a_file_of_this_machine(pages, tmp_path, keep):
    (tmp_path / "live0.ts").write_bytes(pages["/live0.ts"][1])
    playlist = pages["/live.m3u8"][1].replace(b"live", f"file://{tmp_path}/live".encode())
    with pytest.raises(BadImageError):
        pictures(keep(WebServer({"/a.m3u8": ("text/plain", playlist)})).address("/a.m3u8"), 1)


@pytest.mark.parametrize("login", ["Basic", "Digest"])
def test_a_wrong_password_is_named_as_the_cause(pages, keep, login):
    with pytest.raises(BadImageError, match="HTTP 401"):
        pictures(keep(WebServer(pages, login=login)).address("/snapshot", "wrong"))


def test_a_snapshot_that_is_cut_short_is_unchecked_and_stops_no_other_camera(tiny, pages, tmp_path, keep):
    whole = pages["/snapshot"][1]()
    server = keep(WebServer(pages | {"/cut": ("image/jpeg", whole[: len(whole) // 2])}))
    cameras = {name: {"source": server.address(f"/{name}")} for name in ("cut", "snapshot")}
    with watching(tiny, tmp_path, cameras=cameras) as (watch, events):
        events.wait("cut", "check_failed")
        wait_for(lambda: watch.feeds[1].counts["clean"] > 2)
    assert not watch.feeds[0].counts["clean"] and not events.of("snapshot", "camera_offline")


def test_a_colour_matrix_that_swscale_refuses_ends_no_other_camera(tiny, pages, tmp_path, keep):
    # A frame is converted only when it is checked, so the stream must still be running then.
    clip = write_clip(tmp_path / "odd.ts", [np.zeros((96, 128, 3), np.uint8)] * 10, g="1")
    tagged = "-bsf:v", "h264_metadata=matrix_coefficients=10", "-c", "copy"
    server = keep(Rtsp(tmp_path))
    source = "-re", "-stream_loop", -1, "-i", clip
    keep(Process(program("ffmpeg"), *source, *tagged, "-f", "rtsp", "-rtsp_transport", "tcp", server.address("odd")))
    cameras = {
        "odd": {"source": server.address("odd")},
        "good": {"source": keep(WebServer(pages)).address("/snapshot")},
    }
    with watching(tiny, tmp_path, cameras=cameras) as (watch, events):
        events.wait("odd", "camera_online")
        checked = watch.feeds[1].counts["clean"]
        wait_for(lambda: watch.feeds[1].counts["clean"] > checked + 2)


def test_rtsps_and_rtmps_are_verified(tiny, scenes, certificates, tmp_path, keep):
    server = published(keep(Rtsp(tmp_path, certificate=certificates.signed)), scenes, tmp_path, keep)
    cases = {
        "default": ({}, "not trusted"),
        "authority": ({"ca_file": certificates.authority.path}, "online"),
        "pinned": ({"pin": certificates.signed.pin}, "online"),
        "other pin": ({"pin": certificates.own.pin}, "does not match the pin"),
    }
    cameras = {
        f"{scheme}/{name}": {"source": server.address("a", scheme=scheme), **trust}
        for scheme in ("rtsps", "RTSPS", "rtmps")
        for name, (trust, _) in cases.items()
    }
    for name, outcome in outcomes(tiny, tmp_path, cameras, timeout=30).items():
        assert cases[name.partition("/")[2]][1] in outcome, name


@pytest.mark.parametrize(("name", "refusal"), [("own", "not trusted"), ("elsewhere", "host"), ("signed", "redirects")])
def test_rtsps_sends_nothing_to_an_untrusted_server_and_follows_no_redirect(certificates, keep, name, refusal):
    listener, plain, received = *(keep(socket.create_server(("127.0.0.1", 0))) for _ in range(2)), []
    redirect = f"RTSP/1.0 302 Moved\r\nCSeq: 1\r\nLocation: rtsp://127.0.0.1:{plain.getsockname()[1]}/\r\n\r\n"

    def serve():
        context = getattr(certificates, name).server_context()
        try:
            with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
                received.append(connection.recv(4096))
                connection.sendall(redirect.encode())
        except OSError:
            pass

    (thread := threading.Thread(target=serve)).start()
    with pytest.raises(BadImageError, match=refusal):
        pictures(f"rtsps://u:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}/a", ca_file=certificates.authority.path)
    thread.join()
    assert any(received) == (name == "signed")
    plain.setblocking(False)
    with pytest.raises(BlockingIOError):
        plain.accept()


def test_a_camera_that_has_only_udp_is_read_also_in_capitals(tiny, scenes, tmp_path, keep):
    server = published(keep(Rtsp(tmp_path, "udp")), scenes, tmp_path, keep)
    cameras = {scheme: {"source": server.address("a", scheme=scheme)} for scheme in ("rtsp", "RTSP")}
    assert outcomes(tiny, tmp_path, cameras, timeout=30) == {"rtsp": "online", "RTSP": "online"}


class ImpatientWebcam:
    """Raises between frames, as AVFoundation does."""

    def __init__(self, container):
        self._container, self._packets, self.streams = container, container.demux(), container.streams

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._container.close()

    def demux(self):
        yield next(self._packets)
        raise av.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")


@pytest.mark.parametrize(
    ("system", "source", "expected"),
    [
        ("darwin", "1", ("1:none", "avfoundation", {"framerate": "25"})),
        ("darwin", "video=FaceTime HD", ("FaceTime HD:none", "avfoundation", {"framerate": "25"})),
        ("win32", "1", ("video=USB Camera", "dshow", None)),
        ("win32", "video=USB Camera", ("video=USB Camera", "dshow", None)),
        ("linux", "1", ("/dev/video1", "v4l2", None)),
    ],
)
def test_a_webcam_is_opened_as_its_driver_wants(scenes, tmp_path, monkeypatch, system, source, expected):
    clip = av.open(write_clip(tmp_path / "a.mp4", [scenes[0]] * 12))
    listed = ("Microphone", "audio"), ("Built-in", "video"), ("USB Camera", "video")

    def open_device(file, format, options=None, timeout=None):
        if (file, format, options) != expected:
            raise av.FFmpegError(errno.EIO, "Input/output error")
        return ImpatientWebcam(clip)

    monkeypatch.setattr("patchcanary.media.streams.sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(av, "open", open_device)
    devices = [SimpleNamespace(name=name, media_types=[kind]) for name, kind in listed]
    monkeypatch.setattr(av, "enumerate_input_devices", lambda driver: devices)
    assert len(pictures(source, 4)) == 4
