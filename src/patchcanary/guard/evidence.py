"""What the checks observe, before it is weighed."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from patchcanary.core.detections import Detections
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.pixels import Pixels
from patchcanary.core.scenes import Scene
from patchcanary.guard.suspects import Suspect
from patchcanary.repair.regions import Region

CANARY, WOODPECKER, REPAIR = CHECKS = ("canary", "woodpecker", "repair")
PAIR = "pair"
"""A canary and a woodpecker on one suspect, weighed together."""


def parse_checks(checks: str | Iterable[str]) -> tuple[str, ...]:
    """From "woodpecker, canary" or a list to names in their standing order."""
    names = {name.strip().lower() for name in (checks.split(",") if isinstance(checks, str) else checks)} - {""}
    if not names or names - set(CHECKS):
        unknown = ", ".join(sorted(names - set(CHECKS)))
        raise PatchcanaryError(f"there is no check {unknown!r}: choose from {','.join(CHECKS)}")
    return tuple(check for check in CHECKS if check in names)


@dataclass(frozen=True)
class Evidence:
    """The outcome of one experiment on the detector. Each of `cues` grows with the likelihood of an attack."""

    check: str
    cues: tuple[float, ...]
    box: Tensor
    suspect: Suspect | None = None
    """What a probe was aimed at."""
    appeared: Detections = field(default_factory=Detections.none)
    """The protected object that the experiment brought out."""
    disproved: tuple[int, ...] = ()
    """Indices of the frame's detections that were this object under a wrong class."""

    @property
    def is_positive(self) -> bool:
        """The canary is fainter than it was trained to be in clean scenes, or the object's score rose clearly."""
        return self.cues[0] > (-1 if self.check == CANARY else 0.1)

    def counts_for(self, checks: Collection[str]) -> bool:
        """Masks come with `repair`. Without it the probes have only the paper's suspects."""
        return self.check in checks and (REPAIR in checks or not (self.suspect and self.suspect.from_mask))


def pairs(evidence: Sequence[Evidence]) -> list[tuple[Evidence, Evidence]]:
    """Each canary's evidence with the woodpecker's on the same suspect, where the woodpecker brought something out."""
    canaries, woodpeckers = ([it for it in evidence if it.check == check] for check in (CANARY, WOODPECKER))
    return [(canary, other) for canary in canaries for other in woodpeckers if canary.suspect is other.suspect]


@dataclass(frozen=True)
class Fill:
    """A region, and the frame with that region and all surer ones filled."""

    region: Region
    pixels: Pixels


@dataclass(frozen=True)
class Examination:
    scene: Scene
    evidence: Sequence[Evidence]
    fills: Sequence[Fill]
    suspects_skipped: int
