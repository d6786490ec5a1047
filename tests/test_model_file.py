"""What an ONNX file does not say about itself is worked out, or asked for. It is never guessed wrong in silence."""

import json

import numpy as np
import onnx
import pytest
import tiny as drawn
import torch
from references import Layout, export_tiny, write_graph

from patchcanary import Guard, PatchcanaryError, load_detector
from patchcanary.detectors.names import COCO

NO_PERSON = ["walker", "zebra", "ball"]
"""The tiny detector knows drawn people only, so under its own names it fails the test photo."""


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return export_tiny(tiny, tmp_path_factory.mktemp("plain") / "tiny.onnx")


@pytest.mark.parametrize(
    ("layout", "pixels"),
    [
        ("yolov8", "0..1"),
        ("yolov8", "0..255"),
        ("yolov8", "uint8"),
        ("relative", "0..1"),
        ("relative", "0..255"),
        ("yolov6", "0..1"),
        ("yolov9", "0..1"),
        ("yolo-nas", "uint8"),
        ("rf-detr", "imagenet"),
        ("d-fine", "0..1"),
    ],
)
def test_each_convention_gives_the_networks_own_answer(tiny, tmp_path, layout, pixels):
    detector = load_detector(export_tiny(tiny, tmp_path / "model.onnx", layout, pixels), names=NO_PERSON)
    photo = drawn.photo(0)[0]
    wanted, found = tiny.detect(photo)[0], detector.detect(photo)[0]
    assert (wanted.label, found.label) == ("person", "walker")
    assert (found.score, *found.box) == pytest.approx((wanted.score, *wanted.box), abs=0.01)


@pytest.mark.parametrize(
    ("layout", "head", "noted", "overlap"),
    [
        ("yolov9", None, (), 0.45),
        ("yolov8", "yolov9", (), 0.45),
        ("yolov8", None, ("stride", "names"), 0.45),
        ("yolov8", "yolov9", ("stride", "names", "task"), 0.7),
        ("yolov8", None, (), 0.7),
    ],
)
def test_yolov9_has_the_nms_of_the_code_that_exported_it(tiny, tmp_path, layout, head, noted, overlap):
    graph = onnx.load(path := export_tiny(tiny, tmp_path / "model.onnx", layout))
    notes = {"stride": "32", "names": str(NO_PERSON), "task": "detect"}
    onnx.helper.set_model_props(graph, {key: notes[key] for key in noted})
    onnx.save(graph, path)
    assert load_detector(path, names=NO_PERSON, head=head).nms_iou == overlap


def test_a_window_too_large_for_a_stretched_input_keeps_its_boxes_in_place(tiny, tmp_path):
    detector = load_detector(export_tiny(tiny, tmp_path / "model.onnx", "d-fine"), names=NO_PERSON)
    photo = drawn.photo(0)[0]
    [found] = detector.on_windows([photo.repeat(2, axis=1)])
    wanted = np.multiply(tiny.detect(photo)[0].box, [2, 1, 2, 1])
    assert found.boxes[found.scores[:, 0].argmax()] == pytest.approx(wanted, abs=0.1)


def test_a_window_too_tall_for_a_stretched_input_is_not_widened(tiny, tmp_path):
    detector = load_detector(export_tiny(tiny, tmp_path / "model.onnx", "d-fine"), names=NO_PERSON)
    window, box = drawn.photo(0, (200, 96))
    [found] = detector.on_windows([window])
    assert found.boxes[found.scores[:, 0].argmax()] == pytest.approx(box, abs=15)
    assert found.scores[:, 0].max() == pytest.approx(tiny.on_windows([window])[0].scores[:, 0].max(), abs=0.1)


def test_a_model_that_sees_no_person_is_refused_until_its_convention_is_stated(plain, run, tiny_folder):
    command = "scan", tiny_folder / "photos" / "00.png", "--json", "--detector", plain
    command += "--names", "ball,zebra,person"
    status, out, err = run(*command)
    assert (status, out) == (2, "")
    assert "does not see the person" in err
    assert "--convention" in err
    assert json.loads(run(*command, "--convention", "rgb,0..1")[1])["detections"][0]["label"] == "ball"


def test_a_stated_convention_is_followed(tiny, plain):
    photo = drawn.photo(0)[0]
    detector = load_detector(plain, names=drawn.NAMES, convention="BGR, 0..1")
    assert detector.detect(photo[..., ::-1]).scores[0] == pytest.approx(tiny.detect(photo).scores[0], abs=1e-4)
    for words, cause in (("rgb,bgr", "contradicts"), ("0-255", "takes words from"), ("", "takes words from")):
        with pytest.raises(PatchcanaryError, match=cause):
            load_detector(plain, convention=words)


@pytest.mark.parametrize("pixels", ["uint8", "0..255", "black"])
def test_a_real_model_is_proved_to_see(shared, portrait, tmp_path, pixels):
    whole = shared / "models" / "yolov5n.onnx"
    graph = onnx.load(whole)
    kind, divisor = "uint8" if pixels == "uint8" else "float", 1e9 if pixels == "black" else 255.0
    front = onnx.parser.parse_model(f"""
        <ir_version: {graph.ir_version}, opset_import: ["": 12]>
        front ({kind}[1, 3, 640, 640] given) => (float[1, 3, 640, 640] scaled) <float divisor = {{{divisor}}}>
        {{ values = Cast<to = 1>(given)  scaled = Div(values, divisor) }}""")
    onnx.save(onnx.compose.merge_models(front, graph, [("scaled", graph.graph.input[0].name)]), tmp_path / "a.onnx")
    if pixels == "black":
        with pytest.raises(PatchcanaryError, match=r"does not see the person.*--convention"):
            load_detector(tmp_path / "a.onnx")
    else:
        found, wanted = (load_detector(path).detect(portrait) for path in (tmp_path / "a.onnx", whole))
        assert found[0].label == "person"
        assert found.scores == pytest.approx(wanted.scores, abs=1e-4)


@pytest.mark.parametrize(
    "content",
    [
        b"walker\nzebra\nhard hat\n",
        "\ufeffwalker \r\nzebra\r\nhard hat\r\n\r\n".encode(),
        b"walker\n\nzebra\n\nhard hat",
        b"0  walker\n1  zebra\n2  hard hat\n",
        b"0 walker\r\n2 hard hat\r\n1 zebra\r\n",
        b"0\twalker\n1\tzebra\n2\thard hat",
        b"# classes\n0: walker\n1: zebra\n2: 'hard hat'\n",
    ],
)
def test_names_are_read_as_people_save_them(plain, tmp_path, content):
    (tmp_path / "labelmap.txt").write_bytes(content)
    assert load_detector(plain, names=tmp_path / "labelmap.txt").class_names == ("walker", "zebra", "hard hat")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "is empty"),
        ("a\nb\nc".encode("utf-16"), "not UTF-8"),
        (b"0 a\n1 b\n1 c", "line 3 .* again"),
        (b"0 a\n1 b\nc", "line 3 .* no class id"),
        (b"1 a\n2 b\n3 c", "names go up to 3"),
        (b"a\nb", "has 3 classes, and 2 names"),
    ],
)
def test_names_that_could_be_misread_are_refused(plain, tmp_path, content, cause):
    (tmp_path / "names.txt").write_bytes(content)
    with pytest.raises(PatchcanaryError, match=cause):
        load_detector(plain, names=tmp_path / "names.txt")


def test_a_long_list_of_names_is_no_file_name(plain):
    names = ["прохожий" * 20, "斑马" * 50, "30 km/h"]
    assert load_detector(plain, names=",".join(names)).class_names == tuple(names)


def test_a_name_that_several_ids_share_protects_them_all(plain):
    guard = Guard.load(load_detector(plain, names="car,zebra,Car"), protect="car")
    assert list(guard.protected) == [0, 2]


def test_coco_ids_with_their_gaps_need_no_names(tmp_path):
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    class Queries(torch.nn.Module):
        def forward(self, images):
            rows = images.flatten(1)[:, :950].view(1, 10, 95)
            return rows[..., :4].sigmoid(), rows[..., 4:] - 5

    names = load_detector(write_graph(Queries(), (1, 3, 56, 56), tmp_path / "a.onnx"), convention="rgb").class_names
    wanted = FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"]
    assert [names.index(name) for name in COCO] == [wanted.index(name) for name in COCO]


class Rows(torch.nn.Module):
    def forward(self, images):
        return (images.flatten(1)[:, :1800].view(1, 300, 6) * 0).long().float() + 1


def test_what_a_file_does_not_tell_is_asked_for(tmp_path):
    rows = write_graph(Rows(), (1, 3, 64, 64), tmp_path / "rows.onnx")
    region = write_graph(Layout("v2", classes=2), (1, 3, 64, 64), tmp_path / "region.onnx")
    levels = write_graph(Layout("logits"), (1, 3, 64, 64), tmp_path / "levels.onnx")
    (tmp_path / "bad.onnx").write_bytes(region.read_bytes()[:99])
    for path, options, advice in [
        (rows, {}, "ambiguous: pass --head nms-free"),
        (rows, {"head": "yolo26"}, "pass --names"),
        (rows, {"head": "yolo26", "names": "a,"}, "class 1, which has no name"),
        (levels, {}, "ambiguous: pass --head yolov3 or yolov4 or yolov7 or yolov7-tiny"),
        (region, {"head": "yolox"}, "not the output of a yolox head"),
        (region, {}, "pass --names"),
        (region, {"names": "a,b"}, "--anchors"),
        (region, {"names": "a,b", "anchors": [1, 2, 3]}, "anchors"),
        (tmp_path / "bad.onnx", {}, "damaged"),
    ]:
        with pytest.raises(PatchcanaryError, match=advice):
            load_detector(path, **options)
    assert load_detector(region, names="a,b", anchors=[1, 2] * 5).class_names == ("a", "b")
    with pytest.raises(PatchcanaryError, match=r"cannot be differentiated.*checkpoint"):
        load_detector(rows, head="yolo26", names="a,b").predict(torch.zeros(1, 3, 64, 64, requires_grad=True))


def test_weights_may_lie_in_a_file_of_their_own(tiny, plain, tmp_path):
    onnx.save(onnx.load(plain), tmp_path / "a.onnx", save_as_external_data=True, location="a.onnx.data")
    found = load_detector(tmp_path / "a.onnx", names=NO_PERSON).detect(drawn.photo(0)[0])
    assert found.scores[0] == pytest.approx(tiny.detect(drawn.photo(0)[0]).scores[0], abs=1e-4)


def test_an_operator_that_pytorch_lacks_points_to_the_checkpoint(tmp_path):
    graph = onnx.load(write_graph(Layout("v2"), (1, 3, 64, 64), tmp_path / "a.onnx"))
    node = next(node for node in graph.graph.node if node.op_type == "AveragePool")
    kept = [option for option in node.attribute if option.name in ("kernel_shape", "strides")]
    node.op_type = "LpPool"
    node.ClearField("attribute")
    node.attribute.extend(kept)
    onnx.save(graph, tmp_path / "a.onnx")
    with pytest.raises(PatchcanaryError, match=r"cannot be differentiated.*checkpoint"):
        load_detector(tmp_path / "a.onnx", convention="rgb").predict(torch.zeros(1, 3, 64, 64, requires_grad=True))
