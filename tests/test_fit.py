import copy

import numpy as np
import pytest
import torch
from PIL import Image

from patchcanary import Detector, Guard, PatchcanaryError, Predictions
from patchcanary.fitting.fit import fit
from patchcanary.fitting.settings import FitSettings
from patchcanary.guard.checks import Checks
from patchcanary.guard.file import GuardFile
from patchcanary.guard.matching import STARTERS
from patchcanary.guard.suspects import Suspect
from patchcanary.media.images import write_image
from patchcanary.training.tensors import to_pixels
from patchcanary.training.workspace import digest

TINY = {"max_photos": 24, "draws": 1, "trials": 4, "seed": 0}


class Renamed(Detector):
    """A user's own model, with another class list."""

    def __init__(self, inner, classes):
        super().__init__("own", list(classes.values()), size=320)
        self.inner, self.columns = inner, inner.class_ids(classes)

    def predict(self, images):
        predictions = self.inner.predict(images)
        return Predictions(predictions.boxes, predictions.scores[..., self.columns])


@pytest.fixture
def people(shared):
    return [shared / "data" / "people"]


def test_a_killed_fit_resumes_and_grows_a_canary_that_dies_beside_a_patch(yolo, people, hidden, victims, tmp_path):
    weights, out = copy.deepcopy(yolo.network.state_dict()), tmp_path / "my.guard"
    settings = FitSettings(steps=480, canaries=1, woodpeckers=0, **TINY)
    stages = []

    def progress(stage, done):
        stages.append((stage, done))
        if len(stages) == len(set(stages)) and stage == "Growing canaries":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(people, yolo, out, settings, progress)
    assert not out.exists()
    killed_at = len(stages)
    report = fit(people, yolo, out, settings, progress)
    assert [done for stage, done in stages[killed_at:] if stage == "Tuning the segmenter"] == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["my.guard"]
    assert "too few to support 2.0%" in report.notes[0]
    assert all(torch.equal(value, weights[name]) for name, value in yolo.network.state_dict().items())

    examiner, rng = Guard.load(yolo, out).examiner, np.random.default_rng(0)

    def death(scene, victim):
        [canary], framing = examiner.bank.canaries, examiner.bank.canary_framing
        experiment = Checks(yolo, [0], scene).canary(canary, framing, Suspect.at(victim.box, 1), rng)
        return experiment.read(yolo(experiment.image[None])[0]).value

    beside_a_patch, clean = [death(it.scene, it.victim) for it in hidden], [death(it.scene, it) for it in victims]
    assert np.median(clean) < 0 < np.median(beside_a_patch)


def test_a_model_with_no_spare_class_is_told_so_and_gets_woodpeckers(yolo, people, tmp_path):
    detector, out = Renamed(yolo, {"person": "worker", "car": "van"}), tmp_path / "my.guard"
    with pytest.raises(PatchcanaryError, match=r"no class 'person'.*--protect.*worker"):
        fit(people, detector, out)
    report = fit(people, detector, out, FitSettings(protect=("worker", "van"), steps=8, woodpeckers=1, **TINY))
    assert any("no spare class" in note for note in report.notes)
    guard = Guard.load(detector, out)
    assert (guard.checks, guard.examiner.protected) == (("woodpecker", "repair"), [0, 1])
    with pytest.raises(PatchcanaryError, match="has no canary"):
        Guard.load(detector, out, checks="canary")


def test_a_canary_grows_from_a_users_picture(yolo, yolo_guard, people, tmp_path):
    given = yolo_guard.examiner.bank.canaries[1]
    write_image(tmp_path / "start.png", to_pixels(given.picture[:3]))
    pictures = ((given.label, tmp_path / "start.png"),)
    settings = FitSettings(steps=2, canaries=1, woodpeckers=0, canary_pictures=pictures, **TINY)
    fit(people, yolo.with_settings(size=320), tmp_path / "my.guard", settings)
    [grown] = GuardFile.read(tmp_path / "my.guard").bank.canaries
    assert grown.label == given.label
    assert (grown.picture - given.picture)[:3].abs().mean() < 0.1
    assert Guard.load(yolo, tmp_path / "my.guard").detector.size == 320


def test_another_round_keeps_the_probes_of_the_guard_that_it_attacks(yolo, people, tmp_path):
    settings = FitSettings(steps=2, start=STARTERS / "yolov8n.guard", **TINY)
    fit(people, yolo.with_settings(size=256), tmp_path / "my.guard", settings)
    before, after = (GuardFile.read(path).bank for path in (settings.start, tmp_path / "my.guard"))
    for old, new in zip(before.canaries, after.canaries, strict=True):
        assert old.label == new.label
        assert 0 < (old.picture - new.picture).abs().mean() < 0.05


def test_no_minutes_set_the_thresholds_anew_and_change_nothing_else(yolo, people, tmp_path):
    settings = FitSettings(minutes=0, start=STARTERS / "yolov8n.guard", **TINY)
    fit(people, yolo.with_settings(size=256), tmp_path / "my.guard", settings)
    before, after = (GuardFile.read(path) for path in (settings.start, tmp_path / "my.guard"))
    assert digest((before.bank, before.segmenter.tensors())) == digest((after.bank, after.segmenter.tensors()))
    assert after.header.calibration.photos == 11
    with pytest.raises(PatchcanaryError, match="--start"):
        fit(people, yolo, tmp_path / "my.guard", FitSettings(minutes=0))


@pytest.mark.parametrize("asked", [{"minutes": 0, "canaries": 2}, {"minutes": 0, "woodpeckers": 1}, {"probe_scale": 2}])
def test_an_option_that_would_do_nothing_is_refused(yolo, people, tmp_path, asked):
    with pytest.raises(PatchcanaryError, match="leave out"):
        fit(people, yolo, tmp_path / "my.guard", FitSettings(start=STARTERS / "yolov8n.guard", **asked))


def test_unusable_photos_are_an_early_error(detr, tmp_path):
    small, out = detr.with_settings(size=64), tmp_path / "my.guard"
    for shade in range(25):
        if shade == 3:
            with pytest.raises(PatchcanaryError, match="at least 20 different photos, and found 3"):
                fit([tmp_path], small, out)
        Image.new("L", (64, 64), shade).save(tmp_path / f"{shade}.png")
    with pytest.raises(PatchcanaryError, match="clear views of a person"):
        fit([tmp_path], small, out)
    with pytest.raises(PatchcanaryError, match="is not a guard file"):
        fit([tmp_path], small, tmp_path / "0.png")
    assert {path.suffix for path in tmp_path.iterdir()} == {".png"}
