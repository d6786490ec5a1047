"""Someone who moves through a clip: a real, tracked person, or a cut-out who crosses a real scene."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from patchcanary.core.errors import PatchcanaryError
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, paste, shape_of
from patchcanary.protocol.playback import FPS

_CROSSING_SECONDS = 3.0, 4.0
_SECONDS_BEFORE, _SECONDS_AFTER = 1.5, 0.5  # The scene is first shown alone, so that a monitor learns its background.
_STEPS_A_SECOND, _BOB, _SWAY = 1.8, 0.012, 0.04
"""With each step, a walker rises by this share of their height, and widens by this share of their width."""
_BYSTANDER_SPEED = 0.4  # The top speed, in their own heights a second.


@dataclass(frozen=True)
class Cutout:
    """A person with no background: an (H, W, 4) `picture` that they fill, and the (H, W) mask of their `clothes`."""

    picture: Pixels
    clothes: NDArray[np.bool_]

    @classmethod
    def of(cls, photo: Pixels, person: NDArray[np.bool_], clothes: NDArray[np.bool_]) -> "Cutout":
        """Cut a person out of a photo, by (H, W) masks of the whole person and of their clothes."""
        left, top, width, height = cv2.boundingRect(person.astype(np.uint8))
        if not width:
            raise PatchcanaryError("the mask is empty")
        opacity = cv2.GaussianBlur(person.astype(np.uint8) * 255, (3, 3), 0)
        inside = slice(top, top + height), slice(left, left + width)
        return cls(np.dstack([photo, opacity])[inside], clothes[inside])

    def size_at(self, height: float) -> Floats:
        """The cut-out's (2,) width and height when it is this many pixels tall."""
        return np.array([height * self.picture.shape[1] / self.picture.shape[0], height])


@dataclass(frozen=True)
class Walk:
    """Clean `frames`, `FPS` a second, and the walker's (4,) box in each, or None.

    A real person is in the frames already, with `silhouettes` by frame number. A `cutout` is still to be pasted.
    """

    frames: Sequence[Pixels]
    boxes: Sequence[Floats | None]
    class_id: int
    cutout: Cutout | None = None
    silhouettes: Mapping[int, NDArray[np.bool_]] = field(default_factory=dict)

    @property
    def in_view(self) -> list[int]:
        """The numbers of the frames that hold the whole walker."""
        whole = geometry.whole(*shape_of(self.frames[0]))[None]
        present = ((number, box) for number, box in enumerate(self.boxes) if box is not None)
        return [number for number, box in present if geometry.ioa(box[None], whole)[0, 0] > 0.95]

    @property
    def height(self) -> float:
        """The walker's median height, as a share of the frame's longer side."""
        heights = [box[3] - box[1] for box in self.boxes if box is not None]
        return float(np.median(heights)) / max(shape_of(self.frames[0]))


def crossing(scene: Sequence[Pixels], cutout: Cutout, height: float, class_id: int, rng: Generator) -> Walk:
    """A walk in which the cut-out, `height` pixels tall, crosses the scene in three or four seconds.

    A scene that is too short for that is played back and forth.
    """
    shape, size = shape_of(scene[0]), cutout.size_at(height)
    count = round(rng.uniform(*_CROSSING_SECONDS) * FPS)
    across = np.linspace(-size[0] / 2, shape[1] + size[0] / 2, count + 1)[:: rng.choice([1, -1])]
    down = np.linspace(*_centre_rows(shape, height, rng), count + 1)
    steps = np.abs(np.sin(np.pi * _STEPS_A_SECOND * np.arange(count + 1) / FPS))
    walking = [
        geometry.around(np.array([x, y - _BOB * height * step]), size * [1 + _SWAY * step, 1])
        for x, y, step in zip(across, down, steps, strict=True)
    ]
    boxes = [*[None] * round(_SECONDS_BEFORE * FPS), *walking, *[None] * round(_SECONDS_AFTER * FPS)]
    there_and_back = [*scene, *scene[-2:0:-1]]
    frames = [there_and_back[number % len(there_and_back)] for number in range(len(boxes))]
    return Walk(frames, boxes, class_id, cutout)


def with_bystanders(
    frames: Sequence[Pixels], cutouts: Sequence[Cutout], heights: Sequence[float], rng: Generator
) -> list[Pixels]:
    """The frames with harmless people of these heights in pixels, who stroll side by side."""
    shape, crowded = shape_of(frames[0]), list(frames)
    lanes = rng.permutation(np.linspace(0, shape[1], len(cutouts) + 2)[1:-1])
    for cutout, height, lane in zip(cutouts, sorted(heights), lanes, strict=True):
        middle, speed = _centre_rows(shape, height, rng)[0], rng.uniform(-1, 1) * _BYSTANDER_SPEED * height
        for number, pixels in enumerate(crowded):
            centre = np.array([lane + speed * (number - len(frames) / 2) / FPS, middle])
            crowded[number] = paste(pixels, cutout.picture, geometry.around(centre, cutout.size_at(height)))
    return crowded


def _centre_rows(shape: Shape, height: float, rng: Generator) -> tuple[float, float]:
    """The rows of a walker's centre at the start and at the end. Both lie low in the frame, where the ground is."""
    room = max(shape[0] - height, 0)
    first = height / 2 + rng.uniform(0.5, 0.85) * room
    return first, first + rng.uniform(-0.1, 0.1) * room
