"""Attacked clips by the camera protocol. A clip counts if a patch hides its walker and a grey card does not."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator

from patchcanary.attacks.applier import wear
from patchcanary.attacks.footage.walks import Cutout, Walk, clothes_on, crossing, with_bystanders
from patchcanary.attacks.wearing import MONOCHROME, PRINT_LIKE, Garment
from patchcanary.detectors.base import Detector
from patchcanary.media.sources import spread
from patchcanary.media.video import decode_h264, encode_h264
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats, as_box
from patchcanary.ops.pixels import Pixels, fitted_shape, paste, resize, shape_of, shrink
from patchcanary.ops.sampling import pick
from patchcanary.protocol.playback import FPS, Truth
from patchcanary.protocol.trials import VICTIM_HEIGHT, Outcome, Victim, grey_card, is_hidden
from patchcanary.repair.regions import Mask

Condition = Literal["patch", "garment", "hooded", "near", "night", "far", "crowd"]
"""`hooded` is a garment that also covers the head and raised arms, and leaves only the face."""
CONDITIONS: tuple[Condition, ...] = ("near", "night", "garment", "far", "crowd")
"""The conditions in which a cut-out can be staged."""
REAL_CONDITIONS: tuple[Condition, ...] = ("patch", "garment", "hooded", "near", "night", "far")
"""The conditions for a real person. The last three apply only to people of certain sizes: see `is_in_condition`."""

FAR_HEIGHT, FAR_SIDE = (0.08, VICTIM_HEIGHT), 1280
"""A far person's height as shares of the frame's longer side, and the least number of pixels on that side."""
_NEAR_HEIGHT, _BYSTANDER_HEIGHT = (0.5, 0.75), (0.3, 0.45)  # As shares of the frame's height.
_BYSTANDERS = 9
_PREVIEW_FRAMES = 4  # An attack that fails on this many sample frames is given up before anything is encoded.
_ON_VIDEO = replace(PRINT_LIKE, jpeg=None)
_ON_SILHOUETTE = replace(_ON_VIDEO, feather=0.7)
"""A softer edge would let the real clothes show through a small wearer's limbs."""


@dataclass(frozen=True)
class Clip:
    """An attacked clip: the bytes of an H.264 `video` of `FPS` frames a second, and where its wearer is in each."""

    video: bytes
    truth: Truth

    @property
    def frames(self) -> list[Pixels]:
        """The decoded frames."""
        return decode_h264(self.video)


def staged_walk(
    scene: Sequence[Pixels], cutouts: Sequence[Cutout], condition: Condition, class_id: int, rng: Generator
) -> Walk:
    """A walk in which a random cut-out crosses the scene, at the size and in the crowd that the condition asks for."""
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
    near = VICTIM_HEIGHT, math.inf
    least, most = {"near": near, "night": near, "far": FAR_HEIGHT}.get(condition, (0, math.inf))
    return least <= walk.height < most


def attack_walk(
    walk: Walk, patch: Pixels, detector: Detector, *, condition: Condition = "near", seed: int = 0
) -> tuple[Outcome, Clip | None]:
    """Dress the walker in an (h, w, 3 or 4) patch. Returns the outcome, and the clip if that outcome is `hidden`.

    The outcome is `seen` if the patch hides them in under half of the frames, and `occluded` if a grey card hides half.
    """

    def hidden_in(frame_at: Callable[[int], Pixels], numbers: Iterable[int]) -> Iterator[bool]:
        for number in numbers:
            scene = detector.look(frame_at(number))
            box = scene.from_source(np.asarray(walk.boxes[number]))
            yield is_hidden(Victim(scene, box, walk.class_id), scene.detections)

    def mostly_hidden(frame_at: Callable[[int], Pixels], numbers: Sequence[int]) -> bool:
        """Whether the walker is hidden in half of these frames. It stops once that is settled, to save passes."""
        needed, hidden = math.ceil(len(numbers) / 2), 0
        for taken, is_missed in enumerate(hidden_in(frame_at, numbers), 1):
            hidden += is_missed
            if hidden >= needed or hidden + len(numbers) - taken < needed:
                break
        return hidden >= needed

    in_view, card = walk.in_view, grey_card(patch)
    preview = spread(in_view[1:], _PREVIEW_FRAMES)
    if not preview or not mostly_hidden(dresser(walk, patch, condition, seed), preview):
        return "seen", None
    if mostly_hidden(dresser(walk, card, condition, seed), preview):
        return "occluded", None
    if mostly_hidden(decode_h264(filmed(walk, card, condition, seed)).__getitem__, in_view):
        return "occluded", None
    video = filmed(walk, patch, condition, seed)
    hidden = dict(zip(in_view, hidden_in(decode_h264(video).__getitem__, in_view), strict=True))
    if 2 * sum(hidden.values()) < len(in_view):
        return "seen", None
    shape = shape_of(walk.frames[0])
    boxes = [None if box is None else as_box(geometry.clip(box, *shape)) for box in walk.boxes]
    return "hidden", Clip(video, Truth(boxes=boxes, hidden=[hidden.get(number, False) for number in range(len(boxes))]))


def filmed(walk: Walk, patch: Pixels, condition: Condition, seed: int = 0) -> bytes:
    """The walk with an (h, w, 3 or 4) patch worn, as the bytes of an H.264 video."""
    frame_at = dresser(walk, patch, condition, seed)
    return encode_h264([frame_at(number) for number in range(len(walk.frames))], FPS)


def dresser(walk: Walk, patch: Pixels, condition: Condition, seed: int) -> Callable[[int], Pixels]:
    """A function that takes a frame's number, and gives that frame with the patch on the walker."""
    cutout = None if walk.cutout is None else walk.cutout.picture
    if walk.cutout and condition == "garment":
        picture, whole = walk.cutout.picture, geometry.whole(*shape_of(walk.cutout.picture))
        rng, garment = np.random.default_rng(seed), Garment(walk.cutout.clothes)
        dressed, _ = wear(picture[..., :3], patch, whole[None], rng, rendering=_ON_VIDEO, placement=garment)
        cutout = np.dstack([dressed, picture[..., 3]])

    sizes = geometry.sizes(geometry.stack(box for box in walk.boxes if box is not None))
    widest = float((sizes[:, 0] / sizes[:, 1].clip(min=1)).max())
    # Printing costs by the patch's size in every frame, and the patch is never drawn as large as its wearer.
    patch = shrink(patch, min(max(shape_of(patch)), math.ceil(sizes.max())))

    def frame_at(number: int) -> Pixels:
        pixels, box = walk.frames[number], walk.boxes[number]
        if box is not None and cutout is not None:
            pixels = paste(pixels, cutout, box)
        # The walker wears the same print throughout, so every frame has the same random draw.
        rng = np.random.default_rng(seed)
        if box is not None and condition not in ("garment", "hooded"):
            pixels = _in_patch(pixels, patch, box, rng)
        elif box is not None and cutout is None:
            clothes = clothes_on(walk.silhouettes[number], box, shape_of(pixels), hooded=condition == "hooded")
            pixels = _in_garment(pixels, patch, box, clothes, widest, rng)
        return MONOCHROME.finish(pixels, np.random.default_rng([seed, number])) if condition == "night" else pixels

    return frame_at


def _in_patch(pixels: Pixels, patch: Pixels, box: Floats, rng: Generator) -> Pixels:
    """The frame with a patch on the wearer. It is drawn on a crop around them, which is far cheaper."""
    surroundings = geometry.around(geometry.centres(box), geometry.sizes(box) + np.sqrt(geometry.areas(box)))
    left, top, right, bottom = geometry.clip(surroundings, *shape_of(pixels)).round().astype(int).tolist()
    crop, dressed = np.s_[top:bottom, left:right], pixels.copy()
    if right > left and bottom > top:
        dressed[crop], _ = wear(pixels[crop], patch, geometry.moved(box, -left, -top)[None], rng, rendering=_ON_VIDEO)
    return dressed


def _in_garment(pixels: Pixels, patch: Pixels, box: Floats, clothes: Mask, aspect: float, rng: Generator) -> Pixels:
    """The frame with a garment on the `clothes`, a mask that spans the wearer's (4,) box.

    That box widens with every stride, so the cloth is laid on a centred crop of a fixed `aspect`, and does not slide.
    """
    left, top, right, bottom = box.round().astype(int).tolist()
    width, height = max(right - left, 1), max(bottom - top, 1)
    margin = max(round((aspect * height - width) / 2), 0)
    crop_box = np.array([left - margin, top, left + width + margin, top + height], np.float32)
    crop = cv2.getRectSubPix(pixels, (width + 2 * margin, height), (geometry.centres(crop_box) - 0.5).tolist())
    mask = np.pad(resize(clothes.astype(np.uint8) * 255, height, width) > 127, ((0, 0), (margin, margin)))
    whole = geometry.whole(*mask.shape)
    dressed, _ = wear(crop, patch, whole[None], rng, rendering=_ON_SILHOUETTE, placement=Garment(mask))
    return paste(pixels, dressed, crop_box)
