"""Labelled boxes in COCO JSON, YOLO text and VOC XML. Classes go by name, since the formats number them differently."""

import json
import logging
import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import numpy as np

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.files import read_text
from patchcanary.media.data_sets import YoloDataSet, find_data_set
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats

_SPELLINGS = {
    **{"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"},
    **{"diningtable": "dining table", "pottedplant": "potted plant"},
}
_VOC_CORNERS = "xmin", "ymin", "xmax", "ymax"

log = logging.getLogger(__name__)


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
    """Neither a hit nor a miss: COCO's crowds, and VOC's difficult objects."""


class LabelReader:
    """Reads photos' labels from `source`, a COCO file or a folder of YOLO or VOC files, or else from the usual places.

    `class_names` stand in for those of a YOLO data set that names none.
    """

    def __init__(self, source: Path | None, class_names: Sequence[str]) -> None:
        self._source, self._class_names = source, class_names
        self._read_coco = cache(_read_coco)
        self._coco = source if source and not source.is_dir() else None
        if self._coco:
            self._read_coco(self._coco)  # A file that is not in COCO's format is refused at once.
        self._files_in = cache(_files_in)
        self._data_set_of = cache(self._find_data_set)

    def of(self, photo: Path, shape: tuple[int, int]) -> list[Label] | None:
        """The labels of a photo whose upright height and width are `shape`, or None if it is unlabelled."""
        # COCO's own file goes first, since its copies in YOLO's format leave out the crowds.
        for file in filter(None, [self._coco]) if self._source else _usual_coco_files(photo):
            if image := self._read_coco(file).get(_composed(photo.name)):
                size, objects = image
                scale = _box_scale(size, shape, f"{file}, image {photo.name}")
                return [Label(name, np.array(box, np.float32) / scale, is_crowd) for name, box, is_crowd in objects]
        if self._coco:
            return None
        for folder in [self._source] if self._source else _usual_folders(photo):
            files, stem = self._files_in(folder), _composed(photo.stem)
            if path := files.get((stem, ".xml")):
                return list(_read_voc(path, shape))
            if path := files.get((stem, ".txt")):
                return list(_read_yolo(path, self._data_set_of(folder)))
        return None

    def _find_data_set(self, folder: Path) -> YoloDataSet:
        if found := find_data_set(folder):
            return found
        log.warning("No data.yaml or list of names is near %s, so its classes are taken to be the detector's", folder)
        return YoloDataSet(tuple(self._class_names))


def _composed(name: str) -> str:
    """The name in one Unicode form, since macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _files_in(folder: Path) -> dict[tuple[str, str], Path]:
    """A folder's files, by stem and lower-case suffix."""
    return {(_composed(file.stem), file.suffix.lower()): file for file in sorted(folder.glob("*.*"))}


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
            name = _composed(PureWindowsPath(_text(image["file_name"], "a file_name")).name)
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
