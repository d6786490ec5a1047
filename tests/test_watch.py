import json
import re
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import av
import httpx
import numpy as np
import pytest
from PIL import Image
from rich.console import Console
from servers import program
from watching import noisy, write_clip

from patchcanary import Guard, Monitor, PatchcanaryError, Update, Verdict
from patchcanary.cli.options import DetectorOptions
from patchcanary.cli.watch import status_table
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.watch import feed as feed_module
from patchcanary.watch import loop
from patchcanary.watch.config import read_config
from patchcanary.watch.feed import Feed
from patchcanary.watch.readers import FeedFrame, FileReader, Lag

BLACK = np.zeros((100, 200, 3), np.uint8)
STORED_EVENTS = Path(__file__).parent / "stored" / "events-1.jsonl"


def test_an_attack_in_a_video_is_one_incident_with_its_evidence(watch_files, scenes, tmp_path):
    clean, attacked = scenes
    video = write_clip(tmp_path / "door.mp4", [clean] * 2 + [attacked] * 5 + [clean] * 8, rate=2)
    (tmp_path / "cut.mp4").write_bytes(video.read_bytes()[:200])
    status, events = watch_files(video, tmp_path / "cut.mp4", "--video")
    started, ended, summary = (event for event in events if event["camera"] == "door")
    logged = [json.loads(line) for line in (tmp_path / "out" / "events.jsonl").read_text().splitlines()]
    assert (status, events) == (1, logged)
    assert (started["event"], ended["event"], ended["reason"]) == ("incident_started", "incident_ended", "quiet")
    assert (started["video_time"], ended["video_time"], ended["seconds"]) == (1, 3, 2)
    assert (started["incident"], summary["checked"]) == (ended["incident"], 15)
    patch_rows, patch_columns = np.nonzero((clean != attacked).any(2))
    left, top, right, bottom = started["box"]
    assert left < patch_columns.mean() < right and top < patch_rows.mean() < bottom
    assert Image.open(started["evidence"]).size == clean.shape[1::-1]
    assert next(event["event"] for event in events if event["camera"] == "cut") == "camera_offline"
    with av.open(next((tmp_path / "out" / "video").glob("door*"))) as written:
        assert [frame.time for frame in written.decode()] == [index / 2 for index in range(15)]


def test_a_clip_ends_with_when_and_where_in_its_own_time(run, tiny, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(DetectorOptions, "load", lambda self: tiny)
    clean, attacked = scenes
    source = write_clip(tmp_path / "a.mkv", [clean] * 4 + [attacked] * 4 + [clean] * 10, rate=2)
    late = ["-c", "copy", "-output_ts_offset", "5000", tmp_path / "[b]door.ts"]
    subprocess.run([program("ffmpeg"), "-v", "error", "-i", source, *late], check=True)
    (tmp_path / "cut.mp4").write_bytes(b"x" * 200)
    status, output, errors = run("watch", late[-1], tmp_path / "cut.mp4", "--seed", 0, "--out", tmp_path / "out")
    assert (status, "Checking the video" in errors) == (1, True)
    assert re.search(r"0:02\.0  \[b\]door  INCIDENT: a person is hidden from the detector, .*\(.*checks", output)
    assert "[b]door: 1 incident. Checked 18 of 18 frames, in 0:08.5 of video.\n" in output
    assert re.search(
        r"\nFrom +To +Where +What +Incident\n0:02\.0 +0:03\.5 +[a-z ]*(left|centre|right) +a person", output
    )
    assert output.index("\ncut: ") < output.index("\n[b]door: ")
    assert re.search("\ncut: no incident.* NOT ALL WAS CHECKED: the video cannot be read", output)


def test_clean_footage_is_learned_while_another_camera_is_watched(watch_files, scenes, tmp_path, monkeypatch):
    # A real attack stands in for a false alarm here, and that is more than the default cap forgives.
    monkeypatch.setattr(loop, "Monitor", lambda guard: Monitor(guard, MonitorSettings(most_discount=30)))
    poster = [noisy(scenes[1], 2, draw) for draw in range(8)]
    for name in ("hall", "door", "monday"):
        write_clip(tmp_path / f"{name}.mp4", poster * (3 if name == "monday" else 1), rate=2)
    text = '[cameras.hall]\nsource = "hall.mp4"\nclean = "monday.mp4"\n[cameras.door]\nsource = "door.mp4"\n'
    (tmp_path / "c.toml").write_text(text)
    events = [(event["camera"], event["event"]) for event in watch_files(tmp_path / "c.toml")[1]]
    assert events.index(("door", "incident_started")) < events.index(("hall", "source_ended"))
    assert ("hall", "incident_started") not in events


def test_todays_events_hold_every_key_that_release_0_1_0_wrote(watch_files, scenes, tmp_path):
    stored = [json.loads(line) for line in STORED_EVENTS.read_text().splitlines()]
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "events.jsonl").write_bytes(STORED_EVENTS.read_bytes())
    video = write_clip(tmp_path / "door.mp4", [scenes[1]] * 6)
    (tmp_path / "cut.mp4").write_bytes(video.read_bytes()[:200])
    today = {event["event"]: event for event in watch_files(video, tmp_path / "cut.mp4")[1]}
    assert len({event["event"] for event in stored}) == 6
    for old in stored:
        new = today[old["event"]]
        assert new["format"] == old["format"]
        assert {key: type(new[key]) for key in old} == {key: type(value) for key, value in old.items()}
    assert (tmp_path / "out" / "events.jsonl").read_bytes().startswith(STORED_EVENTS.read_bytes())


def test_an_error_in_one_camera_ends_no_other(watch_files, scenes, tmp_path, monkeypatch):
    odd = write_clip(tmp_path / "odd.mp4", [scenes[0][:96]] * 6)
    good = write_clip(tmp_path / "good.mp4", [scenes[0]] * 6)
    plot = Verdict.plot

    def failing_on_one_size(verdict, *marks):
        if len(verdict.image) == 96:
            raise MemoryError
        return plot(verdict, *marks)

    monkeypatch.setattr(Verdict, "plot", failing_on_one_size)
    status, events = watch_files(odd, good, "--video")
    failure = next(event for event in events if event["camera"] == "odd")
    assert (status, failure["event"], failure["reason"]) == (2, "check_failed", "MemoryError")
    assert [(event["event"], event["checked"]) for event in events if event["camera"] == "good"] == [
        ("source_ended", 6)
    ]


def test_video_keeps_to_its_limit_with_the_newest_frames_and_deletes_no_other_file(watch_files, scenes, tmp_path):
    folder = tmp_path / "out" / "video"
    folder.mkdir(parents=True)
    others = [folder / "holiday.mkv", folder / "door-20260101T120000-ab12.mkv"]
    for path in others:
        path.write_bytes(b"x" * 500_000)
    video = write_clip(tmp_path / "door.mp4", [noisy(scenes[0], 10, seed) for seed in range(30)])
    watch_files(video, "--video", "--video-megabytes", 0.2)
    parts = sorted(set(folder.iterdir()) - set(others))
    assert 100_000 < sum(path.stat().st_size for path in parts) <= 200_000
    assert all(path.exists() for path in others)
    assert not parts[0].name.endswith("part0001.mkv")
    with av.open(parts[-1]) as newest:
        assert list(newest.decode())


def test_a_file_that_a_signal_cuts_short_does_not_exit_as_clean(watch_files, scenes, tmp_path, monkeypatch):
    video = write_clip(tmp_path / "door.mp4", [scenes[0]] * 9)
    assert watch_files(video)[0] == 0
    update = Monitor.update_all
    monkeypatch.setattr(Monitor, "update_all", lambda *given: signal.raise_signal(signal.SIGTERM) or update(*given))
    assert watch_files(video)[0] == 2


def test_frames_that_queue_up_are_late_and_a_drifting_clock_is_not():
    slow, drifting = Lag(), Lag()
    assert [slow.measure(second / 2, second) for second in range(11)][-1] == pytest.approx(5, abs=0.1)
    assert max(drifting.measure(0.999 * second, second) for second in range(0, 100_000, 10)) == 0


@pytest.mark.parametrize(("fps", "told"), [(5, 1), (0.6, 0)])
def test_a_camera_that_is_checked_far_under_its_budget_is_behind(tiny, monkeypatch, fps, told):
    camera = Feed("a", Monitor(Guard.load(tiny)), SimpleNamespace(error=None, finished=False), fps)
    events = []
    for check in range(15):
        monkeypatch.setattr(feed_module, "time", SimpleNamespace(monotonic=lambda at=1.8 * check: at, time=lambda: 0))
        events += camera.take_in(FeedFrame(BLACK, 45 * check, 1.8 * check, None), Update(Verdict("clean")))
    assert [event.name for event in events] == ["camera_online", *["falling_behind"] * told]
    assert (camera.status == "behind", camera.counts["dropped"]) == (told, 44 * 14)


def test_a_failed_check_is_told_once_and_is_not_clean(tiny, tmp_path):
    camera = Feed("[red]a", Monitor(Guard.load(tiny)), FileReader([tmp_path / "a.mp4"], 6))
    frame, failed = FeedFrame(BLACK, 0, 0, 0), Update(Verdict("unchecked", error="no memory"))
    assert [event.name for _ in range(3) for event in camera.take_in(frame, failed)] == ["check_failed"]
    with (console := Console()).capture() as table:
        console.print(status_table([camera]))
    assert table.get().splitlines()[1].split()[:2] == ["[red]a", "unchecked"]
    assert [event.name for event in camera.take_in(frame, Update(Verdict("clean")))] == ["check_recovered"]


def test_a_config_sets_up_the_guard_as_scans_options_do(run, tmp_path, monkeypatch):
    asked = {}

    def load(detector, guard, **settings):
        asked.update(settings)
        raise PatchcanaryError("far enough")

    monkeypatch.setattr(Guard, "load", load)
    monkeypatch.setattr(DetectorOptions, "load", lambda options: asked.update(detector=options))
    text = "confidence = 0.6\nsize = 1280\nhalf = true\n"
    text += 'checks = ["repair"]\nprotect = "dog"\nfalse_alarms = 0.05\n[cameras.a]\nsource = 0\n'
    (tmp_path / "c.toml").write_text(text)
    run("watch", tmp_path / "c.toml", "--size", 320, "--protect", "cat")
    assert asked.pop("detector") == DetectorOptions(confidence=0.6, size=320, half=True)
    assert asked == {"checks": ["repair"], "protect": ["cat"], "false_alarms": 0.05, "seed": None}


def test_every_detector_option_is_a_key(run, tmp_path):
    (tmp_path / "c.toml").write_text("sise = 1\n[cameras.a]\nsource = 0")
    offered = run("watch", tmp_path / "c.toml")[2].partition("choose from ")[2].strip().split(", ")
    assert {field.name for field in fields(DetectorOptions)} <= set(offered)


@pytest.mark.parametrize("line", ['checks = "canry"', 'guard = "no.guard"', "false_alarms = 2", "confidence = 60"])
def test_a_mistake_is_reported_before_any_model_library_is_imported(tmp_path, line):
    (tmp_path / "c.toml").write_text(f"{line}\n[cameras.a]\nsource = 0")
    program = """
import atexit, sys
import patchcanary.watch.loop
from patchcanary.cli import main
atexit.register(lambda: print(*{"torch", "onnxruntime", "openvino", "transformers", "ultralytics"} & set(sys.modules)))
main()"""
    done = subprocess.run([sys.executable, "-c", program, "watch", tmp_path / "c.toml"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip(), done.stderr.count("\n")) == (2, "", 1)
    assert "internal" not in done.stderr


def test_a_config_is_read_as_windows_saves_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PW", "a/b#c")
    (tmp_path / "é.mp4").touch()
    text = 'fps = 2\n[cameras."Hall é"]\nsource = "rtsp://u:${PW}@h/x"\n'
    text += '[cameras.b]\nsource = "é.mp4"\nignore = [[0, 0, 0.5, 1]]\n'
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = read_config([str(tmp_path / "c.toml")], {"fps": 3.0})
    assert [camera.source for camera in config.cameras.values()] == ["rtsp://u:a%2Fb%23c@h/x", [tmp_path / "é.mp4"]]
    assert (list(config.cameras), config.fps) == (["Hall é", "b"], 3)
    assert "a%2F" not in repr(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[cameras.door]\nsorce = "rtsp://u:hunter2@h"', "camera 'door', key 'sorce' is unknown"),
        ("[cameras.door]\nfps = 2", "camera 'door', key 'source' is missing"),
        ('[cameras.door]\nsource = "u:hunter2@h/x"', "camera 'door', key 'source' is not a file"),
        ('[cameras.door]\nsource = "rtsp://u:hunter2/x@h"', "camera 'door', key 'source' must be rtsp://"),
        ('[cameras.door]\nsource = "rtsp://u:${NO_SUCH}@h"', "needs the environment variable NO_SUCH"),
        ('[cameras.door]\nsource = "0"\nignore = [[0, 0, 640, 480]]', "camera 'door', key 'ignore' must be"),
        ('[cameras.door]\nsource = "0"\nfps = true', "camera 'door', key 'fps'"),
        ('[cameras]\ndoor = "rtsp://u:hunter2@h"', "camera 'door' must be a table"),
        ('webhook = "hunter2"\n[cameras.door]\nsource = "0"', "key 'webhook' must be https://"),
        ("[cameras.door]\nsource = rtsp://u:hunter2@h", "line 2"),
        ('[cameras.door]\nsource = "0"\nclean = "http://u:hunter2@h/a.mp4"', "key 'clean' must be a path"),
        ('[cameras.door]\nsource = "0"\nclean = "no.mp4"', "key 'clean' names .*no.mp4"),
        ('out = "c.toml/x"\n[cameras.door]\nsource = "0"', "key 'out' must be a folder"),
        ('[cameras.door]\nsource = "rtsps://u:hunter2@h"\npin = "AB:CD"', "key 'pin' must be the certificate's"),
        ('[cameras.door]\nsource = "rtsps://u:hunter2@h"\nca_file = "no.pem"', "key 'ca_file' cannot be read"),
        ('[cameras.door]\nsource = "rtsps://u:hunter2@h"\nca_file = "c.toml"', "holds no certificate"),
        (f'[cameras.door]\nsource = "rtsp://u:hunter2@h"\npin = "{"a" * 64}"', "'door' has a .* must be rtsps"),
        ('home_assistant = true\n[cameras.door]\nsource = "0"', "'home_assistant' needs an address under 'mqtt'"),
        ('frigate = "u:hunter2@h"\n[cameras.door]\nsource = "0"', "key 'frigate' must be https://"),
        ('web_host = "http://u:hunter2@h"\n[cameras.door]\nsource = "0"', "key 'web_host' must be only"),
        ("web_port = 81\nmetrics_port = 81\n[cameras.a]\nsource = 0", "must differ from the metrics_port"),
        ("", "key 'cameras'"),
        ('fps = "6"\n[cameras.a]\nsource = 0', "key 'fps' should be a valid number, written without quotes"),
        ('[cameras.a]\nsource =\u00a0"rtsp://u:hunter2@h"', "line 2.*no-break space"),
        ('[cameras.a]\nsource = "C:\\Users\\a.mp4"', "line 2.*'single quotes'"),
        ('[cameras.a]\nsource = "D:\\nvr\\till.mp4"', "key 'source' holds a control character.*'single quotes'"),
        ('[cameras.door]\nsource = ["rtsp://u:hunter2@h"]', "key 'source' must be text"),
        ('[cameras.door]\nsource = "."', "no images or videos there"),
        pytest.param("".join(f"[cameras.c{n}]\nsource = {n}\n" for n in range(65)), "more than 64 live", id="65"),
    ],
)
def test_a_mistake_names_the_key_and_the_camera_and_no_password(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(PatchcanaryError, match=message) as caught:
        read_config([str(tmp_path / "c.toml")], {})
    assert "hunter2" not in str(caught.value)
    assert caught.value.__cause__ is None


def test_only_a_password_from_the_environment_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "a/b")
    monkeypatch.setenv("HOST", "h:554")
    text = (
        'webhook = "https://h/é x/${KEY}"\n[cameras.a]\nsource = "rtsp://u:${KEY}@${HOST}/s"\n[cameras.b]\nsource = 0'
    )
    (tmp_path / "c.toml").write_text(text, encoding="utf-8")
    config = read_config([str(tmp_path / "c.toml")], {})
    assert httpx.URL(config.webhook) == "https://h/%C3%A9%20x/a/b"
    assert [camera.source for camera in config.cameras.values()] == ["rtsp://u:a%2Fb@h:554/s", "0"]
    with pytest.raises(PatchcanaryError, match=r"nope\.mp4: no such file"):
        read_config([str(tmp_path / "nope.mp4")], {})
