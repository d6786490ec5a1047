"""What a fit is asked to do."""

from pathlib import Path

from pydantic import BaseModel, Field

from patchcanary.guard.suspects import CandidateRule
from patchcanary.media.photos import MAX_PHOTOS


class FitSettings(BaseModel, frozen=True):
    protect: tuple[str, ...] = ()
    false_alarms: float = 0.02
    minutes: float = Field(default=16, ge=0, allow_inf_nan=False)
    """Of training. Reading the photos and calibrating come on top. 0 only calibrates the `start` guard anew."""
    steps: int | None = Field(default=None, ge=1)
    """In place of `minutes`, for a result that does not depend on the machine's speed."""
    canaries: int = Field(default=3, ge=0, le=16)
    woodpeckers: int = Field(default=2, ge=0, le=16)
    canary_pictures: tuple[tuple[str, Path], ...] = ()
    """Classes, and the pictures that their canaries grow from."""
    probe_scale: float = Field(default=1.0, ge=0.6, le=3)
    """Enlarges the probes and their windows, for a detector that needs more pixels."""
    candidates: CandidateRule = CandidateRule()
    segmenter: Path | None = None
    start: Path | None = None
    """An earlier guard, to attack and then to train on from."""
    max_photos: int = Field(default=MAX_PHOTOS, ge=1)
    draws: int = Field(default=1, ge=1)
    """Checks of each clean view in calibration."""
    trials: int = Field(default=200, ge=1)
    """Attacks made to measure the result."""
    seed: int | None = Field(default=None, ge=0)
    """None takes one from the system, so that nobody can grow the same probes."""

    @property
    def trains(self) -> bool:
        return bool(self.minutes or self.steps)


QUICK = {"minutes": 0.8, "canaries": 2, "woodpeckers": 1, "max_photos": 260, "trials": 30}
