"""The incident store, its review, and what a kill leaves behind."""

import json
import resource
import shutil
import sqlite3
import threading
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from servers import Broker, Frigate, Receiver, free_port, wait_for
from watching import noisy, watch_process, watching, write_clip

from patchcanary.monitor.events import Event
from patchcanary.monitor.memory import Appearance
from patchcanary.watch.store import journal as journal_module
from patchcanary.watch.store.evidence import ClipRecorder, EvidenceFolder, Recording, VideoFolder
from patchcanary.watch.store.files import append_line
from patchcanary.watch.store.incidents import IncidentStore
from patchcanary.watch.store.journal import Journal

STORED_EVENTS = Path(__file__).parent / "stored" / "events-1.jsonl"
STORED_FOLDER = STORED_EVENTS.with_name("store-1")
"""Release 0.2.0 dismissed one incident here, and was killed during another while its webhook was down."""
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


@pytest.fixture
def stored_folder(tmp_path):
    return shutil.copytree(STORED_FOLDER, tmp_path / "out")


@contextmanager
def journal_of(folder, sink="webhook"):
    """A started journal, and the events that it gives its one sink."""
    sent = []
    with closing(Journal(folder)) as journal:
        journal.start({sink: sent.append}, lambda event: None, lambda notes: None)
        yield journal, sent
        journal.flush()


@contextmanager
def holding(folder, *statements):
    """Another program's connection to the database."""
    with closing(sqlite3.connect(folder / "incidents.db", 30, isolation_level=None)) as database:
        for statement in statements:
            database.execute(statement).fetchall()
        yield


@contextmanager
def unwritable(folder):
    """The log is on a full device, and the database can be read but not written."""
    log, kept = folder / "events.jsonl", folder / "kept"
    log.rename(kept)
    log.symlink_to("/dev/full")
    with holding(folder, "BEGIN IMMEDIATE"):
        yield
    kept.replace(log)


def health(port):
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    with opener.open(f"http://127.0.0.1:{port}/health") as answer:
        return answer.status, json.load(answer).get("storage", "")


def logged(folder):
    return [json.loads(line) for line in (folder / "events.jsonl").read_text().split("\n")[:-1]]


def named(events, name):
    return [event for event in events if event["event"] == name]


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
            folder.keep_frames(f"{number:012x}", noise, noise)
            clips.add(noise, 0, [f"{number:012x}"])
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
    assert "door    unresolved" in run("incidents", "list", "--out", old_folder)[1]
    assert [path.name for path in old_folder.iterdir()] == ["events.jsonl"]
    assert "silences nothing" in run("incidents", "dismiss", STORED_ID, "--out", old_folder)[1]
    assert [row["status"] for row in listed()] == ["dismissed"]
    assert STORED_ID in run("incidents", "list", "--out", old_folder)[1]
    assert (old_folder / "events.jsonl").read_bytes() == STORED_EVENTS.read_bytes()


def test_an_incident_that_0_1_0_left_open_is_ended_and_no_old_event_is_sent_again(old_folder, keep, caplog):
    lines = STORED_EVENTS.read_text().splitlines()[:4]
    forged = lines[3].replace(STORED_ID, "../../secret")
    (old_folder / "events.jsonl").write_text("\r\n".join([*lines, "", forged, "[]", '{"event": "cu']), "utf-8-sig")
    with journal_of(old_folder) as (_, sent):
        [ending] = sent
    assert (ending.details["incident"], ending.details["reason"]) == (STORED_ID, "interrupted")
    assert [row.status for row in keep(IncidentStore(old_folder)).all()] == ["unresolved"]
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
        wait_for(
            lambda: any(
                key.startswith("progress") and note["seconds"] >= 2 for key, note in store.database.notes().items()
            )
        )
        process.kill()
    (out / "evidence" / ".0123456789abcdef.tmp").write_bytes(b"half a clip")
    assert not named(receiver.events, "incident_started")
    wait_for(lambda: messages[-1] == ("patchcanary/available", "offline"))
    receiver.status, quiet = 200, write_clip(tmp_path / "quiet.mp4", [scenes[0]])
    status, events = watch_files(quiet, *sinks)
    assert (status, events[0]["event"], events[0]["reason"]) == (0, "incident_ended", "interrupted")
    assert (events[0]["seconds"] >= 2, events[0]["ended"] > events[0]["began"]) == (True, True)
    watch_files(quiet, *sinks)
    assert receiver.events == logged(out)
    wait_for(lambda: [json.loads(text) for topic, text in messages if topic.endswith("events")] == logged(out))
    client.disconnect()
    assert {row["reason"] for row in listed()} == {"interrupted"}
    assert [event["ends"] for event in frigate.events.values()] == [1] * len(listed())
    assert not list((out / "evidence").glob(".*"))


def test_a_second_run_in_the_same_folder_is_refused_and_touches_nothing(
    run, tiny_onnx, scenes, stored_folder, tmp_path
):
    clip = write_clip(tmp_path / "a.mp4", [scenes[1]] * 8)
    with journal_of(stored_folder):
        before = logged(stored_folder), set((stored_folder / "evidence").iterdir())
        status, _, errors = run("watch", clip, *tiny_onnx, "--out", stored_folder)
        assert (status, "another `watch` is using" in errors) == (2, True)
        assert (logged(stored_folder), set((stored_folder / "evidence").iterdir())) == before


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_kill_between_the_log_and_the_database_loses_no_event_even_past_a_run_with_another_sink(
    tmp_path, keep, is_writable
):
    keep(IncidentStore(tmp_path)).database.execute("INSERT INTO runs VALUES ('killed', 'webhook')")
    (tmp_path / "events.jsonl").write_text(stored_start().line() + "\n")
    with holding(tmp_path, "SELECT 1" if is_writable else "BEGIN IMMEDIATE"), journal_of(tmp_path, "mqtt") as (_, sent):
        assert [event.name for event in sent] == ["incident_ended"]
    with journal_of(tmp_path) as (_, sent):
        assert [event.to_dict() for event in sent] == logged(tmp_path)
    assert [event.name for event in sent] == ["incident_started", "incident_ended"]


def test_a_store_of_format_1_opens_whole(listed, stored_folder, keep):
    expected = [json.loads(line) for line in STORED_FOLDER.with_name("store-1-listed.jsonl").read_text().splitlines()]
    dismissed, killed = found = listed()
    assert [{key: incident[key] for key in expected[0]} for incident in found] == expected
    assert all(Path(dismissed[kind]).is_file() for kind in ("evidence", "raw", "clip"))
    assert listed("--suppressed") == named(logged(stored_folder), "alarm_suppressed") != []
    with journal_of(stored_folder) as (journal, sent):
        [dismissal] = journal.dismissals["door"]
        assert dismissal.look.is_at(np.asarray(Image.open(dismissed["raw"])), np.array(dismissed["box"]))
        assert journal.notes[f"frigate {killed['incident']}"].endswith("-abc123")
    assert [event.name for event in sent] == ["watch_started", "camera_online", "incident_started", "incident_ended"]
    assert [event.to_dict() for event in sent] == logged(stored_folder)[-4:]


def test_a_program_that_reads_the_database_holds_up_nothing(tiny, camera, scenes, listed, tmp_path):
    camera.picture = scenes[0]
    with (
        watching(tiny, tmp_path, cameras={"a": {"source": camera.source}}) as (_, events),
        holding(tmp_path / "out", "BEGIN", "SELECT * FROM incidents"),
    ):
        camera.picture = scenes[1]
        assert events.wait("a", "incident_started")["incident"] == listed()[0]["incident"]


def test_a_run_starts_on_a_locked_database_says_so_and_catches_up(
    tiny, camera, listed, stored_folder, tmp_path, keep, monkeypatch
):
    monkeypatch.setattr(journal_module, "_GRACE_SECONDS", 1)
    receiver, port = keep(Receiver()), free_port()
    other = keep(sqlite3.connect(stored_folder / "incidents.db"))
    other.execute("BEGIN EXCLUSIVE")
    with watching(
        tiny, tmp_path, cameras={"a": {"source": camera.source}}, webhook=receiver.address, metrics_port=port
    ):
        wait_for(lambda: named(receiver.events, "incident_started") and "is locked" in health(port)[1])
        assert health(port)[0] == 503
        other.close()
        wait_for(lambda: health(port) == (200, ""))
    assert [incident["reason"] for incident in listed()] == ["source_ended", "interrupted", "watch_stopped"]
    events = logged(stored_folder)[len(logged(STORED_FOLDER)) - 3 :]
    assert sorted(event["id"] for event in receiver.events) == sorted(event["id"] for event in events)


def test_a_disk_that_hangs_holds_up_no_camera(tiny, camera, tmp_path, monkeypatch):
    free, port = threading.Event(), free_port()
    monkeypatch.setattr(journal_module, "_GRACE_SECONDS", 1)
    monkeypatch.setattr(journal_module, "append_line", lambda *given: free.wait(60) and append_line(*given))
    with watching(tiny, tmp_path, cameras={"a": {"source": camera.source}}, metrics_port=port) as (watch, events):
        wait_for(lambda: watch.feeds[0].incidents and health(port) == (503, "the disk does not answer"))
        free.set()
        assert Path(events.wait("a", "incident_started")["evidence"]).is_file()


def test_events_outlast_a_stop_and_a_restart_on_a_full_disk_and_leave_no_gap(tmp_path, keep, caplog):
    events = [Event("watch_started"), Event("camera_online", "door"), stored_start()]
    with journal_of(tmp_path) as (journal, _):
        journal.record(events[0])
    with unwritable(tmp_path):
        with journal_of(tmp_path) as (journal, sent):
            journal.record(events[1])
            journal.record(events[2])
            wait_for(lambda: len(sent) == 3)
            journal.mark_delivered("webhook", events[0])
            journal.mark_delivered("webhook", events[1])
        assert "1 events did not reach the webhook sink; the next start sends them" in caplog.text
        with journal_of(tmp_path) as (journal, sent):
            started, ending = sent
            journal.mark_delivered("webhook", started)
    assert (started.id, ending.details["reason"]) == (events[2].id, "interrupted")
    with journal_of(tmp_path) as (_, sent):
        assert [event.id for event in sent] == [ending.id]
    assert logged(tmp_path) == [event.to_dict() for event in (*events, ending)]
    assert [incident.status for incident in keep(IncidentStore(tmp_path)).all()] == ["unresolved"]


def test_a_stop_that_can_write_nowhere_promises_nothing_and_prints_the_events(tmp_path, caplog):
    (tmp_path / "events.jsonl").touch()
    IncidentStore(tmp_path).close()
    with unwritable(tmp_path), journal_of(tmp_path) as (journal, _):
        (tmp_path / "events.reserve").unlink()
        (tmp_path / "events.reserve").mkdir()
        journal.record(started := stored_start())
    assert (started.line() in caplog.text, "the next start" in caplog.text) == (True, False)


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_line_that_only_half_fits_is_taken_back(tmp_path):
    append_line(tmp_path, "first")
    with pytest.raises(OSError, match="No space"), files_of_at_most(8):
        append_line(tmp_path, "second")
    assert (tmp_path / "events.jsonl").read_text() == "first\n"


def test_video_goes_on_once_it_can_be_written_again(tmp_path, scenes, monkeypatch):
    monkeypatch.setattr("patchcanary.watch.store.evidence._VIDEO_RETRY_SECONDS", 0)
    (tmp_path / "video").touch()
    seconds = iter(range(10_000))
    with closing(Recording(VideoFolder(tmp_path / "video", 50, 1), "a", may_drop=False)) as video:
        wait_for(lambda: video.add(scenes[0], next(seconds)) or video.problem)
        (tmp_path / "video").unlink()
        wait_for(lambda: video.add(scenes[0], next(seconds)) or not video.problem)
    [part] = (tmp_path / "video").iterdir()
    with av.open(part) as written:
        assert list(written.decode())


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_lost_database_is_rebuilt_aloud_with_its_dismissals(run, listed, stored_folder, keep, lose):
    with journal_of(stored_folder) as (journal, _):
        [before] = journal.dismissals["door"]
    incidents = listed()
    lose(stored_folder / "incidents.db")
    assert "was missing or empty. Incidents read again: 2" in run("incidents", "list", "--out", stored_folder)[2]
    [after] = keep(IncidentStore(stored_folder)).dismissed()
    assert (listed(), after.look.difference(before.look)) == (incidents, 0)
    run("incidents", "undo", after.id, "--out", stored_folder)
    lose(stored_folder / "incidents.db")
    assert [incident["status"] for incident in listed()] == ["ended", "ended"]


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_database_that_is_lost_during_a_run_is_a_problem_and_costs_no_event(tmp_path, monkeypatch, lose):
    monkeypatch.setattr(journal_module, "_GRACE_SECONDS", 0)
    with journal_of(tmp_path) as (journal, _):
        lose(tmp_path / "incidents.db")
        journal.record(started := stored_start())
        wait_for(lambda: "was removed or emptied" in journal.problem)
    (tmp_path / "incidents.db").unlink(missing_ok=True)
    with journal_of(tmp_path) as (_, sent):
        assert (sent[0].id, [event.to_dict() for event in sent]) == (started.id, logged(tmp_path))


@pytest.mark.parametrize("value", ["'{'", "'[]'", "'{}'", "CAST(x'ff' AS TEXT)", "7"])
@pytest.mark.parametrize("column", ["started", "ended", "place", "look", "dismissed"])
def test_a_damaged_incident_is_named_and_spoils_no_other(run, stored_folder, keep, column, value):
    with holding(stored_folder, f"UPDATE incidents SET {column} = {value} WHERE number = 1"):
        status, output, errors = run("incidents", "list", "--out", stored_folder)
    assert (status, "camera1" in output, "damaged row 1 of incidents" in errors) == (0, True, True)
    with journal_of(stored_folder) as (journal, sent):
        assert (journal.dismissals, sent[-1].name) == ({}, "incident_ended")


def test_damaged_rows_of_the_other_tables_hold_up_no_event(listed, stored_folder, caplog):
    damage = "UPDATE suppressed SET event = '{'", "UPDATE notes SET value = '{' WHERE key LIKE 'frigate%'"
    with holding(stored_folder, *damage, "UPDATE outbox SET event = 'null' WHERE event LIKE '%camera_online%'"):
        assert listed("--suppressed") == []
    with journal_of(stored_folder) as (_, sent):
        assert [event.name for event in sent] == ["watch_started", "incident_started", "incident_ended"]
    assert "of outbox" in caplog.text


@pytest.mark.parametrize("keeps_pictures", [True, False])
def test_an_undo_lifts_every_dismissal_of_the_same_thing_and_no_other(
    watch_files, run, listed, scenes, tmp_path, keeps_pictures
):
    def watch(name, picture):
        return watch_files(write_clip(tmp_path / f"{name}.mp4", [noisy(picture, 2, draw) for draw in range(8)]))[0]

    moved = np.roll(scenes[1], 32, axis=1)
    for name, picture in (("door", scenes[1]), ("door", scenes[1]), ("door", moved), ("hall", scenes[1])):
        watch(name, picture)
    incidents, review = [incident["incident"] for incident in listed()], ("--out", tmp_path / "out")
    for incident in incidents:
        run("incidents", "dismiss", incident, *review)
    if not keeps_pictures:
        shutil.rmtree(tmp_path / "out" / "evidence")
    assert f"silenced the same thing: {incidents[1]}." in run("incidents", "undo", incidents[0], *review)[1]
    assert [incident["status"] for incident in listed()] == ["ended", "ended", "dismissed", "dismissed"]
    assert watch("door", scenes[1]) == 1


def test_a_dismissal_acts_at_once_is_undone_and_silences_no_other_look(tiny, camera, scenes, run, listed, tmp_path):
    review = "--out", tmp_path / "out"
    with watching(tiny, tmp_path, cameras={"a": {"source": camera.source}}) as (watch, events):
        first = events.wait("a", "incident_started")["incident"]
        assert run("incidents", "dismiss", first, *review)[0] == 0
        assert events.wait("a", "incident_ended")["reason"] == "dismissed"
        assert events.wait("a", "alarm_suppressed")["dismissal"] == first
        clean = watch.feeds[0].counts["clean"]
        wait_for(lambda: watch.feeds[0].counts["clean"] > clean)
        assert (watch.feeds[0].incidents, len(events.of("a", "incident_started"))) == ([], 1)

        camera.picture = with_patch_mirrored(*scenes)
        wait_for(lambda: len(events.of("a", "incident_started")) == 2)
        camera.picture = scenes[1]
        wait_for(lambda: not watch.feeds[0].incidents)

        assert run("incidents", "undo", first, *review)[0] == 0
        wait_for(lambda: len(events.of("a", "incident_started")) == 3)
    assert [row["status"] for row in listed()] == ["ended"] * 3


def with_patch_mirrored(clean, attacked):
    rows, columns = np.nonzero((clean != attacked).any(2))
    patch, other = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1], attacked.copy()
    other[patch] = attacked[patch][:, ::-1]
    return other


def test_a_dismissal_lasts_is_counted_and_holds_for_its_camera_and_place_only(
    watch_files, run, listed, scenes, tmp_path
):
    def watch(name, picture):
        status, events = watch_files(
            write_clip(tmp_path / f"{name}.mp4", [noisy(picture, 2, draw) for draw in range(8)])
        )
        return status, len(named(events, "incident_started")), len(named(events, "alarm_suppressed"))

    assert watch("door", scenes[1]) == (1, 1, 0)
    dismissed = listed()[0]["incident"]
    shutil.rmtree(tmp_path / "out" / "evidence")
    run("incidents", "dismiss", dismissed.upper(), "--out", tmp_path / "out")
    assert watch("door", scenes[1]) == (0, 0, 1)
    assert watch("door", np.roll(scenes[1], 16, axis=1)) == (1, 1, 0)
    assert watch("hall", scenes[1]) == (1, 1, 0)
    assert [(row["status"], row["suppressed"]) for row in listed()] == [("dismissed", 1), ("ended", 0), ("ended", 0)]
    assert [(event["camera"], event["dismissal"]) for event in listed("--suppressed")] == [("door", dismissed)]
    assert dismissed in run("incidents", "list", "--suppressed", "--out", tmp_path / "out")[1]


def test_a_look_survives_light_and_size_but_not_a_small_patch(portrait):
    box = np.array([150.0, 50, 350, 550])
    look, patched = Appearance.of(portrait, box), portrait.copy()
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
