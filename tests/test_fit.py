import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny as drawn
import torch
from PIL import Image

from patchcanary import Guard, PatchcanaryError
from patchcanary.fitting.data.dressing import Clothed
from patchcanary.fitting.data.textures import Textures
from patchcanary.fitting.fit import fit
from patchcanary.fitting.probes import starts
from patchcanary.fitting.probes.training import train_canaries, train_woodpeckers
from patchcanary.fitting.probes.windows import ProbeWindows
from patchcanary.fitting.settings import FitSettings
from patchcanary.gradients.loop import Budget, Run, digest
from patchcanary.guard import experiments
from patchcanary.guard.file import GuardFile
from patchcanary.guard.scoring import shipped_scoring
from patchcanary.guard.settings import GuardSettings
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.media.images import write_image
from patchcanary.protocol.trials import victims_of

SMALL = {"max_photos": 22, "trials": 3, "seed": 0}
PROBES_ONLY = {"tune_segmenter": False, "harden": False, "canaries": 1, "woodpeckers": 1, **SMALL}


@pytest.fixture(scope="module")
def data(tiny_folder):
    return [tiny_folder / "photos"]


@pytest.fixture(scope="module")
def fitted(tiny, data, tmp_path_factory):
    """A guard with nothing at its default, and its report."""
    out = tmp_path_factory.mktemp("fitted") / "first.guard"
    changes = {"protect": ("person", "ball"), "false_alarms": 0.25, "weak_threshold": 0.02, "steps": 40}
    return out, fit(data, tiny.with_settings(size=224, confidence=0.4), out, FitSettings(**PROBES_ONLY | changes))


@pytest.fixture(scope="module")
def untrained(tiny, tiny_patch):
    """A bank of noise, and windows in which the only attack is the tiny detector's patch."""
    scenes, rng = [tiny.look(drawn.photo(seed)[0]) for seed in range(20)], np.random.default_rng(0)
    victims = victims_of(scenes, [0])
    clothed = [Clothed(victim.scene, victim.box) for victim in victims]
    bank = starts.filled(starts.empty_bank(1, rng), [], ["ball"], 1, 1, rng)
    return bank, ProbeWindows(scenes, [0], victims, clothed, Textures([tiny_patch], scenes))


def outcomes(tiny, patch, experiment, bank):
    """The median value of an experiment on unseen people, who wear the patch if there is one."""
    values = []
    for pixels, box in map(drawn.photo, range(100, 115)):
        scene = tiny.look(pixels if patch is None else drawn.wear(pixels, box, patch))
        frame = Frame(scene, [0], GuardSettings(), np.random.default_rng(0))
        shown = experiment(frame, Suspect.at(box, frame.settings.suspects), bank)
        values.append(experiments.run(tiny, [shown])[0].value)
    return np.median(values)


def test_a_canary_learns_to_live_on_a_person_and_die_on_a_patch(tiny, tiny_patch, untrained):
    (bank, windows), run = untrained, Run("", Budget(steps=100))
    [canary] = train_canaries(tiny, bank.canaries, windows, bank.canary_framing, run)
    clean, attacked = (
        outcomes(tiny, worn, experiments.canary, replace(bank, canaries=[canary])) for worn in (None, tiny_patch)
    )
    assert clean < 0 < attacked


def test_a_woodpecker_learns_to_bring_the_victim_back(tiny, tiny_patch, untrained):
    (bank, windows), run = untrained, Run("", Budget(steps=80))
    # Nearly clear, since any opaque picture would cover the patch.
    before, framing = [bank.woodpeckers[0] // np.uint8([1, 1, 1, 20])], bank.woodpecker_framing
    after = train_woodpeckers(tiny, before, windows, framing, run)
    first, last = (
        outcomes(tiny, tiny_patch, experiments.woodpecker, replace(bank, woodpeckers=pictures))
        for pictures in (before, after)
    )
    assert last > max(first + 0.1, tiny.confidence)


def test_a_test_with_few_attacks_is_said_to_mean_nothing(fitted):
    report = fitted[1]
    assert (report.training_photos, report.clean_photos, report.attacks) == (12, 10, 3)
    assert any(f"{report.hidden} successful attacks are too few" in note for note in report.notes)


def test_start_keeps_the_earlier_choices_and_no_minutes_keep_what_was_learned(run, tiny_onnx, data, fitted, tmp_path):
    size = tiny_onnx.index("--size")
    command = ["fit", *data, *tiny_onnx[:size], *tiny_onnx[size + 2 :], "--start", fitted[0], "--minutes", 0]
    command += ["--max-photos", 20, "--trials", 1]

    def choices(path):
        header = GuardFile.read(path).header
        rate, weak = header.calibration.false_alarms, header.settings.suspects.weak_score
        return header.protect, header.detector.size, header.detector.confidence, rate, weak

    status, output, _ = run(*command, "--out", tmp_path / "kept.guard")
    assert (status, choices(tmp_path / "kept.guard")) == (0, (("person", "ball"), 224, 0.4, 0.25, 0.02))
    assert "Trained nothing" in output
    before, after = GuardFile.read(fitted[0]), GuardFile.read(tmp_path / "kept.guard")
    assert digest((before.bank, before.segmenter)) == digest((after.bank, after.segmenter))

    given = ["--protect", "person", "--size", 256, "--confidence", 0.3, "--false-alarms", 0.02]
    _, output, _ = run(*command, *given, "--weak-threshold", 0.01, "--out", tmp_path / "given.guard")
    assert choices(tmp_path / "given.guard") == (("person",), 256, 0.3, 0.02, 0.01)
    assert "too few to support 2.0%" in output


def test_another_round_in_place_trains_the_same_probes_on(tiny, data, fitted, tmp_path):
    path = shutil.copy(fitted[0], tmp_path / "my.guard")
    fit(data, tiny, path, FitSettings(steps=4, start=path, **SMALL))
    before, after = GuardFile.read(fitted[0]), GuardFile.read(path)
    old, new = ([stored.bank.canaries[0].picture, *stored.bank.woodpeckers] for stored in (before, after))
    assert all(0 < np.abs(one.astype(int) - other).mean() < 10 for one, other in zip(old, new, strict=True))
    assert digest(before.segmenter) != digest(after.segmenter)


def test_a_killed_fit_resumes_and_a_second_one_is_refused_while_it_runs(tiny, data, tmp_path):
    weights, out = copy.deepcopy(tiny.network.state_dict()), tmp_path / "my.guard"
    settings, stages = FitSettings(steps=6, **PROBES_ONLY), []

    def interfere(stage, done):
        if stage == "Training woodpeckers":
            with pytest.raises(PatchcanaryError, match=r"another run is making .*my\.guard"):
                fit(["no such photos"], tiny, out)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(data, tiny, out, settings, interfere)
    assert not out.exists()
    fit(data, tiny, out, settings, lambda *told: stages.append(told))
    assert [done for stage, done in stages if stage == "Making attack 1 of 3"] == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["my.guard"]
    assert all(torch.equal(value, weights[name]) for name, value in tiny.network.state_dict().items())


def test_two_fits_with_no_seed_share_no_probe_or_framing(tiny, data, tmp_path):
    settings = FitSettings(**PROBES_ONLY | {"steps": 1, "canaries": 0, "seed": None})
    for name in "ab":
        fit(data, tiny, tmp_path / f"{name}.guard", settings)
    one, other = (GuardFile.read(tmp_path / f"{name}.guard").bank for name in "ab")
    assert np.abs(one.woodpeckers[0].astype(int) - other.woodpeckers[0])[..., :3].mean() > 20
    assert one.woodpecker_framing != other.woodpecker_framing


def test_a_private_guard_attacks_the_starter_and_takes_other_canaries(tiny, data, fitted, tmp_path, monkeypatch):
    (tmp_path / "starters").mkdir()
    starter = tmp_path / "starters" / "tiny.guard"
    fit(data, tiny, starter, FitSettings(start=fitted[0], minutes=0, protect=("person",), **SMALL))
    monkeypatch.setattr("patchcanary.guard.matching.STARTERS", starter.parent)
    stages = set()
    report = fit(data, tiny, tmp_path / "my.guard", FitSettings(steps=4, **PROBES_ONLY), lambda it, _: stages.add(it))
    assert {f"Attacking the starter guard with a {kind}" for kind in ("patch", "garment")} <= stages
    labels = GuardFile.read(tmp_path / "my.guard").header.canaries
    assert labels == ("ball",) or any("never saw it: ball canary" in note for note in report.notes)


def test_a_guard_of_format_1_starts_one_with_todays_settings_and_the_starters_copy(shared, yolo, tmp_path, request):
    start, out = request.path.parent / "stored" / "guard-1.guard", tmp_path / "my.guard"
    fit([shared / "data" / "people"], yolo.with_settings(size=256), out, FitSettings(minutes=0, start=start, **SMALL))
    header = GuardFile.read(out).header
    assert GuardFile.read(start).header.settings != header.settings == GuardSettings()
    assert (header.format, header.calibration.fitted) == (3, shipped_scoring(has_copy=True))
    upgraded = Guard.load(yolo, out)
    assert upgraded.calibrated and upgraded.examiner.copy


def test_a_model_with_no_spare_class_is_told_so_and_gets_woodpeckers(tiny, data, tmp_path):
    report = fit(data, tiny, tmp_path / "my.guard", FitSettings(protect=drawn.NAMES, steps=2, **PROBES_ONLY))
    assert any("no spare class" in note for note in report.notes)
    assert Guard.load(tiny, tmp_path / "my.guard").checks == ("woodpecker", "repair")


def test_a_canary_starts_from_a_users_picture(tiny, data, tmp_path):
    stripes = np.broadcast_to((np.arange(144) // 16 % 2 * 255).astype(np.uint8)[:, None], (144, 144, 3))
    write_image(tmp_path / "zebra.png", stripes.copy())
    settings = FitSettings(steps=2, canary_pictures=(("Zebra", tmp_path / "zebra.png"),), **PROBES_ONLY)
    fit(data, tiny, tmp_path / "my.guard", settings)
    [canary] = GuardFile.read(tmp_path / "my.guard").bank.canaries
    assert canary.label == "zebra"
    assert np.abs(canary.picture[..., :3].astype(int) - stripes[::2, ::2]).mean() < 20


@pytest.mark.parametrize(
    ("asked", "advice"),
    [
        ({"minutes": 0, "canaries": 2}, "leave out"),
        ({"minutes": 0, "start": None}, "name it with --start"),
        ({"probe_scale": 2}, "leave out"),
        ({"false_alarms": 2}, "give 0.02"),
        ({"canary_pictures": (("ball", "a.png"),)}, "is protected"),
        ({"clothes": "nowhere", **SMALL}, "no clothes mask"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(tiny, data, fitted, tmp_path, asked, advice):
    with pytest.raises(PatchcanaryError, match=advice):
        fit(data, tiny, tmp_path / "my.guard", FitSettings(**{"start": fitted[0]} | asked))
    assert not list(tmp_path.iterdir())


def test_unusable_photos_are_an_early_error(tiny, tmp_path):
    out = tmp_path / "my.guard"
    for shade in range(25):
        if shade == 3:
            with pytest.raises(PatchcanaryError, match="at least 20 different photos, and found 3"):
                fit([tmp_path], tiny, out)
        Image.new("L", (64, 64), shade).save(tmp_path / f"{shade}.png")
    with pytest.raises(PatchcanaryError, match="clear views of a person"):
        fit([tmp_path], tiny, out)
    with pytest.raises(PatchcanaryError, match="is not a guard file"):
        fit([tmp_path], tiny, tmp_path / "0.png")
    assert {path.suffix for path in tmp_path.iterdir()} == {".png"}
