"""What a detector reports, before and after its threshold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

Box = tuple[float, float, float, float]


def as_box(box: Tensor) -> Box:
    x1, y1, x2, y2 = box.tolist()
    return x1, y1, x2, y2


@dataclass(frozen=True)
class Predictions:
    """Every box with every class score, before threshold and NMS.

    `boxes` is (B, N, 4) in pixels and `scores` is (B, N, classes) in 0..1. Indexing drops B.
    """

    boxes: Tensor
    scores: Tensor

    def __getitem__(self, index: int | slice) -> "Predictions":
        return Predictions(self.boxes[index], self.scores[index])

    def above(self, floor: float) -> "Predictions":
        """The rows of one image in which some class scores over `floor`."""
        rows = (self.scores.amax(-1) > floor).nonzero()[:, 0]
        return Predictions(self.boxes[rows], self.scores[rows])

    @classmethod
    def stack(cls, images: Sequence["Predictions"]) -> "Predictions":
        """A batch of single images' predictions, made up to one length with empty rows."""
        length = max(1, *(len(it.boxes) for it in images))
        filled = [
            [functional.pad(part, (0, 0, 0, length - len(part))) for part in (it.boxes, it.scores)] for it in images
        ]
        return cls(*(torch.stack(column) for column in zip(*filled, strict=True)))


def log_odds(scores: Tensor) -> Tensor:
    """Like `torch.logit`, but finite and with a gradient at both ends."""
    return (scores + 1e-12).log() - (1 - scores + 1e-7).log()


@dataclass(frozen=True)
class Detection:
    """One object. `restored` marks one that the detector missed until the guard brought it back."""

    label: str
    score: float
    box: Box
    restored: bool = False


@dataclass(frozen=True)
class Detections:
    """Objects as aligned tensors. Iterating gives one `Detection` each."""

    boxes: Tensor
    scores: Tensor
    class_ids: Tensor
    restored: Tensor
    class_names: Sequence[str]

    @classmethod
    def of(cls, boxes: Tensor, scores: Tensor, class_ids: Tensor, class_names: Sequence[str]) -> "Detections":
        return cls(boxes, scores, class_ids, torch.zeros_like(class_ids, dtype=torch.bool), class_names)

    @classmethod
    def none(cls, class_names: Sequence[str] = ()) -> "Detections":
        return cls.of(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=torch.long), class_names)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Detection:
        label = self.class_names[int(self.class_ids[index])]
        return Detection(label, float(self.scores[index]), as_box(self.boxes[index]), bool(self.restored[index]))

    def __repr__(self) -> str:
        return f"Detections({list(self)})"

    def __add__(self, other: "Detections") -> "Detections":
        return Detections(
            torch.cat([self.boxes, other.boxes]),
            torch.cat([self.scores, other.scores]),
            torch.cat([self.class_ids, other.class_ids]),
            torch.cat([self.restored, other.restored]),
            self.class_names,
        )

    def where(self, keep: Tensor) -> "Detections":
        """The objects picked by a mask or by indices."""
        return Detections(
            self.boxes[keep], self.scores[keep], self.class_ids[keep], self.restored[keep], self.class_names
        )

    def is_of(self, class_ids: Sequence[int]) -> Tensor:
        return torch.isin(self.class_ids, self.class_ids.new_tensor(class_ids))

    def only(self, class_ids: Sequence[int]) -> "Detections":
        return self.where(self.is_of(class_ids))

    def with_boxes(self, boxes: Tensor) -> "Detections":
        return replace(self, boxes=boxes)
