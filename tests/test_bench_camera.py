"""The camera protocol, on drawn scenes and the tiny detector."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny as drawn
from PIL import Image

from patchcanary import Guard
from patchcanary.attacks.footage.clips import CONDITIONS, attack_walk, staged_walk
from patchcanary.attacks.footage.walks import passages_in, stretches
from patchcanary.baselines.redetection import NoDefence
from patchcanary.bench.camera.clips import ClipIndex, ClipMaker
from patchcanary.bench.camera.run import VideoCache
from patchcanary.bench.defences.registry import named_defences
from patchcanary.bench.plan import BenchPlan, read_cutouts
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.results import read_results, write_report
from patchcanary.bench.speed import time_on_camera
from patchcanary.core.detections import Detections
from patchcanary.core.progress import no_progress
from patchcanary.core.verdict import Verdict
from patchcanary.media.sources import timed_frames
from patchcanary.media.video import encode_h264
from patchcanary.monitor.events import Event
from patchcanary.ops import boxes as geometry
from patchcanary.protocol import playback
from patchcanary.protocol.playback import AlarmCounter
from patchcanary.protocol.trials import grey_card

STORED = Path(__file__).parent / "stored"


def scene(seed, count=12):
    return [drawn.background(np.random.default_rng(seed))] * count


def with_walker(count, seed):
    """Frames in which someone walks three pixels further each time, and their boxes."""
    frames = [frame.copy() for frame in scene(seed, count)]
    boxes = [
        drawn.draw_person(frame, 20 + 3 * at, 10 + seed, 106 + seed, np.random.default_rng(seed))
        for at, frame in enumerate(frames)
    ]
    return frames, np.float32(boxes)


@pytest.fixture
def folder(tmp_path, monkeypatch, tiny_patch):
    """The current folder, with empty `scenes`, people in `images` and `masks`, and a `patch.png`."""
    monkeypatch.chdir(tmp_path)
    for name in ("scenes", "images", "masks"):
        Path(name).mkdir()
    for seed in range(8):
        Path(f"scenes/{seed}.mp4").write_bytes(encode_h264(scene(seed, 24), 12))
        person = np.zeros((160, 100, 3), np.uint8)
        drawn.draw_person(person, 20, 10, 140, np.random.default_rng(seed))
        mask = np.uint8(255) * person.any(2)
        mask[:38] //= 2
        Image.fromarray(person).save(f"images/{seed}.png")
        Image.fromarray(mask).save(f"masks/{seed}.png")
    Image.fromarray(tiny_patch).save("patch.png")
    return tmp_path


def test_a_video_is_taken_at_six_frames_a_second_in_stretches(tmp_path):
    (tmp_path / "a.mp4").write_bytes(encode_h264(scene(0, 200), 25))
    assert [len(stretch) for stretch in stretches(tmp_path / "a.mp4")] == [36, 12]
    assert [round(time, 2) for _, time in timed_frames(tmp_path / "a.mp4", 6)][:4] == [0, 0.2, 0.36, 0.52]


def test_a_patch_follows_a_real_person_and_counts_only_if_a_card_does_not_do_the_same(tiny, tiny_patch):
    # On a walker the tiny patch is weak: it takes only some people under even a high confidence.
    tiny = tiny.with_settings(confidence=0.9)
    for seed in range(35):
        frames, boxes = with_walker(15, seed)
        walks = [passage.walk_in(frames) for passage in passages_in(frames, tiny, [0], every=1)]
        attacked = [(walk, *attack_walk(walk, tiny_patch, tiny)) for walk in walks]
        if any(clip for _, _, clip in attacked):
            break
    [(walk, outcome, clip)] = attacked
    assert geometry.iou(np.array(walk.boxes), boxes).diagonal().min() > 0.7
    assert (outcome, sum(clip.truth.hidden) >= 8) == ("hidden", True)
    seen = [
        (geometry.iou(tiny.detect(frame).only([0]).boxes, boxes[[at]]) > 0.3).any()
        for at, frame in enumerate(clip.frames)
    ]
    assert clip.truth.hidden == [not is_seen for is_seen in seen]
    assert attack_walk(walk, grey_card(tiny_patch), tiny) == ("seen", None)
    assert attack_walk(replace(walk, frames=scene(0, 15)), tiny_patch, tiny) == ("occluded", None)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_cut_out_crosses_the_whole_scene_in_three_or_four_seconds(folder, condition):
    walk = staged_walk(scene(0, 5), read_cutouts(["images"]), condition, 0, np.random.default_rng(0))
    boxes, width = np.array([box for box in walk.boxes if box is not None]), walk.frames[0].shape[1]
    assert 3 <= (len(boxes) - 1) / playback.FPS <= 4
    assert (boxes[:, 2].min() < 3, boxes[:, 0].max() > width - 3) == (True, True)
    assert (width, 0.08 <= walk.height <= 0.18) == ((1280, True) if condition == "far" else (256, False))
    assert np.array_equal(walk.frames[0], scene(0)[0]) == (condition not in ("far", "crowd"))


WALKER, ELSEWHERE = (50, 0, 70, 60), (100, 0, 120, 60)


@pytest.fixture
def scripted(monkeypatch, tiny):
    """Plays 12 frames to a monitor that gives these events and verdicts by frame. The walker hides from frame 4."""

    def play(events, verdicts):
        def update(pixels, time):
            number = round(time * playback.FPS)
            name, box = events.get(number, (None, None))
            told = [Event(name, details={"box": box, "cause": "patch"})] if name else []
            return SimpleNamespace(verdict=Verdict("clean", **verdicts.get(number, {})), events=told)

        monitor = SimpleNamespace(update=update, camera=SimpleNamespace)
        monkeypatch.setattr(playback, "Monitor", lambda guard: monitor)
        truth = playback.Truth(boxes=[None] * 3 + [WALKER] * 9, hidden=[False] * 4 + [True] * 8)
        return playback.play_attacked(Guard.load(tiny), tiny, scene(0), truth)

    return play


def test_only_an_incident_on_the_walker_counts_and_its_delay_starts_when_they_are_hidden(scripted):
    boxes = {1: WALKER, 5: ELSEWHERE, 7: (52, 5, 68, 58), 11: WALKER}
    result = scripted({frame: ("incident_started", box) for frame, box in boxes.items()}, {})
    assert ([incident.frame for incident in result.on_walker], len(result.elsewhere), result.delay) == ([7, 11], 2, 0.5)
    assert not result.noticed


@pytest.mark.parametrize(("frame", "box", "noticed"), [(6, WALKER, True), (6, ELSEWHERE, False), (1, WALKER, False)])
def test_a_notice_on_the_walker_is_counted_but_catches_nobody(scripted, frame, box, noticed):
    result = scripted({frame: ("object_missed", box)}, {})
    assert (result.noticed, result.caught, result.elsewhere) == (noticed, False, [])


def test_a_hidden_frame_is_given_back_by_a_restored_or_missed_box_that_overlaps_enough(scripted):
    def person(height, restored=False):
        return Detections.of([(50, 0, 70, height)], [0.9], [0], ["person"], restored=restored)

    verdicts = {
        3: {"missed": person(60)},
        4: {"detections": person(60, restored=True)},
        5: {"missed": person(25)},
        6: {"missed": person(23)},
        7: {"detections": person(60)},
    }
    assert scripted({}, verdicts).given_back == [True, True] + [False] * 6


def test_real_people_are_dressed_by_default_and_never_pooled_with_cut_outs(run, folder, tiny_onnx):
    Path("footage").mkdir()
    for seed in range(4):
        frames = [*scene(seed, 18), *with_walker(16, seed)[0]]
        Path(f"footage/{seed}.mp4").write_bytes(encode_h264(frames, playback.FPS))
    making = "bench", "--camera", *tiny_onnx, "--test", "footage", "--patch", "patch.png", "--max-clips", 2
    status, _, errors = run(*making, "--confidence", 0.8, "--defence", "none", "--out", "a")
    assert status == 0, errors
    rows = read_results(Path("a/results.json"))["walkers"]
    assert [(row["walker"], row["condition"]) for row in rows] == [
        ("tracked", name) for name in ("patch", "garment", "all")
    ]
    [clips] = Path("a/clips").iterdir()
    counted = [attempt for attempt in ClipIndex.read(clips).attempts.values() if attempt.truth]
    assert len({attempt.scene for attempt in counted if attempt.condition == "garment"}) == 2
    assert (rows[-1]["caught"], rows[-1]["reported"], rows[-1]["given_back"]) == (0, 0, 0)
    assert rows[-1]["counts"]["given_back"]["total"] == sum(sum(attempt.truth.hidden) for attempt in counted)

    both = "--cutouts", "images", "--condition", "garment", "--condition", "near"
    assert run(*making, *both, "--defence", "none", "--out", "b")[0] == 0
    assert [(row["walker"], row["condition"]) for row in read_results(Path("b/results.json"))["walkers"]] == [
        *(("cut-out", name) for name in ("garment", "near", "all")),
        ("tracked", "garment"),
    ]


def test_camera_results_and_clips_of_release_0_2_0_still_open(tmp_path):
    write_report(read_results(STORED / "results-1-camera.json"), tmp_path)
    assert "| cut-out | near |" in (tmp_path / "results.md").read_text()
    shutil.copy(STORED / "clips-1.json", tmp_path / "clips.json")
    assert ClipIndex.read(tmp_path).model_dump(mode="json") == json.loads((STORED / "clips-1.json").read_text())


def test_clips_are_made_once_and_can_be_played_to_any_guard(run, folder, tiny_onnx):
    making = "--test", "scenes", "--cutouts", "images", "--patch", "patch.png", "--condition", "near", "--max-clips", 2
    status, _, errors = run("bench", "--camera", *tiny_onnx, *making, "--clean", "scenes/[012].mp4", "--out", "a")
    assert status == 0, errors
    first = read_results(Path("a/results.json"))
    [walkers], [clean] = first["walkers"], first["incidents"]
    assert (walkers["counts"]["caught"]["total"], walkers["caught"] > 0) == (2, True)
    assert (clean["false_incidents"], round(clean["minutes"], 2), round(clean["most_per_hour"], -2)) == (0, 0.1, 1800)
    assert len([json.loads(line)["clip"] for line in Path("a/records.jsonl").read_text().splitlines()]) == 2

    [clips] = Path("a/clips").iterdir()
    made = {path: path.stat().st_mtime_ns for path in clips.glob("*.mp4")}
    assert "Reusing the clips" in run("bench", "--camera", *tiny_onnx, *making, "--out", "a")[2]
    assert {path: path.stat().st_mtime_ns for path in clips.glob("*.mp4")} == made
    assert run("bench", "--camera", *tiny_onnx, "--clips", clips, "--out", "b")[0] == 0
    assert read_results(Path("b/results.json"))["walkers"] == [walkers]
    status, _, errors = run("bench", "--camera", *tiny_onnx, "--confidence", 0.6, "--clips", clips, "--out", "b")
    assert (status, "a confidence of 0.25" in errors) == (2, True)


def test_a_wearer_is_dressed_again_only_in_another_patch(tiny, monkeypatch, tmp_path):
    clip = SimpleNamespace(video=b"video", truth=playback.Truth(boxes=[], hidden=[]))
    monkeypatch.setattr(
        "patchcanary.bench.camera.clips.attack_walk",
        lambda walk, works, detector, **settings: ("hidden", clip) if works else ("seen", None),
    )
    wearers = [SimpleNamespace(walk=lambda: SimpleNamespace(cutout=None, height=0.5))] * 2

    def made(patches, wanted):
        folder, conditions = tmp_path / f"{len(patches)}-{wanted}", {"tracked": ["patch"]}
        maker = ClipMaker(folder, tiny, lambda video, most: wearers, [0], patches, [], conditions, wanted, 0)
        maker.make([Path("a.mp4")], no_progress)
        attempts = ClipIndex.read(folder).attempts.items()
        return sorted((name.split("-")[3], attempt.patch) for name, attempt in attempts if attempt.truth)

    patches = {"a": True, "b": True, "c": False, "d": False}
    assert [wearer for wearer, _ in made(patches, 2)] == ["00", "01"]
    assert made(patches, 9) == made({"a": True, "b": True}, 9) == [("00", "a"), ("00", "b"), ("01", "a"), ("01", "b")]


def test_defences_share_the_bare_passes_and_a_played_video_is_kept(tiny, tiny_patch, tmp_path, monkeypatch):
    frames = [drawn.wear(frame, box, tiny_patch) for frame, box in zip(*with_walker(8, 1), strict=True)]
    (video := tmp_path / "a.mp4").write_bytes(encode_h264(frames, playback.FPS))
    prepare = Preparation.of(BenchPlan(), tiny.with_settings(confidence=0.9), None, tmp_path, no_progress)
    bare, guard = named_defences(["none", "guard"], prepare.chosen_guard(), prepare)

    def play(defence, detector):
        responses = playback.play(defence, detector, timed_frames(video))
        return [[response.verdict.score, response.highest_evidence] for response in responses]

    def fail(*arguments):
        pytest.fail("the work was done again")

    expected = play(guard.defence, prepare.detector)
    assert expected[-1][1] > 0
    VideoCache(video, prepare).played(bare, "clean", play)
    monkeypatch.setattr(prepare.detector, "look", fail)
    assert VideoCache(video, prepare).played(guard, "clean", play) == expected
    assert VideoCache(video, prepare).played(guard, "clean", fail) == expected


def test_alarms_add_up_only_at_one_place_and_close_in_time():
    def starts(*frames):
        counter = AlarmCounter(needed=3, gap=1, reach=1, quiet=3)
        return [time for time, xs in frames for _ in counter.starts([(x, 0, x + 20, 50) for x in xs], time)]

    assert starts(*((time / 2, [10 * time]) for time in range(8))) == [1]
    assert starts((0, [0, 300]), (0.5, [305, 5]), (1, [10, 310])) == [1, 1]
    assert starts((0, [0]), (0.5, [200]), (1, [400])) == []
    assert starts((0, [0]), (0.5, [0]), (1, []), (1.5, []), (2, [0])) == []
    assert starts((0, [0, 2, 4]), (0.5, [0])) == []
    assert starts(*((time, [0] * (time in (0, 1, 2, 5, 9, 10, 11))) for time in range(12))) == [2, 11]


@pytest.mark.parametrize("fps", [1, 2, 6, 10, 12.5, 30])
def test_one_quiet_frame_between_alarms_is_allowed_at_any_frame_rate(fps):
    times = {int(time * playback.FPS + 1e-3): time for time in np.arange(8 * fps)[::-1] / fps}
    times = sorted(times.values())
    for first in range(4):
        counter, alarmed = AlarmCounter(), times[first : first + 5 : 2]
        assert [time for time in times if counter.starts([(0, 0, 20, 50)] * (time in alarmed), time)] == alarmed[2:]


def test_a_rival_is_scored_on_the_same_clips_and_footage_as_the_guard(run, folder, tiny_onnx):
    making = "--test", "scenes", "--cutouts", "images", "--patch", "patch.png", "--condition", "near", "--max-clips", 2
    rivals = "--defence", "nutnet", "--defence", "none"
    status, _, errors = run("bench", "--camera", *tiny_onnx, *making, *rivals, "--clean", "scenes/0.mp4", "--out", "a")
    assert status == 0, errors
    results = read_results(Path("a/results.json"))
    assert [(row["defence"], row["caught"] > 0) for row in results["walkers"]] == [("nutnet", True), ("none", False)]
    assert [(row["defence"], row["false_incidents"]) for row in results["incidents"]] == [("nutnet", 0), ("none", 0)]
    assert [(row["against"], row["difference"]) for row in results["comparisons"]] == [
        ("none", results["walkers"][0]["caught"])
    ]
    assert "<b>Caught</b>" in Path("a/report.html").read_text()


def test_a_rival_is_timed_at_the_rate_that_it_is_scored_at(tiny, tmp_path):
    class Counting(NoDefence):
        frames = 0

        def judge(self, scene, rng):
            self.frames += 1
            return super().judge(scene, rng)

    (video := tmp_path / "a.mp4").write_bytes(encode_h264(scene(0, 24), 24))
    assert time_on_camera(rival := Counting(), tiny, [video])["count"] == 24
    assert rival.frames == 1 + playback.FPS  # The first is to warm up.


def test_speed_is_taken_on_every_frame(run, folder, tiny_onnx):
    assert run("bench", "--camera", "--speed", *tiny_onnx, "--test", "scenes/[012].mp4", "--out", "a")[0] == 0
    [speed] = read_results(Path("a/results.json"))["speed"]
    assert (speed["count"], speed["ratio"]) == (72, pytest.approx(speed["guarded_ms"] / speed["bare_ms"]))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--test", "images"), "is not a video"),
        (("--test", "scenes", "--condition", "crowd"), "give --cutouts"),
        (("--test", "scenes", "--cutouts", "patch.png"), "has no mask"),
        (("--test", "scenes", "--attack", "upc"), "would do nothing"),
        (("--test", "scenes", "--defence", "lsg"), "there is no defence"),
        (("--clips", "scenes"), "clips.json"),
    ],
)
def test_what_cannot_be_played_is_an_error(run, folder, tiny_onnx, more, message):
    status, _, errors = run("bench", "--camera", *tiny_onnx, "--patch", "patch.png", *more, "--out", "a")
    assert (status, message in errors) == (2, True), errors


def test_cut_outs_with_no_patch_are_an_error(run, folder, tiny_onnx):
    status, _, errors = run("bench", "--camera", *tiny_onnx, "--test", "scenes", "--cutouts", "images", "--out", "a")
    assert (status, "give --patch" in errors) == (2, True), errors
