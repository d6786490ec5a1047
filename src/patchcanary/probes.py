"""Canaries and woodpeckers ("Fight Fire with Fire"): what they are, where they go and how they are judged."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator
from pydantic import BaseModel, Field

from patchcanary.core.detections import log_odds
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Array, Floats
from patchcanary.ops.pixels import Pixels, Window
from patchcanary.ops.sampling import pick

POSITIONS = {"centre": (0, 0), "up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
RARE_CLASSES = ("zebra", "giraffe", "elephant", "cow", "toaster", "boat", "bear", "sheep")
_PLACEHOLDERS = ("n/a", "background", "__background__", "")


class Framing(BaseModel, frozen=True):
    """Lengths are in the window's pixels. The window is scaled to the suspect, so one probe fits every size."""

    window: int | None = Field(ge=32, le=1024)
    """The window's side. None shows the whole frame unscaled, as the paper does."""
    probe: int = Field(ge=8, le=512)
    step: float = Field(default=0, ge=0, le=512)
    """How far the four outer positions lie from the centre."""
    fill: float = Field(default=1, gt=0, le=8)
    """The share of the window's side that the suspect takes up, measured `by` its longer side or its root area."""
    by: Literal["side", "area"] = "side"
    max_zoom: float = Field(default=1, gt=0, le=8)
    jitter: float = Field(default=0, ge=0, le=0.5)
    """The largest random change of the zoom."""
    positions: tuple[Literal["centre", "up", "down", "left", "right"], ...] = ("centre", "up", "down", "left", "right")

    def stage(self, suspect: Floats, frame: tuple[int, int], rng: Generator) -> tuple[Window, Floats]:
        """A window around a random place inside the frame, and the probe's (4,) box in that window's pixels.

        Position and scale are drawn by moving the window. The probe itself always lies on the same cells of the
        detector's grid, which makes it far quicker to train.
        """
        zoom = self._zoom(suspect, rng)
        direction = np.array(POSITIONS[pick(self.positions, rng)], np.float32)
        spot = geometry.around(geometry.centres(suspect) + self.step / zoom * direction, self.probe / zoom)
        spot = geometry.shift_inside(spot, *frame)
        if self.window is None:
            return Window(geometry.whole(*frame), *frame), spot
        side = round(self.window / zoom)
        corner = (geometry.centres(spot) - side / 2).round()
        place = geometry.around(np.full(2, self.window / 2, np.float32), self.probe)
        return Window(np.concatenate([corner, corner + side]), self.window, self.window), place

    def _zoom(self, suspect: Floats, rng: Generator) -> float:
        if self.window is None:
            return 1.0
        extent = geometry.sizes(suspect).max() if self.by == "side" else np.sqrt(geometry.areas(suspect))
        zoom = min(self.fill * self.window / max(float(extent), 1), self.max_zoom)
        return zoom * (1 + rng.uniform(-self.jitter, self.jitter))


def canary_framing(scale: float = 1) -> Framing:
    """Close up, with the canary over the place where a patch would be."""
    window = 32 * round(3 * scale)
    return Framing(window=window, probe=window * 3 // 4, step=window / 8, fill=1.2, by="area", max_zoom=2.5, jitter=0.1)


def woodpecker_framing(scale: float = 1) -> Framing:
    """Wide enough for the whole of the hidden object."""
    window = 32 * round(5 * scale)
    return Framing(window=window, probe=window * 13 // 40, step=window / 16, fill=0.82, max_zoom=1.3, jitter=0.1)


@dataclass(frozen=True)
class Canary:
    """An (H, W, 4) RGBA picture that the detector only just sees as an object of the class `label`."""

    label: str
    picture: Pixels


@dataclass(frozen=True)
class Bank:
    """The canaries, the (H, W, 4) RGBA woodpeckers, and the framing that each kind was trained for."""

    canaries: Sequence[Canary]
    woodpeckers: Sequence[Pixels]
    canary_framing: Framing
    woodpecker_framing: Framing

    def draw_canaries(self, count: int, rng: Generator, avoid: Collection[str] = ()) -> list[Canary]:
        """If it can, none of a class in `avoid`: a real zebra could pass for a canary that has died."""
        choices = [canary for canary in self.canaries if canary.label not in avoid] or self.canaries
        # Every choice takes a turn before any takes a second.
        order = rng.permutation(len(choices))
        return [choices[order[turn % len(order)]] for turn in range(count)]

    def draw_woodpecker(self, rng: Generator) -> Pixels:
        """Any one of them."""
        return pick(self.woodpeckers, rng)


def spare_classes(class_names: Sequence[str], protected: Collection[int], seen: Sequence[int]) -> list[int]:
    """Classes that a canary could take, best first: the paper's own, then the rarest among the class ids `seen`."""

    def rank(class_id: int) -> tuple[int, int]:
        name = class_names[class_id].casefold()
        return RARE_CLASSES.index(name) if name in RARE_CLASSES else len(RARE_CLASSES), seen.count(class_id)

    named = (class_id for class_id, name in enumerate(class_names) if name.casefold() not in _PLACEHOLDERS)
    return sorted((class_id for class_id in named if class_id not in protected), key=rank)


def presence(boxes: Array, scores: Array, places: Array, *, overlap: float = 0.5, misfit_cost: float = 6) -> Array:
    """(..., N) log-odds that each of (..., N, 4) boxes, with its (..., N) score, is the object at the (..., 4) place.

    A box with an IoU under `overlap` is marked down in proportion, so this one number holds both the class term and the
    box term of the paper's Eq. 2, 3, 5 and 6.
    """
    shortfall = (overlap - geometry.iou(boxes, places[..., None, :])[..., 0]).clip(min=0)
    return log_odds(scores) - misfit_cost * shortfall
