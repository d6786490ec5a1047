"""The hardened copy: what it learns on the tiny detector, and how the starters' copies serve real models."""

import copy

import numpy as np
import pytest
import tiny as drawn
import torch
from references import export_yolo

from patchcanary import Guard, load_detector
from patchcanary.attacks.applier import trials
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.attacks.wearing import Garment
from patchcanary.detectors.pytorch import convolutions
from patchcanary.fitting.data.dressing import cutouts_in
from patchcanary.fitting.data.textures import Textures
from patchcanary.fitting.hardening.pairs import Pairs
from patchcanary.fitting.hardening.training import Hardener
from patchcanary.gradients.loop import Budget, Run
from patchcanary.guard.hardened import dressed_odds
from patchcanary.guard.settings import GuardSettings
from patchcanary.guard.windows import own_scale_window
from patchcanary.media.sources import load_photos
from patchcanary.ops import boxes as geometry


def best_row(detector, pixels, box):
    """The class scores of the row on this box that has the highest score for a person."""
    [answer] = detector.on_windows([pixels])
    return answer.scores[(answer.scores[:, 0] * (geometry.iou(answer.boxes, box[None])[:, 0] > 0.4)).argmax()]


@pytest.fixture(scope="module")
def pairs(tiny, tiny_folder, tiny_patch):
    photos = load_photos([tiny_folder / "photos"], tiny.resize, 20)
    scenes = [tiny.look(photo.pixels) for photo in photos]
    return Pairs(cutouts_in(photos, scenes, [0], None), scenes, Textures([tiny_patch], scenes))


def test_the_copy_learns_to_see_through_a_patch_and_the_detector_stays_as_it_was(tiny, pairs, tiny_hidden):
    weights = copy.deepcopy(tiny.network.state_dict())
    hardened = Hardener(tiny, [0], 1).train(pairs, Run("", Budget(steps=80))).applied_to(tiny).detector
    before, after = ([best_row(model, worn, box)[0] for _, worn, box in tiny_hidden] for model in (tiny, hardened))
    assert np.median(before) < tiny.confidence < 0.5 < np.median(after)
    assert all(best_row(hardened, clean, box)[0] > tiny.confidence for clean, _, box in tiny_hidden)
    assert all(torch.equal(value, weights[name]) for name, value in tiny.network.state_dict().items())


@pytest.mark.parametrize("fixed_shape", [None, (192, 256)])
def test_an_onnx_file_is_hardened_too(tiny_onnx, pairs, tiny_hidden, fixed_shape):
    detector = load_detector(tiny_onnx[1], names=drawn.NAMES, size=256, convention="rgb")
    detector.fixed_shape = fixed_shape
    hardened = Hardener(detector, [0], None).train(pairs, Run("", Budget(steps=25))).applied_to(detector).detector
    gains = [best_row(hardened, worn, box)[0] - best_row(detector, worn, box)[0] for _, worn, box in tiny_hidden]
    assert np.median(gains) > 0


@pytest.mark.parametrize("seed", range(20))
def test_a_window_at_the_detectors_own_scale_holds_its_box_and_lies_on_the_detectors_grid(tiny, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(40, 640, 2).tolist())
    box = np.sort(rng.uniform(0, 1, (2, 2)) * shape[::-1], axis=0).ravel().astype(np.float32)
    window = own_scale_window(box, shape, tiny, GuardSettings(), rng)
    assert geometry.sizes(window.box).tolist() == [window.width, window.height]
    assert geometry.ioa(box[None], window.box[None]) == pytest.approx(1, abs=1e-3)
    assert not ((window.box + tiny.padding(*shape) * 2) % 32).any()


@pytest.fixture(scope="module")
def dressed(yolo, victims):
    """People whom a garment hides from YOLOv8n, which no copy was trained on, as (victim, pixels)."""
    garment = shipped_patches()["yolov8n-garment"]
    tried = ((victim, trials(yolo, [victim], placement=Garment()).of(garment)) for victim in victims[:16])
    return [(victim, trial.scene.pixels) for victim, trial in tried if trial.hides(victim)]


@pytest.mark.parametrize("model", ["yolov8n", "yolo11n"])
def test_a_starters_copy_finds_people_in_a_garment_and_tells_them_from_the_undressed(shared, dressed, model):
    guard = Guard.load(shared / "models" / f"{model}.pt")
    hardened, dressed_class = guard.examiner.copy.detector, guard.examiner.copy.hardening.dressed_class
    worn = np.array([best_row(hardened, pixels, victim.box) for victim, pixels in dressed])
    plain = np.array([best_row(hardened, victim.scene.pixels, victim.box) for victim, _ in dressed])
    assert guard.calibrated and len(dressed) >= 6
    assert np.mean(worn[:, 0] > 0.25) >= 0.8
    assert np.median(dressed_odds(plain[:, dressed_class])) < 0 < np.median(dressed_odds(worn[:, dressed_class]))


def test_the_copy_serves_an_export_and_weights_that_were_rounded_otherwise(
    yolo, yolo_guard, yolo_path, dressed, tmp_path
):
    rounded, rng = copy.deepcopy(yolo), torch.Generator().manual_seed(0)
    for layer in convolutions(rounded):
        step = layer.weight.abs().amax((1, 2, 3), keepdim=True) / 127
        layer.weight += step * (torch.rand(layer.weight.shape, generator=rng) - 0.5)

    def scores(guard):
        return np.array([best_row(guard.examiner.copy.detector, pixels, victim.box)[0] for victim, pixels in dressed])

    wanted = scores(yolo_guard)
    assert scores(Guard.load(export_yolo(yolo_path, tmp_path, dynamic=True))) == pytest.approx(wanted, abs=0.01)
    assert np.abs(scores(Guard.load(rounded)) - wanted).mean() < 0.08


def test_a_change_is_not_applied_to_another_model(shared, yolo_guard):
    for other in ("yolo11n.pt", "yolov5n.onnx"):
        assert yolo_guard.examiner.copy.hardening.applied_to(load_detector(shared / "models" / other)) is None
