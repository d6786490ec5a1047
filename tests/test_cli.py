import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from test_media import write_video

from patchcanary.attacks.shipped import ASSETS
from patchcanary.cli import options
from patchcanary.detectors import DEFAULT_DETECTOR

PATCH = ASSETS / "patches" / "yolov8n-plain.png"


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture
def folder(tmp_path, caught):
    for name, pixels in (("attacked", caught.scene.pixels), ("clean", caught.victim.scene.pixels)):
        (tmp_path / "in" / name).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / "in" / name / "é 1.png")
    return tmp_path / "in"


def test_help_does_not_import_torch():
    code = "import sys, patchcanary.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert options.DEFAULT_DETECTOR == DEFAULT_DETECTOR


def test_the_demo_hides_catches_and_restores(run, tmp_path):
    status, output, _ = run("demo", "--out", tmp_path)
    clean, attacked, guarded, _ = output.splitlines()
    assert status == 0
    assert clean.endswith("the guard says clean")
    assert attacked.startswith("Attacked: no person; with a grey card instead: person")
    assert "restored; the guard says attacked" in guarded
    assert Image.open(tmp_path / "demo.png").width == 1200


def test_scan_as_a_process_prints_only_results(yolo_path, folder):
    (folder / "bad.jpg").write_text("not a picture")
    command = [sys.executable, "-m", "patchcanary", "scan", folder, "--detector", yolo_path, "--json", "--seed", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    bad, attacked, clean = lines(done.stdout)
    assert (done.returncode, done.stderr) == (1, "1 clean, 1 attacked, 1 unchecked\n")
    assert (bad["status"], bad["score"], bool(bad["error"])) == ("unchecked", None, True)
    assert clean["score"] < 0.5 < attacked["score"]
    assert attacked["checks"] == ["canary", "woodpecker", "repair"]
    assert list(attacked) == "source frame status score checks detections findings suspects_skipped error ms".split()  # noqa: SIM905
    assert [it["label"] for it in attacked["detections"] if it["restored"]] == ["person"]


def test_scan_exit_statuses(run, yolo_path, folder, tmp_path):
    (tmp_path / "empty").mkdir()
    assert run("scan", folder / "clean", "--detector", yolo_path)[0] == 0
    assert run("scan", folder / "clean", tmp_path / "empty", "--detector", yolo_path)[0] == 2
    assert run("scan")[0] == 2


def test_save_keeps_inputs_and_namesakes(run, yolo_path, folder):
    before = (folder / "clean" / "é 1.png").read_bytes()
    for _ in range(2):
        run(
            "scan",
            folder / "attacked",
            folder / "clean" / "é 1.png",
            "--detector",
            yolo_path,
            "--save",
            folder / "clean",
        )
    endings = ["", "-2"], [".attacked.jpg", ".clean.jpg", ".repaired.png"]
    expected = {f"é 1{number}{ending}" for number in endings[0] for ending in endings[1]}
    assert {path.name for path in (folder / "clean").iterdir()} == expected | {"é 1.png"}
    assert (folder / "clean" / "é 1.png").read_bytes() == before


def test_scan_reads_video(run, yolo_path, caught, tmp_path):
    video = write_video(tmp_path / "a.mp4", [caught.victim.scene.pixels, caught.scene.pixels], [0, 700])
    status, output, _ = run("scan", video, "--detector", yolo_path, "--json", "--seed", 0)
    assert status == 1
    assert [(it["frame"], it["time"], it["status"]) for it in lines(output)] == [(0, 0, "clean"), (1, 0.7, "attacked")]


def test_a_file_name_cannot_forge_a_line(run, yolo_path, tmp_path):
    (tmp_path / "a\nclean \x1b[2J.jpg").touch()
    [line] = run("scan", tmp_path, "--detector", yolo_path)[1].splitlines()
    assert line.endswith(r"a\nclean \x1b[2J.jpg: the file is empty")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["scan", "a.jpg", "--guard", PATCH], "patchcanary fit"),
        (["scan", "a.jpg", "--guard", ASSETS / "starters" / "detr-resnet-50.guard"], "another detector"),
        (["scan", "a.jpg", "--checks", "parrot"], "choose from"),
        (["scan", "a.jpg", "--false-alarms", "0.001"], "on 5005 or more, with --max-photos"),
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


def test_scan_on_ray_prints_the_same_lines(run, yolo_path, folder):
    (folder / "bad.jpg").write_text("not a picture")
    write_video(folder / "a.mp4", [np.zeros((64, 64, 3), np.uint8)] * 2)
    options = ["scan", folder, "--detector", yolo_path, "--json", "--seed", "0"]
    done = subprocess.run(
        [sys.executable, "-m", "patchcanary", *options, "--ray", "local"], capture_output=True, text=True
    )
    assert done.returncode == 1, done.stderr
    for here, there in zip(lines(run(*options)[1]), lines(done.stdout), strict=True):
        assert there["score"] == pytest.approx(here["score"], abs=1e-3)
        assert all(here[key] == there[key] for key in ("source", "frame", "status", "error"))
        assert [it["label"] for it in here["detections"]] == [it["label"] for it in there["detections"]]


def test_only_an_attack_exits_one_when_the_pipe_closes(yolo_path, folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "patchcanary", "scan", folder / "clean", "--detector", yolo_path, "--seed", "0"]
    status = subprocess.run(command, stdout=writer, stderr=writer).returncode
    os.close(writer)
    assert status == 2


def test_attack_train_does_not_overwrite_a_photo(run, yolo_path, photos):
    before = (photos / "0.png").read_bytes()
    assert run("attack", "train", photos, "--detector", yolo_path, "--steps", 1, "--out", photos / "0.png")[0] == 2
    assert (photos / "0.png").read_bytes() == before
