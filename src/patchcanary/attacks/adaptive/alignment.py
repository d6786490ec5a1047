"""Where a frame lies in a changed copy of it, which may be filtered, masked, scaled, shifted, cropped or mirrored."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, resize, shape_of

_CLEAR_PEAK = 0.25  # Phase correlation gives about 1 for a shifted copy, and under 0.1 for an unrelated picture.
_LOWE_RATIO = 0.75
_LEAST_MATCHES, _MATCH_ERROR = 6, 2.0  # This many keypoints must agree on a map, to within this many pixels.


@dataclass(frozen=True)
class Alignment:
    """A (2, 3) affine `matrix` from a frame's coordinates to those of a copy of this `shape`."""

    matrix: Floats
    shape: Shape

    def boxes(self, boxes: Floats) -> Floats:
        """The frame's (N, 4) boxes in the copy, cut at its borders."""
        corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2) @ self.matrix[:, :2].T + self.matrix[:, 2]
        return geometry.clip(np.concatenate([corners.min(1), corners.max(1)], 1).astype(np.float32), *self.shape)

    def warp(self, image: Tensor) -> Tensor:
        """The (3, H, W) frame, moved to where it lies in the copy, with gradients."""
        if image.shape[1:] == self.shape and np.array_equal(self.matrix, np.eye(2, 3)):
            return image
        back = torch.from_numpy(cv2.invertAffineTransform(self.matrix)).float()
        y, x = torch.meshgrid(*(torch.arange(length) + 0.5 for length in self.shape), indexing="ij")
        points = torch.stack([x, y, torch.ones_like(x)], -1) @ back.T
        grid = 2 * points / torch.tensor([image.shape[2], image.shape[1]]) - 1
        return functional.grid_sample(image[None], grid[None], align_corners=False)[0]


class Aligner:
    """Finds one (H, W, 3) frame in its copies.

    >>> frame = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    >>> Aligner(frame).find_in(frame[:, ::-1]).boxes(np.float32([[0, 0, 10, 20]])).tolist()
    [[70.0, 0.0, 80.0, 20.0]]
    """

    def __init__(self, frame: Pixels) -> None:
        grey = _Grey.of(frame)
        mirror = np.array([[-1, 0, frame.shape[1]], [0, 1, 0], [0, 0, 1]], float)
        self._versions = (grey, np.eye(3)), (_Grey(cv2.flip(grey.pixels, 1)), mirror)

    def find_in(self, copy: Pixels) -> Alignment | None:
        """The frame's place in a copy. An unrecognisable copy of the same proportions is taken to show all of it."""
        target = _Grey.of(copy)
        # Correlation comes first, since it is quick and handles every filter and mask.
        for estimate in (_by_correlation, _by_keypoints):
            # The frame and its mirror image are both tried, since a symmetric scene matches both a little.
            found = [(fit, before) for source, before in self._versions if (fit := estimate(source, target))]
            if found:
                fit, before = max(found, key=lambda pair: pair[0].support)
                return Alignment(fit.matrix @ before, shape_of(copy))
        whole = _stretch(self._versions[0][0], target, (0, 0))
        return Alignment(whole, shape_of(copy)) if math.isclose(whole[0, 0], whole[1, 1], rel_tol=0.02) else None


class _Fit(NamedTuple):
    matrix: Floats
    support: int
    """The number of quarters or keypoints that agree on the matrix."""


@dataclass(frozen=True)
class _Grey:
    pixels: Pixels

    @classmethod
    def of(cls, picture: Pixels) -> "_Grey":
        return cls(cv2.cvtColor(np.ascontiguousarray(picture), cv2.COLOR_RGB2GRAY))

    @cached_property
    def keypoints(self) -> tuple[Floats, Floats]:
        """(N, 2) places and their (N, 128) descriptors."""
        points, descriptors = cv2.SIFT.create(contrastThreshold=0.02).detectAndCompute(self.pixels, None)
        # OpenCV counts from a pixel's centre, and boxes from its corner.
        return np.array([point.pt for point in points], np.float32) + 0.5, descriptors


def _stretch(source: _Grey, target: _Grey, shift: Sequence[float]) -> Floats:
    down, across = np.divide(target.pixels.shape, source.pixels.shape)
    return np.array([[across, 0, shift[0]], [0, down, shift[1]]])


def _by_correlation(source: _Grey, target: _Grey) -> _Fit | None:
    """The fit to a copy of the whole frame, perhaps shifted. A zoomed copy has none, as its quarters disagree."""
    stretched = resize(source.pixels, *shape_of(target.pixels))
    height, width = (length // 2 for length in stretched.shape)
    window, shifts = cv2.createHanningWindow((width, height), cv2.CV_32F), []
    for top, left in itertools.product((0, height), (0, width)):
        pair = (grey[top : top + height, left : left + width].astype(np.float32) for grey in (stretched, target.pixels))
        shift, peak = cv2.phaseCorrelate(*pair, window)
        shifts += [shift] * (peak > _CLEAR_PEAK)
    if len(shifts) < 2 or np.ptp(shifts, axis=0).max() > 1:
        return None
    return _Fit(_stretch(source, target, np.mean(shifts, axis=0).round().tolist()), len(shifts))


def _by_keypoints(source: _Grey, target: _Grey) -> _Fit | None:
    """The fit to a copy that is cropped, padded, zoomed or turned."""
    (points, descriptors), (target_points, target_descriptors) = source.keypoints, target.keypoints
    if min(len(points), len(target_points)) < _LEAST_MATCHES:
        return None
    nearest = cv2.BFMatcher().knnMatch(target_descriptors, descriptors, k=2)
    matches = [best for best, second in nearest if best.distance < _LOWE_RATIO * second.distance]
    if len(matches) < _LEAST_MATCHES:
        return None
    pairs = points[[match.trainIdx for match in matches]], target_points[[match.queryIdx for match in matches]]
    matrix, agrees = cv2.estimateAffine2D(*pairs, ransacReprojThreshold=_MATCH_ERROR)
    # A negative determinant is a mirror, which is tried separately. One near 0 comes from many matches to one point.
    is_sound = matrix is not None and agrees.sum() >= _LEAST_MATCHES and np.linalg.det(matrix[:, :2]) > 1e-3
    return _Fit(matrix, int(agrees.sum())) if is_sound else None
