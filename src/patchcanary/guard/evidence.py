"""What the checks observe, before it is weighed."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from torch import Tensor

from patchcanary.core.detections import Detections
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.scenes import Scene
from patchcanary.guard.suspects import Suspect
from patchcanary.probes.bank import CANARIES_PER_SUSPECT

CANARY, WOODPECKER, REPAIR = CHECKS = ("canary", "woodpecker", "repair")
Step = tuple[str, int]
"""A check, and which of its experiments on one suspect."""

_EXPERIMENTS = {CANARY: CANARIES_PER_SUSPECT, WOODPECKER: 1, REPAIR: 2}
_HEALTHY_CANARY, _FAINT_CANARY, _CLEAR_GAIN = -3.0, -1.0, 0.1
WARM = 0.3
"""Less heat tells nothing, so an attacker who fools the segmenter gains little on an ordinary weak box."""
_BETTER_REPAIR = 0.7


def parse_checks(checks: str | Iterable[str]) -> tuple[str, ...]:
    """From "woodpecker, canary" or a list to names in their standing order."""
    names = {name.strip().lower() for name in (checks.split(",") if isinstance(checks, str) else checks)} - {""}
    if not names or names - set(CHECKS):
        unknown = ", ".join(sorted(names - set(CHECKS)))
        raise PatchcanaryError(f"there is no check {unknown!r}: choose from {','.join(CHECKS)}")
    return tuple(check for check in CHECKS if check in names)


def first_steps(checks: Collection[str]) -> list[Step]:
    """What every suspect gets. Beside a repair, the probes weigh too little to change who is in doubt."""
    return [(REPAIR, 0)] if REPAIR in checks else [(check, 0) for check in (WOODPECKER, CANARY) if check in checks]


def further_steps(checks: Collection[str]) -> list[Step]:
    steps = [(check, turn) for check in CHECKS if check in checks for turn in range(_EXPERIMENTS[check])]
    return [step for step in steps if step not in first_steps(checks)]


@dataclass(frozen=True)
class Evidence:
    """The outcome of one experiment on the detector."""

    check: str
    value: float
    """A canary's lost log-odds, or the gain in the score of an object."""
    box: Tensor
    """Where the probe or the filling was."""
    appeared: Detections = field(default_factory=Detections.none)
    """The protected object that the experiment brought out."""
    disproved: tuple[int, ...] = ()
    """Indices of the frame's detections that were this object under a wrong class."""


@dataclass(frozen=True)
class Inquiry:
    """All that is known of one suspect."""

    suspect: Suspect
    heat: float
    """The segmenter's mean belief in its patch."""
    in_the_open: float
    """The share of that patch which lies on no detected object."""
    evidence: dict[Step, Evidence] = field(default_factory=dict)
    close_heat: float = 0.0
    """As `heat`, in a close-up."""

    def of(self, check: str) -> list[Evidence]:
        return [it for it in self.evidence.values() if it.check == check]

    @property
    def death(self) -> float:
        """The canaries' mean lost log-odds. One that was not tried counts as healthy."""
        values = [max(it.value, _HEALTHY_CANARY) for it in self.of(CANARY)]
        return fmean(values + [_HEALTHY_CANARY] * (_EXPERIMENTS[CANARY] - len(values)))

    def revival(self, check: str) -> float:
        """The score of the object that came back, mostly by the better try. A faint passer-by would gain too."""
        worse, better = sorted([0.0, 0.0, *(float(it.appeared.scores.sum()) for it in self.of(check))])[-2:]
        return better if _EXPERIMENTS[check] == 1 else _BETTER_REPAIR * better + (1 - _BETTER_REPAIR) * worse

    @property
    def positive(self) -> tuple[str, ...]:
        """The checks that saw something. With none there is no alarm, however sure the mask."""
        saw = {check: any(it.value > _CLEAR_GAIN for it in self.of(check)) for check in (WOODPECKER, REPAIR)}
        return tuple(check for check in CHECKS if saw.get(check, self.death > _FAINT_CANARY))

    @property
    def cues(self) -> tuple[float, ...]:
        """None is negative, so a check that an attacker has silenced, or one not yet run, cancels no other."""
        return (
            (self.death - _HEALTHY_CANARY) / 5,
            self.revival(WOODPECKER),
            self.revival(REPAIR),
            max(self.heat - WARM, 0),
            max(self.close_heat - WARM, 0),
            self.in_the_open,
        )


@dataclass(frozen=True)
class Examination:
    scene: Scene
    inquiries: Sequence[Inquiry]
    suspects_skipped: int
