"""Class names, for a model file that has none."""

import os
import re
from bisect import bisect
from collections.abc import Mapping, Sequence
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
COCO_BY_ID = tuple("" if it in _UNUSED_IDS else COCO[it - bisect(_UNUSED_IDS, it)] for it in range(91))
"""By the data set's own ids, which have gaps."""

Names = Sequence[str] | Mapping[int, str]
"""In the order of the classes, or by class id. A blank or a missing id is a class with no name."""

_NUMBERED = re.compile(r"(\d{1,5})(?:(\s*[:,]\s*|\s+)(.*))?")


def read_names(given: "str | os.PathLike[str]") -> Names:
    """From a text file, with a name or an id and a name on each line; or from names with commas between them.

    >>> read_names("person, hard hat")
    ['person', 'hard hat']
    """
    # Unlike Path's, this test is false for a text that is too long to be a file's name.
    if isinstance(given, str) and "," in given and not os.path.exists(given):  # noqa: PTH110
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
    return tuple(name or f"class {index}" for index, name in enumerate(names))


def _is_numbered(lines: list[str]) -> bool:
    """Names such as "30 km/h" begin with a number too, so a mere space counts only in a list that starts at 0 or 1."""
    numbered = [it for it in map(_NUMBERED.fullmatch, lines) if it and it[3]]
    is_most = 2 * len(numbered) > sum(map(bool, lines))
    return is_most and any(int(it[1]) <= 1 or it[2] != " " for it in numbered)


def _by_id(lines: list[str], where: object) -> dict[int, str]:
    names: dict[int, str] = {}
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("#"):
            continue
        if not (parts := _NUMBERED.fullmatch(line)):
            raise PatchcanaryError(f"line {number} of {where} has no class id, and others have: give each line one")
        class_id, name = int(parts[1]), (parts[3] or "").strip("'\"")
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
