"""Folders of recordings: which frames are checked, how segments are joined, and where an incident is found."""

import json
import os
import random
import re
import shutil
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image
from servers import free_port
from watching import write_clip

from patchcanary import Monitor, PatchcanaryError
from patchcanary.cli import incidents as incidents_command
from patchcanary.cli import watch as watch_command
from patchcanary.cli.options import DetectorOptions
from patchcanary.media.decoding import VideoFrame
from patchcanary.monitor.events import Event
from patchcanary.watch.config import read_config
from patchcanary.watch.readers import FileReader
from patchcanary.watch.store.evidence import EvidenceFolder
from patchcanary.watch.store.incidents import IncidentStore, Selection

BLACK = np.zeros((32, 32, 3), np.uint8)


def picked(video, *arguments):
    return [frame.index for frame in iter(FileReader([video], *arguments).take, None)]


def test_six_frames_of_each_second_are_picked_at_random_and_no_other_is_converted(tmp_path, monkeypatch):
    video, converted = write_clip(tmp_path / "a.mp4", [BLACK] * 300, rate=30), []
    monkeypatch.setattr(VideoFrame, "pixels", lambda frame: converted.append(frame) or BLACK)
    first = picked(video, 6)
    assert len(first) == len(converted) in (59, 60)
    assert max(np.diff(first)) <= 10
    assert first != picked(video, 6)
    assert picked(video, 6, random.Random(0)) == picked(video, 6, random.Random(0))


@pytest.mark.parametrize(("rate", "fps"), [(5, 6), (6, 6), (25, 25), (30, 1000)])
def test_a_video_that_is_no_faster_than_fps_loses_no_frame(tmp_path, rate, fps):
    assert picked(write_clip(tmp_path / "a.mkv", [BLACK] * 60, rate=rate), fps) == list(range(60))


def test_a_recording_is_checked_six_times_a_second_by_default(watch_files, scenes, tmp_path):
    status, events = watch_files(write_clip(tmp_path / "a.mp4", [scenes[0]] * 60, rate=30))
    assert (status, events[-2]["frames"], events[-2]["checked"]) == (0, 60, pytest.approx(12, abs=1))


def test_an_attack_across_segments_is_one_incident_and_broken_ones_lose_nothing_else(
    run, tiny, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr(DetectorOptions, "load", lambda self: tiny)
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "nvr").mkdir()
    clean, attacked = scenes
    write_clip(folder / "part1.mp4", [clean] * 4, rate=2)
    write_clip(folder / "part2.mp4", [clean] * 2 + [attacked] * 4, rate=2)
    (folder / "part3.mp4").write_bytes(b"x" * 200)
    (folder / "part9.mp4").touch()
    write_clip(folder / "part10.mp4", [attacked] * 4 + [clean] * 10, rate=2)
    status, output, errors = run("watch", "nvr", "--camera", "shop", "--seed", 0, "--json")
    events = [event for event in map(json.loads, output.splitlines()) if event["camera"]]
    places = sorted((event["event"], Path(event["file"]).name, event.get("position")) for event in events)
    assert status == 1
    assert places == [
        ("file_unreadable", "part3.mp4", None),
        ("file_unreadable", "part9.mp4", None),
        ("incident_ended", "part10.mp4", 1.5),
        ("incident_started", "part2.mp4", 1.0),
        ("source_ended", "part10.mp4", 6.5),
    ]
    [ended] = (event for event in events if event["event"] == "incident_ended")
    assert (ended["reason"], ended["video_time"], ended["seconds"]) == ("quiet", 6.5, 3.5)
    assert "shop: 1 incident. Checked 24 of 24 frames, in 0:11.5 of video in 5 files. NOT ALL WAS CHECKED" in errors
    assert "nvr/part9.mp4: the file is empty" in errors
    assert re.search(r"\nnvr/part2.mp4 at 0:01.0 +nvr/part10.mp4 at 0:01.5 ", errors)
    assert "nvr/part2.mp4 at 0:01.0  shop" in run("incidents", "list")[1]
    listed = json.loads(run("incidents", "list", "--json")[1])
    assert (listed["file"], listed["position"]) == (str(folder / "part2.mp4"), 1.0)
    assert run("watch", "nvr/part1.mp4", "nvr/part3.mp4", "--camera", "shop")[0] == 2


def test_seventy_files_are_read_a_few_at_a_time_and_leave_no_frame_behind(watch_files, scenes, tmp_path, monkeypatch):
    (folder := tmp_path / "clips").mkdir()
    video = write_clip(tmp_path / "a.mp4", [scenes[0]] * 2)
    for number in range(70):
        shutil.copy(video, folder / f"{number}.mp4")
    update_all, loads = Monitor.update_all, []

    def counting(monitor, frames):
        files = Counter(Path(file.path).parent.name for file in psutil.Process().open_files())
        scenes_kept = sum(monitor.camera(str(number)).scene is not None for number in range(70))
        loads.append(max(files["clips"], files["video"], scenes_kept))
        return update_all(monitor, frames)

    monkeypatch.setattr(Monitor, "update_all", counting)
    status, events = watch_files(folder, "--video")
    assert (status, [event["checked"] for event in events if event["camera"]]) == (0, [2] * 70)
    assert (max(loads), len(list((tmp_path / "out" / "video").iterdir()))) == (4, 70)


def test_the_page_stays_open_after_the_files_only_on_a_terminal(run, tiny, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(DetectorOptions, "load", lambda self: tiny)
    port, listed = free_port(), []
    video = write_clip(tmp_path / "a.mp4", [scenes[1]] * 5, rate=2)
    words = "watch", video, "--seed", 0, "--out", tmp_path / "out", "--web-port", port

    def look_and_press_ctrl_c(seconds):
        token = (tmp_path / "out" / "web-token").read_text().strip()
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/", headers={"Authorization": f"Bearer {token}"})
            listed.append(connection.getresponse().read().decode().count("a.mp4 at 0:00.0"))
        raise KeyboardInterrupt

    monkeypatch.setattr(incidents_command, "time", SimpleNamespace(sleep=look_and_press_ctrl_c))
    status, _, errors = run(*words)
    assert (status, listed, "patchcanary incidents serve --out" in errors) == (1, [], True)
    assert run("incidents", "serve", "--out", tmp_path / "out", "--web-port", port)[0] == 0
    terminal = SimpleNamespace(isatty=lambda: True, write=len, flush=lambda: None)
    monkeypatch.setattr(watch_command, "sys", SimpleNamespace(stdout=terminal))
    assert (run(*words)[0], listed) == (1, [1, 2])


def test_files_are_joined_in_natural_order_however_they_are_named(tmp_path):
    names = ["9/cam.mp4", "9/Cam2.mp4", "9/cam10 ${X}.mp4", "10/cam1.mp4"]
    files = [tmp_path / name for name in names]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    Image.fromarray(BLACK).save(tmp_path / "9" / "thumbnail.jpg")
    for sources in ([tmp_path], [*sorted(files), tmp_path / "9"], [tmp_path / "*" / "*.mp4"]):
        assert read_config(list(map(str, sources)), {}, camera="shop").cameras["shop"].source == files
    (toml := tmp_path / "c.toml").write_text('[cameras.shop]\nsource = "./9"')
    assert read_config([str(toml)], {}).cameras["shop"].source == files[:3]
    assert read_config(["0"], {}, camera="desk").cameras["desk"].source == "0"
    for sources, message in (([str(files[0]), "0"], "source 2 holds none"), ([str(toml)], "give it alone")):
        with pytest.raises(PatchcanaryError, match=message):
            read_config(sources, {}, camera="shop")


def test_a_file_whose_name_is_not_utf_8_is_reported_as_text(tmp_path):
    video = write_clip(tmp_path / "a.mp4", [BLACK]).rename(tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    reader = FileReader([video, tmp_path / "gone.mp4"], 6)
    [frame] = iter(reader.take, None)
    assert reader.locate(frame.video_time) == {"file": f"{tmp_path}/caf\ufffd.mp4", "position": 0}
    assert [Path(file).name for file, _ in reader.unreadable] == ["gone.mp4"]


def test_a_notice_is_stored_with_its_picture_and_place_and_is_no_incident(
    watch_files, run, scenes, tmp_path, keep, monkeypatch
):
    update_all = Monitor.update_all

    def with_a_notice(monitor, frames):
        [update] = update_all(monitor, frames)
        if frames[0].number == 2:
            update.events.append(Event("object_missed", "door", {"label": "person", "video_time": 0.2}))
        return [update]

    monkeypatch.setattr(Monitor, "update_all", with_a_notice)
    status, events = watch_files(video := write_clip(tmp_path / "door.mp4", [scenes[0]] * 4))
    store, notice = keep(IncidentStore(tmp_path / "out")), events[1]
    assert (status, store.all(), store.notices(Selection(camera="door"), 9)) == (0, [], [notice | {"number": 1}])
    assert (notice["file"], notice["position"]) == (str(video), 0.2)
    assert list(Image.open(notice["evidence"]).size) == notice["frame_size"]
    status, output, _ = run("watch", video, "--out", tmp_path / "out")
    assert "0:00.2  door  notice: the detector misses a person, with no sign of an attack\n" in output
    assert (status, "door: no incident, 1 notice." in output, "hidden" in output) == (0, True, False)


@pytest.mark.parametrize("reason", ["quiet", "camera_blind", "source_ended", "interrupted"])
def test_an_incident_that_was_made_of_a_notice_never_speaks_of_hiding(reason):
    for cause, word, other in (("missed", "miss", "hidden"), ("patch", "hidden", "miss")):
        for name in ("incident_started", "incident_ended"):
            message = Event(name, "door", {"label": "person", "cause": cause, "reason": reason}).message
            assert word in message and other not in message


def test_many_notices_push_out_no_evidence_of_an_attack(tmp_path, keep):
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    folder = keep(EvidenceFolder(tmp_path, 0.05))
    evidence = folder.keep_frames("a" * 12, noise, noise)
    notices = [folder.keep_notice(f"{number:032x}", noise) for number in range(60)]
    assert [Path(path).exists() for path in (evidence, notices[0], notices[-1])] == [True, False, True]
