"""A defence's result for one frame, and the interface that the guard shares with any other defence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
from numpy.random import Generator

from patchcanary.core.detections import Detection, Detections, Scene
from patchcanary.core.errors import UncheckedError, import_extra
from patchcanary.ops.boxes import Box
from patchcanary.ops.pixels import Mark, Pixels, draw_marks

Status = Literal["clean", "attacked", "unchecked"]

_DETECTED, _RESTORED, _MISSED, ALARM_COLOUR = (40, 120, 230), (0, 160, 70), (215, 125, 0), (225, 30, 45)


@dataclass(frozen=True)
class Finding:
    """One attack in a frame. `box` is the patch's, and `check` names the check that gave the most evidence."""

    check: str
    score: float
    box: Box


@dataclass(frozen=True)
class Candidate:
    """A box in which some check saw a sign of an attack. `odds` is in log-odds, and is above 0 for an alarm."""

    box: Box
    odds: float
    checks: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    """The result for one frame. Boxes are in the upright source image's pixels. `score` is over 0.5 if it is attacked.

    >>> Verdict("unchecked", error="the file is empty").attacked
    Traceback (most recent call last):
    patchcanary.core.errors.UncheckedError: the frame was not checked: the file is empty
    """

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
    missed: Detections = field(default_factory=Detections.none)
    """Objects that the detector missed and a second look found, with no sign of an attack."""
    calibrated: bool = False
    """Whether the false-alarm rate was set for this detector and these settings."""
    candidates: tuple[Candidate, ...] = field(default=(), repr=False)
    image: Pixels | None = field(default=None, repr=False, compare=False)
    removal: Callable[[Pixels], Pixels] | None = field(default=None, repr=False, compare=False)

    @property
    def attacked(self) -> bool:
        """Whether an attack was found. Raises for an unchecked frame, so that nobody takes that for a clean one."""
        self._require_checked()
        return self.status == "attacked"

    @cached_property
    def repaired(self) -> Pixels | None:
        """The source image with the patches filled in, or None when none was removed."""
        return None if self.removal is None or self.image is None else self.removal(self.image)

    def plot(self, *marks: Mark) -> Pixels:
        """An RGB copy of the image: detections in blue, restored objects green, missed ones orange, findings red."""
        if self.image is None:
            raise UncheckedError(f"there is no image to draw on: {self.error}")
        own = [Mark(found.box, f"{found.label} {found.score:.2f} missed", _MISSED) for found in self.missed]
        for found in self.detections:
            suffix, colour = (" restored", _RESTORED) if found.restored else ("", _DETECTED)
            own.append(Mark(found.box, f"{found.label} {found.score:.2f}{suffix}", colour))
        own += [Mark(finding.box, finding.check, ALARM_COLOUR) for finding in self.findings]
        return draw_marks(self.image, [*own, *marks])

    def to_dict(self) -> dict[str, Any]:
        """The line that `scan --json` prints."""
        return {
            "source": self.source,
            "frame": self.frame,
            **({} if self.time is None else {"time": round(self.time, 3)}),
            "status": self.status,
            "score": None if self.score is None else round(self.score, 4),
            "checks": list(self.checks),
            "calibrated": self.calibrated,
            "detections": [_as_dict(detection) for detection in self.detections],
            "missed": [_as_dict(detection) for detection in self.missed],
            "findings": [_as_dict(finding) for finding in self.findings],
            "suspects_skipped": self.suspects_skipped,
            "error": self.error,
            "ms": round(self.ms, 1),
        }

    def to_supervision(self) -> Any:
        """`supervision.Detections`, with `class_name`, `restored` and `missed` in its `data`.

        A monitor's verdict has track ids. It adds the missed objects, so that a line count does not lose them, and it
        gives the detector's own boxes for an unchecked frame too.
        """
        found = self.detections
        if found.track_ids is None:
            self._require_checked()
        else:
            found += self.missed
        labels = np.array([detection.label for detection in found], dtype=str)
        is_missed = np.arange(len(found)) >= len(self.detections)
        return import_extra("supervision", "supervision").Detections(
            xyxy=found.boxes,
            confidence=found.scores,
            class_id=found.class_ids,
            tracker_id=found.track_ids,
            data={"class_name": labels, "restored": found.restored, "missed": is_missed},
        )

    def _require_checked(self) -> None:
        if self.status == "unchecked":
            raise UncheckedError(f"{self.source or 'the frame'} was not checked: {self.error}")


def _as_dict(found: Detection | Finding) -> dict[str, Any]:
    return vars(found) | {"score": round(found.score, 4), "box": [round(value, 1) for value in found.box]}


class Defence(Protocol):
    """A patch defence. It takes a scene, so that the defences in a benchmark share one pass of the detector."""

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """The verdict on a frame that the detector has already run on."""
