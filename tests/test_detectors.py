"""One contract, run over every adapter."""

import copy
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from patchcanary import PatchcanaryError
from patchcanary.attacks.advpatch import AdvPatch
from patchcanary.attacks.training import train_patch
from patchcanary.core.training import Budget, Run
from patchcanary.detectors import DEFAULT_DETECTOR, load_detector

SHAPES = {"square": (500, 500), "wide": (1080, 1920), "portrait": (901, 507), "tiny": (90, 76)}


def ultralytics_pair(path):
    from ultralytics import YOLO

    model = YOLO(path)

    def own(pixels):
        boxes = model.predict(pixels[..., ::-1], device="cpu", verbose=False)[0].boxes
        return boxes.xyxy, boxes.conf, [model.names[int(index)] for index in boxes.cls]

    return SimpleNamespace(model=model, own=own, detector=load_detector(path, device="cpu"))


def detr_pair(detector):
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained(DEFAULT_DETECTOR)
    processor = AutoImageProcessor.from_pretrained(DEFAULT_DETECTOR, size={"shortest_edge": 640, "longest_edge": 640})

    @torch.no_grad()
    def own(pixels):
        output = model(**processor(pixels, return_tensors="pt"))
        [found] = processor.post_process_object_detection(output, target_sizes=[pixels.shape[:2]])
        order = found["scores"].argsort(descending=True)
        labels = [model.config.id2label[int(index)] for index in found["labels"][order]]
        return found["boxes"][order], found["scores"][order], labels

    return SimpleNamespace(model=model, own=own, detector=detector)


@pytest.fixture(scope="module", params=["yolov8n", "yolo11n", "detr"])
def pair(request):
    if request.param == "detr":
        return detr_pair(request.getfixturevalue("detr"))
    return ultralytics_pair(request.getfixturevalue("shared") / "models" / f"{request.param}.pt")


@pytest.mark.parametrize("shape", SHAPES)
def test_detections_are_the_librarys_own(pair, portrait, shape):
    pixels = cv2.resize(
        np.tile(portrait, (1, 2 if shape == "wide" else 1, 1)), SHAPES[shape][::-1], interpolation=cv2.INTER_AREA
    )
    boxes, scores, labels = pair.own(pixels)
    found = pair.detector.detect(pixels)
    assert "person" in labels
    assert [it.label for it in found] == labels
    torch.testing.assert_close(found.scores, scores, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.boxes, boxes, atol=0.5, rtol=0)


def test_gradients_reach_the_pixels(pair):
    images = torch.rand(2, 3, 100, 130, requires_grad=True)
    predictions = pair.detector(images)
    assert predictions.scores.shape[::2] == (2, len(pair.detector.class_names))
    predictions.scores[..., pair.detector.class_ids(["person"])].amax(1).log().sum().backward()
    assert images.grad.isfinite().all()
    assert (images.grad != 0).float().mean() > 0.9


def test_training_a_patch_changes_neither_the_users_model_nor_ours(pair, portrait):
    pair.own(portrait.copy())
    pair.model.train() if "Detr" in type(pair.model).__name__ else None
    detector = load_detector(pair.model, device="cpu")
    networks = (pair.model, detector.network)
    before = [copy.deepcopy(network.state_dict()) for network in networks]
    flags = [(it.requires_grad, it.stride()) for it in pair.model.parameters()]
    person = detector.class_ids(["person"])
    attack = AdvPatch().against(detector, person)
    start = attack.patch().detach()
    patch = train_patch(attack, detector.look(portrait).victims(person), Run("", Budget(steps=2)))
    pair.model.eval()
    assert not torch.equal(patch, start)
    for network, state in zip(networks, before, strict=True):
        assert all(torch.equal(value, state[name]) for name, value in network.state_dict().items())
    assert flags == [(it.requires_grad, it.stride()) for it in pair.model.parameters()]


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Payload()}, tmp_path / "model.pt")
    with pytest.raises(PatchcanaryError, match="not a plain Ultralytics checkpoint"):
        load_detector(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_weights_are_never_fetched_or_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PatchcanaryError, match="does not exist"):
        load_detector("yolov8n.pt")
    (tmp_path / "yolov8n.pt").write_bytes(b"")
    with pytest.raises(PatchcanaryError, match="damaged"):
        load_detector("yolov8n.pt")
    assert (tmp_path / "yolov8n.pt").exists()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics.nn.tasks", None)
    (tmp_path / "model.pt").touch()
    with pytest.raises(PatchcanaryError, match=r'pip install "\.\[ultralytics\]"'):
        load_detector(tmp_path / "model.pt")


def test_an_unusable_device_is_an_error():
    with pytest.raises(PatchcanaryError, match="--device cpu"):
        load_detector(device="cuda:99")


def test_classes_match_by_name(detr):
    assert detr.class_ids(["Person", "zebra"]) == [1, 24]
    with pytest.raises(PatchcanaryError, match=r"no class 'persn'.*person"):
        detr.class_ids(["persn"])


def test_weights_load_from_any_path(yolo_path, tmp_path):
    (tmp_path / "o'brien é.PT").write_bytes(yolo_path.read_bytes())
    assert load_detector(tmp_path / "o'brien é.PT").class_names[0] == "person"
