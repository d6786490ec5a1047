import pytest

from patchcanary.attacks.shipped import ASSETS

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
