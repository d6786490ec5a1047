import json
import signal
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image
from rich.console import Console
from test_media import write_video

from patchcanary import Guard, PatchcanaryError, Verdict
from patchcanary.cli.watch import status_table
from patchcanary.core import boxes as geometry
from patchcanary.core.verdict import Lead
from patchcanary.watch import post as post_module
from patchcanary.watch.archive import Archive
from patchcanary.watch.config import read_config
from patchcanary.watch.events import Event
from patchcanary.watch.habits import Habits
from patchcanary.watch.incidents import Places
from patchcanary.watch.post import Post
from patchcanary.watch.readers import FileReader, Lag, Shot
from patchcanary.watch.tracks import Tracker

BLACK = np.zeros((100, 200, 3), np.uint8)


def lead(x, odds):
    return Lead((x, 10, x + 30, 90), odds, ("repair",))


def changes(frames, step=0.1):
    places = Places()
    return [(index, started) for index, leads in enumerate(frames) for started, _ in places.update(leads, index * step)]


def test_an_attack_in_a_video_is_one_incident_with_its_evidence(run, yolo_path, caught, tmp_path):
    height, width = (length // 2 * 2 for length in caught.scene.shape)
    clean, attacked = (scene.pixels[:height, :width] for scene in (caught.victim.scene, caught.scene))
    times = [0, 100, 200, 300, 400, 500, 600, 2000, 3000, 4000]
    video = write_video(tmp_path / "door.mp4", [clean] * 2 + [attacked] * 5 + [clean] * 3, times)
    (tmp_path / "cut.mp4").write_bytes(video.read_bytes()[:200])
    options = "--detector", yolo_path, "--json", "--video", "--seed", 0, "--out", tmp_path / "out"
    status, output, _ = run("watch", video, tmp_path / "cut.mp4", *options)
    events = [json.loads(line) for line in output.splitlines()]
    started, ended, summary = (it for it in events if it["camera"] == "door")
    assert (status, output) == (1, (tmp_path / "out" / "events.jsonl").read_text())
    assert (started["event"], ended["event"], ended["reason"]) == ("incident_started", "incident_ended", "quiet")
    assert 0.2 < started["video_time"] <= 0.6
    assert (started["incident"], summary["checked"]) == (ended["incident"], 10)
    assert geometry.iou(torch.tensor([started["box"]]), caught.victim.box[None]) > 0.5
    assert Image.open(started["evidence"]).size == (width, height)
    assert next(it["event"] for it in events if it["camera"] == "cut") == "camera_offline"
    with av.open(next((tmp_path / "out" / "video").glob("door*"))) as written:
        assert [round(1000 * frame.time) for frame in written.decode()] == times


def test_a_file_that_a_signal_cuts_short_does_not_exit_as_clean(run, yolo_path, portrait, tmp_path, monkeypatch):
    video = write_video(tmp_path / "door.mp4", [portrait[:96, :96]] * 9, range(0, 900, 100))
    arguments = "watch", video, "--detector", yolo_path, "--out", tmp_path / "out"
    assert run(*arguments)[0] == 0
    check_all = Guard.check_all
    monkeypatch.setattr(Guard, "check_all", lambda *given: signal.raise_signal(signal.SIGTERM) or check_all(*given))
    assert run(*arguments)[0] == 2


def test_a_walking_attacker_is_one_incident_and_scattered_alarms_are_none():
    walking = [[lead(4 * index, 3)] * (index % 7 != 6) for index in range(40)]
    assert changes(walking + [[]] * 40) == [(2, True), (69, False)]
    assert changes([[lead(150 * (index % 4), 9)] for index in range(40)]) == []
    assert changes([[lead(0, 9)], [], [], []] * 10) == []
    assert changes([[lead(0, 3), lead(2, 2), lead(300, 3)]] * 5) == [(2, True), (2, True)]


def test_a_faint_lead_where_the_attacker_was_does_not_split_the_incident():
    assert changes([[lead(25 * index, 3), lead(25 * index - 25, -2)] for index in range(12)], step=0.4) == [(2, True)]


def test_frames_that_queue_up_are_late_and_a_drifting_clock_is_not():
    slow, drifting = Lag(), Lag()
    assert [slow.of(second / 2, second) for second in range(11)][-1] == pytest.approx(5, abs=0.1)
    assert max(drifting.of(0.999 * second, second) for second in range(0, 100_000, 10)) == 0


@pytest.mark.parametrize(("fps", "told"), [(5, 1), (0.6, 0)])
def test_a_camera_that_is_checked_far_under_its_budget_is_behind(monkeypatch, fps, told):
    post = Post("a", SimpleNamespace(is_live=True, error=None), Habits(), [0], None, fps)
    for check in range(15):
        monkeypatch.setattr(post_module, "time", SimpleNamespace(monotonic=lambda at=1.8 * check: at, time=lambda: 0))
        list(post.take_in(Shot(BLACK, 45 * check, 1.8 * check, None), Verdict("clean", image=BLACK)))
    assert (post.counts["falling_behind"], post.status == "behind", post.counts["dropped"]) == (told, told, 44 * 14)


def test_a_camera_that_is_checked_seldom_still_gives_an_incident():
    assert changes([[lead(0, 3)]] * 4 + [[]] * 3, step=5) == [(2, True), (6, False)]


def test_a_coat_on_a_hook_is_learned_and_an_attack_beside_it_is_not():
    rng = np.random.default_rng(0)
    footage = [Verdict("attacked", leads=(lead(0, rng.uniform(1, 2)),), image=BLACK) for _ in range(60)]
    passer_by = replace(footage[0], leads=(lead(100, 3),))
    habits = Habits().learning_from([*footage[:30], passer_by])
    assert changes([it.leads for it in footage[30:]])
    assert not changes([habits.discount(it.leads, BLACK.shape) for it in footage[30:]])
    assert habits.discount([lead(100, 3)], BLACK.shape) == [lead(100, 3)]
    assert habits.discount([lead(0, 7)], BLACK.shape)[0].odds > 4


def test_an_ignore_zone_takes_what_is_centred_in_it():
    habits = Habits(torch.tensor([[0, 0, 0.25, 1]]))
    assert habits.discount([lead(30, 9), lead(40, 9)], BLACK.shape) == [lead(40, 9)]


@pytest.mark.parametrize(("start", "suspects"), [(50, 1), (165, 0)])
def test_someone_who_vanishes_is_a_suspect_unless_they_walked_out(start, suspects):
    tracker = Tracker()
    for index in range(6):
        assert not len(tracker.vanished(geometry.stack([lead(start + 4 * index, 0).box]), index / 10, (100, 200)))
    lost = tracker.vanished(torch.zeros(0, 4), 0.6, (100, 200))
    assert lost[:, 0].tolist() == pytest.approx([start + 24] * suspects, abs=2)
    assert not len([tracker.vanished(torch.zeros(0, 4), clock, (100, 200)) for clock in (1, 2, 3)][-1])


def test_a_budget_picks_other_frames_each_time_and_no_budget_drops_none(tmp_path):
    video = write_video(tmp_path / "a.mp4", [BLACK] * 200)
    picks = [[shot.index for shot in FileReader(video, fps).take(999)] for fps in (2, 2, None)]
    assert picks[0] != picks[1]
    assert 20 < len(picks[0]) < 70
    assert picks[2] == list(range(200))


def test_a_failed_check_is_told_once_and_is_not_clean(tmp_path):
    post = Post("[red]a", FileReader(tmp_path / "a.mp4", None), Habits(), [0], None)
    shot, failed = Shot(BLACK, 0, 0, 0), Verdict("unchecked", error="no memory")
    assert [it.name for _ in range(3) for it in post.take_in(shot, failed)] == ["check_failed"]
    with (console := Console()).capture() as table:
        console.print(status_table([post]))
    assert table.get().splitlines()[1].split()[:2] == ["[red]a", "unchecked"]
    assert [it.name for it in post.take_in(shot, Verdict("clean", image=BLACK))] == ["check_recovered"]


def test_evidence_keeps_to_its_limit_and_a_cut_log_line_spoils_no_other(tmp_path):
    (tmp_path / "evidence").mkdir()
    (tmp_path / "evidence" / "mine.jpg").write_bytes(b"x" * 50_000)
    (tmp_path / "events.jsonl").write_text('{"event": "cu')
    noise = np.random.default_rng(0).integers(256, size=(100, 100, 3), dtype=np.uint8)
    for number in range(6):
        archive = Archive(tmp_path, 0.03)
        archive.keep(f"{number:012x}", noise)
        archive.record(Event("a"))
        archive.close()
    assert sorted(it.name[-5:] for it in (tmp_path / "evidence").iterdir()) == ["4.jpg", "5.jpg", "e.jpg"]
    assert [json.loads(it)["event"] for it in (tmp_path / "events.jsonl").read_text().splitlines()[1:]] == ["a"] * 6


def test_a_config_sets_up_the_guard_as_scans_options_do(run, yolo_path, tmp_path, monkeypatch):
    asked = {}

    def load(detector, guard, **settings):
        asked.update(settings)
        raise PatchcanaryError("far enough")

    monkeypatch.setattr(Guard, "load", load)
    text = 'checks = ["repair"]\nprotect = "dog"\nfalse_alarms = 0.05\n[cameras.a]\nsource = 0\n'
    (tmp_path / "c.toml").write_text(text)
    run("watch", tmp_path / "c.toml", "--detector", yolo_path, "--protect", "cat")
    assert asked == {"checks": ["repair"], "protect": ["cat"], "false_alarms": 0.05, "seed": None}


def test_a_config_is_read_as_windows_saves_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PW", "a/b#c")
    (tmp_path / "é.mp4").touch()
    text = 'fps = 2\n[cameras."Hall é"]\nsource = "rtsp://u:${PW}@h/x"\n'
    text += '[cameras.b]\nsource = "é.mp4"\nignore = [[0, 0, 0.5, 1]]\n'
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = read_config([str(tmp_path / "c.toml")], {"fps": 3.0})
    assert [it.source for it in config.cameras.values()] == ["rtsp://u:a%2Fb%23c@h/x", str(tmp_path / "é.mp4")]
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
        ("", "key 'cameras'"),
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
    assert config.webhook == "https://h/%C3%A9%20x/a/b"
    assert [it.source for it in config.cameras.values()] == ["rtsp://u:a%2Fb@h:554/s", "0"]
    with pytest.raises(PatchcanaryError, match=r"nope\.mp4: no such file"):
        read_config([str(tmp_path / "nope.mp4")], {})
