"""An incident or a notice: who it is about, when they were hidden, and the keys of its events."""

import uuid
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from patchcanary.core.detections import probability
from patchcanary.guard.decision import Judgement
from patchcanary.monitor.events import as_text
from patchcanary.monitor.sequential import Moment
from patchcanary.monitor.tracker import Track, may_return
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Shape

Cause = Literal["patch", "missed"]
"""The evidence says that the object's look hides it; or it is surely there and stays undetected, for no known cause."""

LEAST_ALARM = 0.01
"""The log-odds that an incident has at least, so that its score is above a half whatever its cause."""
_REJOINING_REACH = 0.75
"""How far from where they were lost a wearer may be found again, as a share of their longer side."""


@dataclass(eq=False)
class Incident:
    """`hidden` is the latest frame in which its wearer was known to be hidden, and `judgement` the latest on them."""

    cause: Cause
    track: Track
    began: Moment
    hidden: Moment
    judgement: Judgement
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    dismissal: str | None = None
    """The dismissed incident that this one repeats. It is then followed as any other, but raises no alarm."""
    misses: int = 0
    """How many examinations in a row have not found the wearer hiding."""
    quiet_seconds: float = 0.0
    """The checked time since `hidden`."""
    label: str | None = None
    peak: float = LEAST_ALARM
    checks: dict[str, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.note(self.judgement)

    def note(self, judgement: Judgement) -> None:
        """Take in an examination that found the wearer hiding."""
        # An examination that ends after its first round has made no repair, so it disproves no class itself.
        self.judgement = replace(judgement, disproved=judgement.disproved or self.judgement.disproved)
        self.misses, self.peak = 0, max(self.peak, judgement.odds)
        self.label = judgement.sighting[0].label if len(judgement.sighting) else self.label
        self.checks |= dict.fromkeys(judgement.signs)

    def could_continue_at(self, box: Floats, began: Moment, shape: Shape, lost_seconds: float) -> bool:
        """Whether someone who has hidden since `began`, in this (4,) box, may be its wearer, whose track broke."""
        last, gap = self.judgement.box, max(began.clock - self.hidden.clock, 0)
        places = geometry.centres(last) + self.track.velocity * np.linspace(0, gap + lost_seconds, 4)[:, None]
        distance = np.linalg.norm(places - geometry.centres(box), axis=1).min()
        is_near = distance <= _REJOINING_REACH * geometry.sizes(last).max()
        return bool(is_near) and may_return(last, shape, gap)

    def details(self, now: Moment, box: Floats) -> dict[str, Any]:
        """The keys that all its events share. `box` is the wearer's, in the source's pixels."""
        return {
            "cause": self.cause,
            "label": self.label,
            "frame": now.frame,
            "video_time": _rounded(self.began.time),
            "began": as_text(self.began.taken),
            "seconds": round(self.hidden.clock - self.began.clock, 3),
            "box": [round(value, 1) for value in box.tolist()],
            "checks": list(self.checks),
            "score": round(probability(self.peak), 4),
        }

    def ending(self, now: Moment, box: Floats) -> dict[str, Any]:
        """The keys of its `incident_ended`, but for the reason."""
        times = {"video_time": _rounded(self.hidden.time), "ended": as_text(self.hidden.taken)}
        return {"incident": self.id} | self.details(now, box) | times


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)
