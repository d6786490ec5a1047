import json

import numpy as np
import pytest

from patchcanary import PatchcanaryError
from patchcanary.media.labels import LabelReader

SHAPE, NAMES = (100, 200), ("person", "dog")
VOC = """<annotation><size><width>200</width><height>100</height></size>{}</annotation>"""
BOX = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"


def read(folder, source=None):
    labels = LabelReader(source, NAMES).of(folder / "a.jpg", SHAPE)
    return labels and [
        (label.name, [round(value, 4) for value in label.box.tolist()], label.is_crowd) for label in labels
    ]


def coco(box, **image):
    return json.dumps(
        {
            "images": [{"id": 7, "file_name": "val\\a.jpg", "width": 200, "height": 100} | image],
            "categories": [{"id": 18, "name": "dog"}, {"id": 1, "name": "Person"}],
            "annotations": [{"id": 1, "image_id": 7, "category_id": 1, "bbox": box}],
        }
    )


@pytest.mark.parametrize(
    "text", ["0 0.5 0.5 0.2 0.4", "\ufeff0.0 0.5 0.5 0.2 0.4\r\n\r\n", "0\t.5 .5 .2 .4 0.9\n", "0 .4 .3 .6 .3 .5 .7"]
)
def test_yolo_text_as_people_save_it(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read(tmp_path) == [("person", [0.4, 0.3, 0.6, 0.7], False)]


def test_an_empty_label_file_means_no_objects_and_a_missing_one_unlabelled(tmp_path):
    assert read(tmp_path) is None
    (tmp_path / "a.txt").touch()
    assert read(tmp_path) == []


def test_yolo_classes_are_the_data_sets_own(tmp_path):
    (tmp_path / "labels" / "val").mkdir(parents=True)
    (tmp_path / "labels" / "val" / "a.txt").write_text("1 0.5 0.5 1 1\n0 0.5 0.5 1 1")
    (tmp_path / "data.yaml").write_text("names:\n  0: no\n  1: person\n")
    assert [name for name, _, _ in read(tmp_path / "images" / "val")] == ["person", "no"]


def test_a_pasted_no_break_space_makes_no_other_class(tmp_path):
    [(name, _, _)] = data_set(tmp_path, {"data.yaml": "names: [car, traffic\u00a0light]"})
    assert name == "traffic light"


def test_voc_parts_decimals_and_corners_from_one(tmp_path):
    head = f"<part><name>head</name>{BOX.format(1, 1, 5, 5)}</part>"
    objects = f"<object>{head}<name>person</name>{BOX.format(21.0, 11, 100.5, 100)}</object>"
    objects += f"<object><name>sofa</name><difficult>1</difficult>{BOX.format(1, 1, 200, 100)}</object>"
    (tmp_path / "a.xml").write_text(VOC.format(objects))
    assert read(tmp_path) == [("person", [0.1, 0.1, 0.5025, 1], False), ("couch", [0, 0, 1, 1], True)]
    (tmp_path / "a.xml").write_text(VOC.format(""))
    assert read(tmp_path) == []


def test_the_three_formats_agree_on_any_box(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(20):
        x, y, width, height = rng.integers(1, 50, 4).tolist()
        (tmp_path / "c.json").write_text(coco([x, y, width, height]))
        (tmp_path / "a.txt").write_text(
            f"0 {(x + width / 2) / 200} {(y + height / 2) / 100} {width / 200} {height / 100}"
        )
        from_yolo = read(tmp_path)
        person = f"<object><name>person</name>{BOX.format(x + 1, y + 1, x + width, y + height)}</object>"
        (tmp_path / "a.xml").write_text(VOC.format(person))
        assert from_yolo == read(tmp_path) == read(tmp_path, tmp_path / "c.json")
        (tmp_path / "a.xml").unlink()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "0 0.5 0.5 0.2 0.4\n0 100 50 20 40", "line 2.*shares of the picture"),
        ("a.txt", "0 0,5 0,5 0,2 0,4", "line 1.*0,5"),
        ("a.txt", "2 0.5 0.5 0.2 0.4", "no class 2"),
        ("a.txt", "0 nan 0.5 0.2 0.4", "not a number"),
        ("a.xml", VOC.format("<object><name>dog</name></object>"), "no xmin"),
        ("a.xml", "<annotation>", "not a VOC"),
        ("c.json", coco([0, 0, 1, 1], file_name=None), "file_name is None"),
        ("c.json", coco([0, 0, 1, None]), "None is not a number"),
        ("c.json", "{}", "'categories' is missing"),
        ("c.json", coco([0, 0, 1, 1], width=100, height=200), "EXIF"),
    ],
)
def test_a_bad_label_file_names_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(PatchcanaryError, match=cause):
        read(tmp_path, tmp_path / name if name == "c.json" else None)


def data_set(root, files, label="1 0.5 0.5 0.2 0.4", name="a.txt"):
    """The labels of a photo in the usual layout, with `files` at its top."""
    (root / "labels").mkdir()
    (root / "labels" / name).write_text(label)
    for file, text in files.items():
        (root / file).write_text(text)
    return read(root / "images")


PERSON = [("person", [0.4, 0.3, 0.6, 0.7], False)]


@pytest.mark.parametrize(
    "files",
    [
        {"obj.names": "car\nperson\n"},
        {"labels/_darknet.labels": "car\nperson"},
        {"Classes.TXT": "\ufeffcar\r\nperson\r\n"},
        {"labels.txt": "0 car\n1 person\n"},
        {"custom.yaml": "names: [car, person]", "compose.yml": "services: {"},
        {"shop.yml": "path: .\nnames:\n  1: person\n  0: car\n"},
        {"data.yaml": "names: [car, person]", "old.yaml": "names: [person, car]"},
    ],
)
def test_a_data_sets_names_are_found_wherever_tools_put_them(tmp_path, files):
    assert data_set(tmp_path, files) == PERSON


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.yaml": "names: [car, person]", "b.yaml": "names: [person, car]"}, "a.yaml and b.yaml"),
        ({"obj.names": "car\n\nperson"}, "empty line"),
        ({"custom.yaml": "names: obj.names"}, "no list of names"),
        ({"data.yaml": "names:\n\t0: car"}, "line 2 is not valid YAML"),
        ({"data.yaml": "names:\n  1: person"}, "each class from 0 on"),
        ({"data.yaml": "names: [car, person]\nkpt_shape: [17, 3]"}, "51 numbers"),
    ],
)
def test_unclear_names_are_refused(tmp_path, files, cause):
    with pytest.raises(PatchcanaryError, match=cause):
        data_set(tmp_path, files, "1 0.5 0.5 0.2 0.4 0.5 0.5 2")


@pytest.mark.parametrize(
    ("shape", "keypoints"),
    [
        ("kpt_shape: [3, 3]", "0.4 0.3 2 0.45 0.3 2 0 0 0"),
        ("kpt_shape: [2, 3]", "0.4 0.3 1 0.45 0.3 1"),
        ("kpt_shape: [3, 2]", "0.4 0.3 0.45 0.3 0 0"),
        ("", "0.4 0.3 2 0.45 0.3 1"),
    ],
)
def test_keypoints_are_not_read_as_an_outline(tmp_path, shape, keypoints):
    assert data_set(tmp_path, {"data.yaml": f"names: [person]\n{shape}"}, f"0 0.5 0.5 0.2 0.4 {keypoints}") == PERSON


def test_a_suffix_in_capitals_counts_and_missing_names_are_said_to_be(tmp_path, caplog):
    assert data_set(tmp_path, {}, "0 0.5 0.5 0.2 0.4", name="a.TXT") == PERSON
    assert "taken to be the detector's" in caplog.text
