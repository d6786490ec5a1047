"""Class names: reading them as users give them, and matching them to a model's classes."""

import os
import re
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text

_COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,"
    "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,"
    "surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,"
    "broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,"
    "laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,book,clock,vase,"
    "scissors,teddy bear,hair drier,toothbrush"
)
COCO = tuple(_COCO.split(","))
_UNUSED_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_BY_ID = tuple("" if index in _UNUSED_IDS else COCO[index - bisect(_UNUSED_IDS, index)] for index in range(91))
"""COCO's names by the data set's own ids, which have gaps."""

Names = Sequence[str] | Mapping[int, str]
"""Class names, in order or by id. A blank, a missing id or TensorFlow's "???" is a class with no name."""

_NUMBERED = re.compile(r"(?P<id>\d{1,5})(?:(?P<separator>\s*[:,]\s*|\s+)(?P<name>.*))?")


def read_names(given: "str | os.PathLike[str] | Iterable[str] | Mapping[int, str]") -> Names:
    """Names from a file that has `name` or `id name` on each line, a text with commas, a list, or a mapping by id.

    >>> read_names("person, hard hat"), read_names("person"), read_names({"1": "dog"})
    (['person', 'hard hat'], ['person'], {1: 'dog'})
    """
    if isinstance(given, Mapping) and all(str(class_id).isdecimal() for class_id in given):
        return {int(class_id): str(name) for class_id, name in given.items()}
    if isinstance(given, Mapping | set):
        raise PatchcanaryError("the names must be a list in the order of the class ids, or a mapping from id to name")
    if not isinstance(given, str | os.PathLike):
        return [str(name) for name in given]
    # Unlike Path's, this test is false for a text that is too long to be a file's name.
    if isinstance(given, str) and ("," in given or given.isalpha()) and not os.path.exists(given):  # noqa: PTH110
        return _checked([name.strip() for name in given.strip(", ").split(",")], "the list of names")
    lines = _checked([line.strip() for line in read_text(Path(given)).replace("\t", "  ").splitlines()], given)
    while not lines[-1]:
        lines.pop()
    return _by_id(lines, given) if _is_numbered(lines) else lines


def for_classes(names: Names, count: int, model: str) -> tuple[str, ...]:
    """A name for each of the model's `count` classes. A count of 0 is unknown, and the names then decide it."""
    if isinstance(names, Mapping):
        if count and max(names) >= count:
            raise PatchcanaryError(
                f"{model} has the classes 0 to {count - 1}, and the names go up to {max(names)}: fix --names"
            )
        names = [names.get(index, "") for index in range(count or max(names) + 1)]
    elif len(names) != count:
        # A blank line is a class with no name or mere spacing, and only the count tells which.
        named = [name for name in names if name]
        if count not in (0, len(named)):
            raise PatchcanaryError(f"{model} has {count} classes, and {len(named)} names were given: fix --names")
        if not count and len(named) < len(names):
            raise PatchcanaryError(f"name {list(names).index('') + 1} is blank: give one name for each class")
        names = named
    return tuple(name if name not in ("", "???") else f"class {index}" for index, name in enumerate(names))


def without_background(names: Names) -> Names:
    """A label map's names without its first row, if that is the background's. The other ids then fall by one."""
    by_id = dict(names if isinstance(names, Mapping) else enumerate(names))
    if len(by_id) < 2 or by_id.get(0, "").strip("_").casefold() not in ("???", "background"):
        return names
    return {class_id - 1: name for class_id, name in by_id.items() if class_id}


def _is_numbered(lines: list[str]) -> bool:
    """Whether most lines start with an id. "30 km/h" is a name, so ids before one space must include 0 or 1."""
    numbered = [match for match in map(_NUMBERED.fullmatch, lines) if match and match["name"]]
    most_are_numbered = 2 * len(numbered) > sum(map(bool, lines))
    return most_are_numbered and any(int(match["id"]) <= 1 or match["separator"] != " " for match in numbered)


def _by_id(lines: list[str], where: object) -> dict[int, str]:
    names: dict[int, str] = {}
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("#"):
            continue
        if not (parts := _NUMBERED.fullmatch(line)):
            raise PatchcanaryError(f"line {number} of {where} has no class id, and others have: give each line one")
        class_id, name = int(parts["id"]), (parts["name"] or "").strip("'\"")
        if names.setdefault(class_id, name) != name:
            raise PatchcanaryError(f"line {number} of {where} names class {class_id} again: give each id one name")
    return names


def _checked(names: list[str], where: object) -> list[str]:
    if not any(names):
        raise PatchcanaryError(f"{where} is empty: give one name for each class")
    for number, name in enumerate(names, 1):
        if not name.replace("\xa0", " ").isprintable():
            raise PatchcanaryError(f"name {number} in {where} is not text: save the names as UTF-8")
    return names
