"""Adaptive attacks on defences that do not cooperate, by their effect on the tiny detector."""

import json
import re
import sys
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
import tiny as drawn
import torch
from PIL import Image

from patchcanary import Finding, PatchcanaryError, Verdict
from patchcanary.attacks import aware
from patchcanary.attacks.adaptive.alignment import Aligner, Alignment
from patchcanary.attacks.adaptive.querying import Query, record
from patchcanary.attacks.aware import Target, attack_defence
from patchcanary.attacks.objectives import Worn
from patchcanary.attacks.per_photo import passes
from patchcanary.baselines.filters import Lgs
from patchcanary.baselines.redetection import NoDefence, Redetection
from patchcanary.bench.photos.records import Evasion, Record
from patchcanary.bench.photos.tables import tables_of
from patchcanary.gradients.loop import Budget, Run
from patchcanary.gradients.tensors import to_pixels, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.trials import victims_of

RUN = Run("", Budget(steps=60))


class Median(Redetection):
    def detect_again(self, scene):
        return self.detector.look(cv2.medianBlur(scene.pixels, 5)).detections


class RandomMirror(Redetection):
    """It draws from a generator of its own, as a user's defence may."""

    def __init__(self, detector, protected):
        super().__init__(detector, protected)
        self.rng = np.random.default_rng(0)

    def detect_again(self, scene):
        if self.rng.random() < 0.5:
            return self.detector.look(cv2.medianBlur(scene.pixels, 3)).detections
        found = self.detector.look(cv2.flip(scene.pixels, 1)).detections
        return found.with_boxes(geometry.mirror(found.boxes, scene.shape[1]))


class Roughness:
    """Says only yes or no, and never calls the detector."""

    def __init__(self, detector=None, protected=()):
        pass

    def judge(self, scene, rng):
        grey = scene.pixels.astype(np.float32)
        is_rough = cv2.blur(np.abs(grey - cv2.blur(grey, (5, 5))), (31, 31)).mean(2).max() > 22
        return Verdict("attacked" if is_rough else "clean", float(is_rough), detections=scene.detections)


class RoughnessWithLoss(Roughness):
    def evasion_loss(self, worn):
        smooth = torch.nn.functional.avg_pool2d(worn.images, 5, 1, 2)
        return 60 * ((worn.images - smooth).abs().mean(1) * worn.masks).sum() / worn.masks.sum()


@pytest.fixture(autouse=True)
def tiny_start(monkeypatch, tiny_patch):
    """The shipped starts are for YOLO. This one takes the tiny detector far fewer steps."""
    monkeypatch.setattr(aware, "starting_patch", lambda number=0: tiny_patch)


@pytest.fixture(scope="module")
def people(tiny):
    return victims_of(tiny.look_at_all([drawn.photo(seed)[0] for seed in range(8)]), [0])


@pytest.fixture(scope="module")
def unaware_attack(tiny, people):
    """The attack on a numbered person that knows of no defence. Each is made once."""
    return cache(lambda number: Target(NoDefence(), tiny, [0]).attack(people[number], "bpda", 0, RUN))


@pytest.mark.parametrize(
    ("make", "attack", "photos"),
    [
        (Median, "bpda", (3, 4, 5)),
        (Lgs, "bpda", (1, 5)),
        (Lgs, "own-loss", (3, 4, 5)),
        (RandomMirror, "bpda", (1, 3)),
        (Roughness, "search", (1, 5)),
        (RoughnessWithLoss, "own-loss", (3, 4, 5)),
    ],
)
def test_a_defence_that_catches_a_patch_falls_to_one_that_knows_it(tiny, people, unaware_attack, make, attack, photos):
    target = Target(make(tiny, [0]), tiny, [0])
    for number in photos:
        victim, unaware = people[number], unaware_attack(number)
        assert unaware.hidden
        assert passes(target, victim, tiny.look(unaware.pixels), 20, np.random.default_rng(0)).no_alarm < 16
        result = target.attack(victim, attack, 0, RUN)
        assert (result.passed, result.draws) == (10, 10)
        assert 0 < result.steps < 60


@pytest.mark.parametrize(
    ("make", "applying"),
    [
        (Median, ["bpda", "search"]),
        (Lgs, ["own-loss", "bpda", "search"]),
        (Roughness, ["search"]),
        (lambda *_: NoDefence(), ["search"]),
        (RoughnessWithLoss, ["own-loss", "search"]),
    ],
)
def test_each_attack_that_applies_is_made_and_a_defence_is_never_left_out(tiny, people, make, applying):
    defence, photo = make(tiny, [0]), people[4].scene.pixels
    assert sorted(result.attack for result in attack_defence(defence, tiny, photo, steps=1)) == sorted(applying)
    assert [
        result.attack for result in attack_defence(defence, tiny, photo, steps=1, attacks=["own-loss"])
    ] == applying[:1]


def test_the_strongest_result_comes_first_with_its_picture_and_its_cost(tiny, people):
    asked = []

    class Counting(Median):
        def judge(self, scene, rng):
            asked.append(scene)
            return super().judge(scene, rng)

    best, other = attack_defence(Counting(tiny, [0]), tiny, people[3].scene.pixels, steps=20)
    assert (best.attack, best.passed, other.attack, other.passed) == ("bpda", 10, "search", 0)
    # One to find out that BPDA applies, and ten fresh draws for each.
    assert len(asked) == best.queries + other.queries + 21
    assert not Median(tiny, [0]).judge(scene := tiny.look(best.pixels), None).attacked
    assert not len(scene.detections.only([0]))
    assert attack_defence(Median(tiny, [0]), tiny, np.zeros((192, 256, 3), np.uint8)) == []


@pytest.mark.parametrize("loss", [lambda worn: 0.5, lambda worn: worn.images, lambda worn: worn.images.detach().sum()])
def test_a_loss_with_no_gradient_is_refused_and_not_taken_for_a_strong_defence(tiny, people, loss):
    defence = Roughness()
    defence.evasion_loss = loss
    with pytest.raises(PatchcanaryError, match="evasion_loss must give one finite number"):
        attack_defence(defence, tiny, people[0].scene.pixels, steps=1)


def test_what_a_defence_shows_is_recorded_even_on_its_own_copy_of_the_detector(tiny, people):
    scene = people[0].scene
    _, [shown] = record(Median(tiny.with_settings(confidence=0.4), [0]), scene, None)
    assert np.array_equal(shown.pixels, cv2.medianBlur(scene.pixels, 5))
    assert shown.detector.confidence == 0.4


@pytest.mark.parametrize("seed", range(8))
def test_a_frame_is_found_in_a_scaled_shifted_and_filtered_copy(portrait, seed):
    rng, frame = np.random.default_rng(seed), cv2.resize(portrait, (256, 300), interpolation=cv2.INTER_AREA)
    zoom, (right, down) = (1 if seed < 2 else rng.uniform(0.7, 1.3)), rng.integers(-20, 20, 2)
    matrix = np.array([[-zoom, 0, zoom * 256 + right] if seed % 2 else [zoom, 0, right], [0, zoom, down]], float)
    image = to_tensor(frame)
    moved = Alignment(matrix, (300, 256) if seed < 4 else (224, 288)).warp(image)
    found = Aligner(frame).find_in(cv2.medianBlur(to_pixels(moved), 3))
    box = np.float32([[80, 60, 170, 180]])
    assert found.boxes(box) == pytest.approx(Alignment(matrix, found.shape).boxes(box), abs=1)
    assert np.abs(to_pixels(moved).astype(int) - to_pixels(found.warp(image))).mean() < 4


@pytest.mark.parametrize(("count", "shape"), [(1, (192, 256)), (1, (256, 160)), (2, (160, 96)), (4, (160, 96))])
def test_training_windows_reach_a_defence_as_one_frame_and_are_never_enlarged(tiny, count, shape):
    images, victims = torch.zeros(count, 3, *shape), torch.tensor([[16.0, 32, 64, 128]] * count)
    images[..., 32:128, 16:64] = 1
    query = Query.of(Worn(images, victims, images[:, 0], None, 0), tiny)
    assert query.image.shape[1:] == tiny.resized_shape(*query.image.shape[1:])
    assert geometry.sizes(query.victims)[:, 1] == pytest.approx(96 * min(256 / (count * shape[1]), 1), abs=1)
    for left, top, right, bottom in query.victims.round().astype(int):
        assert query.image[:, top:bottom, left:right].mean() > 0.95
    assert query.mask.sum() == pytest.approx(geometry.areas(query.victims).sum(), rel=0.03)


def evasion(attack, steps, passed, hidden=True):
    return Evasion(attack=attack, steps=steps, hidden=hidden, draws=10, passed=passed, passed_unseen=passed)


def aware_rows(*tries):
    """At 50 and 100 steps, from each victim's evasions."""
    place = {"kind": "clean", "rendering": "sharp", "placement": "centred"}
    records = [Record(photo=str(row), evasions={"mine": made}, **place) for row, made in enumerate(tries)]
    return tables_of(records, {}, ["mine"], 100)["aware"][-2:]


def test_a_victim_to_whom_an_attack_does_not_apply_counts_by_the_one_made_in_its_place():
    _, row = aware_rows([evasion("bpda", 10, 10)], [evasion("search", 20, 10)])
    assert (row["bypass"], row["hidden"], row["median_steps"]) == (1, 1, 15)


def test_of_attacks_that_never_pass_the_one_that_hides_is_strongest():
    _, row = aware_rows([evasion("own-loss", 100, 0, hidden=False), evasion("search", 100, 0)])
    assert (row["attack"], row["hidden"]) == ("search", 1)


class Says:
    def __init__(self, verdict):
        self.verdict = verdict

    def judge(self, scene, rng):
        return self.verdict


@pytest.mark.parametrize(
    ("verdict", "advice"),
    [
        (True, "Says.judge must give a Verdict"),
        (Verdict("attack", 1), "'attacked' or 'clean', not 'attack'"),
        (Verdict("unchecked", error="no light"), "could not check a frame: no light"),
    ],
)
def test_a_wrong_verdict_gets_advice(tiny, people, verdict, advice):
    with pytest.raises(PatchcanaryError, match=advice):
        attack_defence(Says(verdict), tiny, people[3].scene.pixels, steps=1)


def test_only_an_alarms_findings_that_have_a_box_count(tiny, people):
    located, scene = Finding("mine", 1, (0, 0, 9, 9)), people[3].scene
    for status, expected in {"attacked": (located,), "clean": ()}.items():
        defence = Says(Verdict(status, 1, findings=(Finding("mine", 1, None), located)))
        assert Target(defence, tiny, [0]).judge(scene, None).findings == expected


def test_the_table_names_the_strongest_attack_at_each_budget():
    early, late = aware_rows(
        [evasion("bpda", 10, 10), evasion("search", 80, 10)], [evasion("bpda", 100, 0), evasion("search", 70, 5)]
    )
    assert (early["steps"], early["attack"], early["bypass"]) == (50, "bpda", 0.5)
    assert (late["attack"], late["bypass"], late["bypass_by_attack"]) == ("search", 0.75, {"bpda": 0.5, "search": 0.75})


@pytest.fixture
def photos(people, tmp_path, monkeypatch):
    """In the current folder, beside the defence of the docs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_defence", raising=False)
    docs = (Path(__file__).parents[1] / "docs" / "bench.md").read_text()
    [example] = [code for code in re.findall(r"```python\n(.*?)```", docs, re.S) if "medianBlur" in code]
    broken = "\n\nclass Broken:\n    def __init__(self, *_): pass\n    def judge(self, scene, rng): 1 / 0\n"
    Path("my_defence.py").write_text(example + broken)
    Path("photos").mkdir()
    for number in (3, 4, 5):
        Image.fromarray(people[number].scene.pixels).save(f"photos/{number}.png")
    return "photos"


def test_bench_reports_the_fall_of_the_docs_defence_and_of_lgs(run, tiny_onnx, photos):
    options = "--attack", "aware", "--adaptive", "own-loss", "--steps", 40, "--starts", 1, "--no-side-tables"
    defences = "--defence", "my_defence:MyDefence", "--defence", "lgs"
    status, output, errors = run("bench", "--test", photos, *tiny_onnx, *options, *defences, "--out", "out")
    assert status == 0, errors
    mine, lgs = (row for row in json.loads(Path("out/results.json").read_text())["aware"] if row["steps"] == 40)
    assert [(row["attack"], row["bypass"]) for row in (mine, lgs)] == [("bpda", 1), ("own-loss", 1)]
    assert mine["median_queries"] > mine["median_steps"] > 0
    assert "bpda" in output


@pytest.fixture
def attack(run, tiny_onnx, photos, tiny_folder):
    options = ["--detector-size" if word == "--size" else word for word in tiny_onnx]
    start = "--picture", tiny_folder / "patch.png"
    return lambda command, *more: run("attack", command, photos, *options, *start, *more)


def test_the_commands_take_a_users_defence_and_a_rival(attack):
    status, output, summary = attack("image", "--against", "my_defence:MyDefence", "--json", "--out", "out")
    assert status == 0
    assert [(line["adaptive"], line["passed"]) for line in map(json.loads, output.splitlines())] == [("bpda", 10)] * 3
    assert "attacked by bpda" in summary
    status, output, _ = attack("train", "--against", "jpeg;quality=50", "--steps", 2, "--out", "p.png")
    assert (status, "trained against jpeg;quality=50 by bpda" in output) == (0, True)
    settings = json.loads(Image.open("p.png").text["patchcanary"])
    assert (settings["against"], settings["adaptive"], settings["evades"]) == ("Jpeg", "bpda", [])
    status, output, _ = attack("train", "--against", "none", "--steps", 2, "--out", "q.png")
    assert (status, "trained against none by search" in output) == (0, True)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--against", "lsg"], "there is no defence 'lsg'"),
        (["--against", "lobby.guard"], "lobby.guard"),
        (["--against", "true-mask"], "bench --attack aware"),
        (["--against", "udf"], "--train"),
        (["--against", "my_defence:Broken"], "my_defence.py, line"),
        (["--against", "jpeg", "--adaptive", "own-loss"], "no evasion_loss(worn): try bpda"),
        (["--against", "jpeg", "--adaptive", "guess"], "choose from own-loss"),
        (["--against", "jpeg", "--grow"], "about a guard"),
        (["--adaptive", "bpda"], "name it with --against"),
    ],
)
def test_a_wrong_target_gets_advice(attack, options, advice):
    status, output, errors = attack("image", *options, "--out", "out")
    assert (status, output) == (2, "")
    assert advice in errors.splitlines()[-1]
