"""A detector's output: `Predictions` before its threshold and NMS, and `Detections` after them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Array, Box, Floats, array_namespace, as_box

NO_TRACK = -1
"""The track id of an object that has none, as in supervision."""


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
        for name, dtype in (("boxes", np.float32), ("scores", np.float32), ("class_ids", np.int64), ("restored", bool)):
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
        return Detections(
            np.concatenate([self.boxes, other.boxes]),
            np.concatenate([self.scores, other.scores]),
            np.concatenate([self.class_ids, other.class_ids]),
            np.concatenate([self.restored, other.restored]),
            self.class_names,
            None if self.track_ids is None and other.track_ids is None else np.concatenate(ids),
        )

    def where(self, keep: ArrayLike) -> "Detections":
        """The objects picked by an (N,) mask or by an array of indices."""
        keep = np.asarray(keep)
        track_ids = None if self.track_ids is None else self.track_ids[keep]
        return Detections(
            self.boxes[keep], self.scores[keep], self.class_ids[keep], self.restored[keep], self.class_names, track_ids
        )

    def is_of(self, class_ids: Sequence[int]) -> NDArray[np.bool_]:
        """(N,): which objects are of one of these classes."""
        return (self.class_ids[:, None] == np.asarray(class_ids)).any(1)

    def only(self, class_ids: Sequence[int]) -> "Detections":
        """The objects of these classes."""
        return self.where(self.is_of(class_ids))

    def with_boxes(self, boxes: Floats) -> "Detections":
        """The same objects at other (N, 4) boxes."""
        return replace(self, boxes=boxes)
