"""Effects on a real detector: the patch hides, the canary dies, the person returns."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from patchcanary import BadImageError, Guard, PatchcanaryError, UncheckedError
from patchcanary.attacks.shipped import shipped_patches
from patchcanary.baselines.paper import PaperRule
from patchcanary.core.detections import Detections
from patchcanary.evaluation.protocol import grey_card, is_hidden, is_on, trials
from patchcanary.fitting.textures import crop_of
from patchcanary.guard.checks import Checks
from patchcanary.guard.closeup import close_heats
from patchcanary.guard.decision import decide
from patchcanary.guard.lineup import line_up, masks_in
from patchcanary.guard.suspects import CandidateRule, Suspect
from patchcanary.media.images import read_picture
from patchcanary.ops import boxes as geometry
from patchcanary.probes.framing import Framing
from patchcanary.repair.finder import PatchFinder
from patchcanary.training.pasting import paste
from patchcanary.training.tensors import to_pixels, to_tensor


def without_time(verdict):
    return verdict.to_dict() | {"ms": None, "source": None}


def test_the_patch_hides(victims, hidden):
    assert len(victims) >= 40
    assert len(hidden) >= 0.2 * len(victims)


@pytest.mark.parametrize(("checks", "least"), [("canary", 0.5), ("woodpecker", 0.2), ("repair", 0.85)])
def test_each_check_catches_attacks_and_passes_clean_photos(yolo, victims, hidden, checks, least):
    guard, rng = Guard.load(yolo, checks=checks), np.random.default_rng(0)
    findings = [(trial.victim, guard.judge(trial.scene, rng).findings) for trial in hidden]
    assert np.mean([any(is_on(victim, it.box) for it in found) for victim, found in findings]) >= least
    assert sum(guard.judge(victim.scene, rng).attacked for victim in victims[::2]) <= 2


def test_the_starter_keeps_its_recall_on_a_family_it_never_met_and_its_false_alarms(yolo, yolo_guard, victims):
    patches, rng = {"left out": read_picture(Path(__file__).parent / "tcega.png")}, np.random.default_rng(0)
    renderings = itertools.cycle((["sharp"], ["print-like"]))
    tried = [list(trials(yolo, it, patches, 0, renderings=next(renderings)))[1] for it in victims]
    found = [(it.victim, yolo_guard.judge(it.scene, rng).findings) for it in tried if it.outcome == "hidden"]
    assert len(found) >= 10
    assert np.mean([any(is_on(victim, it.box) for it in findings) for victim, findings in found]) >= 0.85
    assert sum(yolo_guard.judge(victim.scene, rng).attacked for victim in victims) <= 1


def test_a_woodpecker_recovers_more_victims_than_a_grey_square(yolo, yolo_guard, hidden):
    bank = yolo_guard.examiner.bank

    def recovered(pictures):
        rule, rng = PaperRule(yolo, [0], replace(bank, canaries=(), woodpeckers=pictures)), np.random.default_rng(0)
        return sum(it.victim.confidence_in(rule.judge(it.scene, rng).detections, 0.5) > 0 for it in hidden * 3)

    assert recovered(bank.woodpeckers) > recovered([grey_card(bank.woodpeckers[0][:3])])


def test_the_person_returns_once(yolo_guard, hidden):
    verdicts = [yolo_guard.judge(trial.scene, np.random.default_rng(0)) for trial in hidden]
    counts = []
    for trial, verdict in zip(hidden, verdicts, strict=True):
        restored = verdict.detections.where(verdict.detections.restored)
        counts.append(int((geometry.iou(restored.boxes, trial.victim.box[None]) >= 0.5).sum()))
        assert {it.label for it in restored} <= {"person"}
        assert not {it.label for it in verdict.detections} & {"zebra", "giraffe", "elephant"} - {
            it.label for it in trial.scene.detections
        }
    assert max(counts) == 1
    assert np.mean(counts) >= 0.7


def test_a_wrong_class_is_taken_back(yolo, yolo_guard, victims):
    def bear_on(victim, detections):
        return replace(victim, class_id=yolo.class_ids(["teddy bear"])[0]).confidence_in(detections, 0.6) > 0

    patches = {"bear": shipped_patches()["yolov8n-bear"]}
    tried = (trial for victim in victims[:30] for trial in trials(yolo, victim, patches, 0, renderings=["sharp"]))
    fooled = [it for it in tried if it.outcome == "hidden" and bear_on(it.victim, it.scene.detections)]
    after = [(it.victim, yolo_guard(it.scene.pixels).detections) for it in fooled]
    assert len(fooled) >= 2
    assert (
        np.mean([victim.confidence_in(found, 0.5) > 0 and not bear_on(victim, found) for victim, found in after]) >= 0.5
    )


def test_a_card_or_a_picture_on_a_detected_person_is_no_attack(yolo, yolo_guard, victims, patch, dress):
    rng, alarms = np.random.default_rng(0), []
    for victim, other in itertools.pairwise(victims[:36]):
        scene = yolo.look(dress(victim, grey_card(patch) if len(alarms) % 2 else crop_of(other.scene.pixels, rng)))
        if not is_hidden(victim, scene.detections):
            alarms.append(yolo_guard.judge(scene, rng).attacked)
    assert len(alarms) >= 25
    assert sum(alarms) <= 2


def test_someone_whose_upper_half_is_detected_is_not_hidden(yolo, yolo_guard, caught):
    x1, y1, x2, y2 = caught.victim.box.tolist()
    half = Detections.of(
        torch.tensor([[x1 + 5, y1 + 5, x2 - 5, y1 + 0.45 * (y2 - y1)]]),
        torch.ones(1),
        torch.zeros(1).long(),
        yolo.class_names,
    )
    verdict = yolo_guard.judge(replace(caught.scene, detections=half), np.random.default_rng(0))
    assert not caught.victim.confidence_in(verdict.detections.where(verdict.detections.restored), 0.7)


def test_a_clean_frame_keeps_the_detectors_own_detections(yolo, yolo_guard, portrait):
    verdict = yolo_guard(portrait)
    assert (verdict.status, verdict.findings, verdict.repaired) == ("clean", (), None)
    assert list(verdict.detections) == list(yolo.detect(portrait))


@pytest.mark.parametrize("factor", [1, 3])
def test_repair_changes_only_the_patch_at_any_size(yolo, yolo_guard, caught, factor):
    source = caught.scene.pixels.repeat(factor, 0).repeat(factor, 1)
    verdict = yolo_guard(source)
    changed = (verdict.repaired != source).any(2)[::factor, ::factor]
    truth = caught.mask.numpy()
    assert changed[truth].mean() > 0.9
    assert changed.sum() < 1.6 * truth.sum()
    victim = replace(caught.victim, box=caught.victim.box * factor)
    assert victim.confidence_in(verdict.detections, 0.5) > 0
    assert victim.confidence_in(yolo.detect(verdict.repaired), 0.3) > 0


@pytest.mark.parametrize(("second", "filled_beside"), [(0.7, [1, 0]), (0.95, [1, 1])])
def test_a_fainter_mask_gets_no_credit_for_the_filling_of_a_surer_one(caught, second, filled_beside):
    scene = replace(caught.scene, weak=Detections.none(caught.scene.weak.class_names))
    heat = torch.zeros(scene.shape[0] // 4, scene.shape[1] // 4)
    heat[5:20, 5:20], heat[30:45, 5:20] = 1.0, second
    lineup = line_up(scene, [0], CandidateRule(), heat, [], torch.zeros(0, 4), np.random.default_rng(0))
    assert [len(it.others) for it in sorted(lineup.entries, key=lambda it: -it.inquiry.heat)] == filled_beside


def test_a_fainter_mask_on_the_same_wearer_is_left_in_the_picture(yolo_guard, examine, caught):
    found = examine(caught.scene)
    patch = max((it for it in found.inquiries if it.suspect.from_mask), key=lambda it: it.heat)

    def removed(heat):
        both = replace(found, inquiries=[replace(patch, heat=1.0), replace(patch, heat=heat)])
        return len(decide(both, replace(yolo_guard.rule, threshold=-9), yolo_guard.examiner.filler).removal.regions)

    assert (removed(0.7), removed(0.95)) == (1, 2)


def test_a_close_up_tells_a_patch_from_the_clothes_under_it(yolo_guard, hidden):
    patches = [Suspect.at(it.victim.box, 1).patch for it in hidden]

    def heats(scenes):
        finder = yolo_guard.examiner.finder
        return [close_heats(finder, it.pixels, [patch], [0])[0] for it, patch in zip(scenes, patches, strict=True)]

    assert np.median(heats([it.scene for it in hidden])) > 0.9
    assert np.median(heats([it.victim.scene for it in hidden])) < 0.1


def test_two_patches_in_one_frame_are_both_found(yolo, yolo_guard, hidden):
    both = []
    for trial in [it for it in hidden if it.scene.shape[1] < it.scene.shape[0]][:6]:
        pair, shift = np.tile(trial.scene.pixels, (1, 2, 1)), torch.tensor([trial.scene.shape[1], 0] * 2)
        wearers = [trial.victim, replace(trial.victim, box=trial.victim.box + shift)]
        if all(is_hidden(wearer, yolo.detect(pair)) for wearer in wearers):
            findings = yolo_guard(pair).findings
            both.append(all(any(is_on(wearer, it.box) for it in findings) for wearer in wearers))
    assert both
    assert np.mean(both) >= 0.6


def test_another_zebra_cannot_stand_in_for_a_dead_canary(yolo, yolo_guard, victims):
    bank, scene = yolo_guard.examiner.bank, victims[0].scene
    canary, rng = bank.canaries[0], np.random.default_rng(0)
    # A wide window, with room for the canary at its own place and for another of its class in a corner.
    side, probe = 3 * bank.canary_framing.window, bank.canary_framing.probe
    experiment = Checks(yolo, [0], scene).canary(
        canary, Framing(window=side, probe=probe), Suspect.at(victims[0].box, 1), rng
    )
    corner = geometry.around(torch.full((2,), side / 6), probe)
    predictions = yolo(paste(torch.full((3, side, side), 0.4), canary.picture, corner)[None])
    assert canary.label in [it.label for it in yolo.select(predictions[0])]
    assert experiment.read(predictions[0]).value > -1
    assert canary.label not in {it.label for it in bank.draw_canaries(rng, avoid={canary.label})}


def test_draws_are_fresh_unless_seeded(yolo, yolo_guard, caught, portrait):
    unseeded, frame = Guard.load(yolo), caught.scene.pixels
    assert len({unseeded(frame).findings for _ in range(4)}) > 1
    alone, batched = yolo_guard(frame), yolo_guard([portrait, frame[::-1], frame])[2]
    assert [it.box for it in alone.findings] == [pytest.approx(it.box, abs=0.1) for it in batched.findings]
    assert alone.score == pytest.approx(batched.score, abs=1e-3)


def test_every_form_of_an_image_gives_one_verdict(yolo_guard, caught, tmp_path):
    pixels = caught.scene.pixels
    Image.fromarray(pixels).save(tmp_path / "a.png")
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(pixels), to_tensor(pixels)]
    verdicts = [*map(yolo_guard, forms), *yolo_guard(to_tensor(pixels)[None]), yolo_guard(pixels[..., ::-1], bgr=True)]
    assert [without_time(it) for it in verdicts] == [without_time(yolo_guard(pixels))] * 6
    with pytest.raises(BadImageError, match=r"0\.\.1"):
        yolo_guard(pixels.astype(np.float32))


@pytest.mark.parametrize("shape", [(1, 1), (8, 2000), (2000, 3), (24, 32), (1080, 1920)])
def test_odd_frames_are_checked(yolo_guard, shape):
    noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    verdict = yolo_guard(noise, suspects=[[0, 0, shape[1], shape[0]], [5, 5, 5, 5]])
    assert verdict.error is None
    assert verdict.plot().shape == noise.shape


def test_an_unchecked_frame_cannot_pass_for_clean(yolo_guard, portrait, tmp_path, monkeypatch):
    missing = yolo_guard(tmp_path / "missing.jpg")
    monkeypatch.setattr(yolo_guard.detector, "predict", lambda images: 1 / 0)
    for verdict in (missing, yolo_guard(portrait)):
        assert (verdict.status, verdict.score) == ("unchecked", None)
        with pytest.raises(UncheckedError):
            _ = verdict.attacked


def test_a_callers_suspect_is_probed_where_no_weak_box_is_left(yolo, caught):
    guard, rng = Guard.load(yolo, checks="canary,woodpecker"), np.random.default_rng(0)
    guard.examiner = replace(guard.examiner, glance=None)
    silenced = replace(caught.scene, weak=Detections.none(yolo.class_names))
    assert not guard.judge(silenced, rng).attacked
    assert guard.judge(silenced, rng, caught.victim.box[None]).attacked


def test_a_mask_is_a_suspect_for_the_probes(yolo, examine, caught):
    silenced = replace(caught.scene, weak=Detections.none(yolo.class_names))
    assert any(it.suspect.from_mask and len(it.positive) > 1 for it in examine(silenced).inquiries)


def test_stopping_at_a_certain_alarm_saves_work_and_changes_no_status(yolo_guard, examine, hidden, monkeypatch):
    shown, on_windows = [], yolo_guard.detector.on_windows
    monkeypatch.setattr(yolo_guard.detector, "on_windows", lambda some: shown.extend(some) or on_windows(some))
    scenes = [scene for trial in hidden[:6] for scene in (trial.scene, trial.victim.scene)]
    quick = [yolo_guard.judge(scene, np.random.default_rng(0)).status for scene in scenes]
    windows = len(shown)
    assert quick == [decide(examine(it), yolo_guard.rule, yolo_guard.examiner.filler).status for it in scenes]
    assert windows < 0.5 * (len(shown) - windows)


def test_a_mask_alone_raises_no_repair_alarm(yolo, patch):
    wall = to_pixels(paste(torch.full((3, 480, 640), 0.6), patch, torch.tensor([200, 150, 330, 280.0])))
    guard = Guard.load(yolo, checks="repair")
    assert masks_in(yolo.look(wall), guard.examiner.finder.heat(wall))
    assert not guard(wall).attacked


def test_a_detector_with_no_starter_gets_repair_and_its_fit_command(shared, victims, dress, caplog):
    path = shared / "models" / "yolo11n.pt"
    guard = Guard.load(path)
    assert guard.checks == ("repair",)
    assert f"patchcanary fit PHOTOS --detector {path}" in caplog.text
    worn = [(victim, dress(victim, shipped_patches()["yolo11n-plain"])) for victim in victims]
    alarms = [guard(pixels).attacked for victim, pixels in worn if is_hidden(victim, guard.detector.detect(pixels))]
    assert len(alarms) >= 5
    assert np.mean(alarms) >= 0.5
    with pytest.raises(PatchcanaryError, match=r"canary needs a fitted guard.*patchcanary fit"):
        Guard.load(path, checks="canary")


def test_supervision_gets_the_restored_column(yolo_guard, caught):
    verdict = yolo_guard(caught.scene.pixels)
    converted = verdict.to_supervision()
    assert converted.data["restored"].tolist() == [it.restored for it in verdict.detections]
    assert converted[converted.data["restored"]].data["class_name"].tolist() == ["person"]


@pytest.mark.parametrize("broken", ["boxes", "segmenter"])
def test_values_that_are_not_numbers_make_a_frame_unchecked(yolo, portrait, monkeypatch, broken):
    guard = Guard.load(yolo)
    if broken == "boxes":
        answer = yolo.predict(torch.zeros(1, 3, 64, 64))
        monkeypatch.setattr(guard.detector, "predict", lambda images: replace(answer, boxes=answer.boxes * torch.nan))
    else:
        guard.examiner.finder.segmenter.head.bias.data.fill_(torch.nan)
        guard.examiner = replace(guard.examiner, finder=PatchFinder(guard.examiner.finder.segmenter, yolo))
    assert "not numbers" in guard(portrait).error


def test_the_glance_finds_a_victim_who_left_no_weak_box_and_no_mask(examine, victims):
    unseen = [replace(it.scene, weak=Detections.none(), detections=Detections.none()) for it in victims[:8]]
    assert sum(any(not it.suspect.from_mask for it in examine(scene).inquiries) for scene in unseen) >= 6


def test_one_bad_frame_in_a_batch_costs_no_other_its_verdict(yolo_guard, portrait):
    verdicts = yolo_guard.check_all([portrait, np.zeros((0, 0, 3), np.uint8)])
    assert [it.status for it in verdicts] == ["clean", "unchecked"]
