"""A drawn pedestrian, for footage with nobody in it. Being drawn, it is nobody's likeness and needs no licence."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from patchcanary.attacks.footage.walks import Cutout
from patchcanary.ops.sampling import pick

Joint = tuple[float, float, float]
"""Across from the body's axis, down from the top of the head, and a radius: all in hundredths of the body's height."""
Colour = tuple[int, int, int]

_PIXELS_IN_A_UNIT = 6
_SHAPE = 104 * _PIXELS_IN_A_UNIT, 56 * _PIXELS_IN_A_UNIT
_SKINS = (224, 178, 150), (196, 144, 110), (140, 96, 70)
_HAIRS = (38, 30, 26), (72, 50, 34), (24, 22, 24)
_JACKETS = (58, 72, 104), (132, 48, 46), (74, 92, 72), (150, 150, 156), (54, 54, 60), (168, 136, 92)
_TROUSERS = (52, 70, 104), (40, 40, 46), (92, 86, 76)
_SHOES, _FEATURES = (34, 30, 30), (70, 44, 38)


class _Canvas:
    """Paints rounded parts of a body, each over the ones before."""

    def __init__(self, rng: Generator) -> None:
        self.colours = np.full((*_SHAPE, 3), 60, np.float32)
        self.body, self.clothes = np.zeros(_SHAPE, bool), np.zeros(_SHAPE, bool)
        coarse = rng.normal(0, 1, (44, 16)).astype(np.float32)
        self._folds = 1 + 0.09 * cv2.resize(coarse, _SHAPE[::-1], interpolation=cv2.INTER_CUBIC)

    def paint(self, colour: Colour, *limbs: Sequence[Joint], is_cloth: bool = False) -> None:
        """One part, made of `limbs` that each run through their joints."""
        mask = _outline(limbs)
        depth = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 5)
        roundness = cv2.GaussianBlur(np.sqrt(depth / depth.max()), (0, 0), 3)
        from_the_left = (14 * np.gradient(roundness, axis=1)).clip(-0.2, 0.2)
        light = (0.6 + 0.5 * roundness + from_the_left) * (self._folds if is_cloth else 1)
        self.colours[mask] = light[mask, None] * colour
        self.body |= mask
        self.clothes[mask] = is_cloth


def draw_pedestrian(rng: Generator) -> Cutout:
    """Someone in mid-stride, about 600 pixels tall, in clothes and a pose that are drawn at random.

    >>> height, width, channels = draw_pedestrian(np.random.default_rng(0)).picture.shape
    >>> 2 < height / width < 4, channels
    (True, 4)
    """
    canvas, stride = _Canvas(rng), rng.uniform(0.6, 1.1)
    skin, jacket, trousers = pick(_SKINS, rng), pick(_JACKETS, rng), pick(_TROUSERS, rng)
    for side, floor in ((-1, 93), (1, 96)):
        knee, ankle = side * (3.5 + 3 * stride) + 2, side * (3 + 8 * stride)
        canvas.paint(_SHOES, [(ankle, floor + 1, 2.3), (ankle + 4.5, floor + 2.2, 1.7)])
        leg = [(side * 3.8, 52, 5.4), (knee, 72, 3.7), ((knee + ankle) / 2, 82, 3.3), (ankle, floor - 2, 2.5)]
        canvas.paint(trousers, leg, is_cloth=True)
    canvas.paint(skin, [(0.4, 11, 2.4), (0, 17, 2.7)])
    trunk = [[(side * 5.5, 21.5, 4.6), (side * 3.8, 38, 5.2), (side * 4.4, 49, 5)] for side in (-1, 1)]
    canvas.paint(jacket, *trunk, [(0, 20, 4.6), (0, 49, 5)], is_cloth=True)
    for side in (-1, 1):
        wrist = side * (12.5 + 2.5 * stride) + 1
        canvas.paint(skin, [(wrist, 49, 1.6), (wrist + 0.3, 52.5, 1.9), (wrist - side * 0.4, 55, 1.2)])
        canvas.paint(jacket, [(side * 9, 22, 3.3), (side * 12.5, 35.5, 2.9), (wrist, 47, 2.2)], is_cloth=True)
    _paint_head(canvas, skin, pick(_HAIRS, rng))
    photo = cv2.GaussianBlur(canvas.colours + rng.normal(0, 6, (*_SHAPE, 1)), (0, 0), 1.2)
    return Cutout.of(photo.clip(0, 255).astype(np.uint8), canvas.body, canvas.clothes)


def _paint_head(canvas: _Canvas, skin: Colour, hair: Colour) -> None:
    canvas.paint(hair, [(0, 5, 5), (-0.3, 7.5, 4.6)])
    canvas.paint(skin, [(0.9, 7, 3.9), (1.2, 10.6, 3.1)])
    for feature in ([(-0.9, 6.8, 0.4), (0.1, 6.7, 0.4)], [(2.6, 6.7, 0.4), (3.5, 6.8, 0.4)]):
        canvas.paint(_FEATURES, feature)
    canvas.paint(_FEATURES, [(0.4, 11.2, 0.25), (2.5, 11.2, 0.25)])


def _outline(limbs: Sequence[Sequence[Joint]]) -> NDArray[np.bool_]:
    mask = np.zeros(_SHAPE, np.uint8)
    for limb in limbs:
        joints = (np.array(limb) + [0, 1, 0]) * _PIXELS_IN_A_UNIT + [_SHAPE[1] / 2, 0, 0]  # noqa: RUF005
        for x, y, radius in np.linspace(joints[:-1], joints[1:], 40).reshape(-1, 3).round().astype(int).tolist():
            cv2.circle(mask, (x, y), radius, 1, -1)
    return mask > 0
