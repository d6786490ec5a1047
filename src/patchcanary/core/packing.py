"""Many small images through a network at once: in batches, or side by side where the input's shape is fixed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detections import Predictions
from patchcanary.core.pixels import GREY

Shape = tuple[int, int]
_GRID = 32
"""Tiles start on the detector's coarsest grid, so that a probe lies on the same cells as in a window of its own."""


def in_batches(network: Callable[[Tensor], Any], images: Sequence[Tensor]) -> list[Any]:
    """Each image's answer, with one call for each shape."""
    groups = defaultdict(list)
    for index, image in enumerate(images):
        groups[image.shape].append(index)
    answers: dict[int, Any] = {}
    for members in groups.values():
        batch = network(images[members[0]][None] if len(members) == 1 else _stacked([images[it] for it in members]))
        answers |= {index: batch[row] for row, index in enumerate(members)}
    return [answers[index] for index in range(len(images))]


def _stacked(images: Sequence[Tensor]) -> Tensor:
    """With channels last, as the images are and as the networks want them."""
    return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)


def pack(shapes: Sequence[Shape], canvas: Shape) -> list[tuple[int, int, int]]:
    """The canvas number, top and left of each shape. Shapes never overlap; one too large has a canvas to itself."""
    rows, columns = canvas[0] // _GRID, canvas[1] // _GRID
    taken: list[list[int]] = []  # For each canvas and row of cells, a bit for each column.
    places = {}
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
        taken += [[0] * rows] * (number == len(taken))
        for row in range(top, top + height):
            taken[number][row] |= bits << left
        places[index] = number, top * _GRID, left * _GRID
    return [places[index] for index in range(len(shapes))]


def fits_one(shapes: Sequence[Shape], canvas: Shape) -> bool:
    return all(number == 0 for number, _, _ in pack(shapes, canvas))


def predict_packed(
    predict: Callable[[Tensor], Predictions], images: Sequence[Tensor], canvas: Shape
) -> list[Predictions]:
    """Each image's predictions: those whose centre lies on its tile."""
    places = pack([(image.shape[1], image.shape[2]) for image in images], canvas)
    answers = {}
    for number in {number for number, _, _ in places}:
        members = [index for index, place in enumerate(places) if place[0] == number]
        if len(members) == 1:
            answers[members[0]] = predict(images[members[0]][None])[0]
            continue
        sheet, tiles = images[0].new_full((3, *canvas), GREY), {}
        for index in members:
            (_, top, left), (height, width) = places[index], images[index].shape[1:]
            sheet[:, top : top + height, left : left + width] = images[index]
            tiles[index] = sheet.new_tensor([left, top, left + width, top + height])
        found = predict(sheet[None])[0]
        centres = geometry.centres(found.boxes.detach())
        for index, tile in tiles.items():
            rows = ((centres >= tile[:2]) & (centres < tile[2:])).all(1).nonzero()[:, 0]
            answers[index] = Predictions(found.boxes[rows] - tile[:2].repeat(2), found.scores[rows])
    return [answers[index] for index in range(len(images))]
