"""Box tracks in KITTI's tracking format."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text

_AS_IN_COCO = {"Car": "car", "Van": "car", "Truck": "truck", "Pedestrian": "person", "Cyclist": "bicycle"}
CLASSES = tuple(dict.fromkeys(_AS_IN_COCO.values()))
_FRAME = torch.tensor([1242.0, 375.0] * 2)


@dataclass(frozen=True)
class Track:
    video: str
    label: str
    boxes: Tensor
    """(T, 4), in shares of the frame."""


def read_tracks(folder: Path) -> list[Track]:
    found: dict[tuple[str, int, str], dict[int, list[float]]] = defaultdict(dict)
    for path in sorted(folder.glob("*.txt")):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if not (fields := line.split()):
                continue
            try:
                frame, track, (x1, y1, x2, y2) = int(fields[0]), int(fields[1]), map(float, fields[6:10])
            except (ValueError, IndexError):
                raise PatchcanaryError(f"{path}, line {number} is not a KITTI tracking label") from None
            if label := _AS_IN_COCO.get(fields[2].capitalize()):
                found[path.stem, track, label][frame] = [x1, y1, x2, y2]
    if not found:
        raise PatchcanaryError(f"{folder} has no KITTI tracking labels: give a folder of NNNN.txt files")
    return [
        Track(video, label, torch.tensor([boxes[frame] for frame in sorted(boxes)]) / _FRAME)
        for (video, _, label), boxes in found.items()
    ]
