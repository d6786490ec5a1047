import json
import shutil

import pytest

from patchcanary.core.files import ASSETS

PATCH = ASSETS / "patches" / "yolov8n-plain.png"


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


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://admin:hunter2@127.0.0.1:1/door",
        "rtsp:/admin:hunter2@127.0.0.1:1/door.mp4",
        "rtsp//admin:a@b//é, 'hunter2@127.0.0.1:1/door",
        "admin:Hunter2,b@127.0.0.1",
        "htp://127.0.0.1:1/snapshot?user=admin&password=hunter2",
        f"rtsp://admin:{'hunter2' * 20}@127.0.0.1:1/door",
    ],
)
def test_no_mistake_repeats_a_password(run, tiny_onnx, address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATCHCANARY_DEBUG", "1")
    for arguments in (
        [address],
        ["incidents", address],
        ["watch", "--fps", address],
        ["watch", f"--fps={address}"],
        ["scan", PATCH, *tiny_onnx, "--guard", address],
        ["scan", PATCH, *tiny_onnx, "--head", address],
        ["scan", address, *tiny_onnx, "--json"],
    ):
        status, output, errors = run(*arguments)
        assert (status, "hunter2" in (output + errors).lower()) == (2, False), arguments
    assert json.loads(output)["status"] == "unchecked"
    assert "No such command" in run(address)[2]


def test_a_files_name_is_not_taken_for_a_password(run, tiny_onnx, tiny_folder, tmp_path):
    photo = shutil.copy(tiny_folder / "photos" / "00.png", tmp_path / "10:30@door.png")
    assert json.loads(run("scan", photo, *tiny_onnx, "--json")[1])["source"] == str(photo)
