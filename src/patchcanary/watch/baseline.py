"""What is normal for one camera. Its false alarms repeat, as with a coat on a hook, so no vote can remove them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from patchcanary.core.verdict import Candidate, Verdict
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats

_SAME_PLACE = 0.5
_RECURS_IN_FRAMES, _RECURS_IN_SHARE = 3, 0.05
_MARGIN = 0.5


@dataclass(frozen=True)
class Baseline:
    """Ignore zones, and the candidates in `frames` clean frames with their log-odds.

    Boxes are (N, 4) in shares of the picture, so they hold when a camera changes its size.
    """

    ignored: Floats = field(default_factory=lambda: geometry.stack([]))
    boxes: Floats = field(default_factory=lambda: geometry.stack([]))
    odds: Floats = field(default_factory=lambda: np.zeros(0))
    frames: int = 0

    def learning_from(self, clean: Iterable[Verdict]) -> "Baseline":
        """The same ignore zones, with what these verdicts on clean footage hold."""
        boxes, odds, frames = [], [], 0
        for verdict in clean:
            if verdict.image is not None and verdict.status != "unchecked":
                frames += 1
                boxes += [_as_shares(candidate, verdict.image.shape) for candidate in verdict.candidates]
                odds += [candidate.odds for candidate in verdict.candidates]
        return replace(self, boxes=geometry.stack(boxes), odds=np.array(odds), frames=frames)

    def discount(self, candidates: Sequence[Candidate], shape: Sequence[int]) -> list[Candidate]:
        """Drop candidates in an ignore zone, and make one at a recurring place beat what clean footage gave there."""
        kept = []
        for candidate in candidates:
            box = _as_shares(candidate, shape)[None]
            centre = geometry.around(geometry.centres(box), 1e-3)
            if (geometry.ioa(centre, self.ignored) > 0.5).any():
                continue
            usual = self.odds[geometry.iou(box, self.boxes)[0] >= _SAME_PLACE]
            recurs = len(usual) >= max(_RECURS_IN_FRAMES, _RECURS_IN_SHARE * self.frames)
            discount = max(float(usual.max()) + _MARGIN, 0) if recurs else 0
            kept.append(replace(candidate, odds=candidate.odds - discount))
        return kept


def _as_shares(candidate: Candidate, shape: Sequence[int]) -> Floats:
    return np.divide(candidate.box, [shape[1], shape[0]] * 2)
