"""The numbers that a verdict depends on. A guard file stores them, so that a later release cannot upset its rates.

Lengths are in pixels at the detector's input size, and scores are the detector's own, in 0..1.
"""

import itertools
from collections.abc import Iterable, Sequence

from pydantic import BaseModel, Field

from patchcanary.core.detections import WEAK_FLOOR
from patchcanary.core.errors import PatchcanaryError
from patchcanary.repair.regions import MaskSettings

CANARY, WOODPECKER, REPAIR = CHECKS = ("canary", "woodpecker", "repair")


def parse_checks(checks: str | Iterable[str]) -> tuple[str, ...]:
    """From text or a list to names in their standing order.

    >>> parse_checks("woodpecker, Canary")
    ('canary', 'woodpecker')
    """
    names = {name.strip().lower() for name in (checks.split(",") if isinstance(checks, str) else checks)} - {""}
    if not names or names - set(CHECKS):
        unknown = ", ".join(sorted(names - set(CHECKS)))
        raise PatchcanaryError(f"there is no check {unknown!r}: choose from {','.join(CHECKS)}")
    return tuple(check for check in CHECKS if check in names)


def sets_of(checks: Sequence[str]) -> list[tuple[str, ...]]:
    """Every choice of one or more of these checks."""
    return [chosen for count in range(len(checks)) for chosen in itertools.combinations(checks, count + 1)]


class _Section(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class SuspectSettings(_Section, frozen=True):
    """Where an object may be hidden."""

    weak_boxes: bool = True
    weak_score: float = Field(default=0.01, ge=WEAK_FLOOR, lt=1)
    """A box of a protected class above this score, and under the detector's confidence, is a weak box."""
    masks: bool = True
    search: bool = True
    """One more pass over the whole frame, smaller and mirrored: by the hardened copy, or else by the detector."""
    search_side: int = Field(default=384, ge=64, le=1024)
    """The longer side of the copy's search, for a detector of 640 pixels or less. A larger one gets the same share."""
    low_resolution_side: int = Field(default=160, ge=64, le=1024)
    """The longer side of the search where there is no copy. Few patches survive so small a picture."""
    search_margin: float = Field(default=0.06, ge=0, le=0.5)
    """The largest random margin on each side of the search, as a share of the frame."""
    search_score: float = Field(default=0.1, gt=0, lt=1)
    smallest: tuple[float, float] = (12, 40)
    """The least shorter and longer side of a box that is a suspect."""
    smallest_mask: float = 12
    patch_area: float = Field(default=0.3, gt=0, le=1)
    """With no mask, the patch is guessed to be a square of this share of the suspect's area."""
    patch_raise: float = 0.04
    """That square lies above the suspect's centre by this share of its height."""
    wearer_size: tuple[float, float] = (1.35, 3.0)
    """With only a mask, its wearer is guessed to be this many times as wide and as tall as the patch's side."""
    limit: int = Field(default=200, ge=1)
    """A frame with more suspects is unchecked."""


class OverlapSettings(_Section, frozen=True):
    """When two boxes are the same object."""

    same: float = 0.45
    """The IoU of two outlines of one object."""
    part: float = 0.8
    """The share of a box that lies in another, of which it is then a part."""
    partly_seen: float = 0.3
    """A detection that is a part of an object, with this IoU, has seen it: say the upper half of someone at a desk."""
    voters: float = 0.5
    """Weak boxes with this IoU vote for one suspect."""
    worn: float = 0.5
    """The share of a patch that must lie in the box of its wearer."""
    largest_patch: float = 0.85
    """An object that lies in the patch by more than this share is a picture in it, or the filling mistaken for one."""


class LookSettings(_Section, frozen=True):
    """The first question: is something there?"""

    windows: tuple[int, int] = (128, 192)
    """The height of the first round's windows and of every covered one, and that of the second round's looks."""
    fill: tuple[float, float] = (0.7, 0.9)
    """The range of the share of the window that the suspect spans."""
    shift: float = Field(default=0.05, ge=0, le=0.5)
    """The largest random move of the window, as a share of the suspect's size."""
    most_zoom: float = Field(default=4, gt=0)
    body: tuple[float, float] = (0.19, 0.85)
    """Texture is filtered between these shares of the suspect's height: from shoulders to shins. Paint goes on down."""
    kernel: tuple[float, float] = (0.06, 0.1)
    """The range of a filter's side, as a share of the suspect's longer side."""
    faintest: float = 0.03
    """A lower score is no sighting."""
    whole_share: float = 0.5
    """A box that holds the best one is taken instead if it has this share of the best score."""
    missed_presence: float = 0.9
    """With no alarm, an object is given back if it is real with this probability."""


class CauseSettings(_Section, frozen=True):
    """The second question: does its look hide it?"""

    margin: tuple[float, float] = (0.06, 0.16)
    """The range of the context on each side of a window at the detector's own scale, as a share of the suspect."""
    canary_loss: tuple[float, float] = (-3.0, 8.0)
    """A canary's lost log-odds count within this range: from healthy to dead."""
    canary_lost: float = -1.0
    """A mean loss over this is a sign of an attack."""
    sure_odds: float = 3.0
    """A suspect with these log-odds over the threshold, and a wearer who is found, needs no further round."""
    clear_gain: float = 0.1
    """A score this much over the detector's own is a sign that something is there."""
    crop_window: int = Field(default=160, ge=64, le=1024, multiple_of=32)
    crop_patch_side: tuple[float, float] = (64, 76)
    """The segmenter judges a patch best at this size, so it gets a crop that shows it so."""
    trace: float = 0.25
    """After a repair, a detection on the wearer that scores under this share of the wearer was the patch's doing."""


class GuardSettings(_Section, frozen=True):
    """All of a guard's settings. The probes' framing is stored with the probes, and the scoring with the rates."""

    suspects: SuspectSettings = SuspectSettings()
    masks: MaskSettings = MaskSettings()
    overlaps: OverlapSettings = OverlapSettings()
    looks: LookSettings = LookSettings()
    causes: CauseSettings = CauseSettings()

    def changed(self, **sections: dict[str, object]) -> "GuardSettings":
        """A copy with some numbers changed.

        >>> GuardSettings().changed(suspects={"masks": False}).suspects.masks
        False
        """
        values = self.model_dump()
        return GuardSettings(**values | {name: values[name] | changes for name, changes in sections.items()})
