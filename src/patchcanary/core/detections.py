"""A detector's output: `Predictions` before its threshold and NMS, `Detections` after, and a frame's whole `Scene`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Array, Box, Floats, array_namespace, as_box
from patchcanary.ops.pixels import Pixels, Shape, Window, shape_of

NO_TRACK = -1
"""The track id of an object that has none, as in supervision."""
WEAK_FLOOR = 0.001
_COLUMNS = {"boxes": np.float32, "scores": np.float32, "class_ids": np.int64, "restored": bool}


@dataclass(frozen=True)
class Predictions:
    """Every box with every class score, before threshold and NMS, as NumPy arrays or as PyTorch tensors.

    `boxes` is (B, N, 4) x1, y1, x2, y2 in pixels, and `scores` is (B, N, classes) in 0..1. Indexing drops B.
    """

    boxes: Array
    scores: Array

    def __getitem__(self, index: int | slice | None) -> "Predictions":
        return Predictions(self.boxes[index], self.scores[index])

    def above(self, floor: float) -> "Predictions":
        """The rows of one image in which some class scores over `floor`."""
        rows = array_namespace(self.scores).max(self.scores, axis=-1) > floor
        return Predictions(self.boxes[rows], self.scores[rows])

    def on_tile(self, tile: tuple[int, int, int, int]) -> "Predictions":
        """The rows of one image whose centre lies in the box `tile`, in the tile's own pixels."""
        left, top, right, bottom = tile
        x, y = geometry.centres(self.boxes).T
        rows = (x >= left) & (x < right) & (y >= top) & (y < bottom)
        return Predictions(geometry.moved(self.boxes[rows], -left, -top), self.scores[rows])

    def to_numpy(self) -> "Predictions":
        """The same values as NumPy arrays. Tensors must be on the CPU and need no gradient."""
        return Predictions(np.asarray(self.boxes), np.asarray(self.scores))


def log_odds(scores: Array) -> Array:
    """The logit of scores in 0..1, but finite and with a gradient at both ends."""
    xp = array_namespace(scores)
    return xp.log(scores + 1e-12) - xp.log(1 - scores + 1e-7)


def probability(odds: float) -> float:
    """The sigmoid: the probability in 0..1 that has these log-odds."""
    return float(0.5 + 0.5 * np.tanh(odds / 2))


@dataclass(frozen=True)
class Detection:
    """One object. `restored` marks one that the detector missed until the guard brought it back."""

    label: str
    score: float
    box: Box
    restored: bool = False


@dataclass(frozen=True)
class Detections:
    """Objects as aligned NumPy arrays: (N, 4) `boxes` in pixels, and (N,) `scores`, `class_ids` and `restored`.

    Iterating gives a `Detection` for each object.

    >>> found = Detections.of([[0, 0, 10, 20], [5, 5, 9, 9]], [0.75, 0.5], [0, 1], ["person", "dog"])
    >>> list(found.only([0]))
    [Detection(label='person', score=0.75, box=(0.0, 0.0, 10.0, 20.0), restored=False)]
    """

    boxes: Floats
    scores: Floats
    class_ids: NDArray[np.int64]
    restored: NDArray[np.bool_]
    class_names: Sequence[str]
    track_ids: NDArray[np.int64] | None = None
    """(N,), or None if no tracker has followed these objects."""

    def __post_init__(self) -> None:
        # A user's detector or defence may hand over tensors or lists.
        for name, dtype in _COLUMNS.items():
            object.__setattr__(self, name, np.asarray(getattr(self, name), dtype))
        if self.track_ids is not None:
            object.__setattr__(self, "track_ids", np.asarray(self.track_ids, np.int64))

    @classmethod
    def of(
        cls, boxes: Array, scores: Array, class_ids: Array, class_names: Sequence[str], *, restored: bool = False
    ) -> "Detections":
        """Detections from arrays, CPU tensors or lists."""
        return cls(np.asarray(boxes).reshape(-1, 4), scores, class_ids, np.full(len(scores), restored), class_names)

    @classmethod
    def none(cls, class_names: Sequence[str] = ()) -> "Detections":
        """No objects."""
        return cls.of([], [], [], class_names)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Detection:
        label = self.class_names[self.class_ids[index]]
        return Detection(label, float(self.scores[index]), as_box(self.boxes[index]), bool(self.restored[index]))

    def __repr__(self) -> str:
        return f"Detections({list(self)})"

    def __add__(self, other: "Detections") -> "Detections":
        ids = [np.full(len(part), NO_TRACK) if part.track_ids is None else part.track_ids for part in (self, other)]
        track_ids = None if self.track_ids is None and other.track_ids is None else np.concatenate(ids)
        joined: Any = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in _COLUMNS}
        return replace(self, **joined, track_ids=track_ids)

    def where(self, keep: ArrayLike) -> "Detections":
        """The objects picked by an (N,) mask or by an array of indices."""
        keep = np.asarray(keep)
        track_ids = None if self.track_ids is None else self.track_ids[keep]
        return replace(self, **{name: getattr(self, name)[keep] for name in _COLUMNS}, track_ids=track_ids)

    def is_of(self, class_ids: Sequence[int]) -> NDArray[np.bool_]:
        """(N,): which objects are of one of these classes."""
        return (self.class_ids[:, None] == np.asarray(class_ids)).any(1)

    def only(self, class_ids: Sequence[int]) -> "Detections":
        """The objects of these classes."""
        return self.where(self.is_of(class_ids))

    def with_boxes(self, boxes: Floats) -> "Detections":
        """The same objects at other (N, 4) boxes."""
        return replace(self, boxes=boxes)


@dataclass(frozen=True)
class Scene:
    """A frame and its detections. Boxes refer to `pixels`, which is the `source` frame at the detector's size."""

    pixels: Pixels
    detections: Detections
    weak: Detections
    """Every pair of box and class that scores above `WEAK_FLOOR`, before threshold and NMS."""
    source: Pixels
    given: Detections | None = None
    """The `detections` as a caller gave them, in the source's pixels, if the pass was the caller's."""

    @classmethod
    def with_given(cls, pixels: Pixels, source: Pixels, given: Detections) -> "Scene":
        """A scene from the caller's own detections of the `source`. They are its only weak boxes too."""
        scene = cls(pixels, given, given, source, given)
        found = given.with_boxes(geometry.clip(scene.from_source(given.boxes), *scene.shape))
        return replace(scene, detections=found, weak=found)

    @property
    def reported(self) -> Detections:
        """The `detections` in the source's pixels. A caller's own come back exactly as they were given."""
        return self.in_source(self.detections) if self.given is None else self.given

    @property
    def shape(self) -> Shape:
        """Height and width at the detector's size."""
        return shape_of(self.pixels)

    @property
    def source_shape(self) -> Shape:
        """Height and width of the source frame."""
        return shape_of(self.source)

    @cached_property
    def _scale(self) -> Floats:
        down, across = np.divide(self.source_shape, self.shape)
        return np.array([across, down, across, down], np.float32)

    def to_source(self, boxes: Floats) -> Floats:
        """(..., 4) boxes of the scene, in the source's pixels."""
        return np.asarray(boxes) * self._scale

    def from_source(self, boxes: Floats) -> Floats:
        """(..., 4) boxes of the source, in the scene's pixels."""
        return np.asarray(boxes) / self._scale

    def in_source(self, detections: Detections) -> Detections:
        """Detections of the scene, in the source's pixels."""
        return detections.with_boxes(self.to_source(detections.boxes))

    def cut(self, window: Window) -> Pixels:
        """A window of the scene. A window that enlarges is cut from the source, which may have more detail."""
        if window.height <= window.box[3] - window.box[1]:
            return window.cut(self.pixels)
        return replace(window, box=self.to_source(window.box)).cut(self.source)
