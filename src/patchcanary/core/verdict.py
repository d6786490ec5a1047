"""What a defence says about one frame."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from patchcanary.core.detections import Box, Detections
from patchcanary.core.drawing import Mark, draw_marks
from patchcanary.core.errors import UncheckedError, import_extra
from patchcanary.core.pixels import Pixels

Status = Literal["clean", "attacked", "unchecked"]

_DETECTED, _RESTORED, ALARM_COLOUR = (40, 120, 230), (0, 160, 70), (225, 30, 45)


@dataclass(frozen=True)
class Finding:
    """One check's alarm. `box` is where its probe stood, or the patch that it removed."""

    check: str
    score: float
    box: Box


@dataclass(frozen=True)
class Lead:
    """A place where some check saw something, alarm or not. `odds` is in log-odds, and above 0 for an alarm."""

    box: Box
    odds: float
    checks: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    """Boxes are in pixels of the upright source image. `score` is above 0.5 exactly when the frame is attacked."""

    status: Status
    score: float | None = None
    checks: tuple[str, ...] = ()
    detections: Detections = field(default_factory=Detections.none)
    findings: tuple[Finding, ...] = ()
    suspects_skipped: int = 0
    error: str | None = None
    ms: float = 0.0
    source: str | None = None
    frame: int = 0
    time: float | None = None
    leads: tuple[Lead, ...] = field(default=(), repr=False)
    image: Pixels | None = field(default=None, repr=False, compare=False)
    removal: Callable[[Pixels], Pixels] | None = field(default=None, repr=False, compare=False)

    @property
    def attacked(self) -> bool:
        """Raises on an unchecked frame, so that a caller cannot take it for a clean one."""
        if self.status == "unchecked":
            raise UncheckedError(f"{self.source or 'the frame'} was not checked: {self.error}")
        return self.status == "attacked"

    @cached_property
    def repaired(self) -> Pixels | None:
        """The source image with the patches filled in, or None when none was removed."""
        return None if self.removal is None or self.image is None else self.removal(self.image)

    def plot(self) -> Pixels:
        """An RGB copy of the image: detections in blue, restored objects in green, findings in red."""
        if self.image is None:
            raise UncheckedError(f"there is no image to draw on: {self.error}")
        marks = [
            Mark(found.box, f"{found.label} {found.score:.2f}" + " restored" * found.restored, colour)
            for found in self.detections
            for colour in [_RESTORED if found.restored else _DETECTED]
        ]
        marks += [Mark(finding.box, finding.check, ALARM_COLOUR) for finding in self.findings]
        return draw_marks(self.image, marks)

    def to_dict(self) -> dict[str, Any]:
        """The line that `scan --json` prints."""
        return {
            "source": self.source,
            "frame": self.frame,
            **({} if self.time is None else {"time": round(self.time, 3)}),
            "status": self.status,
            "score": None if self.score is None else round(self.score, 4),
            "checks": list(self.checks),
            "detections": [
                {"label": it.label, "score": round(it.score, 4), "box": _rounded(it.box), "restored": it.restored}
                for it in self.detections
            ],
            "findings": [
                {"check": it.check, "score": round(it.score, 4), "box": _rounded(it.box)} for it in self.findings
            ],
            "suspects_skipped": self.suspects_skipped,
            "error": self.error,
            "ms": round(self.ms, 1),
        }

    def to_supervision(self) -> Any:
        """`supervision.Detections`, with `class_name` and `restored` in its `data`."""
        if self.status == "unchecked":
            raise UncheckedError(f"{self.source or 'the frame'} was not checked: {self.error}")
        found = self.detections
        return import_extra("supervision", "supervision").Detections(
            xyxy=found.boxes.numpy(),
            confidence=found.scores.numpy(),
            class_id=found.class_ids.numpy(),
            data={"class_name": np.array([it.label for it in found], dtype=str), "restored": found.restored.numpy()},
        )


def _rounded(box: Box) -> list[float]:
    return [round(value, 1) for value in box]
