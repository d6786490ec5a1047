"""The description of a YOLO data set: its class names, and how many keypoints follow each box."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text

_USUAL_YAML = ("data.yaml", "dataset.yaml", "data.yml", "dataset.yml")
# LabelImg, Label Studio, Darknet, CVAT and Roboflow export the class names in these files.
_LISTS = ("classes.txt", "labels.txt", "names.txt", "*.names", "*.labels")
_NAMES_KEY = re.compile(r"""(^|[{,]\s*)["']?names["']?\s*:""", re.MULTILINE)


@dataclass(frozen=True)
class YoloDataSet:
    """`keypoint_values` is the count of numbers after each box in a pose data set, and otherwise 0."""

    names: tuple[str, ...]
    keypoint_values: int = 0


def find_data_set(labels: Path) -> YoloDataSet | None:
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
    return None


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
