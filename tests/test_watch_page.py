"""The page in Chromium, and its server over plain HTTP. Set PATCHCANARY_SCREENSHOTS to a folder to get pictures."""

import http.client
import json
import os
import re
import socket
import threading
import uuid
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import tiny as drawn
from playwright.sync_api import expect, sync_playwright
from servers import PASSWORD, Certificate, WebServer, free_port, program, wait_for
from watching import watching, write_clip

from patchcanary import PatchcanaryError
from patchcanary.monitor.events import Event
from patchcanary.monitor.memory import Appearance
from patchcanary.watch.feed import CheckedPicture
from patchcanary.watch.store.evidence import ClipRecorder, EvidenceFolder
from patchcanary.watch.store.incidents import IncidentStore
from patchcanary.watch.web.metrics import Metrics
from patchcanary.watch.web.server import serve_page

ODD_NAME = "<img src=x onerror=alert(1)> Entrée & bay"
CAMERAS = ("lobby", "yard", "loading bay", "car park north", "till 1", "till 2", "stockroom", ODD_NAME)
TOKEN = "a-token-for-these-tests"
PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1200, "height": 800}
MONDAY = datetime(2026, 3, 2, tzinfo=UTC)


def ask(port, path, method="GET", host="127.0.0.1", body=None, **headers):
    connection = http.client.HTTPConnection(host, port, timeout=30)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    response = connection.getresponse()
    response.text = response.read().decode("latin-1")
    connection.close()
    return response


def screenshot(page, name):
    """Also checks that nothing sticks out at the side."""
    page.wait_for_load_state()  # Just after a click, the style sheet may not have arrived.
    width = page.viewport_size["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    if folder := os.environ.get("PATCHCANARY_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}-{width}.png"), animations="disabled")


def screenshots(page, name):
    """The page on a desktop, and then on a phone."""
    for size in (DESKTOP, PHONE):
        page.set_viewport_size(size)
        screenshot(page, name)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def refresh(page):
    """Update the page now, as its script does every two seconds."""
    page.evaluate("refresh()")


class Site:
    """The page over a store of made-up incidents, with no detector."""

    def __init__(self, folder, keep):
        self.store, self.evidence = keep(IncidentStore(folder)), keep(EvidenceFolder(folder, 100))
        self.cameras = [self._camera(name, drawn.photo(seed)[0]) for seed, name in enumerate(CAMERAS)]
        self.metrics, self.port = Metrics(self.cameras, [], lambda: None), free_port()
        self.address = f"http://127.0.0.1:{self.port}/"
        self.start()

    def start(self, token=TOKEN):
        (self.store.folder / "web-token").write_text(token)
        self._stack, clips = ExitStack(), self.evidence.unfinished_clips
        self._stack.enter_context(serve_page(self.store.folder, "127.0.0.1", self.port, self.metrics, clips))

    def close(self):
        self._stack.close()

    def add(self, camera="lobby", reason="quiet", time=MONDAY, scene=0, has_files=True):
        """The id of a new incident, which is open if it has no `reason`."""
        incident, (pixels, box) = uuid.uuid4().hex[:12], drawn.photo(scene)
        box = np.array(box, np.float32)
        details = {"incident": incident, "label": "person", "cause": "patch", "box": box.tolist(), "video_time": None}
        details |= {"seconds": 4.2, "score": 0.9, "checks": ["canary", "repair"]}
        if has_files:
            self.evidence.keep_frames(incident, pixels, pixels)
        self.store.add(Event("incident_started", camera, details, time).to_dict())
        self.store.keep_look(incident, Appearance.of(pixels, box))
        if reason:
            self.store.add(Event("incident_ended", camera, details | {"reason": reason}, time).to_dict())
        return incident

    def visit(self, page, path="", address=None):
        page.goto((address or self.address) + path)
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        page.wait_for_load_state()

    def cookie(self):
        return ask(self.port, "/sign-in", "POST", body=f"token={TOKEN}").getheader("Set-Cookie").partition(";")[0]

    @staticmethod
    def _camera(name, picture):
        state = {"status": "clean", "problem": None, "is_healthy": True, "rate": 5.0, "recording": None}
        return SimpleNamespace(name=name, latest=CheckedPicture(picture, lambda: picture), **state)


class TlsProxy:
    """Serves `port` under /guard/, and tells it nothing of that path or of TLS."""

    def __init__(self, port, certificate):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if not self.path.startswith("/guard/"):
                    self.send_error(404)
                    return
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                answer = ask(port, self.path.removeprefix("/guard"), self.command, body=body, **self.headers)
                self.send_response_only(answer.status)
                for header in answer.getheaders():
                    self.send_header(*header)
                with suppress(OSError):
                    self.end_headers()
                    self.wfile.write(answer.text.encode("latin-1"))

            def do_POST(self):
                self.do_GET()

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket = certificate.server_context().wrap_socket(self._server.socket, server_side=True)
        self.address = f"https://127.0.0.1:{self._server.server_port}/guard/"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture
def site(tmp_path, keep):
    return keep(Site(tmp_path, keep))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser):
    """In a time zone that is 13 hours ahead of UTC in March. The test fails if the page's script or policy does."""
    page = browser.new_page(viewport=DESKTOP, timezone_id="Pacific/Auckland", locale="en-GB", ignore_https_errors=True)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    yield page
    page.close()
    assert not problems


def test_an_operator_signs_in_sees_the_evidence_and_dismisses_an_incident(tiny, camera, page, tmp_path, keep):
    port = free_port()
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
            wait_for(lambda: page.locator(picture).evaluate("image => image.naturalWidth"))  # noqa: B023
        assert token not in page.content() and PASSWORD not in page.content()
        screenshots(page, "overview")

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
        page.locator(".incident").click()
        page.get_by_role("button", name="Dismiss").click()
        page.get_by_role("button", name="Yes, dismiss").click()
        expect(page.locator(".summary")).to_contain_text("was dismissed as a false alarm")
        expect(page.get_by_text("Save clip")).to_be_visible()
        page.locator("video").scroll_into_view_if_needed()
        wait_for(lambda: page.locator("video").evaluate("video => video.videoWidth && video.currentTime"))
        screenshot(page, "incident")
        page.get_by_role("button", name="Undo dismissal").click()
        wait_for(lambda: len(events.of("lobby", "incident_started")) == 2)
    expect(page.get_by_text("No answer from patchcanary")).to_be_visible()
    expect(page).to_have_title(re.compile("^No answer"))
    screenshot(page, "lost")


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_one_day_of_one_camera_is_found_among_300_incidents_and_back_keeps_the_place(site, page, size):
    page.set_viewport_size(size)
    still_open = site.add("yard", None, MONDAY - timedelta(days=9))
    times = [MONDAY + timedelta(hours=hour) for hour in range(300)]
    with site.store.database.transaction():
        incidents = [site.add(CAMERAS[hour % 8], time=time, has_files=hour == 31) for hour, time in enumerate(times)]
    site.visit(page)
    assert page.title() == "1 open: yard · patchcanary"
    assert page.locator(".incident").first.get_attribute("href").endswith(still_open)
    expect(page.locator(".incident").first).to_be_in_viewport(ratio=1)
    screenshot(page, "busy")

    def listed():
        page.wait_for_load_state()
        return page.locator(".incident").evaluate_all("links => links.map(link => link.href.slice(-12))")

    page.get_by_role("link", name=ODD_NAME, exact=True).click()
    page.wait_for_url("**/?camera=*")
    assert listed() == [still_open, *incidents[7::8][::-1][:30]]
    page.get_by_text("Older").click()
    page.wait_for_url("**before=*")
    assert listed() == [still_open, *incidents[7::8][::-1][30:]]

    # The browser's Tuesday is from 11:00 on Monday to 11:00 on Tuesday in UTC.
    page.get_by_label("Day").fill("2026-03-03")
    page.get_by_role("button", name="Show").click()
    page.wait_for_url("**day=*")
    assert listed() == [still_open, incidents[31], incidents[23], incidents[15]]
    screenshot(page, "filtered")
    page.get_by_role("combobox").select_option("")
    page.get_by_role("button", name="Show").click()
    page.wait_for_url("**camera=&*")
    assert listed() == [still_open, *incidents[11:35][::-1]]
    assert all("Tue" in text for text in page.locator("#incidents time").all_inner_texts())

    last = page.locator(".incident").last
    last.scroll_into_view_if_needed()
    place = centre(last)
    last.click()
    page.get_by_role("button", name="Dismiss").click()
    expect(page.get_by_text("Undo dismissal")).to_be_visible()
    page.go_back()
    expect(last).to_contain_text("dismissed")
    wait_for(lambda: centre(last) == place)


def test_an_incident_that_slides_under_the_pointer_takes_no_click(site, page):
    site.add("lobby", None)
    site.visit(page)
    pointer = centre(page.locator(".incident"))
    attacker = site.add("yard", None, scene=1)
    # The animations stand still, so that the click comes just after the move on a machine of any speed.
    page.context.new_cdp_session(page).send("Animation.setPlaybackRate", {"playbackRate": 0})
    refresh(page)
    assert centre(page.locator(".incident", has_text="yard")) == pointer
    assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).closest('a')", pointer) is None
    assert page.get_by_role("button", name="Dismiss").count() == 0
    assert page.title() == "2 open: yard, lobby · patchcanary"
    page.evaluate("document.getAnimations().forEach(animation => animation.finish())")
    page.mouse.click(*pointer)
    page.wait_for_url(f"**/{attacker}")


def test_dismissing_an_open_incident_asks_first(site, page):
    incident = site.add(reason=None)
    site.visit(page, f"incidents/{incident}")
    screenshots(page, "open")
    dismiss = page.get_by_role("button", name="Dismiss", exact=True)
    dismiss.dblclick(delay=50)
    page.keyboard.press("Escape")
    dismiss.click()
    expect(page.get_by_role("alertdialog")).to_contain_text("the attacker can then stand there unreported")
    screenshots(page, "question")
    page.get_by_role("button", name="Cancel").click()
    assert not site.store.dismissed_ids()
    dismiss.click()
    page.get_by_role("button", name="Yes, dismiss").click()
    expect(page.get_by_text("Undo dismissal")).to_be_visible()
    assert site.store.dismissed_ids() == {incident}


def test_the_second_half_of_a_double_click_undoes_nothing(site, page):
    page.set_viewport_size(PHONE)
    incident = site.add()
    site.visit(page, f"incidents/{incident}")
    dismiss, undo = page.get_by_role("button", name="Dismiss"), page.get_by_role("button", name="Undo dismissal")
    dismiss.hover()
    box = dismiss.bounding_box()
    page.context.new_cdp_session(page).send("Animation.setPlaybackRate", {"playbackRate": 0})
    dismiss.dblclick()
    expect(undo).to_be_visible()
    undo.evaluate("button => button.scrollIntoView({block: 'center'})")
    assert undo.bounding_box()["x"] > box["x"] + box["width"]
    assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).closest('button')", centre(undo)) is None
    assert site.store.dismissed_ids() == {incident}


def test_dismissals_in_force_are_listed_with_their_picture_and_count(site, page):
    poster, coat, _ = site.add("lobby"), site.add("yard", scene=1, has_files=False), site.add("till 1")
    for incident in (poster, coat):
        site.store.dismiss(incident)
    for _ in range(3):
        site.store.add(Event("alarm_suppressed", "lobby", {"dismissal": poster}).to_dict())
    site.visit(page, "dismissals")
    expect(page.locator(".dismissal")).to_have_count(2)
    for camera, count, width in (("lobby", 3, drawn.SHAPE[1]), ("yard", 0, 32)):
        card = page.locator(".dismissal", has_text=camera)
        expect(card).to_contain_text(f"{count} suppressed")
        expect(card.locator("img")).to_have_js_property("naturalWidth", width)
    screenshots(page, "dismissals")
    card.get_by_role("button", name="Undo dismissal").click()
    page.wait_for_url(f"**/{coat}*")
    assert site.store.dismissed_ids() == {poster}


def test_undo_names_each_dismissal_that_it_lifted(site, page):
    first, second, elsewhere = site.add(), site.add(), site.add("yard")
    for incident in (first, second, elsewhere):
        site.store.dismiss(incident)
    site.visit(page, f"incidents/{first}")
    page.get_by_role("button", name="Undo dismissal").dblclick()
    expected = f"The dismissal was undone. So was {second}, which covered the same thing."
    expect(page.locator(".summary").get_by_role("status")).to_have_text(expected)


def test_notices_have_their_own_list_with_pictures_and_raise_no_alarm(site, page):
    site.add("yard")
    with site.store.database.transaction():
        for hour in range(70):
            details = {"label": "person"} | ({"file": "/nvr/<b>9.mp4", "position": 61.5} if hour == 68 else {})
            notice = Event("object_missed", CAMERAS[hour % 2], details, MONDAY + timedelta(hours=hour))
            site.store.add(notice.to_dict())
            if hour > 63:
                site.evidence.keep_notice(notice.id, drawn.photo(hour)[0])
    site.visit(page, "?camera=lobby")
    assert (page.locator(".incident, .notice").count(), page.title()) == (0, "lobby · patchcanary")
    page.get_by_role("link", name="Notices").click()
    expect(page.locator(".notice h2")).to_have_text(["lobby"] * 30)
    newest = page.locator(".notice").first
    expect(newest).to_contain_text("<b>9.mp4 at 1:01.5 the detector misses a person, with no sign of an attack")
    expect(newest.locator("img")).to_have_js_property("naturalWidth", drawn.SHAPE[1])
    assert page.locator(".notice img").count() == 3
    screenshots(page, "notices")
    assert ask(site.port, f"/{newest.get_attribute('href')}").status == 401
    page.get_by_text("Older").click()
    expect(page.locator(".notice")).to_have_count(5)
    page.get_by_label("Day").fill("2026-03-02")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".notice")).to_have_count(6)


def test_a_finished_run_is_reviewed_through_a_link_that_signs_in_once(watch_files, scenes, page, tmp_path):
    watch_files(write_clip(tmp_path / "part7.mp4", [scenes[0]] * 4 + [scenes[1]] * 5, rate=2), "--camera", "door")
    with serve_page(tmp_path / "out") as link_to:
        page.goto(link := link_to(""))
        expect(page.get_by_text("These are stored incidents")).to_be_visible()
        assert "token" not in page.url
        screenshots(page, "finished")
        page.get_by_text("part7.mp4 at 0:02.0").click()
        expect(page.locator(".summary")).to_contain_text(f"File{tmp_path / 'part7.mp4'} Position0:02.0")
        screenshots(page, "recorded")
        with page.expect_download() as download:
            page.get_by_text("Save clip").click()
        assert download.value.suggested_filename == "door-part7-at-0-02-clip.mp4"
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        page.goto("about:blank")
        page.goto(link)
        expect(page.get_by_text("That is not the token")).to_be_visible()


def test_only_the_recordings_that_are_being_read_have_a_card(site):
    reader = SimpleNamespace(files=["a.mp4", "b.mp4"], files_done=0.5)
    for name, is_active in (("monday", True), ("tuesday", False)):
        state = {"status": "clean", "problem": None, "is_active": is_active}
        site.cameras.append(SimpleNamespace(name=name, recording=reader, **state))
    text = ask(site.port, "/", Cookie=site.cookie()).text
    assert ("<h2>monday" in text, "25% read" in text, "<h2>tuesday" in text) == (True, True, False)


def test_the_page_says_when_incidents_cannot_be_stored(site, monkeypatch):
    cookie = site.cookie()
    assert "may be missing" not in ask(site.port, "/", Cookie=cookie).text
    monkeypatch.setattr(site.metrics, "storage_problem", lambda: "the disk is full")
    assert "New incidents may be missing here: the disk is full" in ask(site.port, "/", Cookie=cookie).text


def test_only_an_incident_that_went_quiet_looks_over(site, page):
    for reason in ("quiet", "dismissed", "camera_offline", "source_ended", "watch_stopped", "interrupted"):
        site.add(reason=reason)
    site.add(reason="camera_blind")
    site.visit(page, "?camera=lobby")
    assert page.locator(".incident .badge").all_inner_texts() == ["unresolved"] * 6 + ["ended"]
    screenshots(page, "endings")
    page.get_by_text("may still be hidden, but the camera went blind").click()
    expect(page.locator(".warning")).to_contain_text("the camera went blind")
    expect(page.locator(".summary")).to_contain_text("The object was seen again with its pattern painted over")
    screenshots(page, "unresolved")


def test_a_clip_says_that_it_is_being_written_then_updates_and_is_saved_under_its_camera_and_time(site, page):
    incident, clips = site.add(ODD_NAME, None), ClipRecorder(site.evidence)
    clips.add(drawn.photo(0)[0], 0)
    clips.add(drawn.photo(1)[0], 1, [incident])
    site.visit(page, f"incidents/{incident}")
    expect(page.locator("#clip:has(video)")).to_contain_text("Still being written")
    assert page.get_by_text("Save clip").count() == 0
    screenshot(page, "clip-unfinished")
    for second in range(2, 5):
        clips.add(drawn.photo(second)[0], second)
    with page.expect_download() as download:
        page.get_by_text("Save clip").click()
    started = f"{MONDAY.astimezone():%Y-%m-%d-%H-%M-%S}"
    assert re.fullmatch(
        rf"img-src-x-onerror-alert-1-Entrée-bay-{started}-.*clip\.mp4", download.value.suggested_filename
    )
    with av.open(str(download.value.path())) as file:
        assert len(list(file.decode(video=0))) == 5
    wait_for(lambda: page.locator("video").evaluate("video => video.duration") >= 4)


def test_a_tab_that_comes_back_shows_no_status_until_it_has_a_fresh_one(site, page):
    site.visit(page)
    status, held = page.get_by_label("lobby").locator(".badge"), []
    expect(status).to_be_visible()
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(set_hidden, True)
    site.add("yard", None)
    expect(page).to_have_title("1 open: yard · patchcanary")
    page.route(site.address, lambda route: held.append(route))
    site.cameras[0].status = "attacked"
    page.evaluate(set_hidden, False)
    assert "clean" not in page.locator("main").inner_text()
    screenshot(page, "stale")
    page.unroute(site.address)
    expect(status).to_be_visible()
    assert status.inner_text() == "attacked"


def test_a_tab_that_outlives_a_restart_shows_the_new_cameras(site, page):
    site.visit(page)
    site.cameras.reverse()
    expect(page.locator(".camera").first).to_have_attribute("aria-label", ODD_NAME)


def test_behind_a_tls_proxy_a_link_survives_sign_in_and_the_cookie_stays_in_its_path(site, page, tmp_path, keep):
    proxy, incident = keep(TlsProxy(site.port, Certificate(tmp_path, "proxy"))), site.add()
    page.goto(f"{proxy.address}incidents/{incident}/")
    for token in ("wrong", TOKEN):
        page.get_by_label("Token").fill(token)
        with page.expect_navigation():
            page.keyboard.press("Enter")
    assert page.url == f"{proxy.address}incidents/{incident}"
    [cookie] = page.context.cookies()
    assert (cookie["secure"], cookie["path"]) == (True, "/guard")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert (page.url, page.context.cookies()) == (proxy.address, [])
    assert ask(site.port, "/", Cookie=f"{cookie['name']}={cookie['value']}").status == 401


def test_a_session_ends_alone_and_for_good_by_sign_out_age_or_a_new_token(site, tmp_path):
    def statuses():
        return [ask(site.port, "/", Cookie=cookie).status for cookie in (aged, signed_out, kept)]

    aged = site.cookie()
    [aged_file] = (tmp_path / ".sessions").iterdir()
    signed_out, kept = site.cookie(), site.cookie()
    assert statuses() == [200, 200, 200]
    os.utime(aged_file, (0, aged_file.stat().st_mtime - 31 * 24 * 3600))
    key = re.search(r'name="key" value="(\w+)"', ask(site.port, "/", Cookie=signed_out).text)[1]
    assert ask(site.port, "/sign-out", "POST", body=f"key={key}", Cookie=kept).status == 403
    assert ask(site.port, "/sign-out", "POST", body=f"key={key}", Cookie=signed_out).status == 303
    for token, expected in ((TOKEN, [401, 401, 200]), ("another-token-for-these-tests", [401, 401, 401])):
        site.close()
        site.start(token)
        assert statuses() == expected


def test_a_session_that_cannot_be_saved_still_works(site, tmp_path):
    (tmp_path / ".sessions").touch()
    assert ask(site.port, "/", Cookie=site.cookie()).status == 200


def test_redirects_stay_below_the_root_and_bad_filters_are_explained(site):
    for destination in ("//example.invalid", "https://example.invalid", "../other", "a/%252e%252e/b", "%5Cother"):
        answer = ask(site.port, "/sign-in", "POST", body=f"token={TOKEN}&destination={destination}")
        assert answer.getheader("Location") == "./"
    for path, location in (("/health/", "../health"), ("/dismissals//?a=b", "../../dismissals?a=b")):
        assert ask(site.port, path).getheader("Location") == location
    incident, cookie = site.add(), site.cookie()
    for path, destination in (("/?camera=a%20b", "?camera=a%20b"), ("/dismissals", "dismissals")):
        assert f'name="destination" value="{destination}"' in ask(site.port, path).text
    assert f'value="incidents/{incident}"' in ask(site.port, f"/incidents/{incident}/undo", "POST").text
    for name, value in (("day", "Tuesday"), ("day", "9999-12-31"), ("since", "2026-03-02T00:00"), ("before", "x")):
        answer = ask(site.port, f"/?{name}={value}", Cookie=cookie)
        assert (answer.status, f"wrong &#39;{name}&#39;" in answer.text) == (400, True)
    day = MONDAY.astimezone().date()
    for asked, is_listed in ((day, True), (day - timedelta(days=1), False), (day + timedelta(days=1), False)):
        assert (incident in ask(site.port, f"/?day={asked}", Cookie=cookie).text) == is_listed


def test_nothing_is_served_or_done_without_the_token(tiny, camera, tmp_path, caplog):
    port, token_file = free_port(), tmp_path / "out" / "web-token"
    settings = {"cameras": {"lobby": {"source": camera.source}}, "web_port": port}
    with caplog.at_level("DEBUG"), watching(tiny, tmp_path, **settings) as (_, events):
        token, incident = token_file.read_text().strip(), events.wait("lobby", "incident_started")["incident"]
        bearer, dismiss = {"Authorization": f"Bearer {token}"}, f"/incidents/{incident}/dismiss"
        pictures = "/cameras/0.jpg", f"/evidence/{incident}/raw", f"/evidence/{incident}/thumbnail"
        for path in ("/", "/notices", "/dismissals", f"/incidents/{incident}", "/metrics", *pictures):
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
        assert ("HttpOnly" in cookie, "SameSite=lax" in cookie, token in cookie) == (True, True, False)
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
