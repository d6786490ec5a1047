"""What is normal for one camera. Its false alarms repeat, as with a coat on a hook, so no vote can remove them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.verdict import Lead, Verdict

_SAME_PLACE = 0.5
_RECURS_IN_FRAMES, _RECURS_IN_SHARE = 3, 0.05
_MARGIN = 0.5


@dataclass(frozen=True)
class Habits:
    """Boxes are in shares of the picture, so they hold when a camera changes its size."""

    ignored: Tensor = field(default_factory=lambda: torch.zeros(0, 4))
    boxes: Tensor = field(default_factory=lambda: torch.zeros(0, 4))
    odds: Tensor = field(default_factory=lambda: torch.zeros(0))
    frames: int = 0

    def learning_from(self, clean: Iterable[Verdict]) -> "Habits":
        boxes, odds, frames = [], [], 0
        for verdict in clean:
            if verdict.image is not None and verdict.status != "unchecked":
                frames += 1
                boxes += [_as_shares(lead, verdict.image.shape) for lead in verdict.leads]
                odds += [lead.odds for lead in verdict.leads]
        return replace(self, boxes=geometry.stack(boxes), odds=torch.tensor(odds), frames=frames)

    def discount(self, leads: Sequence[Lead], shape: Sequence[int]) -> list[Lead]:
        """Drop leads in an ignore zone, and make one at a recurring place beat what clean footage gave there."""
        kept = []
        for lead in leads:
            box = _as_shares(lead, shape)[None]
            if geometry.ioa(geometry.around(geometry.centres(box), 1e-3), self.ignored).gt(0.5).any():
                continue
            usual = self.odds[geometry.iou(box, self.boxes)[0] >= _SAME_PLACE]
            recurs = len(usual) >= max(_RECURS_IN_FRAMES, _RECURS_IN_SHARE * self.frames)
            kept.append(replace(lead, odds=lead.odds - (max(float(usual.max()) + _MARGIN, 0) if recurs else 0)))
        return kept


def _as_shares(lead: Lead, shape: Sequence[int]) -> Tensor:
    return torch.tensor(lead.box) / torch.tensor([shape[1], shape[0]] * 2)
