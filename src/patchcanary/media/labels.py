"""Labelled boxes in COCO JSON, YOLO text and VOC XML. Classes go by name, since the formats number them differently."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import torch
import yaml
from torch import Tensor

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.files import read_text
from patchcanary.ops import boxes as geometry

_SPELLINGS = {
    **{"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"},
    **{"diningtable": "dining table", "pottedplant": "potted plant"},
}


def plain_name(name: str) -> str:
    name = name.strip().casefold()
    return _SPELLINGS.get(name, name)


@dataclass(frozen=True)
class Label:
    name: str
    box: Tensor
    """In shares of the upright picture."""
    is_crowd: bool = False
    """Neither a hit nor a miss: COCO's crowds, and VOC's difficult objects."""


class LabelReader:
    """`source` is a COCO file or a folder of YOLO or VOC files. Without it, they are sought in the usual places."""

    def __init__(self, source: Path | None, class_names: Sequence[str]) -> None:
        self._source, self._class_names = source, class_names
        self._coco = _read_coco(source) if source and not source.is_dir() else None

    def of(self, photo: Path, shape: tuple[int, int]) -> list[Label] | None:
        """None when nobody labelled this photo, whose upright height and width are `shape`."""
        if self._coco is not None:
            if photo.name not in self._coco:
                return None
            size, objects = self._coco[photo.name]
            frame = _frame(size, shape, f"{self._source}, image {photo.name}")
            return [Label(name, torch.tensor(box) / frame, is_crowd) for name, box, is_crowd in objects]
        for folder in [self._source] if self._source else _usual_folders(photo):
            if (path := folder / f"{photo.stem}.xml").is_file():
                return list(_read_voc(path, shape))
            if (path := folder / f"{photo.stem}.txt").is_file():
                return list(_read_yolo(path, _yolo_names(folder) or self._class_names))
        return None


def _usual_folders(photo: Path) -> list[Path]:
    parts = photo.absolute().parent.parts
    twins = [Path(*parts[:at], "labels", *parts[at + 1 :]) for at, part in enumerate(parts) if part == "images"]
    return [*twins[-1:], photo.absolute().parent.parent / "Annotations", photo.parent]


def _frame(size: tuple[float, float], shape: tuple[int, int], where: str) -> Tensor:
    width, height = size if min(size) > 0 else shape[::-1]
    if abs(math.log(width * shape[0] / (height * shape[1]))) > 0.05:
        raise PatchcanaryError(
            f"{where} is labelled as {width:g} x {height:g}, but the upright picture is {shape[1]} x {shape[0]}: "
            "label the picture as it is shown, after its EXIF rotation"
        )
    return torch.tensor([width, height] * 2)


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
        names = {str(it["id"]): plain_name(_text(it["name"], "a category's name")) for it in data["categories"]}
        objects = defaultdict(list)
        for it in data["annotations"]:
            x, y, width, height = map(_number, it["bbox"])
            box = [x, y, x + width, y + height]
            objects[str(it["image_id"])].append((names[str(it["category_id"])], box, bool(int(it.get("iscrowd") or 0))))
        if unknown := objects.keys() - {str(it["id"]) for it in data["images"]}:
            raise ValueError(f"no image has the id {min(unknown)}")
        images = {
            PureWindowsPath(_text(it["file_name"], "a file_name")).name: (
                (_number(it.get("width") or 0), _number(it.get("height") or 0)),
                objects[str(it["id"])],
            )
            for it in data["images"]
        }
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
        frame = _frame((width, height), shape, str(path))
        # Direct children only: a <part> has a box too, and it is a head or a hand.
        for it in root.findall("object"):
            corners = [_number(it.findtext(f"bndbox/{key}", f"no {key}")) for key in ("xmin", "ymin", "xmax", "ymax")]
            name = plain_name(_text(it.findtext("name"), "an object's name"))
            box = (torch.tensor(corners) - torch.tensor([1, 1, 0, 0])).clamp(min=0)
            yield Label(name, box / frame, it.findtext("difficult", "").strip().lower() in ("1", "true"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise PatchcanaryError(f"{path} is not a VOC label file: {first_line(error)}") from None


def _read_yolo(path: Path, names: Sequence[str]) -> Iterator[Label]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            index, *values = map(_number, line.split())
            if index != int(index) or not 0 <= index < len(names):
                raise ValueError(f"there is no class {index:g}")
            if len(values) < 4 or (len(values) > 5 and len(values) % 2) or not all(-0.1 < it < 1.1 for it in values):
                raise ValueError("it must be a class, then centre and size as shares of the picture")
        except ValueError as error:
            raise PatchcanaryError(f"{path}, line {number}: {first_line(error)}") from None
        if len(values) > 5:  # An outline.
            points = torch.tensor(values).view(-1, 2)
            box = torch.cat([points.amin(0), points.amax(0)])
        else:
            box = geometry.around(torch.tensor(values[:2]), torch.tensor(values[2:4]))
        yield Label(plain_name(names[int(index)]), box)


def _yolo_names(folder: Path) -> list[str]:
    for parent in (folder.absolute(), *folder.absolute().parents[:2]):
        for path in (parent / "data.yaml", parent / "dataset.yaml"):
            if path.is_file():
                try:
                    # As text, or a class called "no" would turn into False.
                    names = yaml.load(read_text(path), yaml.BaseLoader)["names"]
                    return names if isinstance(names, list) else [names[str(index)] for index in range(len(names))]
                except (yaml.YAMLError, KeyError, TypeError) as error:
                    raise PatchcanaryError(f"{path} has no list of names from 0 on ({first_line(error)})") from None
        if (parent / "classes.txt").is_file():
            return read_text(parent / "classes.txt").strip().splitlines()
    return []
