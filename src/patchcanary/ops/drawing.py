"""Drawing labelled boxes on a picture."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from patchcanary.ops.boxes import Box
from patchcanary.ops.pixels import Pixels


class Mark(NamedTuple):
    """A box with its label and its RGB colour."""

    box: Box
    text: str
    colour: tuple[int, int, int]


def draw_marks(pixels: Pixels, marks: Iterable[Mark]) -> Pixels:
    """A copy of the image with the marks on it. No label covers another, and the last marks get the best places."""
    image = Image.fromarray(pixels)
    pen = ImageDraw.Draw(image)
    line = max(round(max(image.size) / 320), 1)
    font = ImageFont.load_default(6 * line + 4)
    labels: list[Box] = []
    marks = list(marks)
    for mark in marks:
        pen.rectangle(mark.box, outline=mark.colour, width=line)
    for box, text, colour in reversed(marks):
        size = math.ceil(pen.textlength(text, font)) + 2 * line, 7 * line + 6
        if label := _free_place(box, size, image.size, labels):
            labels.append(label)
            pen.rectangle((*label[:2], label[2] - 1, label[3] - 1), fill=colour)
            pen.text((label[0] + line, label[1]), text, fill="white", font=font)
    return np.array(image)


def _free_place(box: Box, size: tuple[int, int], image_size: tuple[int, int], taken: list[Box]) -> Box | None:
    """The place in the image nearest to just above `box` that overlaps none of `taken`. None if the image is full."""
    room = np.maximum(np.subtract(image_size, size), 0)
    wanted = np.clip(np.round([box[0], box[1] - size[1]]), 0, room)
    others = np.array(taken).reshape(-1, 4)
    # Besides the wanted place, try each side of each label that is already there.
    lefts, tops = np.column_stack([others[:, 0] - size[0], others[:, 2]]), others[:, [1, 3]] - [size[1], 0]
    beside = np.column_stack([lefts.ravel(), np.full(lefts.size, wanted[1])])
    above_or_below = np.column_stack([np.full(tops.size, wanted[0]), tops.ravel()])
    corners = np.clip(np.vstack([wanted, above_or_below, beside]), 0, room)
    overlaps = ((corners[:, None] < others[:, 2:]) & (others[:, :2] < corners[:, None] + size)).all(2).any(1)
    if overlaps.all():
        return None
    left, top = min(corners[~overlaps].tolist(), key=lambda corner: math.dist(corner, wanted))
    return left, top, left + size[0], top + size[1]
