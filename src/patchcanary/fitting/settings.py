"""What a fit is asked to do."""

from pathlib import Path

from pydantic import BaseModel, Field

from patchcanary.guard.suspects import CandidateRule
from patchcanary.media.photos import MAX_PHOTOS
from patchcanary.repair.segmenter import SHIPPED_SEGMENTER


class FitSettings(BaseModel, frozen=True):
    protect: tuple[str, ...] = ()
    false_alarms: float = 0.02
    minutes: float = Field(16, gt=0, allow_inf_nan=False)
    """Of training. Reading the photos and calibrating come on top."""
    steps: int | None = Field(None, ge=1)
    """In place of `minutes`, for a result that does not depend on the machine's speed."""
    canaries: int = Field(3, ge=0, le=16)
    woodpeckers: int = Field(2, ge=0, le=16)
    canary_pictures: tuple[tuple[str, Path], ...] = ()
    """Classes, and the pictures that their canaries grow from."""
    probe_size: int = Field(48, ge=24, le=160)
    candidates: CandidateRule = CandidateRule()
    segmenter: Path = SHIPPED_SEGMENTER
    max_photos: int = Field(MAX_PHOTOS, ge=1)
    draws: int = Field(2, ge=1)
    """Checks of each clean view in calibration."""
    trials: int = Field(200, ge=1)
    """Attacks made to weigh the checks, and again to measure the result."""
    seed: int | None = Field(None, ge=0)
    """None takes one from the system, so that nobody can grow the same probes."""


QUICK = {"minutes": 1.2, "canaries": 2, "woodpeckers": 1, "max_photos": 260, "draws": 1, "trials": 50}
