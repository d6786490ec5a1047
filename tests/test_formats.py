"""TFLite and OpenVINO files, and exports with NMS built in. Frigate's models are among them."""

import json
import shlex
import shutil

import cv2
import numpy as np
import pytest
import tiny as drawn
import torch
import torchvision
from references import write_graph

from patchcanary import Guard, Monitor, PatchcanaryError, load_detector
from patchcanary.detectors import formats, runtimes
from patchcanary.detectors.names import COCO
from patchcanary.media.sources import timed_frames
from patchcanary.ops import boxes as geometry

NAMES = ["walker", "zebra", "ball"]
"""The tiny detector knows drawn people only, so a class `person` would fail the test photo."""


class WithNms(torch.nn.Module):
    """The tiny detector with its own threshold and NMS, in the layout and colour order of another family's export."""

    def __init__(self, network, layout):
        super().__init__()
        self.network, self.layout = network, layout

    def forward(self, images):
        if self.layout == "ssd":
            images = images.permute(0, 3, 1, 2)
        if self.layout in ("ssd", "yolo-nas"):
            images = images.flip(1) / 255
        rows = self.network(images)[0].T
        rows = rows[rows[:, 4:].amax(1) > 0.25]
        boxes, (scores, class_ids) = torchvision.ops.box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(1)
        kept = torchvision.ops.nms(boxes, scores, 0.5)
        boxes, scores, class_ids = boxes[kept], scores[kept, None], class_ids[kept, None].float()
        image, relative = 0 * scores, boxes / torch.tensor(drawn.SHAPE[::-1] * 2)
        match self.layout:
            case "nms":
                return torch.cat([boxes, scores, class_ids], 1)[None]
            case "relative nms":
                return torch.cat([relative, scores, class_ids], 1)[None]
            case "yolo-nas":
                return torch.cat([image, boxes, scores, class_ids], 1)
            case "yolo-nas batch":
                return (image + 1).sum().view(1, 1), boxes[None], scores.T, class_ids.T
            case "yolov7":
                return torch.cat([image, boxes, class_ids, scores], 1)
            case "ssd":
                end_and_junk = torch.tensor([[-1.0, 0, 0, 0, 0, 0, 0], [0, 77, 0.9, 5, 5, 9, 9]])
                return torch.cat([torch.cat([image, class_ids, scores, relative], 1), end_and_junk])[None, None]


def export_with_nms(tiny, folder, layout):
    shape = (1, *drawn.SHAPE, 3) if layout == "ssd" else (1, 3, *drawn.SHAPE)
    return write_graph(WithNms(tiny.network, layout).eval(), shape, folder / "model.onnx")


def to_openvino(path):
    model = runtimes.openvino_core().read_model(path)
    from openvino import save_model

    save_model(model, path.with_suffix(".xml"), compress_to_fp16=False)
    return path.with_suffix(".xml")


def assert_same_detections(detector, tiny):
    for photo in (drawn.photo(0)[0], np.full((*drawn.SHAPE, 3), 114, np.uint8)):
        found, wanted = detector.detect(photo), tiny.detect(photo)
        assert found.class_ids.tolist() == wanted.class_ids.tolist()
        np.testing.assert_allclose(np.c_[found.boxes, found.scores], np.c_[wanted.boxes, wanted.scores], atol=0.01)


@pytest.mark.parametrize("layout", ["nms", "relative nms", "yolo-nas", "yolo-nas batch", "yolov7", "ssd"])
def test_an_export_with_nms_gives_the_networks_own_detections(tiny, tmp_path, layout):
    head = layout if layout in ("yolo-nas", "yolov7") else None
    detector = load_detector(export_with_nms(tiny, tmp_path, layout), names=NAMES, head=head, confidence=0.25)
    assert detector.final_boxes_only
    assert_same_detections(detector, tiny)
    with pytest.raises(PatchcanaryError, match="cannot be differentiated"):
        detector.predict(torch.zeros(1, 3, *drawn.SHAPE, requires_grad=True))


def test_an_openvino_ssd_keeps_the_background_as_class_0(tiny, tmp_path):
    path = to_openvino(export_with_nms(tiny, tmp_path, "ssd"))
    detector = load_detector(path, names=["__background__", "zebra", "ball"], confidence=0.25)
    assert (detector.runtime, detector.class_names[0]) == ("openvino", "__background__")
    assert_same_detections(detector, tiny)


def test_scan_says_what_is_weaker_and_catches_a_patch(tiny, tiny_hidden, tmp_path, run):
    for name, pixels in zip("ab", tiny_hidden[0], strict=False):
        cv2.imwrite(tmp_path / f"{name}.png", pixels[..., ::-1])
    model = "--detector", export_with_nms(tiny, tmp_path, "nms"), "--names", "person,zebra,ball", "--convention", "rgb"
    _, out, err = run("scan", tmp_path / "a.png", tmp_path / "b.png", "--json", "--seed", 0, *model)
    assert [json.loads(line)["status"] for line in out.splitlines()] == ["clean", "attacked"]
    assert "gives only its final boxes" in err
    assert "not calibrated" in err
    advised = shlex.split(err[err.index("patchcanary fit") :].splitlines()[0])
    assert advised == ["patchcanary", "fit", "PHOTOS", *map(str, model), "--out", "my.guard"]


@pytest.mark.parametrize(
    ("form", "options"), [("onnx", {"nms": True, "dynamic": True, "simplify": False}), ("openvino", {})]
)
def test_ultralytics_exports_need_no_options(yolo, yolo_path, portrait, tmp_path, form, options):
    from ultralytics import YOLO

    runtimes.openvino_core()  # This switches OpenVINO's telemetry off before Ultralytics imports it.
    model = YOLO(shutil.copy(yolo_path, tmp_path))
    detector = load_detector(model.export(format=form, imgsz=160, **options))
    square = portrait[:512]
    wanted = yolo.with_settings(size=160).detect(square)
    assert (detector.class_names, detector.final_boxes_only) == (COCO, "nms" in options)
    for scene in detector.look_at_all([square, square]):
        np.testing.assert_allclose(scene.in_source(scene.detections).boxes, wanted.boxes, atol=0.5)


@pytest.mark.parametrize("name", ["ssd_mobilenet_v1", "yolov8n_int8"])
def test_a_real_tflite_model_finds_people_where_they_are(shared, victims, name):
    is_ssd = name.startswith("ssd")
    names = shared / "models" / f"{name}_labelmap.txt" if is_ssd else None
    detector = load_detector(shared / "models" / f"{name}.tflite", names=names)
    assert (detector.final_boxes_only, detector.quantised, detector.class_id("person")) == (is_ssd, True, 0)
    largest = sorted(victims, key=lambda victim: -geometry.areas(victim.box))[:3]
    for victim in largest:
        assert geometry.iou(detector.detect(victim.scene.pixels).only([0]).boxes, victim.box[None]).max() > 0.7


def test_people_whom_the_ssd_misses_at_a_crowded_door_start_no_incident(shared):
    names = shared / "models" / "ssd_mobilenet_v1_labelmap.txt"
    monitor = Monitor(Guard.load(load_detector(shared / "models" / "ssd_mobilenet_v1.tflite", names=names), seed=0))
    frames = timed_frames(shared / "data" / "footage" / "dev" / "train_door_b.mp4", 6)
    events = {event.name for pixels, time in frames for event in monitor.update(pixels, time=time).events}
    assert events == {"object_missed"}


@pytest.mark.parametrize("label_map", ["tensorflow", "frigate"])
def test_the_ssds_label_maps_name_the_same_ids(shared, tmp_path, label_map):
    lines = (shared / "models" / "ssd_mobilenet_v1_labelmap.txt").read_text().splitlines()
    if label_map == "frigate":
        lines = [f"{class_id}  {name}" for class_id, name in enumerate(lines[1:])]
    (tmp_path / "names.txt").write_text("\n".join(lines))
    names = load_detector(shared / "models" / "ssd_mobilenet_v1.tflite", names=tmp_path / "names.txt").class_names
    assert (names[0], names[11], names[12], names[-1], len(names)) == ("person", "class 11", "stop sign", COCO[-1], 90)


def test_an_int8_input_and_output_are_converted(tmp_path):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def tensor(scale, zero_point):
        quantisation = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero_point])
        return schema.TensorT(shape=[1, 2, 2, 3], type=schema.TensorType.INT8, quantization=quantisation)

    # The model's one operator requantises its input, so its output equals its input.
    tensors, operator = [tensor(1 / 255, -128), tensor(0.01, 5)], schema.OperatorT(inputs=[0], outputs=[1])
    graph = schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[1], operators=[operator])
    code = schema.OperatorCodeT(builtinCode=schema.BuiltinOperator.QUANTIZE)
    builder = flatbuffers.Builder()
    model = schema.ModelT(version=3, operatorCodes=[code], subgraphs=[graph], buffers=[schema.BufferT()])
    builder.Finish(model.Pack(builder), b"TFL3")
    (tmp_path / "a.tflite").write_bytes(builder.Output())
    network = formats.read_network(tmp_path / "a.tflite", "litert", "cpu", False)
    images = np.linspace(0, 1, 12, dtype=network.input_type).reshape(1, 2, 2, 3)
    np.testing.assert_allclose(network.run(images)[0], images, atol=0.01)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.tflite", {}, "damaged, or needs an accelerator"),
        ("a.xml", {}, "not OpenVINO IR"),
        ("a.tflite", {"runtime": "onnxruntime"}, "leave out --runtime"),
        ("a.tflite", {"device": "cuda"}, "--device cpu"),
    ],
)
def test_a_file_that_cannot_run_is_explained(tmp_path, name, options, cause):
    (tmp_path / name).write_text("no model")
    with pytest.raises(PatchcanaryError, match=cause):
        Guard.load(tmp_path / name, **options)
