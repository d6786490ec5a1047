"""Fitting into a caller's own loop: reading their detections, and giving every object in a verdict a track id."""

from collections import defaultdict
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from patchcanary.core.detections import NO_TRACK, Detections
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Verdict
from patchcanary.detectors.base import Detector
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracker import Track, Tracker, may_return
from patchcanary.ops.pixels import Shape

FIRST_ID_BESIDE_CALLERS = 1_000_000
"""Beside a caller's detections, new ids start here, far from those that the caller's tracker gives."""


def as_detections(given: Any, detector: Detector, shape: Shape) -> Detections:
    """A caller's detections of one frame of `shape`, with their track ids if they have any."""
    if isinstance(given, list) and len(given) == 1:
        [given] = given
    if isinstance(given, Detections):
        found, labels = given, [detection.label for detection in given]
    elif hasattr(given, "xyxy"):
        found, labels = _from_supervision(given)
    elif hasattr(given, "orig_shape"):
        found, labels = _from_ultralytics(given, shape)
    else:
        raise PatchcanaryError(
            "detections must be one frame's Ultralytics result, supervision.Detections or patchcanary.Detections, "
            f"not {type(given).__name__}"
        )
    if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
        raise PatchcanaryError("the detections have boxes or scores that are not numbers")
    _require_same_classes(found.class_ids.tolist(), labels, detector)
    return replace(found, class_names=detector.class_names)


def _from_supervision(given: Any) -> tuple[Detections, list[str]]:
    if given.class_id is None and len(given):
        raise PatchcanaryError("the detections have no class_id, so the guard cannot tell which are protected")
    scores = np.ones(len(given)) if given.confidence is None else given.confidence
    found = Detections.of(given.xyxy, scores, given.class_id if len(given) else [], ())
    return replace(found, track_ids=given.tracker_id), list(given.data.get("class_name", ()))


def _from_ultralytics(result: Any, shape: Shape) -> tuple[Detections, list[str]]:
    if result.boxes is None:
        raise PatchcanaryError("the Ultralytics result has no upright boxes: use a detection model")
    if tuple(result.orig_shape) != shape:
        raise PatchcanaryError(f"the result is of a {result.orig_shape} picture, and the frame is {shape}")
    boxes = result.boxes.cpu().numpy()
    found = replace(Detections.of(boxes.xyxy, boxes.conf, boxes.cls, ()), track_ids=boxes.id)
    return found, [result.names[class_id] for class_id in found.class_ids.tolist()]


def _require_same_classes(class_ids: list[int], labels: list[str], detector: Detector) -> None:
    """With another model's class ids, the guard would take the wrong objects for the protected ones."""
    advice = "load the guard with the model that made the detections"
    for class_id in class_ids:
        if not 0 <= class_id < len(detector.class_names):
            raise PatchcanaryError(f"{detector.name} has no class {class_id}: {advice}")
    for class_id, label in zip(class_ids, labels, strict=False):
        if (own := detector.class_names[class_id]).casefold() != label.casefold():
            raise PatchcanaryError(f"class {class_id} is {own!r} for {detector.name}, and not {str(label)!r}: {advice}")


class Identities:
    """Follows the boxes that verdicts report, class by class. An object without an id keeps the one that it had."""

    def __init__(self, settings: MonitorSettings) -> None:
        self._trackers: dict[int, Tracker] = defaultdict(lambda: Tracker(settings))
        self._ids: dict[Track, int] = {}
        self._numbers = count(1)
        self._kept_seconds = settings.quiet_seconds

    def label(self, verdict: Verdict, shape: Shape, clock: float, *, is_callers: bool) -> Verdict:
        """The verdict on a frame of `shape`, with an id on each detected and each missed object."""
        found = verdict.detections + verdict.missed
        ids = np.full(len(found), NO_TRACK) if found.track_ids is None else found.track_ids.copy()
        self._forget_departed(shape, clock)
        for class_id in set(found.class_ids.tolist()):
            rows = np.flatnonzero(found.class_ids == class_id)
            for row, track in zip(rows, self._follow(class_id, found.where(rows), shape, clock), strict=True):
                if ids[row] == NO_TRACK:
                    known = self._ids.get(track, NO_TRACK)
                    is_free = known != NO_TRACK and known not in ids
                    ids[row] = known if is_free else next(self._numbers) + FIRST_ID_BESIDE_CALLERS * is_callers
                self._ids[track] = int(ids[row])
        detected_ids, missed_ids = np.split(ids, [len(verdict.detections)])
        detections = replace(verdict.detections, track_ids=detected_ids)
        return replace(verdict, detections=detections, missed=replace(verdict.missed, track_ids=missed_ids))

    def _follow(self, class_id: int, found: Detections, shape: Shape, clock: float) -> list[Track]:
        """The track of each object of one class. A caller's id finds its track, and the others are matched by place."""
        tracker = self._trackers[class_id]
        by_id = {self._ids[track]: track for track in tracker.tracks}
        given = [NO_TRACK] * len(found) if found.track_ids is None else found.track_ids.tolist()
        tracks = {row: by_id[track_id] for row, track_id in enumerate(given) if track_id in by_id}
        for row, track in tracks.items():
            track.move_to(found.boxes[row], clock)
        others = [row for row in range(len(found)) if row not in tracks]
        free = [track for track in tracker.tracks if track not in tracks.values()]
        tracks |= zip(others, tracker.assign(free, found.boxes[others], shape, clock), strict=True)
        return [tracks[row] for row in range(len(found))]

    def _forget_departed(self, shape: Shape, clock: float) -> None:
        latest = max((track.found_at for track in self._ids), default=clock)

        def may_be_present(track: Track) -> bool:
            # Whatever the last frame held is kept, however long ago that frame was.
            seconds = clock - track.found_at
            return track.found_at == latest or (seconds <= self._kept_seconds and may_return(track.box, shape, seconds))

        self._ids = {track: track_id for track, track_id in self._ids.items() if may_be_present(track)}
        for tracker in self._trackers.values():
            tracker.tracks = [track for track in tracker.tracks if track in self._ids]
