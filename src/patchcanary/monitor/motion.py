"""What has changed in a camera's picture, and the motion in it that no detection explains."""

import cv2
import numpy as np

from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, shape_of
from patchcanary.repair.regions import Region

THUMBNAIL_SIDE = 320

_SPECK = np.ones((2, 2), np.uint8)
_GAP = np.ones((7, 3), np.uint8)
"""Joins the parts of an upright walker, and not two who walk side by side."""
_MOST_MOTION = 0.5
"""When more of the picture than this moves, the camera or the light did, and the background starts afresh."""
_UNKNOWN_SHARE = 0.5
_COARSE_CELLS, _NOVEL_LEVELS = 3, 50
"""Novelty compares this many cells each way, and is full at this mean difference, out of 255."""
_LEAST_FILL = 0.25
"""The least share of its box that a blob covers. Rain and shaking edges cover less."""
UPRIGHT_STRENGTH, _OTHER_STRENGTH, _EXPLAINED_STRENGTH = 0.5, 0.2, 0.05


def has_changed(before: Pixels | None, now: Pixels, level: int) -> bool:
    """Whether two thumbnails differ by more than `level` in anything larger than a speck of noise."""
    if before is None or before.shape != now.shape:
        return True
    return bool(cv2.erode(cv2.absdiff(before, now), _SPECK).max() > level)


class Motion:
    """A fixed camera's background, and the foreground of its latest thumbnail."""

    def __init__(self, background_seconds: float) -> None:
        self._background_seconds = background_seconds
        self._subtractor = cv2.createBackgroundSubtractorMOG2(varThreshold=25, detectShadows=False)
        self._subtractor.setNMixtures(3)
        self._foreground = np.zeros((1, 1), np.uint8)
        self._thumbnail: Pixels = np.zeros((1, 1, 3), np.uint8)
        self._has_background = False
        self._clock = 0.0

    def update(self, thumbnail: Pixels, clock: float) -> None:
        """Take in the thumbnail of this time, in seconds."""
        seconds, self._clock, self._thumbnail = clock - self._clock, clock, thumbnail
        # A colour enters the background once it has a tenth of the weight, which takes a tenth of this time.
        foreground = self._subtractor.apply(thumbnail, learningRate=min(seconds / self._background_seconds, 0.05))
        is_steady = cv2.countNonZero(foreground) <= _MOST_MOTION * foreground.size
        self._has_background = is_steady and foreground.shape == self._foreground.shape
        if not self._has_background:
            self._subtractor.apply(thumbnail, learningRate=1)
            foreground[:] = 0
        self._foreground = cv2.morphologyEx(foreground, cv2.MORPH_OPEN, _SPECK)

    def suspects(self, frame: Frame) -> list[Suspect]:
        """The silhouettes that move outside the protected detections.

        An upright one is the strongest, since a patch can make its wearer a kite. A wide one in a detection of another
        class is mostly a car, and one that touches a detected object mostly its shadow.
        """
        blobs = self._blobs(frame)
        boxes = geometry.stack(blob.box for blob in blobs)
        width, height = geometry.sizes(boxes).T
        beside = geometry.around(geometry.centres(frame.seen), 1.3 * geometry.sizes(frame.seen))
        is_shadow = (
            (geometry.ioa(boxes, beside) > 0) & (geometry.areas(boxes)[:, None] < geometry.areas(frame.seen))
        ).any(1)
        is_explained = is_shadow | (geometry.ioa(boxes, frame.scene.detections.boxes) >= 0.7).any(1)
        strengths = np.where(
            height > 1.4 * width, UPRIGHT_STRENGTH, np.where(is_explained, _EXPLAINED_STRENGTH, _OTHER_STRENGTH)
        )
        settings = frame.settings.suspects
        return [
            Suspect.at(blob.box, settings, blob, strength)
            for blob, strength in zip(blobs, strengths.tolist(), strict=True)
        ]

    def share_moving(self, box: Floats, shape: Shape) -> float:
        """The share of a (4,) box in a frame of `shape` that is foreground. During a pan, it is taken to be half."""
        if not self._has_background:
            return _UNKNOWN_SHARE
        part = self._foreground[self._cells(box, shape)]
        return int(np.count_nonzero(part)) / max(part.size, 1)

    def novelty(self, box: Floats, shape: Shape) -> float:
        """How far the blurred colours in a (4,) box are from the background's, in 0..1. What only sways has little."""
        cells = self._cells(box, shape)
        if not (self._has_background and self._thumbnail[cells].size):
            return 0.0
        now, usual = (
            cv2.resize(picture[cells], (_COARSE_CELLS,) * 2, interpolation=cv2.INTER_AREA)
            for picture in (self._thumbnail, self._subtractor.getBackgroundImage())
        )
        return min(float(cv2.absdiff(now, usual).max(2).mean()) / _NOVEL_LEVELS, 1.0)

    def _cells(self, box: Floats, shape: Shape) -> tuple[slice, slice]:
        """The rows and columns of the thumbnail that a box in a frame of `shape` covers."""
        x1, y1, x2, y2 = geometry.clip(box / self._scale(shape), *shape_of(self._foreground)).round().astype(int)
        return np.s_[y1:y2, x1:x2]

    def _blobs(self, frame: Frame) -> list[Region]:
        scale, remaining = self._scale(frame.scene.shape), self._foreground.copy()
        for x1, y1, x2, y2 in (frame.seen / scale).round().astype(int).tolist():
            remaining[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = 0
        joined = cv2.morphologyEx(remaining, cv2.MORPH_CLOSE, _GAP)
        contours = cv2.findContours(joined, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        rectangles = np.array([cv2.boundingRect(contour) for contour in contours], int).reshape(-1, 4)
        boxes = np.hstack([rectangles[:, :2], rectangles[:, :2] + rectangles[:, 2:]]).astype(np.float32) * scale
        blobs = []
        for index in np.flatnonzero(frame.is_large_enough(boxes)):
            left, top, width, height = rectangles[index].tolist()
            outline = np.zeros((height, width), np.uint8)
            cv2.drawContours(outline, [contours[index]], 0, 1, cv2.FILLED, offset=(-left, -top))
            if outline.mean() >= _LEAST_FILL:
                blobs.append(Region(boxes[index], outline > 0))
        return blobs

    def _scale(self, shape: Shape) -> Floats:
        down, across = np.divide(shape, self._foreground.shape)
        return np.array([across, down, across, down], np.float32)
