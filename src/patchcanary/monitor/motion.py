"""What has changed in a camera's picture, and what moves in it."""

import cv2
import numpy as np

from patchcanary.monitor.settings import MonitorSettings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, shape_of
from patchcanary.repair.regions import Region

_SPECK = np.ones((2, 2), np.uint8)
_GAP = np.ones((7, 3), np.uint8)
"""Joins the parts of an upright walker, and not two who walk side by side."""


def has_changed(before: Pixels, now: Pixels, level: int) -> bool:
    """Whether two thumbnails differ by more than `level` in anything larger than a speck of noise."""
    if before.shape != now.shape:
        return True
    difference = cv2.erode(cv2.absdiff(before, now), _SPECK)
    return bool(difference.max() > level)


class Motion:
    """A fixed camera's background, and the foreground of its latest thumbnail."""

    def __init__(self, settings: MonitorSettings) -> None:
        self._settings = settings
        self._subtractor = cv2.createBackgroundSubtractorMOG2(varThreshold=25, detectShadows=False)
        self._subtractor.setNMixtures(3)
        self._foreground = np.zeros((1, 1), np.uint8)
        self._clock = 0.0

    def update(self, thumbnail: Pixels, clock: float) -> None:
        """Take in the thumbnail of this time, in seconds."""
        seconds, self._clock = clock - self._clock, clock
        # A colour enters the background once it has a tenth of the weight, which takes a tenth of this time.
        rate = min(seconds / self._settings.background_seconds, 0.05)
        foreground = self._subtractor.apply(thumbnail, learningRate=rate)
        is_new = foreground.shape != self._foreground.shape
        if is_new or cv2.countNonZero(foreground) > self._settings.most_motion * foreground.size:
            self._subtractor.apply(thumbnail, learningRate=1)
            foreground[:] = 0
        self._foreground = cv2.morphologyEx(foreground, cv2.MORPH_OPEN, _SPECK)

    def blobs(self, explained: Floats, shape: Shape, smallest: tuple[float, float]) -> list[Region]:
        """The silhouettes that move outside the (N, 4) `explained` boxes, in a frame of `shape`.

        `smallest` is the least shorter and longer side of one, in that frame's pixels.
        """
        scale, remaining = self._scale(shape), self._foreground.copy()
        for x1, y1, x2, y2 in (explained / scale).round().astype(int).tolist():
            remaining[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = 0
        joined = cv2.morphologyEx(remaining, cv2.MORPH_CLOSE, _GAP)
        found = []
        for contour in cv2.findContours(joined, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            left, top, width, height = cv2.boundingRect(contour)
            shorter, longer = sorted((width * scale[0], height * scale[1]))
            if shorter <= smallest[0] or longer <= smallest[1]:
                continue
            outline = np.zeros((height, width), np.uint8)
            cv2.drawContours(outline, [contour], 0, 1, cv2.FILLED, offset=(-left, -top))
            if outline.mean() >= self._settings.blob_fill:
                found.append(Region(np.array([left, top, left + width, top + height], np.float32) * scale, outline > 0))
        return found

    def share_moving(self, box: Floats, shape: Shape) -> float:
        """The share of a (4,) box in a frame of `shape` that is foreground."""
        x1, y1, x2, y2 = geometry.clip(box / self._scale(shape), *shape_of(self._foreground)).round().astype(int)
        part = self._foreground[y1:y2, x1:x2]
        return np.count_nonzero(part) / max(part.size, 1)

    def _scale(self, shape: Shape) -> Floats:
        down, across = np.divide(shape, self._foreground.shape)
        return np.array([across, down, across, down], np.float32)
