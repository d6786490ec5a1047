"""One contract, run over every adapter."""

import copy
import errno
import sys
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import references
import torch

from patchcanary import PatchcanaryError
from patchcanary.attacks.reusable.training import Preset, train_patch
from patchcanary.detectors import load_detector
from patchcanary.gradients.forward import predict
from patchcanary.gradients.loop import Budget, Run
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.trials import Victim

SHAPES = {"wide": (1080, 1920), "portrait": (901, 507), "tiny": (90, 76)}


@pytest.fixture(scope="module", params=references.PAIRS)
def pair(request, tmp_path_factory):
    return references.PAIRS[request.param](request.getfixturevalue, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("shape", SHAPES)
def test_detections_are_the_librarys_own(pair, portrait, shape):
    pixels = cv2.resize(
        np.tile(portrait, (1, 2 if shape == "wide" else 1, 1)), SHAPES[shape][::-1], interpolation=cv2.INTER_AREA
    )
    if not pair.is_trained:
        # Seeded weights give near ties, which the last bit of a resized pixel would reorder.
        pixels = pair.detector.resize(pixels)
    boxes, scores, labels = pair.own(pixels)
    found = pair.detector.detect(pixels)
    assert "person" in labels if pair.is_trained else labels
    assert len(found) == len(labels)
    alike = np.array([[detection.label == label for detection in found] for label in labels])
    alike &= np.abs(scores.numpy()[:, None] - found.scores) <= 1e-3
    alike &= np.abs(geometry.clip(boxes.numpy(), *pixels.shape[:2])[:, None] - found.boxes).max(-1) <= 0.5
    assert alike.any(0).all()
    assert alike.any(1).all()


def test_a_batch_changes_no_frames_detections(pair, portrait):
    frames = [portrait[::3, ::3], portrait[::4, ::-2], portrait[::3, ::-3]]
    detector = pair.detector if pair.detector.fixed_shape else pair.detector.with_settings(size=160)
    together, alone = detector.look_at_all(frames)[2].weak, detector.look(frames[2]).weak
    np.testing.assert_allclose(np.sort(together.scores)[-3:], np.sort(alone.scores)[-3:], atol=1e-3)


def test_the_guards_windows_fit(pair):
    answers = pair.detector.on_windows([np.full((*shape, 3), 128, np.uint8) for shape in ((96, 96), (50, 160))])
    assert [answer.scores.shape[1] for answer in answers] == [len(pair.detector.class_names)] * 2


def test_gradients_reach_the_pixels(pair):
    images = torch.rand(2, 3, 100, 130, generator=torch.Generator().manual_seed(0), requires_grad=True)
    predictions = predict(pair.detector, images)
    assert predictions.scores.shape[::2] == (2, len(pair.detector.class_names))
    predictions.scores.amax((1, 2)).add(1e-12).log().sum().backward()
    assert images.grad.isfinite().all()
    assert (images.grad != 0).float().mean() > (0.9 if pair.is_trained else 0)


@pytest.mark.parametrize("pair", ["yolov8n.pt", "rt-detr", "faster r-cnn"], indirect=True)
def test_training_a_patch_changes_neither_the_users_model_nor_ours(pair, portrait):
    scene, detector = pair.detector.look(portrait[::2, ::2]), load_detector(pair.model, device="cpu")
    networks = [pair.model, detector.network]
    before = [copy.deepcopy(network.state_dict()) for network in networks]
    flags = [(weight.requires_grad, weight.stride()) for network in networks for weight in network.parameters()]
    class_id = int(scene.weak.class_ids[scene.weak.scores.argmax()])
    attack = Preset(method="upc", size=32).against(detector, [class_id], portrait)
    victim = Victim(scene, np.float32([0.2, 0.1, 0.8, 0.9]) * np.float32(scene.shape[::-1] * 2), class_id)
    start = attack.patch()
    assert not np.array_equal(train_patch(attack, [victim], Run("", Budget(steps=1))), start)
    for network, state in zip(networks, before, strict=True):
        assert all(torch.equal(value, state[name]) for name, value in network.state_dict().items())
    assert flags == [(weight.requires_grad, weight.stride()) for network in networks for weight in network.parameters()]
    assert np.array_equal(pair.detector.look(portrait[::2, ::2]).detections.scores, scene.detections.scores)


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


@pytest.mark.parametrize(
    ("call", "failure", "name", "cause"),
    [
        ("shutil.copyfile", OSError(errno.ENOSPC, "No space left"), "a.pt", "temporary folder.*No space left.*TMPDIR"),
        ("ultralytics.nn.tasks.torch_safe_load", MemoryError(), "a.pt", "^out of memory$"),
        ("pathlib.Path.read_bytes", MemoryError(), "a.onnx", "^out of memory$"),
    ],
)
def test_a_shortage_is_not_blamed_on_the_weights(tmp_path, monkeypatch, call, failure, name, cause):
    (tmp_path / name).touch()
    monkeypatch.setattr(call, Mock(side_effect=failure))
    with pytest.raises(PatchcanaryError, match=cause):
        load_detector(tmp_path / name)


def test_yolo26_is_guarded_at_the_head_that_ultralytics_would_run(tmp_path, portrait):
    from ultralytics import YOLO

    model = references.seeded_yolo26(portrait)
    model.model.end2end = True  # The predictor pays no heed to this stored flag.
    model.save(path := tmp_path / "m.pt")
    by_default, by_override, by_call = (YOLO(path) for _ in range(3))
    by_override.overrides["nms"] = False
    by_call.predict(portrait, nms=False, imgsz=64, device="cpu", verbose=False)
    assert [load_detector(given).nms_iou for given in (path, by_default, by_override, by_call)] == [
        0.7,
        0.7,
        None,
        None,
    ]


def test_a_checkpoint_with_one_head_has_no_other_to_choose(yolo_path):
    with pytest.raises(PatchcanaryError, match="no NMS-free head"):
        load_detector(yolo_path, head="nms-free")


def test_rf_detr_is_resized_as_its_processor_does(portrait):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    backbone = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "out_indices": [1]}
    config = transformers.RfDetrConfig(backbone_config=transformers.RfDetrDinov2Config(**backbone), decoder_layers=1)
    resized = load_detector(transformers.RfDetrForObjectDetection(config), size=150).resize(portrait)
    processor = transformers.RfDetrImageProcessor(size={"height": 150, "width": 128}, do_normalize=False)
    wanted = 255 * processor(portrait, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
    np.testing.assert_allclose(resized, wanted, atol=1.1)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics.nn.tasks", None)
    (tmp_path / "model.pt").touch()
    with pytest.raises(PatchcanaryError, match=r'pip install "\.\[ultralytics\]"'):
        load_detector(tmp_path / "model.pt")


def test_classes_match_by_name(detr):
    assert detr.class_ids(["Person", "zebra"]) == [1, 24]
    with pytest.raises(PatchcanaryError, match=r"no class 'persn'.*person"):
        detr.class_ids(["persn"])


def test_weights_load_from_any_path(yolo_path, tmp_path):
    (tmp_path / "o'brien é.PT").write_bytes(yolo_path.read_bytes())
    assert load_detector(tmp_path / "o'brien é.PT").class_names[0] == "person"
