"""Attacked clips by the camera protocol. One counts if a patch hides its walker and a grey card does not."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.random import Generator

from patchcanary.attacks.applying import wear
from patchcanary.attacks.garment import Garment
from patchcanary.attacks.rendering import MONOCHROME, PRINT_LIKE
from patchcanary.attacks.walkers import Cutout, Walk, crossing, with_bystanders
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.camera import FPS, Truth
from patchcanary.evaluation.protocol import Outcome, grey_card, is_hidden
from patchcanary.media.clips import decode_h264, encode_h264, timed_frames
from patchcanary.media.photos import spread
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import as_box
from patchcanary.ops.pixels import Pixels, fitted_shape, paste, resize, shape_of
from patchcanary.ops.sampling import pick
from patchcanary.training.victims import VICTIM_HEIGHT, Victim

Condition = Literal["near", "night", "garment", "far", "crowd"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)
REAL_CONDITIONS: tuple[Condition, ...] = ("near", "night", "far")
"""Those that a tracked person can be in. The others need a cut-out's clothes, or a crowd."""

FAR_HEIGHT = 0.08, VICTIM_HEIGHT
"""Of the longer side, in a source of at least `FAR_SIDE` pixels."""
FAR_SIDE = 1280
_NEAR_HEIGHT, _BYSTANDER_HEIGHT = (0.5, 0.75), (0.3, 0.45)
"""Of the frame's height."""
_BYSTANDERS = 9
_STRETCH_SECONDS = 6
_PREVIEW = 4
"""A clip that would not count by these many of its frames is given up before anything is encoded."""
_ON_VIDEO = replace(PRINT_LIKE, jpeg=None)


@dataclass(frozen=True)
class Clip:
    """An H.264 `video` of `FPS` frames a second, as the bytes of an MP4 file."""

    video: bytes
    truth: Truth

    @property
    def frames(self) -> list[Pixels]:
        """As a camera's client would decode them."""
        return decode_h264(self.video)


def stretches(path: Path) -> Iterator[list[Pixels]]:
    """A video at `FPS` frames a second, in pieces of up to six seconds."""
    return in_stretches(pixels for pixels, _ in timed_frames(path, FPS))


def in_stretches(frames: Iterator[Pixels]) -> Iterator[list[Pixels]]:
    """Frames that come `FPS` a second, in pieces of up to six seconds. Their sides are even, as H.264 requires."""
    while stretch := list(itertools.islice(frames, _STRETCH_SECONDS * FPS)):
        height, width = (side // 2 * 2 for side in shape_of(stretch[0]))
        yield [resize(pixels, height, width) for pixels in stretch]


def staged_walk(
    scene: Sequence[Pixels], cutouts: Sequence[Cutout], condition: Condition, class_id: int, rng: Generator
) -> Walk:
    """One of the cut-outs crosses the scene, at the size and in the company that the condition asks for."""
    if condition == "far":
        height, width = fitted_shape(*shape_of(scene[0]), max(FAR_SIDE, *shape_of(scene[0])))
        scene = [resize(pixels, height // 2 * 2, width // 2 * 2) for pixels in scene]
        return crossing(scene, pick(cutouts, rng), rng.uniform(*FAR_HEIGHT) * max(height, width), class_id, rng)
    walk = crossing(scene, pick(cutouts, rng), rng.uniform(*_NEAR_HEIGHT) * len(scene[0]), class_id, rng)
    if condition != "crowd":
        return walk
    others = [pick(cutouts, rng) for _ in range(_BYSTANDERS)]
    heights = (rng.uniform(*_BYSTANDER_HEIGHT, _BYSTANDERS) * len(scene[0])).tolist()
    return replace(walk, frames=with_bystanders(walk.frames, others, heights, rng))


def is_in_condition(walk: Walk, condition: Condition) -> bool:
    """Whether a tracked person is of the size that one of the `REAL_CONDITIONS` asks for."""
    least, most = FAR_HEIGHT if condition == "far" else (VICTIM_HEIGHT, math.inf)
    return least <= walk.height < most


def attack_walk(
    walk: Walk, patch: Pixels, detector: Detector, *, condition: Condition = "near", seed: int = 0
) -> tuple[Outcome, Clip | None]:
    """Dress the walker in an (h, w, 3 or 4) patch. There is a clip only if it counts, and the outcome is then `hidden`.

    It is `seen` if the patch hides them in under half of their frames, and `occluded` if a grey card reaches half too.
    """

    def hidden_in(frame_at: Callable[[int], Pixels], numbers: Iterable[int]) -> Iterator[bool]:
        for number in numbers:
            scene = detector.look(frame_at(number))
            box = scene.from_source(np.asarray(walk.boxes[number]))
            yield is_hidden(Victim(scene, box, walk.class_id), scene.detections)

    def filmed(picture: Pixels) -> bytes:
        frame_at = _dresser(walk, picture, condition, seed)
        return encode_h264([frame_at(number) for number in range(len(walk.frames))], FPS)

    def mostly_hidden(frame_at: Callable[[int], Pixels], numbers: Sequence[int]) -> bool:
        return _half_or_more(hidden_in(frame_at, numbers), len(numbers))

    in_view, card = walk.in_view, grey_card(patch)
    preview = spread(in_view[1:], _PREVIEW)
    if not preview or not mostly_hidden(_dresser(walk, patch, condition, seed), preview):
        return "seen", None
    if mostly_hidden(_dresser(walk, card, condition, seed), preview):
        return "occluded", None
    if mostly_hidden(decode_h264(filmed(card)).__getitem__, in_view):
        return "occluded", None
    video = filmed(patch)
    hidden = dict(zip(in_view, hidden_in(decode_h264(video).__getitem__, in_view), strict=True))
    if not _half_or_more(hidden.values(), len(in_view)):
        return "seen", None
    shape = shape_of(walk.frames[0])
    boxes = [None if box is None else as_box(geometry.clip(box, *shape)) for box in walk.boxes]
    return "hidden", Clip(video, Truth(boxes=boxes, hidden=[hidden.get(number, False) for number in range(len(boxes))]))


def _half_or_more(answers: Iterable[bool], count: int) -> bool:
    """Whether half of `count` answers are true. It takes no more of them than it needs, since each costs a pass."""
    needed, true = math.ceil(count / 2), 0
    for taken, answer in enumerate(answers, 1):
        true += answer
        if true >= needed or true + count - taken < needed:
            break
    return true >= needed


def _dresser(walk: Walk, patch: Pixels, condition: Condition, seed: int) -> Callable[[int], Pixels]:
    """From a frame's number to that frame, with the patch on the walker."""
    cutout = None if walk.cutout is None else walk.cutout.picture
    if walk.cutout and condition == "garment":
        picture, whole = walk.cutout.picture, geometry.whole(*shape_of(walk.cutout.picture))
        rng, garment = np.random.default_rng(seed), Garment(walk.cutout.clothes)
        dressed, _ = wear(picture[..., :3], patch, whole[None], rng, rendering=_ON_VIDEO, placement=garment)
        cutout = np.dstack([dressed, picture[..., 3]])

    def frame_at(number: int) -> Pixels:
        pixels, box = walk.frames[number], walk.boxes[number]
        if box is not None and cutout is not None:
            pixels = paste(pixels, cutout, box)
        if box is not None and condition != "garment":
            # It is one print all along, and so has the same draw in every frame.
            pixels, _ = wear(pixels, patch, box[None], np.random.default_rng(seed), rendering=_ON_VIDEO)
        return MONOCHROME.finish(pixels, np.random.default_rng([seed, number])) if condition == "night" else pixels

    return frame_at
