import copy
import json

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from patchcanary import Guard, PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.guard.file import GuardFile
from patchcanary.guard.matching import STARTERS, mismatch

YOLO_STARTER = STARTERS / "yolov8n.guard"


def altered(detector, change):
    other = copy.deepcopy(detector)
    for weight in other.network.parameters():
        if weight.ndim == 4 and len(weight) > 1:
            weight.data = change(weight.data)
    return other


def int8(weight):
    step = weight.abs().amax((1, 2, 3), keepdim=True) / 127 + 1e-12
    return (weight / step).round() * step


@pytest.mark.parametrize("path", sorted(STARTERS.glob("*.guard")), ids=lambda path: path.stem)
def test_a_guard_is_written_whole_and_private(tmp_path, path):
    GuardFile.read(path).write(tmp_path / "copy.guard")
    assert GuardFile.read(tmp_path / "copy.guard").header == GuardFile.read(path).header
    before, after = (safetensors.torch.load_file(it) for it in (path, tmp_path / "copy.guard"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert (tmp_path / "copy.guard").stat().st_mode & 0o777 == 0o600
    assert [it.name for it in tmp_path.iterdir()] == ["copy.guard"]


def test_any_damage_is_noticed(tmp_path):
    whole, path, rng = YOLO_STARTER.read_bytes(), tmp_path / "a.guard", np.random.default_rng(0)
    body = 8 + int.from_bytes(whole[:8], "little")
    flips = [whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :] for at in rng.integers(body, len(whole), 10)]
    cuts = [whole[:at] for at in (0, 4, *rng.integers(len(whole), size=10))]
    others = [b"{}", (ASSETS / "segmenter.safetensors").read_bytes(), whole.replace(b"person", b"parson")]
    for content in (*flips, *cuts, *others):
        path.write_bytes(content)
        with pytest.raises(PatchcanaryError, match=r"damaged.*patchcanary fit"):
            GuardFile.read(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "a.guard", {"patchcanary": json.dumps({"format": 2})})
    with pytest.raises(PatchcanaryError, match="upgrade"):
        GuardFile.read(tmp_path / "a.guard")


@pytest.mark.parametrize("change", [int8, lambda weight: weight.half().float()], ids=["int8", "half"])
def test_a_guard_serves_a_rounded_copy_of_its_detector(yolo, change):
    assert mismatch(GuardFile.read(YOLO_STARTER), altered(yolo, change)) is None


def test_a_guard_refuses_other_detectors(shared, detr):
    with pytest.raises(PatchcanaryError, match=r"another detector.*gives other answers"):
        Guard.load(shared / "models" / "yolo11n.pt", YOLO_STARTER)
    with pytest.raises(PatchcanaryError, match=r"another detector.*has other classes"):
        Guard.load(detr, YOLO_STARTER)


def test_a_guard_refuses_a_fine_tuned_detector(yolo, victims):
    tuned = copy.deepcopy(yolo)
    tuned.network.requires_grad_(True)
    optimiser = torch.optim.Adam(tuned.network.parameters(), lr=1e-4)
    for victim in victims[:15]:
        image = torch.from_numpy(victim.scene.pixels[::3, ::3] / 255).float().permute(2, 0, 1)[None]
        # Towards a site where only people are labelled.
        wanted = yolo(image).scores * (torch.arange(80) == 0)
        optimiser.zero_grad()
        torch.nn.functional.binary_cross_entropy(tuned(image).scores, wanted, reduction="sum").backward()
        optimiser.step()
    assert mismatch(GuardFile.read(YOLO_STARTER), tuned) == "gives other answers"


def test_the_default_detector_has_a_starter_with_all_checks(detr):
    assert Guard.load(detr).checks == ("canary", "woodpecker", "repair")


def test_the_shipped_segmenter_is_small():
    assert (ASSETS / "segmenter.safetensors").stat().st_size < 3_000_000
