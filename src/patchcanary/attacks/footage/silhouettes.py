"""A real person's outline in footage from a still camera, and the part of it that clothes cover."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.ndimage import binary_fill_holes

from patchcanary.media.sources import spread
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, resize, shape_of
from patchcanary.repair.regions import Mask

SILHOUETTE_SHAPE = 96, 48
"""A silhouette spans its box at this resolution, so one set of filters suits people of every size."""
_MEDIAN_FRAMES = 15
_DIFFERENCE = 12, 30  # A pixel is the person's if it differs by Otsu's threshold, kept within these grey levels.
_FACE_TOP, _SHOULDERS, _ANKLES = 0.05, 0.16, 0.94  # As shares of the body's height, from the top.
_FACE_HALF_WIDTH = 0.05
_LEAST_SLIMNESS = 2.0
"""A body that the frame cuts off is taken to be at least this many times as tall as it is wide."""
_BORDER = 0.01
_HIPS_ROW = 54
_TORSO, _LEAST_TORSO_COVER = np.s_[:, 20:_HIPS_ROW, 14:34], 0.5


def median_picture(frames: Sequence[Pixels]) -> Pixels:
    """The background: each pixel's median over a sample of the frames."""
    sample = np.stack(spread(frames, _MEDIAN_FRAMES), axis=-1)
    return np.sort(sample, kind="stable")[..., sample.shape[-1] // 2].copy()


def silhouette(pixels: Pixels, background: Pixels, box: Floats) -> Mask:
    """What differs from the background inside a (4,) box, as a mask of `SILHOUETTE_SHAPE` that spans the box."""
    left, top, right, bottom = geometry.clip(box, *shape_of(pixels)).round().astype(int).tolist()
    if right <= left or bottom <= top:
        return np.zeros(SILHOUETTE_SHAPE, bool)
    inside = np.s_[top:bottom, left:right]
    difference = resize(cv2.absdiff(pixels[inside], background[inside]), *SILHOUETTE_SHAPE).max(2)
    otsu, _ = cv2.threshold(difference, 0, 1, cv2.THRESH_OTSU)
    mask = cv2.medianBlur((difference > np.clip(otsu, *_DIFFERENCE)).astype(np.uint8), 3)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))
    closed = cv2.morphologyEx(np.pad(mask, 4), cv2.MORPH_CLOSE, disc)[4:-4, 4:-4]
    # A hole below the hips is the gap between the legs, which a shadow or a railing has closed.
    closed[:_HIPS_ROW] = binary_fill_holes(closed)[:_HIPS_ROW]
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(closed)
    areas = statistics[:, cv2.CC_STAT_AREA]
    areas[0] = 0
    # Small pieces are noise, or a part of someone else.
    return (areas > areas.max() / 5)[labels]


def can_be_dressed(silhouettes: Mask) -> bool:
    """Whether these (N, 96, 48) silhouettes mostly cover the torso. They do not if the person stands still."""
    return bool(np.quantile(silhouettes[_TORSO].mean((1, 2)), 0.25) >= _LEAST_TORSO_COVER)


def clothes_on(outline: Mask, box: Floats, shape: Shape, *, hooded: bool = False) -> Mask:
    """The part of a silhouette from the shoulders to the ankles. `hooded` adds all above them but the face.

    `shape` is that of the frame, whose border may cut off the head or the legs of the person in the (4,) `box`.
    """
    width, height = geometry.sizes(box).tolist()
    is_cut_above, is_cut_below = box[1] <= _BORDER * shape[0], box[3] >= (1 - _BORDER) * shape[0]
    body_height = max(height, _LEAST_SLIMNESS * width) if is_cut_above or is_cut_below else height
    above_box = body_height - height if is_cut_above and not is_cut_below else 0
    down = (np.linspace(0, height, outline.shape[0])[:, None] + above_box) / body_height
    across = np.linspace(0, width, outline.shape[1]) / body_height
    clothes = outline & (down <= _ANKLES)
    head = outline & (down < _SHOULDERS)
    if not hooded or not head.any():
        return clothes & ~head
    face_across = (across - np.median(across[head.nonzero()[1]])) / _FACE_HALF_WIDTH
    face_down = (2 * down - _SHOULDERS - _FACE_TOP) / (_SHOULDERS - _FACE_TOP)
    return clothes & (np.hypot(face_across, face_down) > 1)
