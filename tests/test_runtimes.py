"""ONNX files that need telling, other runtimes, and inputs of a fixed shape."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from references import Layout, export_yolo, write_graph

from patchcanary import Guard, PatchcanaryError, load_detector
from patchcanary.detectors import loading
from patchcanary.detectors.names import read_names
from patchcanary.evaluation.protocol import is_on
from patchcanary.ops import boxes as geometry
from patchcanary.ops.packing import pack


@pytest.fixture(scope="module")
def fixed(yolo_path, tmp_path_factory):
    return export_yolo(yolo_path, tmp_path_factory.mktemp("export"))


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_runtime_gives_pytorchs_verdicts(yolo, yolo_guard, hidden, runtime):
    guard = Guard.load(yolo, runtime=runtime, seed=0)
    frames = [scene.pixels for trial in hidden[:2] for scene in (trial.scene, trial.victim.scene)]
    assert guard.detector.runtime == runtime
    assert [it.score for it in guard(frames)] == pytest.approx([it.score for it in yolo_guard(frames)], abs=0.02)


def test_a_guard_serves_the_fixed_export_for_one_more_pass_at_most(fixed, hidden):
    guard, calls = Guard.load(fixed, seed=0), []
    run = guard.detector.run
    guard.detector.run = lambda images: calls.append(len(images)) or run(images)
    assert guard.checks == ("canary", "woodpecker", "repair")
    assert (guard(np.full((480, 640, 3), 120, np.uint8)).status, calls) == ("clean", [1])
    found = [any(is_on(it.victim, each.box) for each in guard(it.scene.pixels).findings) for it in hidden[:6]]
    assert sum(found) >= 5
    assert sum(calls) == 1 + 2 * 6
    with pytest.raises(PatchcanaryError, match="export it again at 320"):
        load_detector(guard.detector, size=320)


def test_a_suspect_whose_experiments_found_no_room_counts_as_skipped(yolo, hidden):
    cramped = yolo.with_settings()
    cramped.fixed_shape = 320, 416
    guard, scene = Guard.load(yolo), hidden[0].scene
    guard.examiner = replace(guard.examiner, detector=cramped)
    wary = replace(guard.rule, scale=guard.rule.scale.model_copy(update={"doubt": -99}), threshold=99)
    [it] = guard.examiner.examine_all([scene], [np.random.default_rng(0)], [torch.zeros(0, 4)], wary)
    unfinished = [each for each in it.inquiries if wary.next_steps(each)]
    assert it.suspects_skipped >= len(unfinished) > 0


def test_half_precision_is_on_request_and_only_where_it_is_real(yolo, portrait, monkeypatch, caplog):
    monkeypatch.setattr(loading, "has_half", lambda *_: False)
    assert not load_detector(yolo, half=True).half
    assert "float32" in caplog.text
    monkeypatch.setattr(loading, "has_half", lambda *_: True)
    half, full = (load_detector(yolo, half=it, size=96).detect(portrait).scores[0] for it in (True, False))
    assert 0 < abs(half - full) < 0.05


def test_openvino_is_imported_without_its_telemetry(shared):
    code = (
        "import sys; from patchcanary import load_detector; load_detector(sys.argv[1], runtime='openvino');"
        "sys.exit(any(name.startswith('openvino_telemetry') and module for name, module in sys.modules.items()))"
    )
    assert subprocess.run([sys.executable, "-c", code, shared / "models" / "yolox_nano.onnx"]).returncode == 0


def test_an_export_with_nms_is_refused_with_the_command_that_works(yolo_path, tmp_path):
    with pytest.raises(PatchcanaryError, match=r"NMS built in.*yolo export model=MODEL\.pt format=onnx"):
        load_detector(export_yolo(yolo_path, tmp_path, nms=True, imgsz=64))


class Rows(torch.nn.Module):
    def forward(self, images):
        return (images.flatten(1)[:, :1800].view(1, 300, 6) * 0).long().float()


def test_what_a_file_does_not_tell_is_asked_for(tmp_path):
    rows = write_graph(Rows(), (1, 3, 64, 64), tmp_path / "rows.onnx")
    region = write_graph(Layout("v2", classes=2), (1, 3, 64, 64), tmp_path / "region.onnx")
    (tmp_path / "bad.onnx").write_bytes(region.read_bytes()[:99])
    for path, options, advice in [
        (rows, {}, "ambiguous: pass --head nms-free"),
        (rows, {"head": "yolo26"}, "pass --names"),
        (region, {"head": "yolox"}, "not the output of a yolox head"),
        (region, {}, "pass --names"),
        (region, {"names": "a,b,c"}, "has 2 classes, and 3 names"),
        (region, {"names": "a,b"}, "--anchors"),
        (tmp_path / "bad.onnx", {}, "damaged"),
    ]:
        with pytest.raises(PatchcanaryError, match=advice):
            load_detector(path, **options)
    assert load_detector(region, names="a,b", anchors=[1, 2] * 5).class_names == ("a", "b")
    with pytest.raises(PatchcanaryError, match=r"cannot be differentiated.*checkpoint"):
        load_detector(rows, head="yolo26", names="a,")(torch.zeros(1, 3, 64, 64, requires_grad=True))


def test_an_operator_that_pytorch_lacks_points_to_the_checkpoint(tmp_path):
    graph = onnx.load(write_graph(Layout("v2"), (1, 3, 64, 64), tmp_path / "a.onnx"))
    next(node for node in graph.graph.node if node.op_type == "AveragePool").op_type = "LpPool"
    for node in (node for node in graph.graph.node if node.op_type == "LpPool"):
        kept = [it for it in node.attribute if it.name in ("kernel_shape", "strides")]
        node.ClearField("attribute")
        node.attribute.extend(kept)
    onnx.save(graph, tmp_path / "a.onnx")
    with pytest.raises(PatchcanaryError, match=r"cannot be differentiated.*checkpoint"):
        load_detector(tmp_path / "a.onnx")(torch.zeros(1, 3, 64, 64, requires_grad=True))


def test_names_are_read_as_people_save_them(tmp_path):
    (path := tmp_path / "names.txt").write_bytes("\ufeffperson \r\nhard hat\r\n\r\n".encode())
    assert read_names(str(path)) == read_names("person, hard hat") == ["person", "hard hat"]
    for content, cause in ((b"a\n\nb", "name 2"), ("a\nb".encode("utf-16"), "not UTF-8")):
        path.write_bytes(content)
        with pytest.raises(PatchcanaryError, match=cause):
            read_names(str(path))


def test_packed_tiles_stay_on_their_sheet_and_apart():
    rng = np.random.default_rng(0)
    for _ in range(50):
        canvas, shapes = tuple(32 * rng.integers(6, 21, 2)), rng.integers(1, 192, (rng.integers(1, 30), 2)).tolist()
        places = torch.tensor(pack(shapes, canvas))
        boxes = torch.cat([places[:, 1:], places[:, 1:] + torch.tensor(shapes)], 1)
        assert (boxes[:, 2:] <= torch.tensor(canvas)).all()
        assert (geometry.iou(boxes, boxes).gt(0) & (places[:, :1] == places[:, 0])).sum() == len(shapes)
    assert {place[0] for place in pack([(160, 160)] * 4 + [(96, 96)] * 7, (416, 416))} == {0}


def test_a_crowd_has_a_bounded_cost(yolo, examine, portrait):
    scene = yolo.look(portrait[:, :1].repeat(512, 1))
    decoys = geometry.around(torch.cartesian_prod(*[torch.arange(40.0, 500, 60)] * 2), 50.0)
    tried = [examine(scene, seed, decoys) for seed in (0, 1)]
    assert all(len(it.inquiries) <= 11 and it.suspects_skipped >= 53 for it in tried)
    assert len({tuple(each.suspect.box.tolist()) for it in tried for each in it.inquiries}) > len(tried[0].inquiries)
