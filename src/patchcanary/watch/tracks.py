"""Following the protected objects, so that one which vanishes in mid-frame becomes a suspect."""

from dataclasses import dataclass, field

import numpy as np

from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.watch.following import pair_up

_SURE_AFTER = 3
_FOLLOWED_SECONDS, _FOLLOWED_FRAMES = 1.5, 2


@dataclass
class _Track:
    box: Floats
    seen_at: float
    velocity: Floats = field(default_factory=lambda: np.zeros(2))
    hits: int = 1
    misses: int = 0

    def expected(self, clock: float) -> Floats:
        return self.box + np.tile(self.velocity * min(clock - self.seen_at, _FOLLOWED_SECONDS), 2)


class Tracker:
    """Follows one camera's detections. Boxes are in the frame's pixels, and `clock` in seconds."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []

    def vanished(self, boxes: Floats, clock: float, shape: tuple[int, int]) -> Floats:
        """Take in one frame's boxes, and give the (N, 4) places of the objects that should have been among them."""
        tracks = self._tracks
        pairs = pair_up([it.expected(clock) for it in tracks], boxes, [(clock - it.seen_at) / 3 for it in tracks])
        for track in tracks:
            track.misses += 1
        for new, old in pairs.items():
            track = tracks[old]
            speed = (geometry.centres(boxes[new]) - geometry.centres(track.box)) / max(clock - track.seen_at, 0.02)
            tracks[old] = _Track(boxes[new], clock, 0.7 * track.velocity + 0.3 * speed, track.hits + 1)
        tracks += [_Track(box, clock) for index, box in enumerate(boxes) if index not in pairs]
        self._tracks = [it for it in tracks if clock - it.seen_at <= _FOLLOWED_SECONDS or it.misses <= _FOLLOWED_FRAMES]
        lost = geometry.stack(it.expected(clock) for it in self._tracks if it.misses and it.hits >= _SURE_AFTER)
        # One that is half out of the picture has just walked away.
        return lost[geometry.ioa(lost, geometry.whole(*shape)[None])[:, 0] >= 0.7]
