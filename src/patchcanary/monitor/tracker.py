"""Following boxes from frame to frame, whether the detector reports them or they are only suspects."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import cv2
import lap
import numpy as np

from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, Window, shape_of

_CORE = np.array([0.2, 0.1, -0.2, -0.3], np.float32)
"""Moves the edges of a box in to the trunk, by these shares of its size. The rest is background and swinging legs."""
_SIDE = 20
"""The root of the trunk's area, in the pixels that are compared."""
_LEAST_CORRELATION, _DISTANCE_COST = 0.55, 0.15
SAME_OBJECT, PART = 0.35, 0.8
"""Two boxes are one object at this IoU, or when this share of one lies in the other."""

_REACH, _LONGEST_STEP, _SPEED_ERROR = 0.35, 0.6, 0.25
"""A box may be this many of its own sizes from where it was expected. For up to this many seconds that grows at the
top speed, or at this share of it once the track's own speed is known."""
_GROWTH = 0.7
"""How much a box's size may change in a step, in powers of two."""
_SHRINKING = 0.3
"""When an examination finds only a part, each edge of the box moves in by this share of the gap."""
_SMOOTHING = 0.4
"""The weight of the latest step in a track's velocity."""


@dataclass(frozen=True)
class Template:
    """The (4,) `box` of an object in the (H, W, 3) frame in which it was last surely outlined."""

    pixels: Pixels
    box: Floats

    def find(self, pixels: Pixels, expected: Floats, reach: float) -> Floats | None:
        """Its box in a later frame, within `reach` pixels of the `expected` one, or None if nothing there is alike."""
        core = (self.box + _CORE * np.tile(geometry.sizes(self.box), 2)).round()
        moved = core + np.tile(geometry.centres(expected) - geometry.centres(self.box), 2)
        area = geometry.clip(moved + np.array([-1, -1, 1, 1]) * reach, *shape_of(pixels)).round()
        if geometry.sizes(core).min() < 4 or (geometry.sizes(area) < geometry.sizes(core)).any():
            return None
        zoom = min(_SIDE / float(np.sqrt(geometry.areas(core))), 1)
        wanted, searched = (
            Window(part, *np.ceil(zoom * geometry.sizes(part)[::-1]).astype(int)) for part in (core, area)
        )
        correlations = cv2.matchTemplate(searched.cut(pixels), wanted.cut(self.pixels), cv2.TM_CCOEFF_NORMED)
        rows, columns = np.indices(correlations.shape)
        left, top = searched.from_frame(moved)[:2]
        # A garment's pattern repeats, so the nearer of two good places wins.
        costs = _DISTANCE_COST * np.hypot(columns - left, rows - top) / (zoom * reach) - correlations
        row, column = np.unravel_index(costs.argmin(), costs.shape)
        if correlations[row, column] < _LEAST_CORRELATION:
            return None
        found = searched.to_frame(np.array([column, row, column, row], np.float32))
        return self.box + found - core[[0, 1, 0, 1]]


@dataclass(eq=False)
class Track:
    """One object. `box` is (4,) in the scene's pixels, where it was `found_at`, and `velocity` in pixels a second."""

    box: Floats
    found_at: float
    velocity: Floats = field(default_factory=lambda: np.zeros(2, np.float32))
    steps: int = 0
    """How many moves its velocity rests on."""
    travel: Floats = field(default_factory=lambda: np.zeros(2, np.float32))
    """The sum of those moves."""
    has_moved: bool = False
    """Whether it has ever been half of its own size from where it began."""
    is_detected: bool = False
    suspect: Suspect | None = None
    """Where it may be hiding now. None while it is detected, lost or behind a detected object."""
    certainty: float = 0.0
    """How sure the detector, or else an examination, last was that an object is there."""
    template: Template | None = None
    """How it looked then."""

    def expected(self, clock: float) -> Floats:
        """Its box at this time, if it went on at its speed for a moment."""
        return (self.box.reshape(2, 2) + self.velocity * min(clock - self.found_at, _LONGEST_STEP)).ravel()

    def move_to(self, box: Floats, clock: float) -> None:
        """Note that it has been found in this box."""
        if (seconds := clock - self.found_at) > 0:
            # An outline that gains or loses the legs has not moved, so only the shift that both edges share counts.
            first, second = (box - self.box).reshape(2, 2)
            shift = np.minimum(np.maximum(first, second), np.maximum(np.minimum(first, second), 0))
            self.steps, self.travel = self.steps + 1, self.travel + shift
            self.velocity = self.velocity + max(_SMOOTHING, 1 / self.steps) * (shift / seconds - self.velocity)
            self.has_moved |= bool(4 * self.travel @ self.travel > geometry.areas(box))
        self.box, self.found_at = box, clock


class Tracker:
    """One camera's tracks. It knows nothing of evidence."""

    def __init__(self, settings: MonitorSettings) -> None:
        self.tracks: list[Track] = []
        self._settings = settings

    def update(self, frame: Frame, suspects: Sequence[Suspect], clock: float) -> None:
        """Give the detections to tracks, follow the lost objects by their look, and give the suspects to the rest."""
        detections = frame.scene.detections.only(frame.protected)
        detected = self.assign(self.tracks, detections.boxes, frame.scene.shape, clock)
        lost = [track for track in self.tracks if track not in detected]
        for track, score in zip(detected, detections.scores.tolist(), strict=True):
            track.is_detected, track.suspect = True, None
            track.certainty, track.template = score, Template(frame.scene.pixels, track.box)
        for track in lost:
            track.is_detected, track.suspect = False, self._followed(track, frame, clock)

        boxes = geometry.stack(suspect.box for suspect in suspects)
        # A mask says where the patch is, and little about its wearer's outline, so it never leads a group.
        order = [-index - len(suspects) * suspect.has_mask for index, suspect in enumerate(suspects)]
        groups = geometry.cluster(boxes, order, overlap=SAME_OBJECT)
        unclaimed = [_as_one([suspects[index] for index in group]) for group in groups]
        for track in lost:
            boxes = geometry.stack(suspect.box for suspect in unclaimed)
            # A part of it is where it was expected, though its look has changed. Its own outline is the better one.
            if track.suspect and (geometry.ioa(boxes, track.suspect.box[None]) >= PART).any():
                track.move_to(track.box if track.found_at == clock else track.suspect.box, clock)
            if track.suspect and track.found_at == clock:
                is_own = geometry.duplicates(boxes, track.box[None], overlap=SAME_OBJECT, inside=PART)[:, 0]
                own = list(compress(unclaimed, is_own))
                wholes = [suspect for suspect in own if suspect.silhouette and _is_upper_part(track.box, suspect.box)]
                track.suspect = _as_one([*wholes, track.suspect, *own])
                unclaimed = list(compress(unclaimed, ~is_own))
        free = [track for track in lost if track.found_at < clock]
        boxes = geometry.stack(suspect.box for suspect in unclaimed)
        for track, suspect in zip(self.assign(free, boxes, frame.scene.shape, clock), unclaimed, strict=True):
            track.suspect = replace(suspect, strength=max(suspect.strength, track.certainty))
        self.tracks = [track for track in self.tracks if self._is_alive(track, frame.scene.shape, clock)]

    def hold(self, since: float, clock: float) -> None:
        """The picture has not changed since that time, so whatever was found then is still in its place."""
        for track in self.tracks:
            if track.found_at >= since:
                track.move_to(track.box, clock)

    def confirm(self, track: Track, box: Floats, certainty: float, pixels: Pixels, clock: float) -> None:
        """An examination has found the track's object in this (4,) box. It is followed by its look from now on."""
        # An examination often finds only a part, and a box that shrank to that would lose the patch.
        if track.template and geometry.ioa(box[None], (known := track.expected(clock))[None]) >= PART:
            is_inward = (box - known) * [1, 1, -1, -1] > 0
            box = np.where(is_inward, known + _SHRINKING * (box - known), box)
        track.move_to(box, clock)
        track.certainty, track.template = certainty, Template(pixels, box)

    def release(self, track: Track) -> None:
        """An examination has found nothing there, so the track is a suspect again only if a search finds it."""
        track.certainty, track.template = 0.0, None

    def absorb_duplicates(self, track: Track, clock: float, keep: Collection[Track]) -> list[Track]:
        """Drop the other undetected tracks on this track's object, except those to `keep`, and return them."""
        others = [other for other in self.tracks if not (other is track or other.is_detected or other in keep)]
        boxes = geometry.stack(other.expected(clock) for other in others)
        is_same = geometry.duplicates(boxes, track.box[None], overlap=SAME_OBJECT, inside=PART)[:, 0]
        absorbed = list(compress(others, is_same))
        self.tracks = [other for other in self.tracks if other not in absorbed]
        return absorbed

    def rescale(self, factors: Floats) -> None:
        """The scene's width and height have changed by these."""
        for track in self.tracks:
            track.box, track.velocity = track.box * np.tile(factors, 2), track.velocity * factors
            track.template = None

    def _followed(self, track: Track, frame: Frame, clock: float) -> Suspect | None:
        """A lost object: where its template is found, or for a moment where it is expected, as its look may change."""
        is_stale = clock - track.found_at > 2 * self._settings.lost_seconds
        if not track.template or is_stale or not frame.is_large_enough(track.box[None])[0]:
            return None
        expected = track.expected(clock)
        found = track.template.find(frame.scene.pixels, expected, self._reach(track, frame.scene.shape, clock))
        box = expected if found is None else found
        visible = geometry.clip(box, *frame.scene.shape)
        is_leaving = geometry.areas(visible) <= geometry.areas(box) / 2
        if is_leaving or not frame.is_large_enough(visible[None])[0] or frame.is_detected(visible[None])[0]:
            return None
        if found is not None:
            track.move_to(found, clock)
        is_recent = clock - track.found_at <= self._settings.lost_seconds
        return Suspect.at(visible, frame.settings.suspects, strength=track.certainty) if is_recent else None

    def assign(self, tracks: Sequence[Track], boxes: Floats, shape: Shape, clock: float) -> list[Track]:
        """The track of each of the (N, 4) boxes, moved there: the nearest of these `tracks`, or a new one."""
        rows = np.full(len(boxes), -1)
        if tracks and len(boxes):
            expected = np.array([track.expected(clock) for track in tracks])
            reach = np.array([[self._reach(track, shape, clock)] for track in tracks])
            extent = np.sqrt(geometry.areas(expected)).clip(min=1)[:, None]
            distance = np.linalg.norm(geometry.centres(expected)[:, None] - geometry.centres(boxes), axis=-1)
            growth = np.abs(np.log2(np.sqrt(geometry.areas(boxes)).clip(min=1) / extent))
            # Without the head start, a track that is long lost would win a box by its wider reach.
            head_start = np.array([[(1 + track.certainty) / (1 + 4 * (clock - track.found_at))] for track in tracks])
            # A detector may report the upper half of an object in one frame, and the whole in the next.
            is_part = np.maximum(geometry.ioa(expected, boxes), geometry.ioa(boxes, expected).T) >= PART
            can_match = ((distance < reach) & (growth < _GROWTH)) | (is_part & (growth < 1.5 * _GROWTH))
            closeness = can_match * head_start * np.exp(-distance / extent - growth)
            rows = lap.lapjv(closeness.max() - closeness, extend_cost=True)[2]
            rows = np.where((rows >= 0) & (closeness[rows, np.arange(len(boxes))] > 0), rows, -1)
        assigned = [tracks[row] if row >= 0 else Track(box, clock) for row, box in zip(rows, boxes, strict=True)]
        for track, box in zip(assigned, boxes, strict=True):
            track.move_to(box, clock)
        self.tracks = [*self.tracks, *compress(assigned, rows < 0)]
        return assigned

    def _reach(self, track: Track, shape: Shape, clock: float) -> float:
        """How far a track may be from where it is expected, in pixels."""
        speed = self._settings.top_speed * max(shape) * (_SPEED_ERROR if track.steps else 1)
        extent = max(float(np.sqrt(geometry.areas(track.box))), 1)
        return _REACH * extent + speed * min(clock - track.found_at, _LONGEST_STEP)

    def _is_alive(self, track: Track, shape: Shape, clock: float) -> bool:
        # A still thing is kept for longer, or one that only the full checks find would be new to each of them.
        if not track.has_moved:
            return clock - track.found_at <= self._settings.full_check[1]
        return (
            may_return(track.box, shape, clock - track.found_at)
            and clock - track.found_at <= self._settings.lost_seconds
        )


def may_return(box: Floats, shape: Shape, seconds: float) -> bool:
    """Whether an object that was lost in this (4,) box this long ago may still be in the picture.

    Whoever was lost at the border a while ago has left, so the next to come in there is someone else.
    """
    return seconds <= _LONGEST_STEP or not (np.abs(box - geometry.whole(*shape)) < 0.02 * max(shape)).any()


def _is_upper_part(box: Floats, whole: Floats) -> bool:
    """Whether a box is only the top of an object that moves as a whole. The detector often sees that above a patch."""
    shares = geometry.sizes(box) / geometry.sizes(whole)
    return bool(geometry.ioa(box[None], whole[None]) >= PART and shares[0] > PART**2 and shares[1] < PART)


def _as_one(outlines: Sequence[Suspect]) -> Suspect:
    """Several suspects on one object: the box of the first, with any silhouette and any mask among them."""
    silhouette = next((outline.silhouette for outline in outlines if outline.silhouette), None)
    patch = next((outline.patch for outline in outlines if outline.has_mask), outlines[0].patch)
    return Suspect(outlines[0].box, patch, silhouette, max(outline.strength for outline in outlines))
