"""The page in Chromium, and its server over plain HTTP. Set PATCHCANARY_SCREENSHOTS to a folder to get pictures."""

import http.client
import json
import os
import socket
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import PASSWORD, WebServer, free_port, program, wait_for
from watching import watching

from patchcanary import PatchcanaryError

ODD_NAME = "<img src=x onerror=alert(1)> Entrée & bay"


def ask(port, path, method="GET", host="127.0.0.1", body=None, **headers):
    connection = http.client.HTTPConnection(host, port, timeout=30)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    response = connection.getresponse()
    response.text = response.read().decode("latin-1")
    connection.close()
    return response


def screenshot(page, name):
    if folder := os.environ.get("PATCHCANARY_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        expect.set_options(timeout=30_000)
        yield browser.new_page(viewport={"width": 1200, "height": 800})
        browser.close()


def test_an_operator_signs_in_sees_the_evidence_and_dismisses_an_incident(tiny, camera, page, tmp_path, keep):
    port, problems = free_port(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    cameras = {"lobby": {"source": camera.source}, ODD_NAME: {"source": f"rtsp://u:{PASSWORD}@127.0.0.1:{free_port()}"}}
    with watching(tiny, tmp_path, cameras=cameras, web_port=port, fps=3) as (_, events):
        token = (tmp_path / "out" / "web-token").read_text().strip()
        page.goto(f"http://127.0.0.1:{port}/")
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That is not the token")).to_be_visible()
        screenshot(page, "sign-in")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

        expect(page.get_by_label("lobby")).to_contain_text("attacked")
        expect(page.get_by_label(ODD_NAME)).to_contain_text("offline")
        expect(page.locator(".incident")).to_contain_text("a person is hidden from the detector")
        for picture in (".camera img", ".incident img"):
            wait_for(lambda: page.locator(picture).evaluate("it => it.naturalWidth"))  # noqa: B023
        assert token not in page.content() and PASSWORD not in page.content()
        screenshot(page, "overview")
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        screenshot(page, "overview-phone")

        # A page on another port of the same host is sent the cookie, but does not know the form's key.
        incident = events.wait("lobby", "incident_started")["incident"]
        form = f'<form method=post action="http://127.0.0.1:{port}/incidents/{incident}/dismiss"><button>Win</button>'
        other_site = keep(
            WebServer({"/": ("text/html", form.encode()), "/favicon.ico": ("image/png", b"")}, login=None)
        )
        page.goto(other_site.address("/", password=None))
        page.get_by_text("Win").click()
        expect(page.get_by_text("came from another site")).to_be_visible()

        page.get_by_text("Cameras and incidents").click()
        page.get_by_role("button", name="Dismiss").click()
        expect(page.locator(".summary")).to_contain_text("was dismissed as a false alarm")
        page.locator("video").scroll_into_view_if_needed()
        wait_for(lambda: page.locator("video").evaluate("it => it.videoWidth && it.currentTime"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        screenshot(page, "incident-phone")
        page.get_by_role("button", name="Undo dismissal").click()
        wait_for(lambda: len(events.of("lobby", "incident_started")) == 2)
    expect(page.get_by_text("No answer from patchcanary")).to_be_visible()
    screenshot(page, "lost-phone")
    assert not problems


def test_nothing_is_served_or_done_without_the_token(tiny, camera, tmp_path, caplog):
    port, token_file = free_port(), tmp_path / "out" / "web-token"
    settings = {"cameras": {"lobby": {"source": camera.source}}, "web_port": port}
    with caplog.at_level("DEBUG"), watching(tiny, tmp_path, **settings) as (_, events):
        token, incident = token_file.read_text().strip(), events.wait("lobby", "incident_started")["incident"]
        bearer, dismiss = {"Authorization": f"Bearer {token}"}, f"/incidents/{incident}/dismiss"
        for path in ("/", "/cameras/0.jpg", f"/incidents/{incident}", f"/evidence/{incident}/raw", "/metrics"):
            for headers in ({}, {"Authorization": "Bearer é"}, {"Authorization": "Bearer "}):
                refusal = ask(port, f"{path}?token={token}", **headers)
                assert (refusal.status, "lobby" in refusal.text) == (401, False)
            assert (ask(port, path, **bearer).status, ask(port, path, "HEAD", **bearer).status) == (200, 200)
        assert list(json.loads(ask(port, "/health").text)) == ["healthy"]
        assert "lobby" in json.loads(ask(port, "/health", **bearer).text)["cameras"]
        for path in ("/cameras/7.jpg", "/incidents/x", f"/evidence/{incident}/..%2Fweb-token", "/static/../access.py"):
            assert ask(port, path, **bearer).status == 404
        assert ask(port, "/?before=" + "9" * 30, **bearer).status == 200

        signed_in = ask(port, "/sign-in", "POST", body=f"token={token}")
        cookie = signed_in.getheader("Set-Cookie")
        assert ("httponly" in cookie, "samesite=lax" in cookie, token in cookie) == (True, True, False)
        assert "frame-ancestors 'none'" in signed_in.getheader("Content-Security-Policy")
        assert ask(port, dismiss, "POST").status == 401
        assert ask(port, dismiss, "POST", Cookie=cookie.partition(";")[0]).status == 403
        assert ask(port, dismiss, **bearer).status == 405
        assert ask(port, "/sign-in", "POST", body="x" * 5000).status == 413
        assert not events.of("lobby", "incident_ended")
        assert ask(port, dismiss, "POST", **bearer).status == 303
        assert events.wait("lobby", "incident_ended")["reason"] == "dismissed"
    assert token not in caplog.text + json.dumps(events)
    assert token_file.stat().st_mode & 0o077 == 0
    with watching(tiny, tmp_path, **settings):
        assert ask(port, "/", Cookie=cookie.partition(";")[0]).status == 200
    token_file.write_text("\n")
    with pytest.raises(PatchcanaryError, match="at least 16"), watching(tiny, tmp_path, **settings):
        pass


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_metrics_port_needs_no_token_answers_head_and_serves_no_page(tiny, camera, tmp_path, host):
    if ":" in host and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    port, address = free_port(), host.strip("[]")
    settings = {"cameras": {"a": {"source": camera.source}}, "metrics_port": port, "metrics_host": host}
    with watching(tiny, tmp_path, **settings):
        wait_for(lambda: ask(port, "/health", "HEAD", address).status == 200)
        assert 'patchcanary_alarms_suppressed_total{camera_name="a"} 0.0' in ask(port, "/metrics", host=address).text
        assert ask(port, "/", host=address).status == 404
        with pytest.raises(PatchcanaryError, match="already in use"), watching(tiny, tmp_path / "other", **settings):
            pass
