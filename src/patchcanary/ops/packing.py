"""Running a network on many small images: in batches, or side by side on sheets if its input has one size."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from patchcanary.ops.pixels import Pixels, Shape

_GRID = 32
"""Tiles start on the detector's coarsest grid, so that a probe lies on the same cells as in a window of its own."""
_PIXELS_IN_A_BATCH = 4 * 640 * 640
"""Limits the memory that one batch takes."""


def in_batches(network: Callable[[Pixels], Any], images: Sequence[Pixels]) -> list[Any]:
    """The network's result for each image. It gets (B, H, W, 3) batches of images that have the same shape."""
    groups = defaultdict(list)
    for index, image in enumerate(images):
        groups[image.shape].append(index)
    answers: dict[int, Any] = {}
    for shape, group in groups.items():
        length = max(_PIXELS_IN_A_BATCH // (shape[0] * shape[1]), 1)
        for start in range(0, len(group), length):
            members = group[start : start + length]
            batch = network(np.stack([images[index] for index in members]))
            answers |= {index: batch[row] for row, index in enumerate(members)}
    return [answers[index] for index in range(len(images))]


def pack(shapes: Sequence[Shape], sheet: Shape) -> list[dict[int, tuple[int, int, int, int]]]:
    """Place shapes on sheets, largest first. Each sheet maps the indices of its shapes to their x1, y1, x2, y2.

    Boxes never overlap. A shape that is too large has a sheet to itself.
    """
    rows, columns = sheet[0] // _GRID, sheet[1] // _GRID
    taken: list[list[int]] = []  # For each sheet and row of grid cells, a bit mask of the columns that are in use.
    sheets: list[dict[int, tuple[int, int, int, int]]] = []
    for index in sorted(range(len(shapes)), key=lambda index: -shapes[index][0] * shapes[index][1]):
        height, width = -(-shapes[index][0] // _GRID), -(-shapes[index][1] // _GRID)
        if height > rows or width > columns:
            height, width = rows, columns
        bits = (1 << width) - 1
        free = (
            (number, top, left)
            for number, cells in enumerate(taken)
            for top in range(rows - height + 1)
            for left in range(columns - width + 1)
            if not any(row & bits << left for row in cells[top : top + height])
        )
        number, top, left = next(free, (len(taken), 0, 0))
        if number == len(taken):
            taken.append([0] * rows)
            sheets.append({})
        for row in range(top, top + height):
            taken[number][row] |= bits << left
        x, y = left * _GRID, top * _GRID
        sheets[number][index] = x, y, x + shapes[index][1], y + shapes[index][0]
    return sheets
