"""The people who walk through a clip: real ones, tracked and outlined, or cut-outs who cross a real scene."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import binary_fill_holes

from patchcanary.attacks.footage.following import Follower, Trajectory, detect_faintly
from patchcanary.detectors.base import Detector
from patchcanary.media.sources import spread, timed_frames
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, paste, resize, shape_of
from patchcanary.protocol.playback import FPS
from patchcanary.protocol.trials import VICTIM_CONFIDENCE
from patchcanary.repair.regions import Mask

_CROSSING_SECONDS = 3.0, 4.0
_SECONDS_BEFORE, _SECONDS_AFTER = 1.5, 0.5  # The scene is first shown alone, so that a monitor learns its background.
_STEPS_A_SECOND, _BOB, _SWAY = 1.8, 0.012, 0.04
"""With each step, a walker rises by this share of their height, and widens by this share of their width."""
_BYSTANDER_SPEED = 0.4  # The top speed, in their own heights a second.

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

_LEAST_FRAMES, _MOST_FRAMES, _LEAD_FRAMES = round(2.5 * FPS), 5 * FPS, FPS
_STRETCH_SECONDS = 25  # This much of a video is held in memory at a time, and shares one median picture.
_LONGEST_GAP_SECONDS = 0.5
_LEAST_HEIGHT = 50  # In pixels at the detector's size.
_LEAST_TRAVEL = 0.15  # A person counts as moving if a side of their box travels this share of their height.


@dataclass(frozen=True)
class Cutout:
    """A person with no background: an (H, W, 4) `picture` that they fill, and the (H, W) mask of their `clothes`."""

    picture: Pixels
    clothes: NDArray[np.bool_]

    @classmethod
    def of(cls, photo: Pixels, person: NDArray[np.bool_], clothes: NDArray[np.bool_]) -> "Cutout":
        """Cut a person out of a photo, by (H, W) masks of the whole person and of their clothes."""
        left, top, width, height = cv2.boundingRect(person.astype(np.uint8))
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


@dataclass(frozen=True, eq=False)
class Passage:
    """Up to five seconds of one person's track: frame numbers at `FPS` frames a second, and their (N, 4) boxes."""

    frames: range
    boxes: Floats
    class_id: int

    def walk_in(self, footage: Iterable[Pixels]) -> Walk:
        """The passage as a walk, with up to a second before and after it. `footage` must start at frame 0."""
        first = max(self.frames.start - _LEAD_FRAMES, 0)
        frames = list(islice(footage, first, self.frames.stop + _LEAD_FRAMES))
        boxes = dict(enumerate(self.boxes, self.frames.start - first))
        return Walk(frames, [boxes.get(number) for number in range(len(frames))], self.class_id)


@dataclass(frozen=True, eq=False)
class TrackedWearer(Passage):
    """Someone who moves through a `video`. The record holds no pixels, so it is small enough to keep or pickle.

    Boxes are in the video's pixels, and the (N, 96, 48) `silhouettes` span them.
    """

    video: Path
    silhouettes: Mask

    def walk(self) -> Walk:
        """Read the wearer's clean frames from the video."""
        walk = self.walk_in(pixels for pixels, _ in timed_frames(self.video, FPS))
        worn = (number for number, box in enumerate(walk.boxes) if box is not None)
        return replace(walk, silhouettes=dict(zip(worn, self.silhouettes, strict=True)))


def stretches(path: Path, seconds: int = 6) -> Iterator[list[Pixels]]:
    """A video at `FPS` frames a second, in pieces of up to this many seconds."""
    return in_stretches((pixels for pixels, _ in timed_frames(path, FPS)), seconds)


def in_stretches(frames: Iterator[Pixels], seconds: int = 6) -> Iterator[list[Pixels]]:
    """Split frames at `FPS` a second into pieces. An odd last row or column is dropped, as H.264 requires."""
    while stretch := list(islice(frames, seconds * FPS)):
        height, width = (side // 2 * 2 for side in shape_of(stretch[0]))
        yield [resize(pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2], height, width) for pixels in stretch]


def find_wearers(video: Path, detector: Detector, class_ids: Sequence[int]) -> Iterator[TrackedWearer]:
    """The people who move through a video and are large enough to dress. It is read lazily, 25 seconds at a time."""
    for part, frames in enumerate(stretches(video, _STRETCH_SECONDS)):
        start, background = part * _STRETCH_SECONDS * FPS, median_picture(frames)
        least_height = _LEAST_HEIGHT * len(background) / detector.resized_shape(*shape_of(background))[0]
        for passage in passages_in(frames, detector, class_ids):
            numbers, boxes = passage.frames, passage.boxes
            height = np.median(geometry.sizes(boxes)[:, 1])
            if height < least_height or np.ptp(boxes, axis=0).max() < _LEAST_TRAVEL * height:
                continue
            worn = zip(numbers, boxes, strict=True)
            silhouettes = np.array([silhouette(frames[number], background, box) for number, box in worn])
            if can_be_dressed(silhouettes):
                in_video = range(start + numbers.start, start + numbers.stop)
                yield TrackedWearer(in_video, boxes, passage.class_id, video, silhouettes)


def passages_in(
    frames: Sequence[Pixels], detector: Detector, class_ids: Sequence[int], *, every: int = 2
) -> Iterator[Passage]:
    """The people whom the detector follows for 2.5 seconds or more, when it sees one frame in `every`.

    A long track gives several passages, but each person's first comes before anyone's second.
    """
    follower, scores = Follower(_LONGEST_GAP_SECONDS), defaultdict[Trajectory, dict[int, float]](dict)
    for number in range(0, len(frames), every):
        found = detect_faintly(detector, frames[number], class_ids)
        for trajectory, score in follower.add(frames[number], found, number / FPS).items():
            if score:
                scores[trajectory][number] = score
    pieces = [
        (turn, numbers, trajectory)
        for trajectory, own_scores in scores.items()
        for turn, numbers in enumerate(_sure_pieces(own_scores))
    ]
    for _, numbers, trajectory in sorted(pieces, key=lambda piece: (piece[0], -len(piece[1]))):
        boxes = geometry.stack(trajectory.box_at(number / FPS) for number in numbers)
        yield Passage(numbers, geometry.clip(boxes, *shape_of(frames[0])), trajectory.class_id)


def _sure_pieces(scores: dict[int, float]) -> Iterator[range]:
    """The runs of 2.5 to 5 seconds in which a person's scores, given by frame number, are mostly confident."""
    end = max(scores) + 1
    for first in range(min(scores), end - _LEAST_FRAMES + 1, _MOST_FRAMES):
        numbers = range(first, min(first + _MOST_FRAMES, end))
        if np.median([scores[number] for number in numbers if number in scores] or 0) >= VICTIM_CONFIDENCE:
            yield numbers
