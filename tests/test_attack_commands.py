"""The `attack` commands, as a user runs them."""

import json
import shutil

import cv2
import numpy as np
import pytest
import tiny as drawn
from PIL import Image


@pytest.fixture
def attack(run, tiny_onnx):
    def call(command, *arguments):
        # In `train` and `image`, --size is the patch's.
        size = "--size" if command == "apply" else "--detector-size"
        return run("attack", command, *arguments, *(size if word == "--size" else word for word in tiny_onnx))

    return call


@pytest.fixture
def few(tiny_folder, tmp_path):
    (tmp_path / "photos").mkdir()
    for path in sorted((tiny_folder / "photos").iterdir())[:5]:
        shutil.copy(path, tmp_path / "photos")
    return tmp_path / "photos"


@pytest.fixture
def clothes(tmp_path):
    """Masks of the first five photos: white from the shoulders to the hips, and a grey head."""
    (tmp_path / "masks").mkdir()
    for seed in range(5):
        mask, (x1, y1, x2, y2) = np.zeros(drawn.SHAPE, np.uint8), drawn.photo(seed)[1].astype(int)
        mask[y1:y2, x1:x2] = 128
        mask[y1 + 30 : y2 - 30, x1:x2] = 255
        Image.fromarray(mask).save(tmp_path / "masks" / f"{seed:02}.png")
    return tmp_path / "masks"


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


def settings_in(path):
    return json.loads(Image.open(path).text["patchcanary"])


def test_a_trained_patch_hides_people_in_other_photos(attack, tiny_folder, tiny_patch, tmp_path):
    def hidden_by(patch):
        _, output, summary = attack("apply", patch, *photos[30:], "--largest", "--json", "--out", tmp_path / "out")
        hidden = [line["wearers"][0]["outcome"] for line in lines(output)].count("hidden")
        assert f"the patch hides {hidden} of 30" in summary
        return hidden

    # The stored patch is as strong as a reusable one gets here, so training shows only on a weaker start.
    photos, faded = sorted((tiny_folder / "photos").iterdir()), tmp_path / "faded.png"
    Image.fromarray(tiny_patch // 2 + 64).save(faded)
    options = "--picture", faded, "--size", 20, "--rendering", "sharp", "--smoothness", 0, "--steps", 60
    status, output, _ = attack("train", *photos[:30], *options, "--out", tmp_path / "p.png")
    assert status == 0
    assert "photos kept from the training" in output
    assert "does not work" not in output
    assert settings_in(tmp_path / "p.png")["targets"] == ["person"]
    assert (hidden_by(tiny_folder / "patch.png"), hidden_by(faded)) == (15, 0)
    assert hidden_by(tmp_path / "p.png") >= 7  # 9 in bfloat16. Each kind of CPU rounds its gradients differently.


def test_a_patch_that_hides_nothing_is_said_not_to_work(attack, few, tmp_path):
    status, output, _ = attack("train", few, "--steps", 1, "--rendering", "monochrome", "--out", tmp_path / "p.png")
    assert status == 0
    assert "  monochrome: the patch hides" in output
    assert "does not work" in output


def test_a_garment_is_trained_and_worn_on_the_white_of_the_masks(attack, few, clothes, tmp_path):
    options = "--method", "camouflage", "--heights", 100, 140, "--steps", 2, "--clothes", clothes
    assert attack("train", few, *options, "--out", tmp_path / "p.png")[0] == 0
    assert attack("apply", tmp_path / "p.png", few, "--clothes", clothes, "--out", tmp_path / "out")[0] == 0
    before, after, mask = (np.array(Image.open(folder / "00.png")) for folder in (few, tmp_path / "out", clothes))
    changed = (before != after).any(2)
    assert changed[mask == 255].mean() > 0.85
    assert not changed[mask < 255].any()


@pytest.mark.parametrize("hat", [[], ["--hat"]])
def test_a_garment_covers_the_top_of_the_head_only_with_a_hat(attack, few, tmp_path, hat):
    Image.new("RGB", (8, 8), (255, 0, 255)).save(tmp_path / "p.png")
    _, output, _ = attack("apply", tmp_path / "p.png", few / "00.png", "--garment", *hat, "--json", "--out", tmp_path)
    [line] = lines(output)
    x1, y1, x2, y2 = line["wearers"][0]["box"]
    crown = round((x1 + x2) / 2), round(y1 + 0.05 * (y2 - y1))
    assert (Image.open(line["output"]).getpixel(crown) != Image.open(line["source"]).getpixel(crown)) == bool(hat)


@pytest.mark.parametrize(
    ("options", "area", "most_turn", "is_skewed"),
    [
        ([], 0.25, 0, False),
        (["--area", 0.4], 0.4, 0, False),
        (["--rotation", 30], 0.25, 30, False),
        (["--perspective", 0.2], 0.25, None, True),
        (["--rendering", "cloth", "--rotation", 0, "--perspective", 0], 0.25, 0, False),
    ],
)
def test_a_patch_has_the_area_rotation_and_perspective_asked_for(
    attack, tiny_folder, tmp_path, options, area, most_turn, is_skewed
):
    Image.new("RGB", (8, 8), (255, 0, 255)).save(tmp_path / "p.png")
    photos = sorted((tiny_folder / "photos").iterdir())[:8]
    _, output, _ = attack(
        "apply", tmp_path / "p.png", *photos, "--largest", "--json", *options, "--out", tmp_path / "o"
    )
    areas, turns, fills = [], [], []
    for line in lines(output):
        before, after = (np.array(Image.open(line[key])).astype(int) for key in ("source", "output"))
        is_patch = (after[..., [0, 2]].min(-1) - after[..., 1] > 110) & (np.abs(after - before).sum(-1) > 60)
        _, (width, height), angle = cv2.minAreaRect(cv2.findNonZero(is_patch.astype(np.uint8)))
        x1, y1, x2, y2 = line["wearers"][0]["box"]
        areas.append(is_patch.sum() / (x2 - x1) / (y2 - y1))
        turns.append(abs((angle + 45) % 90 - 45))
        fills.append(is_patch.sum() / (width + 1) / (height + 1))
    assert np.mean(areas) == pytest.approx(area, rel=0.12)
    assert most_turn is None or most_turn / 2 <= max(turns) <= most_turn + 2
    assert (min(fills) < 0.85) == is_skewed


def test_algorithm_one_hides_with_a_round_patch_and_draws_its_stages(attack, few, tmp_path):
    options = "--method", "saliency", "--shape", "round", "--area", 0.4, "--size", 32, "--json"
    status, output, _ = attack("image", few / "01.png", *options, "--out", tmp_path / "out")
    [result] = lines(output)
    assert (status, result["outcome"], result["hidden_by_noise"]) == (0, "hidden", False)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["01.png", "01.stages.png"]
    assert settings_in(result["output"])["shape"] == "round"


def test_an_attack_on_the_starter_is_judged_on_fresh_draws(run, yolo_path, victims, tmp_path):
    Image.fromarray(victims[1].scene.pixels).save(tmp_path / "a.png")
    common = tmp_path / "a.png", "--detector", yolo_path, "--against", "starter", "--steps", 2
    _, output, summary = run("attack", "image", *common, "--draws", 2, "--json", "--out", tmp_path / "out")
    [result] = lines(output)
    assert [result[key] for key in ("adaptive", "draws", "passed", "unseen")] == ["own-loss", 2, 0, 0]
    assert "with neither alarm nor box" in summary
    _, output, _ = run("attack", "train", *common, "--evade", "looks,canary", "--out", tmp_path / "p.png")
    assert "hidden with no alarm: 0 of 1" in output
    assert settings_in(tmp_path / "p.png")["evades"] == ["canary", "looks"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--as", "person"], "name another"),
        (["--method", "decoy", "--as", "zebra"], "leave out --as"),
        (["--method", "garment", "--pieces", 2], "leave out --pieces"),
        (["--method", "garment", "--clothes", "nowhere"], "a mask for each photo"),
        (["--clothes", "masks"], "add --method garment"),
        (["--heights", 400, 60], "least height first"),
        (["--heights", 1, 60], "heights"),
        (["--evade", "parrot"], "cannot evade"),
        (["--evade", "canary"], "name it with --against"),
        (["--area", 1.5], "area cannot be 1.5: input should be less than or equal to 1"),
        (["--area", "nan"], "area cannot be nan"),
        (["--rotation", 181], "less than or equal to 180"),
        (["--perspective", -0.1], "greater than or equal to 0"),
        (["--method", "garment", "--rotation", 10], "leave out --rotation"),
        (["--out", "photos/00.png"], "is not a patch"),
    ],
)
def test_a_mistake_gets_advice_and_changes_no_file(attack, few, tmp_path, monkeypatch, options, advice):
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_bytes() for path in few.iterdir()}
    status, output, errors = attack("train", few, "--steps", 1, "--out", "p.png", *options)
    assert (status, output) == (2, "")
    assert advice in errors.splitlines()[-1]
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
