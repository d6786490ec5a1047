"""Many small images through a network at once: in batches, or side by side where the input's shape is fixed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from patchcanary.ops.pixels import Pixels, Shape

_GRID = 32
"""Tiles start on the detector's coarsest grid, so that a probe lies on the same cells as in a window of its own."""
_PIXELS_IN_A_BATCH = 4 * 640 * 640
"""Keeps the memory of a batch level, however many images there are."""


def in_batches(network: Callable[[Pixels], Any], images: Sequence[Pixels]) -> list[Any]:
    """Each image's answer. `network` gets (B, H, W, 3) batches of images that have the same shape."""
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


def pack(shapes: Sequence[Shape], canvas: Shape) -> list[dict[int, tuple[int, int, int, int]]]:
    """For each canvas that is needed, the box of every shape on it, by the shape's index.

    Boxes never overlap. A shape that is too large has a canvas to itself.
    """
    rows, columns = canvas[0] // _GRID, canvas[1] // _GRID
    taken: list[list[int]] = []  # For each canvas and row of cells, a bit for each column.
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
