"""The incident store, its review, and what a kill leaves behind."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from servers import Broker, Frigate, Receiver, wait_for
from watching import noisy, watch_process, watching, write_clip

from patchcanary.monitor.dismissals import Look
from patchcanary.monitor.events import Event
from patchcanary.watch.store.evidence import ClipRecorder, EvidenceFolder
from patchcanary.watch.store.incidents import IncidentStore
from patchcanary.watch.store.journal import Journal

STORED_EVENTS = Path(__file__).parent / "stored" / "events-1.jsonl"
STORED_ID = "47c86e6617a1"


@pytest.fixture
def listed(run, tmp_path):
    def call(*options):
        status, output, errors = run("incidents", "list", "--json", "--out", tmp_path / "out", *options)
        assert status == 0, errors
        return [json.loads(line) for line in output.splitlines()]

    return call


@pytest.fixture
def old_folder(tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(STORED_EVENTS, tmp_path / "out" / "events.jsonl")
    return tmp_path / "out"


def logged(folder):
    return [json.loads(line) for line in (folder / "events.jsonl").read_text().split("\n")[:-1]]


def named(events, name):
    return [it for it in events if it["event"] == name]


def stored_start():
    return Event.from_dict(named(map(json.loads, STORED_EVENTS.read_text().splitlines()), "incident_started")[0])


def test_an_incident_keeps_a_raw_frame_an_annotated_one_and_a_clip(watch_files, listed, scenes, tmp_path):
    clean, attacked = scenes
    _, events = watch_files(write_clip(tmp_path / "door.mp4", [clean] * 12 + [attacked] * 4 + [clean] * 12, rate=2))
    [started], [incident] = named(events, "incident_started"), listed()
    assert (incident["incident"], incident["status"], incident["reason"]) == (started["incident"], "ended", "quiet")
    assert incident["evidence"] == started["evidence"]
    raw, annotated = (np.asarray(Image.open(incident[kind])).astype(int) for kind in ("raw", "evidence"))
    assert (np.abs(raw - attacked).max(2) > 100).sum() < (np.abs(annotated - attacked).max(2) > 100).sum() / 5
    with av.open(incident["clip"]) as clip:
        assert [frame.time for frame in clip.decode()] == pytest.approx(np.arange(13) / 2)


def test_evidence_keeps_to_its_limit_across_runs_and_deletes_no_other_file(tmp_path):
    (tmp_path / "evidence").mkdir()
    (tmp_path / "evidence" / "mine.jpg").write_bytes(b"x" * 500_000)
    noise = np.random.default_rng(0).integers(256, size=(101, 99, 3), dtype=np.uint8)
    for number in range(6):
        with closing(EvidenceFolder(tmp_path, 0.08)) as folder:
            clips = ClipRecorder(folder)
            clips.add(noise, 0)
            folder.keep_frames(f"{number:012x}", noise, noise)
            clips.start(f"{number:012x}")
            clips.add(noise[::2], 1)
            clips.finish()
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "evidence").iterdir()}
    assert sizes.pop("mine.jpg")
    assert 60_000 < sum(sizes.values()) <= 80_000
    assert {f"incident-{5:012x}{ending}" for ending in (".jpg", "-raw.jpg", ".mp4")} <= set(sizes)


def test_a_tight_limit_keeps_the_annotated_frame_first(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(100, 100, 3), dtype=np.uint8)
    with closing(EvidenceFolder(tmp_path, 0.015)) as folder:
        path = folder.keep_frames("a" * 12, noise, noise)
    assert list((tmp_path / "evidence").iterdir()) == [Path(path)]


def test_a_log_of_release_0_1_0_is_listed_whole_and_left_as_it_is(listed, run, old_folder):
    [incident] = listed()
    expected = {"incident": STORED_ID, "camera": "door", "status": "ended", "reason": "source_ended", "seconds": 0.667}
    assert expected.items() <= incident.items()
    assert [path.name for path in old_folder.iterdir()] == ["events.jsonl"]
    assert "silences nothing" in run("incidents", "dismiss", STORED_ID, "--out", old_folder)[1]
    assert [it["status"] for it in listed()] == ["dismissed"]
    assert STORED_ID in run("incidents", "list", "--out", old_folder)[1]
    assert (old_folder / "events.jsonl").read_bytes() == STORED_EVENTS.read_bytes()


def test_an_incident_that_0_1_0_left_open_is_ended_and_no_old_event_is_sent_again(old_folder, keep, caplog):
    lines = STORED_EVENTS.read_text().splitlines()[:4]
    forged = lines[3].replace(STORED_ID, "../../secret")
    (old_folder / "events.jsonl").write_text("\r\n".join([*lines, "", forged, "[]", '{"event": "cu']), "utf-8-sig")
    journal = keep(Journal(store := keep(IncidentStore(old_folder)), ["webhook"]))
    [ending] = journal.recover()
    assert (ending.details["incident"], ending.details["reason"]) == (STORED_ID, "interrupted")
    assert [it.id for it in journal.undelivered("webhook")] == [ending.id]
    assert [it.status for it in store.newest()] == ["ended"]
    assert "Skipped 3 lines" in caplog.text
    assert json.loads((old_folder / "events.jsonl").read_text().splitlines()[-1]) == ending.to_dict()


def test_after_kill_9_the_next_start_ends_incidents_and_delivers_once_and_in_order(
    tiny_onnx, camera, watch_files, listed, scenes, tmp_path, keep
):
    out, receiver, frigate = tmp_path / "out", keep(Receiver()), keep(Frigate(["camera1"]))
    broker = keep(Broker(tmp_path))
    messages, client = broker.subscribe()
    sinks = ["--webhook", receiver.address, "--frigate", frigate.address, "--mqtt", f"mqtt://127.0.0.1:{broker.port}"]
    attacked, camera.picture = camera.picture, scenes[0]
    with watch_process(tmp_path, camera.source, *tiny_onnx, *sinks) as (process, _):
        wait_for(lambda: named(receiver.events, "camera_online"))
        receiver.status, camera.picture = 503, attacked
        wait_for(lambda: frigate.events and listed()[0]["clip"])
        store = keep(IncidentStore(out))
        wait_for(lambda: not store.database.execute("SELECT * FROM outbox WHERE sink != 'webhook'"))
        process.kill()
    assert not named(receiver.events, "incident_started")
    wait_for(lambda: messages[-1] == ("patchcanary/available", "offline"))
    receiver.status, quiet = 200, write_clip(tmp_path / "quiet.mp4", [scenes[0]])
    status, events = watch_files(quiet, *sinks)
    assert (status, events[0]["event"], events[0]["reason"]) == (0, "incident_ended", "interrupted")
    watch_files(quiet, *sinks)
    assert receiver.events == logged(out)
    wait_for(lambda: [json.loads(text) for topic, text in messages if topic.endswith("events")] == logged(out))
    client.disconnect()
    assert {it["reason"] for it in listed()} == {"interrupted"}
    assert [it["ends"] for it in frigate.events.values()] == [1] * len(listed())
    assert not list((out / ".runs").iterdir())


def test_a_second_run_in_the_same_folder_leaves_the_first_alone(tmp_path, keep):
    first = keep(Journal(keep(IncidentStore(tmp_path)), ["webhook"]))
    first.recover()
    first.record(started := stored_start())
    second = keep(Journal(keep(IncidentStore(tmp_path)), ["webhook"]))
    assert (second.recover(), second.undelivered("webhook")) == ([], [])
    assert first.undelivered("webhook") == [started]


def test_a_kill_between_the_log_and_the_database_loses_no_event_even_past_a_run_with_no_sink(tmp_path, keep):
    store = keep(IncidentStore(tmp_path))
    store.database.execute("INSERT INTO runs VALUES ('killed', 'webhook')")
    (tmp_path / "events.jsonl").write_text(stored_start().line() + "\n")
    with closing(Journal(keep(IncidentStore(tmp_path)), [])) as between:
        between.recover()
    last = keep(Journal(store, ["webhook"]))
    assert last.recover() == []
    assert [it.name for it in last.undelivered("webhook")] == ["incident_started", "incident_ended"]


def test_events_that_a_full_disk_kept_out_of_the_store_go_in_later(tmp_path, keep, caplog):
    journal = keep(Journal(store := keep(IncidentStore(tmp_path)), ["webhook"]))
    journal.recover()
    store.database.execute("PRAGMA max_page_count = 1")
    started = stored_start()
    started.details["label"] = "long " * 5000
    journal.record(started)
    assert ("disk is full" in caplog.text, store.newest(), len(logged(tmp_path))) == (True, [], 1)
    store.database.execute("PRAGMA max_page_count = 1000")
    journal.record(Event("watch_stopped"))
    assert [it.id for it in store.newest()] == [STORED_ID]


def test_a_dismissal_acts_at_once_is_undone_and_silences_no_other_look(tiny, camera, scenes, run, listed, tmp_path):
    review = "--out", tmp_path / "out"
    with watching(tiny, tmp_path, cameras={"a": {"source": camera.source}}) as (watch, events):
        first = events.wait("a", "incident_started")["incident"]
        assert run("incidents", "dismiss", first, *review)[0] == 0
        assert events.wait("a", "incident_ended")["reason"] == "dismissed"
        assert events.wait("a", "alarm_suppressed")["dismissal"] == first
        wait_for(lambda: watch.cameras[0].latest.status == "clean")
        assert (watch.cameras[0].incidents, len(events.of("a", "incident_started"))) == ([], 1)

        camera.picture = with_patch_mirrored(*scenes)
        wait_for(lambda: len(events.of("a", "incident_started")) == 2)
        camera.picture = scenes[1]
        wait_for(lambda: not watch.cameras[0].incidents)

        assert run("incidents", "undo", first, *review)[0] == 0
        wait_for(lambda: len(events.of("a", "incident_started")) == 3)
    assert [it["status"] for it in listed()] == ["ended"] * 3


def with_patch_mirrored(clean, attacked):
    rows, columns = np.nonzero((clean != attacked).any(2))
    patch, other = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1], attacked.copy()
    other[patch] = attacked[patch][:, ::-1]
    return other


def test_a_dismissal_lasts_is_counted_and_holds_for_its_camera_and_place_only(
    watch_files, run, listed, scenes, tmp_path
):
    def watch(name, picture):
        status, events = watch_files(write_clip(tmp_path / f"{name}.mp4", [noisy(picture, 2, it) for it in range(8)]))
        return status, len(named(events, "incident_started")), len(named(events, "alarm_suppressed"))

    assert watch("door", scenes[1]) == (1, 1, 0)
    dismissed = listed()[0]["incident"]
    shutil.rmtree(tmp_path / "out" / "evidence")
    run("incidents", "dismiss", dismissed.upper(), "--out", tmp_path / "out")
    assert watch("door", scenes[1]) == (0, 0, 1)
    assert watch("door", np.roll(scenes[1], 16, axis=1)) == (1, 1, 0)
    assert watch("hall", scenes[1]) == (1, 1, 0)
    assert [(it["status"], it["suppressed"]) for it in listed()] == [("dismissed", 1), ("ended", 0), ("ended", 0)]
    assert [(it["camera"], it["dismissal"]) for it in listed("--suppressed")] == [("door", dismissed)]
    assert dismissed in run("incidents", "list", "--suppressed", "--out", tmp_path / "out")[1]


def test_a_look_survives_light_and_size_but_not_a_small_patch(portrait):
    box = np.array([150.0, 50, 350, 550])
    look, patched = Look.of(portrait, box), portrait.copy()
    patched[350:430, 210:290] = np.random.default_rng(0).integers(256, size=(4, 4, 3)).repeat(20, 0).repeat(20, 1)
    assert look.is_at(noisy(portrait // 2, 3, 0), box + 10)
    assert look.is_at(portrait[::2, ::2], box / 2)
    assert not look.is_at(patched, box)
    assert not look.is_at(portrait, box + 150)


@pytest.mark.parametrize("incident", ["0" * 12, "", "../x", "' OR 1=1 --"])
def test_an_unknown_incident_is_an_error(run, old_folder, incident):
    status, _, errors = run("incidents", "dismiss", incident, "--out", old_folder)
    assert (status, "there is no incident" in errors) == (2, True)


def test_a_wrong_folder_and_a_damaged_or_newer_store_are_named_and_left_alone(run, old_folder, tmp_path):
    assert "has written nothing" in run("incidents", "list", "--out", tmp_path / "typo")[2]
    assert not (tmp_path / "typo").exists()
    with closing(sqlite3.connect(old_folder / "incidents.db")) as database:
        database.execute("PRAGMA user_version = 2")
    assert "newer patchcanary" in run("incidents", "list", "--out", old_folder)[2]
    (old_folder / "incidents.db").write_bytes(b"junk" * 2000)
    assert "incidents.db is damaged: move it away" in run("incidents", "list", "--out", old_folder)[2]
    assert (old_folder / "incidents.db").read_bytes() == b"junk" * 2000
