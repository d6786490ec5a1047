"""Track ids for the objects in a camera's verdicts."""

from collections import defaultdict
from dataclasses import replace
from itertools import count

import numpy as np

from patchcanary.core.detections import NO_TRACK, Detections
from patchcanary.core.verdict import Verdict
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracker import Track, Tracker, may_return
from patchcanary.ops.pixels import Shape

FIRST_ID_BESIDE_CALLERS = 1_000_000
"""Beside a caller's detections, new ids start here, far from those that the caller's tracker gives."""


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
