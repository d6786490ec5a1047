"""Labelled boxes in COCO JSON, YOLO text, VOC XML and KITTI tracks. Classes go by name, since their numbers differ."""

import json
import logging
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import numpy as np
import yaml

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.files import read_text
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats

_USUAL_YAML = ("data.yaml", "dataset.yaml", "data.yml", "dataset.yml")
# LabelImg, Label Studio, Darknet, CVAT and Roboflow export the class names in these files.
_LISTS = ("classes.txt", "labels.txt", "names.txt", "*.names", "*.labels")
_NAMES_KEY = re.compile(r"""(^|[{,]\s*)["']?names["']?\s*:""", re.MULTILINE)
_SPELLINGS = {
    **{"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"},
    **{"diningtable": "dining table", "pottedplant": "potted plant"},
}
_VOC_CORNERS = "xmin", "ymin", "xmax", "ymax"
_KITTI_TO_COCO = {"Car": "car", "Van": "car", "Truck": "truck", "Pedestrian": "person", "Cyclist": "bicycle"}
CLASSES = tuple(dict.fromkeys(_KITTI_TO_COCO.values()))
_KITTI_FRAME = np.array([1242, 375] * 2, np.float32)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class YoloDataSet:
    """A YOLO data set's class names, and how many numbers follow each box, which is 0 unless it labels poses."""

    names: tuple[str, ...]
    keypoint_values: int = 0


def _find_data_set(labels: Path, fallback: Sequence[str]) -> YoloDataSet:
    """The description in the nearest YAML file or list of names, in the folder `labels` or the two above it."""
    for folder in (labels.resolve(), *labels.resolve().parents[:2]):
        files = sorted(file for file in folder.glob("*.*") if file.is_file() and not file.name.startswith("."))
        # Other YAML files are searched and not parsed, so that a broken one about something else does no harm.
        others = (file for file in files if file.suffix.lower() in (".yaml", ".yml"))
        usual = [file for file in files if file.name.lower() in _USUAL_YAML]
        yaml_files = usual or [file for file in others if _NAMES_KEY.search(read_text(file))]
        lists = [file for file in files if any(Path(file.name.lower()).match(pattern) for pattern in _LISTS)]
        found = {_read_yaml(file): file for file in yaml_files} or {_read_list(file): file for file in lists}
        if len(found) > 1:
            first, second, *_ = found.values()
            raise PatchcanaryError(f"{first} and {second.name} name other classes: keep the one that the labels follow")
        if found:
            return next(iter(found))
    log.warning("No data.yaml or list of names is near %s, so its classes are taken to be the detector's", labels)
    return YoloDataSet(tuple(fallback))


def _read_yaml(path: Path) -> YoloDataSet:
    try:
        # Every value is read as text, or a class called "no" would turn into False.
        content = yaml.load(read_text(path), yaml.BaseLoader)
        names = content["names"]
        names = names if isinstance(names, list) else [names[str(index)] for index in range(len(names))]
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError
        return YoloDataSet(tuple(names), math.prod(map(int, content.get("kpt_shape", ["0"]))))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PatchcanaryError(f"{path}, line {line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        raise PatchcanaryError(
            f"{path} has no list of names, or a bad kpt_shape: give `names` a name for each class from 0 on"
        ) from None


def _read_list(path: Path) -> YoloDataSet:
    """A file with one class name on each line, which may follow the class's number."""
    lines = [line.strip() for line in read_text(path).strip().splitlines()]
    numbered = [re.fullmatch(rf"{index}[\s:]+(.+)", line) for index, line in enumerate(lines)]
    names = [match[1] for match in numbered if match] if all(numbered) else lines
    if not names or not all(names):
        raise PatchcanaryError(f"{path} is empty or has an empty line: give one class name on each line")
    return YoloDataSet(tuple(names))


def plain_name(name: str) -> str:
    """A class name in lower case, with single plain spaces, and in COCO's spelling.

    >>> plain_name(" Motorbike")
    'motorcycle'
    """
    name = " ".join(name.casefold().split())
    return _SPELLINGS.get(name, name)


@dataclass(frozen=True)
class Label:
    """One labelled object. `box` is (4,) x1, y1, x2, y2, in shares of the upright picture."""

    name: str
    box: Floats
    is_crowd: bool = False
    """Whether it counts as neither a hit nor a miss, as COCO's crowds and VOC's difficult objects do."""


class LabelReader:
    """Reads photos' labels from `source`, a COCO file or a folder of YOLO or VOC files, or else from the usual places.

    `class_names` stand in for those of a YOLO data set that names none.
    """

    def __init__(self, source: Path | None, class_names: Sequence[str]) -> None:
        self._source = source
        self._read_coco = cache(_read_coco)
        self._coco = source if source and not source.is_dir() else None
        if self._coco:
            self._read_coco(self._coco)  # A file that is not in COCO's format is refused at once.
        self._files_in = cache(_files_in)
        self._data_set_of = cache(partial(_find_data_set, fallback=class_names))

    def of(self, photo: Path, shape: tuple[int, int]) -> list[Label] | None:
        """The labels of a photo whose upright height and width are `shape`, or None if it is unlabelled."""
        # COCO's own file goes first, since its copies in YOLO's format leave out the crowds.
        for file in filter(None, [self._coco]) if self._source else _usual_coco_files(photo):
            if image := self._read_coco(file).get(composed(photo.name)):
                size, objects = image
                scale = _box_scale(size, shape, f"{file}, image {photo.name}")
                return [Label(name, np.array(box, np.float32) / scale, is_crowd) for name, box, is_crowd in objects]
        if self._coco:
            return None
        for folder in [self._source] if self._source else _usual_folders(photo):
            files, stem = self._files_in(folder), composed(photo.stem)
            if path := files.get((stem, ".xml")):
                return list(_read_voc(path, shape))
            if path := files.get((stem, ".txt")):
                return list(_read_yolo(path, self._data_set_of(folder)))
        return None


def composed(name: str) -> str:
    """The name in one Unicode form, since macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _files_in(folder: Path) -> dict[tuple[str, str], Path]:
    """A folder's files, by stem and lower-case suffix."""
    return {(composed(file.stem), file.suffix.lower()): file for file in sorted(folder.glob("*.*"))}


def _usual_coco_files(photo: Path) -> list[Path]:
    """For photos in `val2017/` or `images/val2017/`: `instances_val2017.json` beside that, or in `annotations/`."""
    folder = photo.absolute().parent
    root = folder.parent.parent if folder.parent.name.lower() == "images" else folder.parent
    files = (place / f"instances_{folder.name}.json" for place in (root, root / "annotations"))
    return [file for file in files if file.is_file()]


def _usual_folders(photo: Path) -> list[Path]:
    folder = photo.absolute().parent
    twins = [
        Path(*folder.parts[:at], name, *folder.parts[at + 1 :])
        for at, part in reversed(list(enumerate(folder.parts)))
        if part.lower() in ("images", "jpegimages")
        for name in ("labels", "Labels")
    ]
    return [*twins[:2], folder.parent / "Annotations", folder.parent / "annotations", folder]


def _box_scale(size: tuple[float, float], shape: tuple[int, int], where: str) -> Floats:
    width, height = size if min(size) > 0 else shape[::-1]
    if abs(math.log(width * shape[0] / (height * shape[1]))) > 0.05:
        raise PatchcanaryError(
            f"{where} is labelled as {width:g} x {height:g}, but the upright picture is {shape[1]} x {shape[0]}: "
            "label the picture as it is shown, after its EXIF rotation"
        )
    return np.array([width, height] * 2, np.float32)


def _text(value: object, what: str) -> str:
    if not isinstance(value, str) or not value.strip() or any(letter < " " for letter in value.strip()):
        raise ValueError(f"{what} is {value!r}, not a name")
    return value.strip()


def _number(text: object) -> float:
    if text is None or not math.isfinite(value := float(text)):  # type: ignore[arg-type]
        raise ValueError(f"{text} is not a number")
    return value


def _read_coco(path: Path) -> dict[str, tuple[tuple[float, float], list[tuple[str, list[float], bool]]]]:
    try:
        data = json.loads(read_text(path))
        names = {str(kind["id"]): plain_name(_text(kind["name"], "a category's name")) for kind in data["categories"]}
        objects = defaultdict(list)
        for annotation in data["annotations"]:
            x, y, width, height = map(_number, annotation["bbox"])
            name, is_crowd = names[str(annotation["category_id"])], bool(int(annotation.get("iscrowd") or 0))
            objects[str(annotation["image_id"])].append((name, [x, y, x + width, y + height], is_crowd))
        if unknown := objects.keys() - {str(image["id"]) for image in data["images"]}:
            raise ValueError(f"no image has the id {min(unknown)}")
        images = {}
        for image in data["images"]:
            name = composed(PureWindowsPath(_text(image["file_name"], "a file_name")).name)
            size = _number(image.get("width") or 0), _number(image.get("height") or 0)
            images[name] = size, objects[str(image["id"])]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise PatchcanaryError(f"{path} is not a COCO label file: {cause}") from None
    if len(images) < len(data["images"]):
        raise PatchcanaryError(f"{path} has two images of one file name, so their labels cannot be told apart")
    return images


def _read_voc(path: Path, shape: tuple[int, int]) -> Iterator[Label]:
    try:
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>")
        width, height = (_number(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
        scale = _box_scale((width, height), shape, str(path))
        # Only direct children count, since a <part>, such as a head or a hand, has a box too.
        for element in root.findall("object"):
            corners = [_number(element.findtext(f"bndbox/{key}", f"no {key}")) for key in _VOC_CORNERS]
            name = plain_name(_text(element.findtext("name"), "an object's name"))
            box = np.subtract(corners, [1, 1, 0, 0], dtype=np.float32).clip(min=0)
            yield Label(name, box / scale, element.findtext("difficult", "").strip().lower() in ("1", "true"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise PatchcanaryError(f"{path} is not a VOC label file: {first_line(error)}") from None


def _read_yolo(path: Path, data_set: YoloDataSet) -> Iterator[Label]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            index, *values = map(_number, line.split())
            if index != int(index) or not 0 <= index < len(data_set.names):
                raise ValueError(f"there is no class {index:g}")
            box = _yolo_box(np.array(values, np.float32), data_set.keypoint_values)
        except ValueError as error:
            raise PatchcanaryError(f"{path}, line {number}: {first_line(error)}") from None
        yield Label(plain_name(data_set.names[int(index)]), box)


def _yolo_box(values: Floats, keypoint_values: int) -> Floats:
    """The box, from the numbers after the class: a box, a box and a score, a box and keypoints, or an outline."""
    extra = values[4:]
    if keypoint_values and len(extra) not in (0, 1, keypoint_values, keypoint_values + 1):
        raise ValueError(f"by the data set's kpt_shape, {keypoint_values} numbers must follow the box")
    has_visibility_flags = len(extra) > 0 and len(extra) % 3 == 0 and np.isin(extra[2::3], (0, 1, 2)).all()
    # An outline that runs along the picture's edge can have a 0 or a 1 in those places, but never a 2.
    is_pose = keypoint_values or (has_visibility_flags and (2 in extra[2::3] or len(values) % 2))
    is_outline = len(extra) > 1 and not is_pose
    shares = values if is_outline else values[:4]
    if len(shares) < 4 or len(shares) % 2 or not ((shares > -0.1) & (shares < 1.1)).all():
        raise ValueError("it must be a class, then centre and size as shares of the picture")
    if is_outline:
        points = values.reshape(-1, 2)
        return np.concatenate([points.min(0), points.max(0)])
    return geometry.around(values[:2], values[2:4])


@dataclass(frozen=True)
class KittiTrack:
    """One object through one video. `boxes` is (T, 4) x1, y1, x2, y2, in shares of the frame."""

    video: str
    label: str
    boxes: Floats


def read_tracks(folder: Path) -> list[KittiTrack]:
    """KITTI's tracks in a folder of NNNN.txt files, with their classes named as in COCO."""
    found: dict[tuple[str, int, str], dict[int, list[float]]] = defaultdict(dict)
    for path in sorted(folder.glob("*.[tT][xX][tT]")):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if not (fields := line.split()):
                continue
            try:
                frame, track, (x1, y1, x2, y2) = int(fields[0]), int(fields[1]), map(float, fields[6:10])
            except (ValueError, IndexError):
                raise PatchcanaryError(f"{path}, line {number} is not a KITTI tracking label") from None
            if label := _KITTI_TO_COCO.get(fields[2].capitalize()):
                found[path.stem, track, label][frame] = [x1, y1, x2, y2]
    if not found:
        raise PatchcanaryError(f"{folder} has no KITTI tracking labels: give a folder of NNNN.txt files")
    return [
        KittiTrack(video, label, np.array([boxes[frame] for frame in sorted(boxes)], np.float32) / _KITTI_FRAME)
        for (video, _, label), boxes in found.items()
    ]
