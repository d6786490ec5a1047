"""`Monitor` on drawn clips, with the tiny detector and a patch that really hides from it."""

import json
import weakref
from datetime import UTC, datetime

import cv2
import numpy as np
import pytest
import tiny as drawn
from watching import noisy

from patchcanary import Guard, Monitor, PatchcanaryError
from patchcanary.monitor.monitor import CameraFrame
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracker import Template
from patchcanary.ops import boxes as geometry

ROOM = drawn.background(np.random.default_rng(5))


@pytest.fixture(scope="module")
def guard(tiny):
    return Guard.load(tiny, seed=0)


@pytest.fixture(scope="module")
def walker(tiny, tiny_patch):
    """Draws one person, whom the patch hides all across the room: (pixels, box)."""

    def draw(seed, left, patch, room):
        pixels = room.copy()
        box = np.float32(drawn.draw_person(pixels, int(left), 40, 120, np.random.default_rng(seed)))
        return (pixels if patch is None else drawn.wear(pixels, box, patch)), box

    def times_seen(seed, patch):
        return sum(len(tiny.detect(draw(seed, left, patch, ROOM)[0]).only([0])) > 0 for left in range(10, 200, 20))

    seed = min(range(30), key=lambda seed: times_seen(seed, tiny_patch) - times_seen(seed, None))
    return lambda left, patch=tiny_patch, room=ROOM: draw(seed, left, patch, room)


@pytest.fixture
def passes(guard, monkeypatch):
    """How many whole frames the detector has been given, as a list's length."""
    seen, look = [], type(guard.detector).look_at_all
    monkeypatch.setattr(
        type(guard.detector), "look_at_all", lambda self, frames: seen.extend(frames) or look(self, frames)
    )
    return seen


def play(monitor, frames, rate=6, start=0.0, camera="camera"):
    return [
        monitor.update(noisy(pixels, 1, index), camera=camera, time=start + index / rate)
        for index, pixels in enumerate(frames)
    ]


def events_of(updates, name=None):
    return [event.to_dict() for update in updates for event in update.events if name in (None, event.name)]


def test_a_hidden_walker_is_one_incident_that_is_timed_by_the_hiding_and_they_are_given_back(guard, walker):
    walk = [walker(10 + 10 * step) for step in range(18)]
    updates = play(Monitor(guard), [ROOM] * 6 + [step[0] for step in walk] + [ROOM] * 30)
    started, ended = events_of(updates)
    assert (started["event"], started["label"], ended["reason"]) == ("incident_started", "person", "quiet")
    assert started["frame"] - 6 <= 6
    hidden = [6 + step for step, (pixels, _) in enumerate(walk) if not len(guard.detector.detect(pixels).only([0]))]
    assert (started["video_time"], ended["video_time"]) == (round(hidden[0] / 6, 3), round(hidden[-1] / 6, 3))
    assert geometry.iou(geometry.stack([started["box"]]), walk[started["frame"] - 6][1][None]) > 0.4
    assert json.loads(updates[started["frame"]].events[0].line()) == started
    during = list(zip(updates[6:24], walk, strict=True))[started["frame"] - 6 :]
    people = [(update.verdict.detections.only([0]).boxes, box) for update, (_, box) in during]
    assert np.mean([len(found) == 1 and geometry.iou(found, box[None]).max() > 0.4 for found, box in people]) >= 0.75
    assert not updates[-1].verdict.attacked


@pytest.mark.parametrize("card", [None, np.full((8, 8, 3), 128, np.uint8)])
def test_a_walker_with_no_patch_or_a_grey_card_raises_nothing(guard, walker, card):
    assert not events_of(play(Monitor(guard), [ROOM] * 3 + [walker(10 + 10 * step, card)[0] for step in range(18)]))


def test_two_wearers_are_two_incidents_and_closing_ends_them(guard, walker):
    monitor = Monitor(guard)
    frames = [walker(150 - 2 * step, room=walker(20 + 2 * step)[0])[0] for step in range(12)]
    started = events_of(play(monitor, [ROOM] * 2 + frames))
    assert sorted(event["box"][0] > 100 for event in started) == [False, True]
    ended = [event.to_dict() for event in monitor.close()]
    assert {(event["incident"], event["reason"]) for event in ended} == {
        (event["incident"], "watch_stopped") for event in started
    }
    assert monitor.close() == []


@pytest.mark.parametrize("rate", [1, 2, 0.2])
def test_a_patch_that_is_shown_one_second_in_three_or_checked_seldom_is_an_incident(guard, walker, rate):
    shown, plain = walker(90)[0], walker(90, None)[0]
    frames = [shown if (index / rate) % 3 < 1 or rate < 1 else plain for index in range(12)]
    assert len(events_of(play(Monitor(guard), frames, rate), "incident_started")) == 1


def test_one_frame_alone_is_no_incident(guard, walker):
    assert not events_of(play(Monitor(guard), [ROOM] * 6 + [walker(90)[0]] + [ROOM] * 12))


def test_a_still_room_costs_a_pass_about_every_two_seconds(guard, passes):
    updates = play(Monitor(guard), [ROOM] * 100, rate=10)
    assert {update.verdict.status for update in updates} == {"clean"}
    assert 4 <= len(passes) <= 7


def _creeping(arrived):
    return [np.hstack([arrived[:, :edge], ROOM[:, edge:]]) for edge in range(85, 145)]


def _fading_in(arrived):
    return [cv2.addWeighted(arrived, share, ROOM, 1 - share, 0) for share in np.linspace(0, 1, 60)]


@pytest.mark.parametrize("entrance", [_creeping, _fading_in])
def test_someone_who_appears_too_slowly_to_be_motion_is_caught_and_kept(guard, walker, entrance):
    arrived = walker(90)[0]
    updates = play(Monitor(guard), entrance(arrived) + [arrived] * 180)
    assert [event["event"] for event in events_of(updates)] == ["incident_started"]
    assert all(update.verdict.attacked for update in updates[-150:])


def _panned(pixels, index):
    return np.roll(pixels, 3 * index, 1)


def _shaken(pixels, index):
    return np.roll(pixels, np.random.default_rng(index).integers(-3, 4, 2), (0, 1))


def _in_rain(pixels, index):
    pixels = pixels.copy()
    for x, y in np.random.default_rng(index).integers(0, 256, (40, 2)).tolist():
        cv2.line(pixels, (x, y), (x + 2, y + 12), (200, 200, 200))
    return pixels


def _lights_flicker(pixels, index):
    return (pixels * (1, 0.75)[index // 4 % 2]).astype(np.uint8)


def _infrared(pixels, index):
    return pixels if index < 8 else cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


@pytest.mark.parametrize("upset", [_panned, _shaken, _in_rain, _lights_flicker, _infrared])
def test_an_upset_camera_raises_nothing(guard, upset):
    assert not events_of(play(Monitor(guard), [upset(ROOM, index) for index in range(24)]))


@pytest.mark.parametrize("upset", [_panned, _shaken, _lights_flicker])
def test_an_upset_camera_still_catches_a_wearer(guard, walker, upset):
    frames = [upset(walker(90)[0], index) for index in range(24)]
    assert len(events_of(play(Monitor(guard), frames), "incident_started")) == 1


def test_someone_who_stays_missed_with_no_sign_of_a_patch_is_given_back_with_a_notice(tiny, walker):
    guard = Guard.load(tiny, seed=0)
    guard.rule = type(guard.rule)(guard.rule.checks, guard.rule.scoring, threshold=99)
    monitor = Monitor(guard)
    # The test's other ratio would find the patch by the paint on the walker's silhouette.
    test = monitor.camera().test
    monitor.camera().test = test.model_copy(update={"ratios": test.ratios[:1]})
    updates = play(monitor, [ROOM] * 3 + [walker(10 + 10 * step)[0] for step in range(18)])
    [notice] = events_of(updates)
    assert (notice["event"], notice["seconds"] >= 0.8) == ("object_missed", True)
    verdicts = [update.verdict for update in updates[notice["frame"] :]]
    assert np.mean([len(verdict.missed) == 1 for verdict in verdicts if not len(verdict.detections.only([0]))]) >= 0.75


def test_no_frame_is_clean_once_a_detected_person_has_put_a_patch_on(guard, walker):
    updates = play(Monitor(guard), [walker(90, None)[0]] * 50 + [walker(90)[0]] * 25, rate=25)
    assert [update.verdict.status for update in updates] == ["clean"] * 50 + ["attacked"] * 25


def test_a_harmless_thing_is_learned_by_its_look_and_another_wearer_at_its_place_is_caught(guard, walker, tiny_patch):
    poster = walker(90)[0]
    monitor = Monitor(guard, MonitorSettings(most_discount=30))
    for draw in range(6):
        monitor.learn(noisy(poster, 2, draw))
    assert not events_of(play(monitor, [poster] * 24))
    assert monitor.camera().counts["suppressed"] > 0
    stranger, box = walker(90, tiny_patch[:, ::-1], 255 - ROOM)
    assert monitor.camera().memory.discount(poster, box) > 0
    assert monitor.camera().memory.discount(stranger, box) == 0
    assert events_of(play(monitor, [walker(98)[0]] * 24, start=4), "incident_started")


def test_an_ignore_zone_takes_what_is_centred_in_it(guard, walker):
    monitor = Monitor(guard)
    for name, zone in (("left", [0, 0, 0.5, 1]), ("right", [0.5, 0, 1, 1])):
        monitor.camera(name).memory.ignored = geometry.stack([zone])
    caught = {name: len(events_of(play(monitor, [walker(30)[0]] * 12, camera=name))) for name in ("left", "right")}
    assert caught == {"left": 0, "right": 1}


def test_cameras_in_one_batch_keep_apart_and_a_failure_spoils_only_its_own_frame(guard, walker):
    monitor = Monitor(guard)
    pictures = {"door": walker(90)[0], "hall": ROOM[:96], "broken": np.zeros((0, 0, 3), np.uint8)}
    batches = [
        monitor.update_all([CameraFrame(pixels, name, index / 6) for name, pixels in pictures.items()])
        for index in range(12)
    ]
    assert [update.verdict.status for update in batches[-1]] == ["attacked", "clean", "unchecked"]
    assert [event["camera"] for batch in batches for event in events_of(batch)] == ["door"]


def test_a_camera_may_change_its_size_and_its_time_may_run_back(guard, walker):
    monitor, pixels = Monitor(guard), walker(90)[0]
    first = play(monitor, [pixels] * 12, start=100)
    second = play(monitor, [cv2.resize(pixels, None, fx=2, fy=2)] * 12)
    assert (len(events_of(first)), events_of(second)) == (1, [])
    [ended] = monitor.close()
    assert geometry.iou(geometry.stack([ended.details["box"]]), 2 * walker(90)[1][None]) > 0.6
    assert ended.details["seconds"] == round(11 / 6 + 1 / 25 + 11 / 6, 3)  # A step back counts as one frame.


def test_a_covered_camera_is_unchecked_and_its_incident_does_not_end_as_quiet(guard, walker):
    updates = play(Monitor(guard), [walker(90)[0]] * 12 + [np.zeros_like(ROOM)] * 36)
    told = [(event["event"], event.get("reason")) for event in events_of(updates)]
    assert told == [("incident_started", None), ("camera_blind", "black"), ("incident_ended", "camera_blind")]
    assert updates[-1].verdict.status == "unchecked"


def test_too_small_a_budget_makes_the_camera_behind_and_no_frame_clean(guard, walker):
    monitor = Monitor(guard, MonitorSettings(pixels_a_second=1))
    assert monitor.update(walker(90, None)[0], time=0).verdict.status == "clean"
    monitor.camera().scheduler._balance = -1e6
    verdict = monitor.update(walker(90)[0], time=0.2).verdict
    assert (verdict.status, verdict.suspects_skipped, monitor.camera().is_behind) == ("unchecked", 1, True)


def test_an_examination_that_fails_does_not_clear_its_suspect(guard, walker, monkeypatch):
    monitor, pixels = Monitor(guard), walker(90)[0]
    monkeypatch.setattr(type(guard.detector), "on_windows", lambda self, windows: [1 / 0 for _ in windows])
    assert {update.verdict.status for update in play(monitor, [pixels] * 8)} == {"unchecked"}
    monkeypatch.undo()
    assert events_of(play(monitor, [pixels] * 6, start=2), "incident_started")


def test_a_glitch_between_two_searches_does_not_keep_its_detections(guard, walker):
    person = walker(90, None)[0]
    updates = play(Monitor(guard), [person, ROOM, person, person, person], rate=50)
    assert [len(update.verdict.detections.only([0])) > 0 for update in updates] == [True, False, True, True, True]


def test_times_from_numpy_give_plain_json(guard, walker):
    monitor = Monitor(guard)
    for time in np.arange(6, dtype=np.float32):
        monitor.update_all([CameraFrame(walker(90)[0], time=time, number=np.int64(time))])
    assert json.loads(monitor.close()[0].line())["frame"] == 5


def test_bad_input_is_refused_or_unchecked(guard, tmp_path):
    monitor = Monitor(guard)
    assert monitor.update(tmp_path / "none.png").verdict.status == "unchecked"
    for time in (float("nan"), datetime.now(UTC), "12.5"):
        with pytest.raises(PatchcanaryError, match="number of seconds"):
            monitor.update(ROOM, time=time)
    assert monitor.update(ROOM[..., ::-1], bgr=True).verdict.frame == 1


def test_a_template_finds_a_walker_among_clutter_and_not_in_an_empty_room(walker):
    rng = np.random.default_rng(0)
    before, box = walker(60)
    for step in rng.integers(-25, 26, 8).tolist():
        after, moved = walker(60 + step, room=walker(150, None)[0])
        assert Template(before, box).find(noisy(after, 3, 0), box, reach=35) == pytest.approx(moved, abs=4)
    assert Template(before, box).find(ROOM, box, reach=35) is None
    assert Template(before, box).find(before, box + 500, reach=35) is None


def test_closing_frees_the_cameras(guard):
    monitor = Monitor(guard)
    monitor.update(ROOM)
    scene = weakref.ref(monitor.camera().scene)
    monitor.close()
    assert scene() is None


def test_a_late_failure_in_a_batch_does_not_count_another_cameras_evidence_twice(guard, walker, monkeypatch):
    def examinations(is_failing):
        monitor = Monitor(guard)
        if is_failing:
            monkeypatch.setattr(monitor.camera("hall"), "review", lambda seconds: 1 / 0)
        frames = [CameraFrame(walker(90)[0], name, 0) for name in ("door", "hall")]
        assert (monitor.update_all(frames)[1].verdict.status == "unchecked") == is_failing
        return monitor.camera("door").counts["examined"]

    assert examinations(is_failing=True) == examinations(is_failing=False) > 0


def test_a_camera_that_keeps_failing_does_not_keep_another_cameras_incident_open(guard, walker, monkeypatch):
    monitor = Monitor(guard)
    monkeypatch.setattr(monitor.camera("hall"), "follow", lambda *arguments: 1 / 0)
    updates = [
        monitor.update_all([CameraFrame(noisy(pixels, 1, number), name, number / 6) for name in ("door", "hall")])[0]
        for number, pixels in enumerate([walker(90)[0]] * 12 + [ROOM] * 42)
    ]
    assert [event.get("reason") for event in events_of(updates)] == [None, "quiet"]
