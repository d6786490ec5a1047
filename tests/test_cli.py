import json

import pytest
from PIL import Image

from patchcanary.attacks.shipped import ASSETS

PATCH = ASSETS / "patches" / "yolov8n-plain.png"


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_the_demo_hides_catches_and_restores(run, tmp_path):
    status, output, _ = run("demo", "--out", tmp_path)
    clean, attacked, guarded, _ = output.splitlines()
    assert status == 0
    assert clean.endswith("the guard says clean")
    assert attacked.startswith("Attacked: no person; with a grey card instead: person")
    assert "restored; the guard says attacked" in guarded
    assert Image.open(tmp_path / "demo.png").width == 1200


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["scan", PATCH, "--guard", PATCH], "patchcanary fit"),
        (["scan", PATCH, "--guard", ASSETS / "starters" / "detr-resnet-50.guard"], "another detector"),
        (["scan", PATCH, "--checks", "parrot"], "choose from"),
        (["scan", PATCH, "--false-alarms", "0.001"], "on 5005 or more, with --max-photos"),
        (["fit", "x", "--out", "a.guard", "--protect", "persn"], "such as person"),
        (["fit", "x", "--out", "a.guard", "--minutes", "-1"], "minutes cannot be"),
        (["fit", "x", "--out", "a.guard", "--canary", "zebra"], "CLASS=PICTURE"),
        (["attack", "train", "x", "--out", "a.png", "--as", "person"], "name another"),
        (["bench", "--test", PATCH, "--train", PATCH, "--out", "x"], "keep them apart"),
        (["bench", "--test", PATCH, "--patch", PATCH, "--defence", "magic", "--out", "x"], "no defence 'magic'"),
    ],
)
def test_mistakes_get_one_line_of_advice(run, yolo_path, arguments, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, errors = run(*arguments, "--detector", yolo_path)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert advice in errors
    assert not list(tmp_path.iterdir())


def test_a_patch_that_hides_nothing_is_said_not_to_work(run, yolo_path, photos, tmp_path):
    status, output, _ = run(
        "attack", "train", photos, "--detector", yolo_path, "--steps", 1, "--out", tmp_path / "p.png"
    )
    assert status == 0
    assert "does not work" in output
    assert json.loads(Image.open(tmp_path / "p.png").text["patchcanary"])["targets"] == ["person"]


def test_apply_then_scan(run, yolo_path, photos, tmp_path):
    common = ("--detector", yolo_path, "--json")
    _, output, summary = run("attack", "apply", PATCH, photos, "--largest", "--out", tmp_path / "out", *common)
    assert [it["wearers"][0]["outcome"] for it in lines(output)] == ["hidden"] * 5
    assert "the patch hides 5 of 5" in summary
    verdicts = lines(run("scan", tmp_path / "out", "--seed", 0, *common)[1])
    assert sum(it["status"] == "attacked" for it in verdicts) >= 4


def test_attack_train_does_not_overwrite_a_photo(run, yolo_path, photos):
    before = (photos / "0.png").read_bytes()
    assert run("attack", "train", photos, "--detector", yolo_path, "--steps", 1, "--out", photos / "0.png")[0] == 2
    assert (photos / "0.png").read_bytes() == before
