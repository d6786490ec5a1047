"""Box tracks in KITTI's tracking format."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text
from patchcanary.ops.boxes import Floats

_AS_IN_COCO = {"Car": "car", "Van": "car", "Truck": "truck", "Pedestrian": "person", "Cyclist": "bicycle"}
CLASSES = tuple(dict.fromkeys(_AS_IN_COCO.values()))
_FRAME = np.array([1242, 375] * 2, np.float32)


@dataclass(frozen=True)
class KittiTrack:
    """One object through one video. `boxes` is (T, 4) x1, y1, x2, y2, in shares of the frame."""

    video: str
    label: str
    boxes: Floats


def read_tracks(folder: Path) -> list[KittiTrack]:
    """The tracks in a folder of NNNN.txt files, with their classes named as in COCO."""
    found: dict[tuple[str, int, str], dict[int, list[float]]] = defaultdict(dict)
    for path in sorted(folder.glob("*.[tT][xX][tT]")):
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
        KittiTrack(video, label, np.array([boxes[frame] for frame in sorted(boxes)], np.float32) / _FRAME)
        for (video, _, label), boxes in found.items()
    ]
