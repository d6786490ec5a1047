"""The guard by its effects on the tiny detector, which has no starter. `test_starter.py` has the probes."""

from dataclasses import replace

import numpy as np
import pytest
import tiny as drawn
import torch
from PIL import Image

from patchcanary import BadImageError, Detections, Guard, PatchcanaryError, Scene, UncheckedError
from patchcanary.gradients.tensors import to_tensor
from patchcanary.guard.settings import GuardSettings
from patchcanary.guard.suspects import Frame, find_suspects
from patchcanary.ops import boxes as geometry
from patchcanary.repair.segmenter import Segmenter


@pytest.fixture
def guard(tiny):
    return Guard.load(tiny, seed=0)


@pytest.fixture(scope="module")
def attacked(tiny, tiny_hidden):
    """An attacked picture that the guard is sure of, and its victim's box."""
    guard = Guard.load(tiny, seed=0)
    return max(((pixels, box) for _, pixels, box in tiny_hidden[:8]), key=lambda case: guard(case[0]).score)


def without_time(verdict):
    return verdict.to_dict() | {"ms": None, "source": None}


def boxes_on(box, detections):
    return int((geometry.iou(detections.only([0]).boxes, box[None]) >= 0.5).sum())


def with_settings(guard, **sections):
    guard.examiner = replace(guard.examiner, settings=guard.settings.changed(**sections))
    return guard


def test_the_patch_hides_and_the_guard_alarms_and_gives_one_box_back(guard, tiny_hidden):
    assert len(tiny_hidden) >= 8
    verdicts = [(guard(pixels), box) for _, pixels, box in tiny_hidden]
    assert np.mean([verdict.attacked for verdict, _ in verdicts]) >= 0.8
    assert np.mean([boxes_on(box, verdict.detections) == 1 for verdict, box in verdicts]) >= 0.75
    assert max(len(verdict.findings) for verdict, _ in verdicts) == 1
    assert all(verdict.attacked == (verdict.score > 0.5) for verdict, _ in verdicts)


def test_a_clean_frame_keeps_the_detectors_own_detections(tiny, guard, tiny_hidden):
    for clean, _, box in tiny_hidden:
        for pixels in (clean, drawn.wear(clean, box, np.full((4, 4, 3), 128, np.uint8))):
            verdict = guard(pixels)
            assert (verdict.status, verdict.findings, verdict.repaired) == ("clean", (), None)
            assert list(verdict.detections) == list(tiny.detect(pixels))


def test_someone_who_is_found_with_no_cause_is_given_back_as_missed(guard, tiny_hidden):
    guard.rule = replace(guard.rule, threshold=99)
    verdicts = [(guard(pixels), box) for _, pixels, box in tiny_hidden]
    assert not any(verdict.attacked or boxes_on(box, verdict.detections) for verdict, box in verdicts)
    assert np.mean([boxes_on(box, verdict.missed) == 1 for verdict, box in verdicts]) >= 0.6
    assert {missed["label"] for verdict, _ in verdicts for missed in verdict.to_dict()["missed"]} == {"person"}


@pytest.mark.parametrize("factor", [1, 3])
def test_repair_changes_only_the_patch_at_any_size(tiny, guard, attacked, factor):
    pixels, box = attacked
    source = pixels.repeat(factor, 0).repeat(factor, 1)
    verdict = guard(source)
    changed = (verdict.repaired != source).any(2)[::factor, ::factor]
    truth = drawn.wear(np.zeros_like(pixels), box, np.ones((4, 4, 3), np.uint8)).any(2)
    assert changed[truth].mean() > 0.8
    assert changed.sum() < 1.7 * truth.sum()
    assert boxes_on(box * factor, verdict.detections) == 1
    assert boxes_on(box * factor, tiny.detect(verdict.repaired))


def test_two_wearers_are_two_findings(guard, tiny_patch):
    pixels, rng = drawn.background(np.random.default_rng(3)), np.random.default_rng(0)
    boxes = [np.float32(drawn.draw_person(pixels, left, 40, 120, rng)) for left in (50, 130)]
    for box in boxes:
        pixels = drawn.wear(pixels, box, tiny_patch)
    verdict = guard(pixels)
    assert len(verdict.findings) == 2
    assert [boxes_on(box, verdict.detections) for box in boxes] == [1, 1]


def test_a_little_person_in_the_patch_does_not_excuse_it(tiny, guard, attacked):
    pixels, box = attacked
    little = geometry.around(geometry.centres(box), geometry.sizes(box) / 4)
    scene = replace(tiny.look(pixels), detections=Detections.of([little], [0.6], [0], tiny.class_names))
    verdict = guard.judge(scene, np.random.default_rng(0))
    assert (verdict.attacked, boxes_on(box, verdict.detections)) == (True, 1)


def test_every_suspect_is_examined_and_a_frame_past_the_limit_is_unchecked(guard, attacked):
    pixels, box = attacked
    decoys = [[x, y, x + 14, y + 42] for x in range(0, 240, 16) for y in (0, 48, 96, 144)]
    verdict = guard(pixels, suspects=decoys)
    assert (verdict.attacked, verdict.suspects_skipped, boxes_on(box, verdict.detections)) == (True, 0, 1)
    assert "over the limit of 20" in with_settings(guard, suspects={"limit": 20})(pixels, suspects=decoys).error


@pytest.mark.parametrize("source", ["masks", "search", "the caller"])
def test_each_source_of_suspects_finds_a_victim_alone(guard, tiny_hidden, source):
    with_settings(guard, suspects={name: name == source for name in ("weak_boxes", "masks", "search")})
    verdicts = [
        (guard(image, suspects=[box] if source == "the caller" else None), box) for _, image, box in tiny_hidden
    ]
    assert any(boxes_on(box, verdict.detections) + boxes_on(box, verdict.missed) for verdict, box in verdicts)


def scene_with(weak, seen=()):
    def detections(rows):
        rows = np.float32(rows).reshape(-1, 6)
        return Detections.of(rows[:, :4], rows[:, 4], rows[:, 5], ("person", "dog"))

    pixels = np.zeros((480, 640, 3), np.uint8)
    return Scene(pixels, detections(seen), detections([*weak, *seen]), pixels)


def test_weak_boxes_that_no_detection_of_their_class_explains_vote_for_a_suspect():
    victim = [[100, 100, 200, 400, 0.15, 0], [120, 100, 220, 400, 0.05, 0]]
    part, speck = [410, 110, 490, 200, 0.2, 0], [0, 0, 9, 60, 0.2, 0]
    faint, dog = [0, 300, 90, 400, 0.005, 0], [250, 0, 350, 99, 0.2, 1]
    seen = [[400, 100, 500, 400, 0.9, 0], [100, 100, 200, 400, 0.8, 1]]
    frame = Frame(scene_with([*victim, part, speck, faint, dog], seen), [0], GuardSettings(), np.random.default_rng(0))
    [suspect] = find_suspects(frame)
    assert suspect.box.tolist() == pytest.approx([105, 100, 205, 400])


def test_draws_are_fresh_unless_seeded(tiny, guard, attacked):
    unseeded, frame = Guard.load(tiny), attacked[0]
    assert len({unseeded(frame).candidates for _ in range(4)}) > 1
    alone, batched = guard(frame), guard([frame[:100], frame[::-1], frame])[2]
    expected = [pytest.approx(finding.box, abs=0.1) for finding in batched.findings]
    assert [finding.box for finding in alone.findings] == expected
    assert alone.score == pytest.approx(batched.score, abs=1e-3)


def test_every_form_of_an_image_gives_one_verdict(guard, attacked, tmp_path):
    pixels = attacked[0]
    Image.fromarray(pixels).save(tmp_path / "a.png")
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(pixels), to_tensor(pixels)]
    verdicts = [*map(guard, forms), *guard(to_tensor(pixels)[None]), guard(pixels[..., ::-1], bgr=True)]
    assert [without_time(verdict) for verdict in verdicts] == [without_time(guard(pixels))] * 6
    with pytest.raises(BadImageError, match=r"0\.\.1"):
        guard(pixels.astype(np.float32))
    with pytest.raises(PatchcanaryError, match="four numbers"):
        guard(pixels, suspects=np.ones((2, 6)))


@pytest.mark.parametrize("shape", [(1, 1), (8, 2000), (2000, 3), (24, 32), (1080, 1920)])
def test_odd_frames_are_checked(guard, shape):
    noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    verdict = guard(noise, suspects=torch.tensor([[0, 0, shape[1], shape[0]], [5, 5, 5, 5]]))
    assert verdict.error is None
    assert verdict.plot().shape == noise.shape


def test_an_unchecked_frame_cannot_pass_for_clean(guard, attacked, tmp_path, monkeypatch):
    missing = guard(tmp_path / "missing.jpg")
    monkeypatch.setattr(guard.detector, "predict", lambda images: 1 / 0)
    for verdict in (missing, guard(attacked[0])):
        assert (verdict.status, verdict.score) == ("unchecked", None)
        with pytest.raises(UncheckedError):
            _ = verdict.attacked


@pytest.mark.parametrize("broken", ["boxes", "segmenter"])
def test_values_that_are_not_numbers_make_a_frame_unchecked(tiny, guard, attacked, monkeypatch, broken):
    if broken == "boxes":
        answer = tiny.predict(torch.zeros(1, 3, 64, 64))
        monkeypatch.setattr(guard.detector, "predict", lambda images: replace(answer, boxes=answer.boxes * torch.nan))
    else:
        weights = guard.examiner.segmenter.weights
        arrays = weights.arrays | {"head.bias": weights.arrays["head.bias"] * np.nan}
        guard.examiner = replace(guard.examiner, segmenter=Segmenter(replace(weights, arrays=arrays)))
    assert "not numbers" in guard(attacked[0]).error


def test_one_bad_frame_in_a_batch_costs_no_other_its_verdict(guard):
    verdicts = guard.check_all([drawn.photo(0)[0], np.zeros((0, 0, 3), np.uint8)])
    assert [verdict.status for verdict in verdicts] == ["clean", "unchecked"]


def test_a_detector_with_no_starter_gets_repair_and_says_that_it_is_not_calibrated(tiny, attacked, caplog):
    guard = Guard.load(tiny)
    assert (guard.checks, guard(attacked[0]).to_dict()["calibrated"]) == (("repair",), False)
    assert "No starter guard matches" in caplog.text
    with pytest.raises(PatchcanaryError, match="canary needs a fitted guard"):
        Guard.load(tiny, checks="canary")


def test_supervision_gets_the_restored_column(guard, attacked):
    verdict = guard(attacked[0])
    converted = verdict.to_supervision()
    assert converted.data["restored"].tolist() == [detection.restored for detection in verdict.detections]
    assert converted[converted.data["restored"]].data["class_name"].tolist() == ["person"]
