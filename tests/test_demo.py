"""The demo as a newcomer runs it, with real detectors."""

import io
import json
import re
import sys
import webbrowser

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from servers import Receiver, program

from patchcanary import Guard, Monitor
from patchcanary.cli.demo import CLIP
from patchcanary.cli.options import DEFAULT_DETECTOR
from patchcanary.detectors import load_detector
from patchcanary.media.sources import timed_frames

FIRST_WALKING, FIRST_PATCHED, FRAME_COUNT = 6, 14, 33


def test_the_demo_pushes_a_picture_and_opens_the_incidents_review(run, tmp_path, keep, monkeypatch):
    phone, opened, chromium = keep(Receiver()), [], program("chromium")

    def review_and_press_ctrl_c(link):
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page()
            page.goto(link)
            expect(page.get_by_role("heading", level=1)).to_contain_text("person is hidden", timeout=30_000)
            expect(page.locator("main img").first).to_have_js_property("naturalWidth", 640, timeout=30_000)
            opened.append((page.url, page.request.get(page.locator("video").evaluate("clip => clip.src")).ok))
        raise KeyboardInterrupt

    monkeypatch.setattr(webbrowser, "open", review_and_press_ctrl_c)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, output, _ = run("demo", "--out", tmp_path, "--notify", phone.ntfy)
    [incident] = re.findall(r"INCIDENT: a person is hidden.*\(incident (\w+)", output)
    [(address, has_clip)], [push] = opened, phone.events
    assert status == 0
    assert address.endswith(f"/incidents/{incident}") and has_clip
    assert push["title"] == "demo: a person is hidden from the detector"
    assert Image.open(io.BytesIO(push["picture"])).size == (640, 256)


def test_with_no_terminal_it_ends_by_itself_and_an_earlier_dismissal_does_not_spoil_it(run, yolo_path, tmp_path):
    for _ in range(2):
        status, output, _ = run("demo", "--out", tmp_path, "--detector", yolo_path)
        folder = output.split("incidents serve --out ")[1].strip()
        incident = json.loads(run("incidents", "list", "--json", "--out", folder)[1])
        assert (status, incident["cause"]) == (0, "patch")
        assert 2.3 < incident["video_time"] < 3.5  # The patch is up from 2.3 s on.
        assert run("incidents", "dismiss", incident["incident"], "--out", folder)[0] == 0


def first_incident_of_a_stricter_guard(guard):
    """The frame's number, if each examination counts for less by 2 in log-odds and twice the sum is needed."""
    monitor = Monitor(guard)
    camera = monitor.camera()
    ratios = [ratio.model_copy(update={"bias": ratio.bias - 2}) for ratio in camera.test.ratios]
    camera.test = camera.test.model_copy(update={"ratios": ratios, "threshold": 2 * camera.test.threshold})
    for number, (pixels, seconds) in enumerate(timed_frames(CLIP)):
        if any(event.name == "incident_started" for event in monitor.update(pixels, time=seconds).events):
            return number
    return None


@pytest.mark.parametrize("name", [DEFAULT_DETECTOR, "yolov8n.pt", "yolo11n.pt"])
def test_the_incident_comes_with_a_clear_margin(request, name):
    model = name if name == DEFAULT_DETECTOR else request.getfixturevalue("shared") / "models" / name
    guard = Guard.load(load_detector(model, device="cpu"), seed=0)
    assert first_incident_of_a_stricter_guard(guard) in range(FIRST_PATCHED, FRAME_COUNT)


@pytest.mark.parametrize("name", ["yolov8n.pt", "yolo11n.pt"])
def test_the_clips_walker_is_detected_until_the_patch_is_up(shared, name):
    detector = load_detector(shared / "models" / name, device="cpu")
    frames = [pixels for pixels, _ in timed_frames(CLIP)]
    detected = [number for number, pixels in enumerate(frames) if len(detector.detect(pixels).only([0]))]
    assert detected == list(range(FIRST_WALKING, FIRST_PATCHED))


def test_a_mistyped_phone_address_is_refused_before_any_work(run, tmp_path):
    status, _, errors = run("demo", "--out", tmp_path / "out", "--notify", "nfty://127.0.0.1/secret-topic")
    assert (status, errors.count("\n"), "secret-topic" in errors) == (2, 1, False)
    assert not (tmp_path / "out").exists()
