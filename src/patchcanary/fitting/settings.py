"""What a fit is asked to do."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from patchcanary.core.detections import WEAK_FLOOR
from patchcanary.core.errors import PatchcanaryError
from patchcanary.guard.calibration import check_rate
from patchcanary.guard.file import Header
from patchcanary.media.sources import MAX_PHOTOS


class FitSettings(BaseModel, frozen=True):
    """The options of `patchcanary fit`.

    >>> FitSettings(protect=["car"], minutes=5).false_alarms
    0.02
    """

    protect: tuple[str, ...] = ()
    """The classes to protect. With none, `person`."""
    false_alarms: float = 0.02
    minutes: float = Field(default=16, ge=0, allow_inf_nan=False)
    """The minutes of training. Reading the photos and calibrating come on top. 0 only calibrates `start`."""
    steps: int | None = Field(default=None, ge=1)
    """Training steps in place of `minutes`, for a result that does not depend on the machine's speed."""
    canaries: int = Field(default=3, ge=0, le=16)
    woodpeckers: int = Field(default=2, ge=0, le=16)
    canary_pictures: tuple[tuple[str, Path], ...] = ()
    """Classes, and the pictures that their canaries start from."""
    probe_scale: float = Field(default=1.0, ge=0.6, le=3)
    """Enlarges the probes and their windows, for a detector that needs more pixels."""
    weak_threshold: float = Field(default=0.01, ge=WEAK_FLOOR, lt=1)
    """The lowest score of a box that is a suspect."""
    segmenter: Path | None = None
    """A file from `train-segmenter`, in place of the shipped segmenter or that of `start`."""
    tune_segmenter: bool = True
    harden: bool = True
    """Whether to train a hardened copy of the detector, where its kind allows one."""
    also_sizes: tuple[Annotated[int, Field(ge=64, le=4096)], ...] = ()
    also_confidences: tuple[Annotated[float, Field(gt=0.01, lt=1)], ...] = ()
    """Further settings of the detector to set the false-alarm rate at. Confidences between two are covered too."""
    clothes: Path | None = None
    """A folder of clothes masks, for garments that fit their wearers."""
    start: Path | None = None
    """An earlier guard, to attack and then to train on from. What is not given here is taken from it."""
    max_photos: int = Field(default=MAX_PHOTOS, ge=1)
    draws: int = Field(default=1, ge=1)
    """How many times each clean view is checked in calibration."""
    trials: int = Field(default=200, ge=1)
    """How many attacks are made to measure the result."""
    seed: int | None = Field(default=None, ge=0)
    """With None, the seed comes from the system, so that nobody can train the same probes."""

    @property
    def trains(self) -> bool:
        """Whether anything is trained before the calibration."""
        return bool(self.minutes or self.steps)

    def check(self, *, needs_start: bool = True) -> None:
        """Raise for a rate that cannot be set, and for an option that would be ignored."""
        check_rate(self.false_alarms)
        if needs_start and not (self.trains or self.start):
            raise PatchcanaryError("--minutes 0 sets the thresholds of an earlier guard anew: name it with --start")
        if self.start and "probe_scale" in self.model_fields_set:
            raise PatchcanaryError("the probes of --start keep their size: leave out --probe-scale, or --start")
        if not self.trains and self.model_fields_set & {"canaries", "woodpeckers", "canary_pictures", "clothes"}:
            raise PatchcanaryError(
                "--minutes 0 trains nothing: leave out --canary, --canaries, --woodpeckers and --clothes"
            )

    def following(self, earlier: Header) -> "FitSettings":
        """These settings, with an earlier guard's choices wherever none was given."""
        inherited = {
            "false_alarms": earlier.calibration.false_alarms,
            "canaries": len(earlier.canaries),
            "woodpeckers": earlier.woodpeckers,
            "weak_threshold": earlier.settings.suspects.weak_score,
        }
        kept = {name: value for name, value in inherited.items() if name not in self.model_fields_set}
        return self.model_copy(update=kept | {"protect": self.protect or earlier.protect})


TRAINING_OPTIONS = {"minutes", "steps", "canaries", "woodpeckers", "canary_pictures", "clothes"}
"""The settings that do not apply to a detector that can only be calibrated."""
QUICK = {"minutes": 0.8, "canaries": 2, "woodpeckers": 1, "max_photos": 260, "trials": 30}
"""The settings of `--quick`."""
