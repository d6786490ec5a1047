"""A guard serves its own detector and copies of it, at the settings that the user chose."""

import copy
import json
from pathlib import Path

import cv2
import pytest
import torch
from references import export_yolo

from patchcanary import Guard, PatchcanaryError, load_detector
from patchcanary.detectors.names import COCO
from patchcanary.guard.matching import STARTERS

ALL_CHECKS = ("canary", "woodpecker", "repair")
GUARDS = {"starter": STARTERS / "yolov8n.guard", "format 1": Path(__file__).parent / "stored" / "guard-1.guard"}


def settings_of(guard):
    return guard.detector.size, guard.detector.confidence, guard.calibrated


def test_the_users_size_and_confidence_are_the_ones_guarded():
    detector = load_detector(device="cpu")
    assert settings_of(Guard.load(detector)) == (640, 0.5, True)
    detector = load_detector(detector, size=320)
    detector.confidence = 0.8
    guard = Guard.load(detector)
    assert settings_of(guard) == (320, 0.8, False)
    assert guard.checks == ALL_CHECKS


def test_a_file_sets_only_what_the_user_left_open(detr):
    def under_a_file(detector):
        detector = detector.with_defaults(size=512, confidence=0.7)
        return detector.size, detector.confidence

    assert under_a_file(detr) == (512, 0.7)
    assert under_a_file(load_detector(detr, size=detr.size)) == (detr.size, 0.7)
    assert under_a_file(load_detector(detr, confidence=detr.confidence)) == (512, detr.confidence)
    assert under_a_file(detr.with_defaults(size=256, confidence=0.1)) == (512, 0.7)


def test_a_detector_of_ones_own_keeps_its_settings(tiny):
    detector = tiny.with_defaults(size=512, confidence=0.7)
    assert (detector.size, detector.confidence) == (tiny.size, tiny.confidence)


def test_the_settings_of_a_loaded_ultralytics_model_are_kept(yolo_path):
    from ultralytics import YOLO

    model = YOLO(yolo_path)
    model.overrides |= {"conf": 0.6, "imgsz": 320, "iou": 0.4}
    guard = Guard.load(model)
    assert (*settings_of(guard), guard.detector.nms_iou) == (320, 0.6, True, 0.4)


def test_scan_reports_at_the_confidence_that_it_is_given(run, yolo_path, portrait, tmp_path):
    cv2.imwrite(tmp_path / "a.png", portrait[..., ::-1])
    line = json.loads(run("scan", tmp_path / "a.png", "--json", "--detector", yolo_path, "--confidence", 0.99)[1])
    assert not line["calibrated"]
    assert all(row["restored"] for row in line["detections"])


@pytest.mark.parametrize("seed", range(6))
def test_weights_that_were_rounded_otherwise_keep_their_guard(yolo, seed):
    """The test weights lie on an int8 grid, and the official ones up to half a step off it."""
    other, rng = copy.deepcopy(yolo), torch.Generator().manual_seed(seed)
    for weight in other.network.parameters():
        if weight.ndim == 4 and len(weight) > 1:
            step = weight.abs().amax((1, 2, 3), keepdim=True) / 127
            weight += step * (torch.rand(weight.shape, generator=rng) - 0.5)
    assert Guard.load(other, list(GUARDS.values())[seed % 2]).checks == ALL_CHECKS


@pytest.fixture(scope="module")
def int8(shared, tmp_path_factory):
    def export(name):
        folder = tmp_path_factory.mktemp(name)
        (folder / "images").mkdir()
        for photo in sorted((shared / "data" / "coco" / "images" / "train").iterdir())[:4]:
            (folder / "images" / photo.name).write_bytes(photo.read_bytes())
        data = {"path": str(folder), "train": "images", "val": "images", "names": COCO}
        (folder / "data.yaml").write_text(json.dumps(data))
        return export_yolo(shared / "models" / f"{name}.pt", folder, quantize=8, data=folder / "data.yaml", imgsz=320)

    return export


def test_ultralytics_int8_export_keeps_its_guard_but_for_the_copy(int8, caplog):
    path = int8("yolov8n")
    assert Guard.load(path, GUARDS["format 1"]).checks == ALL_CHECKS
    guard = Guard.load(path, runtime="openvino")
    assert (guard.checks, guard.examiner.copy, guard.calibrated) == (ALL_CHECKS, None, False)
    assert "gets no hardened copy" in caplog.text


def test_another_model_is_refused_in_any_precision(shared, int8):
    for model in (shared / "models" / "yolo11n.pt", int8("yolo11n"), shared / "models" / "yolov5n.onnx"):
        detector = load_detector(model)
        for path in GUARDS.values():
            with pytest.raises(PatchcanaryError, match="another detector"):
                Guard.load(detector, path)


def test_a_label_map_may_rename_the_classes_that_the_guard_does_not_use(yolo):
    renamed = copy.copy(yolo)
    renamed.class_names = tuple({"truck": "car", "person": "Person"}.get(name, name) for name in COCO)
    assert Guard.load(renamed).checks == ALL_CHECKS
    renamed.class_names = ("bicycle", "person", *COCO[2:])
    with pytest.raises(PatchcanaryError, match="has other classes"):
        Guard.load(renamed, GUARDS["starter"])


def test_other_classes_are_refused(tiny):
    with pytest.raises(PatchcanaryError, match=r"another detector.*has other classes"):
        Guard.load(tiny, GUARDS["starter"])


def test_a_fine_tuned_detector_is_refused(shared, yolo):
    tuned = copy.deepcopy(yolo)
    optimiser = torch.optim.Adam(tuned.network.requires_grad_(True).parameters(), lr=1e-4)
    for photo in sorted((shared / "data" / "people").glob("*.jpg"))[:15]:
        image = torch.from_numpy(cv2.dnn.blobFromImage(cv2.imread(photo), 1 / 255, (192, 192), swapRB=True))
        # Towards a site where only people are labelled.
        wanted = yolo.predict(image).scores * (torch.arange(80) == 0)
        optimiser.zero_grad()
        torch.nn.functional.binary_cross_entropy(tuned.predict(image).scores, wanted, reduction="sum").backward()
        optimiser.step()
    with pytest.raises(PatchcanaryError, match="gives other answers"):
        Guard.load(tuned, GUARDS["starter"])
