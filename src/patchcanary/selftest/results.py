"""What a selftest found. `Results` is `selftest.json`."""

from typing import Literal

from pydantic import BaseModel, Field

from patchcanary.ops.boxes import Box
from patchcanary.protocol.trials import Outcome

ENOUGH_ATTACKS, ENOUGH_OF_A_SIZE, ENOUGH_MINUTES = 20, 5, 60
"""Under these, a figure is said to rest on too few cases."""


class Attempt(BaseModel, frozen=True):
    """The attack on one wearer. It worked if the `outcome` is `hidden`, and only then is the monitor shown it."""

    wearer: Literal["real", "drawn"]
    height: float
    """As a share of the picture's."""
    outcome: Outcome
    patch: str | None = None
    caught: bool | None = None
    delay: float | None = None
    """Seconds from being hidden to the incident."""
    picture: bytes | None = Field(default=None, exclude=True, repr=False)


class Tally(BaseModel, frozen=True):
    """Of the wearers `tried`: those whom an attack `worked` on, and those of them who were `caught`."""

    tried: int
    occluded: int
    """Those whom the detector loses behind a grey card too."""
    worked: int
    caught: int
    too_few: bool


class Attacks(Tally, frozen=True):
    """All attempts together. `low` and `high` are the 95% interval of the share that is caught."""

    low: float | None
    high: float | None
    median_delay: float | None


class Size(Tally, frozen=True):
    """The attempts on wearers from `least` to `most` of the picture's height."""

    least: float
    most: float


class Smallest(BaseModel, frozen=True):
    """The smallest wearer who was caught, of the sizes down to which two attacks in three were."""

    height: float
    pixels: int
    too_few: bool


class FalseIncident(BaseModel, frozen=True):
    """An incident in the clip as it is. `time` counts from its first frame, and `box` is in its pixels."""

    time: float
    box: Box
    cause: str
    picture: bytes | None = Field(default=None, exclude=True, repr=False)


class Clean(BaseModel, frozen=True):
    """The clip as it is. `most_per_hour` is the upper 95% bound on false incidents that this many `seconds` give."""

    seconds: float
    is_whole_clip: bool
    damaged_frames: int
    false_incidents: list[FalseIncident]
    most_per_hour: float
    too_few: bool


class Speed(BaseModel, frozen=True):
    """How many such cameras this machine can decode and check at `fps`, as in the clip and during an attack."""

    fps: int
    ms_per_check: float
    cameras: float
    cameras_under_attack: float | None


class Setup(BaseModel, frozen=True):
    """What was tested. `width` and `height` are the clip's."""

    clip: str
    width: int
    height: int
    detector: str
    runtime: str
    device: str
    size: int
    confidence: float
    protect: list[str]
    checks: list[str]
    calibrated: bool


class Results(BaseModel, frozen=True):
    """A whole selftest. `training` says whether an attack had to be trained, and `notes` what else limited the test."""

    format: int = 1
    setup: Setup
    attacks: Attacks
    sizes: list[Size]
    smallest_protected: Smallest | None
    clean: Clean
    speed: Speed
    training: Literal["not needed", "done", "not possible"]
    notes: list[str]
    attempts: list[Attempt]
