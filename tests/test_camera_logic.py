"""The tracker, the scheduler, the sequential test and the memory, on scripted observations and with no model."""

from collections import defaultdict
from dataclasses import dataclass, replace

import cv2
import numpy as np
import pytest

from patchcanary import Detections, Scene
from patchcanary.fitting.scoring.replay import Observation, Recording, delay, fit_sequential_test, peak
from patchcanary.guard.decision import Judgement
from patchcanary.guard.scoring import shipped_scoring
from patchcanary.guard.settings import GuardSettings
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.monitor.camera import Camera
from patchcanary.monitor.memory import Appearance, Dismissal
from patchcanary.monitor.motion import Motion
from patchcanary.monitor.scheduler import Scheduler
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracker import Track, Tracker
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import paste

NAMES, SETTINGS, TEST = ("person",), GuardSettings(), shipped_scoring(has_copy=True).sequential_test
OPEN_PLACE = dict.fromkeys(("own", "control", "cover", "repaint_gain", "silhouette_gain", "crowded", "at_border"), 0.0)
OPEN_PLACE |= {"size": 0.5, "uncovered": 1.0, "found": 1.0, "plain": 0.0, "patch_likeness": 0.0}
ATTACK, HONEST = 6.0, -6.0


def texture(seed, shape, cells=12):
    return cv2.resize(np.random.default_rng(seed).integers(256, size=(cells, cells, 3), dtype=np.uint8), shape[::-1])


ROOM = texture(0, (360, 640), 40)


@dataclass
class Actor:
    """An object that is 60 x 160 pixels. With no `odds` it is detected; otherwise its examinations give those."""

    left: float
    odds: float | None = ATTACK
    look: int = 1
    top: float = 100
    presence: float = 0.99
    cover: float = 0.0
    """The hardened copy's level for it with its body covered."""

    @property
    def box(self):
        return geometry.clip(np.float32([self.left, self.top, self.left + 60, self.top + 160]), 360, 640)


def people(boxes, score=0.9):
    return Detections.of(geometry.stack(boxes), [score] * len(boxes), [0] * len(boxes), NAMES)


def frame_with(actors, seed=0):
    pixels = cv2.add(ROOM, np.random.default_rng(seed).integers(3, size=ROOM.shape, dtype=np.uint8))
    for actor in actors:
        pixels = paste(pixels, texture(actor.look, (160, 60)), actor.box)
    found = people([actor.box for actor in actors if actor.odds is None])
    return Frame(Scene(pixels, found, found, pixels), [0], SETTINGS, np.random.default_rng(0))


class Stage:
    """Takes a camera through the monitor's steps, with the script in place of the guard."""

    def __init__(self, **settings):
        self.camera = Camera("door", MonitorSettings(**settings), TEST, np.random.default_rng(0))
        self.time, self.events = 0.0, []

    def play(self, script, gap=1 / 6):
        """Each item is a frame's actors, or None for a frame that could not be checked. Returns the new events."""
        before = len(self.events)
        for actors in script:
            self.camera.pacing.advance(None, self.time, None)
            self.time += gap
            if actors is None:
                self.camera.pacing.note_failure()
            else:
                self._check(actors)
        return [event.to_dict() for event in self.events[before:]]

    def _check(self, actors):
        camera, frame = self.camera, frame_with(actors, self.camera.pacing.now.frame)
        camera.take_scene(frame.scene)
        seconds = camera.pacing.note_search(frame.scene.pixels)
        camera.motion.update(frame.scene.pixels[::2, ::2], camera.pacing.now.clock)
        hidden = [actor for actor in actors if actor.odds is not None]
        for track in camera.follow(frame, [Suspect.at(actor.box, SETTINGS.suspects) for actor in hidden], seconds):
            if track.suspect:
                there = [actor for actor in hidden if geometry.iou(actor.box[None], track.suspect.box[None]) > 0.4]
                judgement = Judgement(track.suspect.box, people([]), 0.0, -10.0, (), track.suspect.patch)
                features = OPEN_PLACE | {"cover": there[0].cover if there else 0.0}
                for actor in there[:1]:
                    answers = {"presence": actor.presence, "odds": actor.odds, "signs": ("repair",)}
                    judgement = replace(judgement, box=actor.box, sighting=people([actor.box]), **answers)
                camera.observe(track, judgement, features, frame, 40_000)
        self.events += camera.review(seconds)


def walk(start, end, **traits):
    return [[Actor(left, **traits)] for left in range(start, end, 16 if end > start else -16)]


def names(events):
    return [event["event"] for event in events]


def test_an_attack_is_one_incident_that_begins_and_ends_with_the_hiding():
    started, ended = Stage().play([[]] * 6 + walk(100, 388) + [[]] * 30)
    assert (started["event"], started["cause"], started["video_time"]) == ("incident_started", "patch", 1.0)
    assert started["frame"] <= 6 + 3
    assert (ended["reason"], ended["incident"]) == ("quiet", started["incident"])
    assert ended["video_time"] == pytest.approx(23 / 6, abs=1e-3)


def test_a_walker_who_fools_the_guard_but_is_plain_to_see_when_covered_is_an_incident_and_a_still_likeness_is_not():
    assert names(Stage().play([[]] * 6 + walk(20, 560, odds=HONEST, cover=6.0))) == ["incident_started"]
    assert not Stage().play([[Actor(200, odds=HONEST, cover=6.0)]] * 120)


def test_one_examination_is_never_enough():
    assert not Stage().play([[]] * 3 + [[Actor(100, odds=99)]] + [[]] * 12)


def test_an_honest_miss_is_one_notice_in_other_words_and_no_incident():
    [notice] = Stage().play(walk(20, 560, odds=HONEST))
    [incident] = Stage().play(walk(20, 560))
    assert (notice["event"], notice["label"], len(notice["box"])) == ("object_missed", "person", 4)
    assert notice.keys() < incident.keys() and "incident" not in notice
    assert "hidden" in incident["message"] and "hidden" not in notice["message"]


def test_a_camera_can_make_incidents_of_its_notices():
    stage = Stage()
    stage.camera.incident_on_missed = True
    started, ended = stage.play(walk(20, 560, odds=HONEST) + [[]] * 30)
    assert (started["event"], started["cause"], ended["reason"]) == ("incident_started", "missed", "quiet")


def test_something_that_has_never_moved_is_not_a_missed_person_but_can_be_an_attack():
    assert not Stage().play([[Actor(200, odds=HONEST)]] * 120)
    assert names(Stage().play([[Actor(200, odds=3.0)]] * 120)) == ["incident_started"]


def test_neither_the_border_nor_clean_footage_exempts_anyone_from_a_notice():
    stage = Stage()
    for [actor] in (script := walk(20, 400, odds=HONEST, top=200)):
        stage.camera.memory.learn(frame_with([actor]).scene.source, actor.box, 0.0)
    assert names(stage.play(script)) == ["object_missed"]


def test_a_detection_that_only_flickers_gives_no_notice():
    script = [[Actor(left, odds=HONEST if left % 24 < 8 else None)] for left in range(0, 560, 4)]
    assert not Stage().play(script)


@pytest.mark.parametrize("gap", [8, 10, 600])
def test_frames_that_are_far_apart_add_up_to_one_incident(gap):
    assert names(Stage().play([[Actor(200)]] * 8, gap)) == ["incident_started"]


@pytest.mark.parametrize("second", [walk(0, 200), walk(600, 400)], ids=["at the other side", "at the same door"])
@pytest.mark.parametrize("pause", [6, 18])
def test_a_second_attacker_who_comes_in_after_the_first_has_left_has_their_own_incident(second, pause):
    events = Stage().play(walk(400, 620) + [[]] * pause + second + [[]] * 30)
    assert sorted(names(events)) == ["incident_ended"] * 2 + ["incident_started"] * 2


def test_an_attacker_who_passes_behind_a_pillar_stays_one_incident():
    assert names(Stage().play(walk(20, 200) + [[]] * 10 + walk(360, 560))) == ["incident_started"]


def test_frames_that_could_not_be_checked_do_not_end_an_incident():
    stage = Stage()
    assert names(stage.play([[Actor(200)]] * 12 + [None] * 60 + [[]] * 6)) == ["incident_started"]
    assert [event["reason"] for event in stage.play([[]] * 24)] == ["quiet"]


def dismiss(stage, incident, actor):
    stage.camera.memory.dismissals = [Dismissal(incident, Appearance.of(frame_with([actor]).scene.source, actor.box))]


def test_a_dismissal_ends_its_own_incident_and_silences_the_same_thing_until_it_is_undone():
    stage, poster = Stage(), Actor(300)
    [started] = stage.play([[poster]] * 12)
    dismiss(stage, started["incident"], poster)
    ended, suppressed = stage.play([[poster]] * 12)
    assert (ended["reason"], suppressed["dismissal"]) == ("dismissed", started["incident"])
    assert not stage.camera.incidents and not stage.camera.judgements()
    stage.camera.memory.dismissals = []
    assert names(stage.play([[poster]] * 12)) == ["incident_started"]


@pytest.mark.parametrize("order", [1, -1], ids=["in front", "behind"])
def test_an_attacker_who_stops_at_a_dismissed_thing_is_not_dismissed(order):
    stage, poster = Stage(), Actor(300, look=2)
    dismiss(stage, "earlier", poster)
    script = [[poster, *attacker][::order] for attacker in walk(20, 300) + [[Actor(300)]] * 60]
    events = [event for event in stage.play(script) if event["event"] != "alarm_suppressed"]
    assert names(events)[0] == "incident_started"
    assert "dismissed" not in [event.get("reason") for event in events]


def test_evidence_that_just_passes_the_guards_threshold_is_an_attack_only_on_a_newcomer():
    scenery, newcomer = Stage(), Stage()
    assert scenery.play([[Actor(300, odds=1.5)]] * 30) == []
    assert [judgement.is_alarm for judgement in scenery.camera.judgements()] == [False]
    assert names(newcomer.play([[]] * 6 + walk(100, 500, odds=2.5))) == ["incident_started"]


def test_a_learned_thing_is_forgiven_up_to_the_cap_and_another_wearer_at_its_place_is_caught():
    def events_with(actor, learned_odds):
        stage = Stage()
        stage.camera.memory.learn(frame_with([Actor(300)]).scene.source, Actor(300).box, learned_odds)
        return names(stage.play([[actor]] * 30))

    assert events_with(Actor(300, odds=3.6), 3.6) == []
    assert events_with(Actor(300, odds=3.6, look=2), 3.6) == ["incident_started"]
    assert events_with(Actor(300, odds=9.0), 50) == ["incident_started"]


def test_whoever_is_surely_detected_and_then_lost_is_examined_in_that_frame():
    stage = Stage()
    stage.play([[Actor(200, odds=HONEST)]] * 60 + [[Actor(200, odds=None)]] * 6 + [[Actor(200)]])
    assert [judgement.is_alarm for judgement in stage.camera.judgements()] == [True]


def suspect_track(left, side, strength):
    box = np.float32([left, 0, left + side / 2, side])
    return Track(box, 0.0, suspect=Suspect.at(box, SETTINGS.suspects, strength=strength))


def turns(tracks, seconds, gap=None, **settings):
    """How often each track is examined, each time for 40,000 pixels, and in how many frames the camera is behind."""
    scheduler = Scheduler(MonitorSettings(**settings), np.random.default_rng(0))
    counts, behind = dict.fromkeys(tracks, 0), 0
    for frame in range(6 * seconds):
        for track in scheduler.choose(tracks, frame / 6):
            counts[track] += 1
            scheduler.done(track, 40_000, gap and gap(track))
        behind += scheduler.is_behind
    return list(counts.values()), behind


@pytest.mark.parametrize("crowd", [30, 300])
def test_a_crowd_cannot_overspend_the_budget_and_the_camera_says_that_it_is_behind(crowd):
    counts, behind = turns([suspect_track(left, 200, 0.9) for left in range(crowd)], 20, lambda track: 0.1)
    assert 40_000 * sum(counts) <= (20 + 4.1) * MonitorSettings().pixels_a_second
    assert behind > 0


def test_a_faint_still_suspect_gets_its_turn_in_a_busy_scene():
    busy = [suspect_track(left, 200, 0.9) for left in range(30)]
    counts, _ = turns([suspect_track(0, 60, 0.05), *busy], 60, lambda track: 0.1 if track in busy else None)
    assert counts[0] >= 2


def test_the_likely_go_first_and_a_quiet_camera_is_never_behind():
    faint, likely = suspect_track(0, 50, 0.02), suspect_track(100, 200, 0.9)
    assert Scheduler(MonitorSettings(), np.random.default_rng(0)).choose([faint, likely], 0) == [likely]
    counts, behind = turns([faint, likely], 60)
    assert (behind, 4 <= counts[0] < counts[1] <= 16) == (0, True)


def test_a_pan_does_not_count_as_stillness():
    motion, box = Motion(20), Actor(300).box
    for frame in range(6):
        motion.update(ROOM[::2, ::2], frame / 6)
    assert motion.share_moving(box, (360, 640)) == 0
    motion.update(np.roll(ROOM, 40, 1)[::2, ::2], 1)
    assert motion.share_moving(box, (360, 640)) >= 0.5


@pytest.mark.parametrize("seed", range(5))
def test_walkers_who_cross_keep_their_tracks(seed):
    rng, tracker = np.random.default_rng(seed), Tracker(MonitorSettings())
    speeds = rng.uniform(10, 22), -rng.uniform(10, 22)
    for frame in range(24):
        actors = [
            Actor(start + speed * frame, None, top=top)
            for start, speed, top in zip((20, 560), speeds, (90, 120), strict=True)
        ]
        tracker.update(frame_with([actors[index] for index in rng.permutation(2)]), [], frame / 6)
    assert sorted(round(float(track.velocity[0]) / 6) for track in tracker.tracks) == sorted(map(round, speeds))


def test_a_test_that_is_fitted_on_a_replay_catches_its_attacks_and_keeps_clean_tracks_low():
    rng = np.random.default_rng(0)

    def recording(mean_odds, is_attack):
        context = OPEN_PLACE | {"sure_cover": 0.0, "moving": 1.0, "novelty": 1.0, "smallness": 0.0, "discount": 0.0}
        track = [Observation(step / 6, context | {"odds": rng.normal(mean_odds)}, is_attack) for step in range(20)]
        return Recording("clip", [track], 0.0 if is_attack else None)

    clean, attacked = [recording(-2, False) for _ in range(5)], [recording(2, True) for _ in range(5)]
    test = fit_sequential_test(clean + attacked)
    assert max(peak(test, clip) for clip in clean) <= 0.6
    assert max(delay(test, clip) for clip in attacked) <= 1


@pytest.mark.parametrize("has_copy", [True, False])
def test_a_large_thing_that_moves_and_is_never_sighted_counts_against_an_attack(has_copy):
    door = {"odds": -10.0, "moving": 1.0, "novelty": 1.0, "uncovered": 1.0, "size": 1.2, "tallness": 1.1}
    assert shipped_scoring(has_copy=has_copy).sequential_test.ratio(defaultdict(float, door)) < 0


def test_an_incident_that_began_as_a_miss_ends_as_a_patch_once_the_evidence_says_so():
    stage = Stage()
    stage.camera.incident_on_missed = True
    started, ended = stage.play(walk(20, 260, odds=HONEST) + walk(260, 560) + [[]] * 30)
    assert (started["cause"], ended["cause"]) == ("missed", "patch")
