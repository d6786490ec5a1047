"""Labelled boxes on a picture."""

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
    """A copy of the image with the marks on it. A label that would cover another moves down."""
    image = Image.fromarray(pixels)
    pen = ImageDraw.Draw(image)
    line = max(round(max(image.size) / 320), 1)
    font = ImageFont.load_default(6 * line + 4)
    labels: list[Box] = []
    marks = list(marks)
    for mark in marks:
        pen.rectangle(mark.box, outline=mark.colour, width=line)
    for box, text, colour in marks:
        width, height = pen.textlength(text, font) + 2 * line, 7 * line + 6
        left, top = max(min(box[0], image.width - width), 0), max(box[1] - height, 0)
        while any(left < x2 and x1 < left + width and top < y2 and y1 < top + height for x1, y1, x2, y2 in labels):
            top += height / 2
        labels.append((left, top, left + width, top + height))
        pen.rectangle(labels[-1], fill=colour)
        pen.text((left + line, top), text, fill="white", font=font)
    return np.array(image)
