import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from watching import noisy

from patchcanary import Guard, Monitor, PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.guard.file import FORMAT, GuardFile
from patchcanary.guard.matching import STARTERS
from patchcanary.guard.settings import CHECKS
from patchcanary.ops.pixels import paste
from patchcanary.repair.segmenter import Segmenter

YOLO_STARTER = STARTERS / "yolov8n.guard"
STORED = [Path(__file__).parent / "stored" / f"guard-{number}.guard" for number in (1, 2, 3)]


@pytest.mark.parametrize("path", [*sorted(STARTERS.glob("*.guard")), *STORED], ids=lambda path: path.stem)
def test_a_guard_is_written_whole_and_private(tmp_path, path):
    GuardFile.read(path).write(tmp_path / "copy.guard")
    assert GuardFile.read(tmp_path / "copy.guard").header == GuardFile.read(path).header
    before, after = (safetensors.numpy.load_file(file) for file in (path, tmp_path / "copy.guard"))
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[name], after[name]) for name in before)
    assert (tmp_path / "copy.guard").stat().st_mode & 0o777 == 0o600
    assert [file.name for file in tmp_path.iterdir()] == ["copy.guard"]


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
    safetensors.numpy.save_file({}, tmp_path / "a.guard", {"patchcanary": json.dumps({"format": FORMAT + 1})})
    with pytest.raises(PatchcanaryError, match="upgrade"):
        GuardFile.read(tmp_path / "a.guard")


@pytest.mark.parametrize(("number", "path"), list(enumerate(STORED[:2], 1)))
def test_an_earlier_guard_keeps_its_thresholds_and_its_segmenter_finds_a_patch(tiny, portrait, patch, number, path):
    with safetensors.safe_open(path, "np") as file:
        old = json.loads(file.metadata()["patchcanary"])
    stored = GuardFile.read(path)
    header, clean = stored.header, old["calibration"]["clean"]
    assert (old["format"], header.format, header.measured) == (number, FORMAT, old["measured"])
    assert (list(header.canaries), list(header.protect)) == (old["canaries"], old["protect"])
    assert [scores.highest for scores in header.calibration.clean] == [clean]
    assert header.calibration.rule(CHECKS, tiny).threshold in np.add(clean[",".join(CHECKS)], 1e-3)
    [found] = Segmenter(stored.segmenter).on_frames([paste(portrait, patch, np.float32([150, 350, 350, 550]))])
    rows, columns = found.shape
    assert found[rows * 3 // 4, columns // 2] > 0.6 > found[: rows // 2].mean()


def test_a_stored_guard_of_format_3_keeps_its_copy_and_its_rate_and_starts_an_incident(tiny, tiny_hidden):
    guard = Guard.load(tiny, STORED[2], seed=0)
    assert (guard.calibrated, guard.checks, guard.examiner.copy is not None) == (True, CHECKS, True)
    assert np.mean([guard(worn).attacked for _, worn, _ in tiny_hidden]) >= 0.8
    assert np.mean([guard(clean).attacked for clean, _, _ in tiny_hidden]) <= 0.1
    monitor, worn = Monitor(guard), tiny_hidden[0][1]
    updates = [monitor.update(noisy(worn, 1, step), time=step / 6) for step in range(18)]
    assert [event.name for update in updates for event in update.events] == ["incident_started"]


def test_the_default_detector_has_a_starter_with_all_checks(detr):
    assert Guard.load(detr).checks == ("canary", "woodpecker", "repair")


def test_the_shipped_segmenter_is_small():
    assert (ASSETS / "segmenter.safetensors").stat().st_size < 3_000_000
