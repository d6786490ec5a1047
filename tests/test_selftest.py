import json
import re
from pathlib import Path

import numpy as np
import pytest
import tiny as drawn
from clips import with_packet_changed, write_video
from PIL import Image

from patchcanary.cli.options import DetectorOptions
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import paste
from patchcanary.selftest.pedestrian import draw_pedestrian
from patchcanary.selftest.results import Attempt, Results, decide, tallies
from patchcanary.selftest.run import run_selftest


@pytest.fixture(autouse=True)
def small_plan(monkeypatch):
    """Bounds the work by counts, so that no result depends on the clock."""
    monkeypatch.setattr("patchcanary.selftest.run._ROUNDS_OF_DRAWN", 1)
    monkeypatch.setattr("patchcanary.selftest.run._MOST_STEPS", 1)


@pytest.fixture
def selftest(run, tiny, tmp_path, monkeypatch):
    """The command with the tiny detector, and time for every wearer: its output, its results and its page."""
    monkeypatch.setattr(DetectorOptions, "load", lambda self: tiny.with_settings(confidence=self.confidence))

    def call(clip, *arguments):
        status, output, errors = run(
            "selftest", clip, "--out", tmp_path / "out", "--seed", 0, "--minutes", 99, *arguments
        )
        assert output.startswith("Verdict: "), errors
        results = json.loads((tmp_path / "out" / "selftest.json").read_bytes())
        assert status == (2 if results["verdict"] == "not shown" else 0)
        return output, results, (tmp_path / "out" / "report.html").read_text(encoding="utf-8")

    return call


def walking(seed, patch=None, seconds=3):
    """Someone crosses a scene, ten frames a second."""
    scene, frames = drawn.background(np.random.default_rng(seed)), []
    for number in range(10 * seconds):
        frames.append(scene.copy())
        box = drawn.draw_person(frames[-1], 20 + 4 * number, 30, 130, np.random.default_rng(seed))
        frames[-1] = frames[-1] if patch is None else drawn.wear(frames[-1], box, patch)
    return frames


def test_the_clips_people_wear_a_trained_attack_if_no_shipped_one_works(selftest, tmp_path, monkeypatch):
    harmless = np.full((8, 8, 3), 128, np.uint8)
    monkeypatch.setattr("patchcanary.selftest.run._MOST_STEPS", 150)
    monkeypatch.setattr("patchcanary.selftest.run.shipped_patches", lambda: {"harmless": harmless})
    monkeypatch.setattr("patchcanary.selftest.run._DRAWN_HEIGHTS", (0.7, 0.6))
    frames = [frame for seed in (2, 3) for frame in walking(seed)]
    output, results, page = selftest(
        write_video(tmp_path / "<b>lobby.mp4", frames, codec="libx264"), "--confidence", 0.9
    )
    attacks = results["attacks"]
    assert any(attempt["wearer"] == "real" and attempt["outcome"] == "hidden" for attempt in results["attempts"])
    assert attacks["caught"] > 0
    assert f"Attacks caught: {attacks['caught']} of {attacks['worked']}." in output
    assert {attempt["patch"] for attempt in results["attempts"] if attempt["outcome"] == "hidden"} == {"trained here"}
    assert "was trained on this clip" in page
    assert attacks["too_few"]
    assert (output.splitlines()[0], "<strong>Ready with limits" in page) == ("Verdict: ready with limits.", True)
    assert 100 < results["smallest_protected"]["pixels"] < 145
    assert results["clean"]["seconds"] == pytest.approx(6, abs=0.2)
    assert results["clean"]["most_per_hour"] > 1700
    assert results["speed"]["cameras"] > 0
    assert page.count('<img src="data:image/jpeg') >= min(attacks["worked"], 4)
    assert "&lt;b&gt;lobby.mp4" in page
    assert not re.search("https?://", page)


def test_an_incident_in_the_clip_is_shown_and_damage_does_not_stop_the_test(selftest, tiny_patch, tmp_path):
    whole = write_video(tmp_path / "whole.mkv", walking(1, tiny_patch, seconds=4), codec="libx264")
    output, results, page = selftest(
        with_packet_changed(whole, tmp_path / "a.mkv", 0, lambda _: None), "--protect", "person", "--protect", "ball"
    )
    assert results["clean"]["false_incidents"]
    assert ('alt="False alarm"' in page, "The clip as it is raised" in output) == (True, True)
    assert "The clip is damaged" in output


def test_with_nothing_to_attack_no_protection_is_claimed(selftest, tmp_path):
    clip = write_video(tmp_path / "a.mp4", walking(1, seconds=1), codec="libx264")
    output, results, page = selftest(clip, "--protect", "zebra")
    assert (results["attacks"]["tried"], results["smallest_protected"]) == (0, None)
    assert output.startswith("Verdict: not shown.\nThe detector found a zebra in none of 6 frames.")
    assert "Next step 2: Test again on a clip in which a zebra stays in clear view" in output
    assert not re.search("people|person", output + page)


def decided(attempts, *, false_incidents=0, cameras=3, calibrated=True):
    """The results of an hour of a camera 1000 pixels tall. An attempt is (count, wearer, height, what happened)."""
    tried = [
        Attempt(
            wearer=wearer,
            height=height,
            caught={"caught": True, "hidden": False}.get(end),
            outcome=end.replace("caught", "hidden"),
        )
        for count, wearer, height, end in attempts
        for _ in range(count)
    ]
    results = Results(
        **tallies(tried, 1000),
        setup={"protect": ["car"], "height": 1000, "calibrated": calibrated},
        clean={"false_incidents": [{}] * false_incidents, "too_few": False},
        speed={"cameras": cameras},
        training="not needed",
        notes=[],
        attempts=tried,
    )
    decide(results, [])
    return results


GOOD = [(9, "real", 0.6, "caught"), (1, "real", 0.6, "hidden")]


@pytest.mark.parametrize(
    ("attempts", "more", "verdict", "findings"),
    [
        (GOOD, {}, "ready", []),
        (
            [*GOOD, (2, "drawn", 0.15, "occluded")],
            {},
            "ready",
            ["defeats your detector at heights of 120 to 170 pixels (2 of 2)"],
        ),
        ([*GOOD, (10, "real", 0.3, "occluded")], {}, "ready with limits", ["hide 10 of the 20", "250 to 350 pixels"]),
        ([*GOOD, (1, "real", 0.6, "hidden")], {}, "ready with limits", ["missed 2 of the 11"]),
        ([(10, "drawn", 0.6, "caught"), (1, "real", 0.6, "hidden")], {}, "ready with limits", ["caught 0 of 1"]),
        ([(10, "drawn", 0.6, "caught")], {}, "ready with limits", ["only on drawn walkers"]),
        ([(9, "real", 0.6, "caught")], {}, "ready with limits", ["Only 9 attacks"]),
        (
            GOOD,
            {"false_incidents": 2, "cameras": 0.9, "calibrated": False},
            "ready with limits",
            ["2 false incidents", "cannot keep up", "not calibrated"],
        ),
        ([(4, "real", 0.6, "caught"), (6, "real", 0.6, "hidden")], {}, "not shown", ["missed 6 of the 10"]),
        ([(5, "real", 0.6, "seen")], {}, "not shown", ["nothing to catch"]),
        ([], {}, "not shown", ["never followed a car"]),
    ],
)
def test_the_verdict_follows_from_the_figures_with_the_weightiest_finding_first(attempts, more, verdict, findings):
    results = decided(attempts, **more)
    assert (results.verdict, bool(results.next_steps)) == (verdict, verdict != "ready")
    assert all(words in finding for words, finding in zip(findings, results.findings, strict=True))


def test_an_empty_scene_gets_a_walker_whom_a_real_detector_sees_and_loses(yolo_guard, tmp_path, monkeypatch):
    monkeypatch.setattr("patchcanary.selftest.run._DRAWN_HEIGHTS", (0.75, 0.7))
    scene = drawn.background(np.random.default_rng(0), (288, 640))
    clip = write_video(tmp_path / "a.mp4", [scene] * 5, codec="libx264")
    results = run_selftest(yolo_guard, clip, tmp_path, minutes=99)
    assert [(attempt.wearer, attempt.outcome) for attempt in results.attempts] == [("drawn", "hidden")]
    assert results.training == "not needed"


def test_the_default_detector_sees_the_drawn_walker(detr):
    rng = np.random.default_rng(0)
    walker = draw_pedestrian(rng)
    box = geometry.around(np.array([120, 100]), walker.size_at(140))
    found = detr.detect(paste(drawn.background(rng), walker.picture, box)).only(detr.class_ids(["person"]))
    assert geometry.iou(found.boxes, box[None]).max() > 0.7


@pytest.mark.parametrize(
    ("clip", "cause"),
    [
        ("absent.mp4", "no such file"),
        ("bad.mp4", "cannot be read"),
        ("a.png", "still picture"),
        (".", "several files"),
        ("rtsp://admin:hunter2@127.0.0.1/live", "record a minute"),
        ("a.mp4", "not a selftest's"),
    ],
)
def test_a_mistake_gets_one_line_before_the_detector_loads(run, tmp_path, monkeypatch, clip, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.mp4").write_text("not a video")
    (tmp_path / "report.html").write_text("a benchmark's")
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4", walking(1, seconds=1))
    status, output, errors = run("selftest", clip, "--out", ".", "--detector", "absent.pt")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors
    assert "hunter2" not in errors
    assert (tmp_path / "report.html").read_text() == "a benchmark's"


def test_results_of_format_1_open_whole():
    stored = (Path(__file__).parent / "stored" / "selftest-1.json").read_bytes()
    assert Results.model_validate_json(stored).model_dump(mode="json", exclude_unset=True) == json.loads(stored)
