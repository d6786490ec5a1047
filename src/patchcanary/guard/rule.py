"""How evidence is weighed, and when it is worth gathering more."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from pydantic import BaseModel, FiniteFloat

from patchcanary.guard.evidence import REPAIR, WOODPECKER, Examination, Inquiry, Step, first_steps, further_steps

_CLEARLY_BACK, _CLEAR_MARGIN = 0.4, 1.0


class Scale(BaseModel, frozen=True):
    """From a suspect's cues to log-odds of an attack."""

    weights: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    bias: FiniteFloat
    doubt: FiniteFloat
    """A suspect whose first steps give less gets no further ones."""

    def __call__(self, cues: Iterable[float]) -> float:
        return self.bias + sum(weight * cue for weight, cue in zip(self.weights, cues, strict=True))


def scale_for(checks: Collection[str]) -> Scale:
    """Rounded from a logistic regression on YOLOv8n, with photos and attack families that its guard had not met.

    `fit` does not refit them: on its own photos and patches, segmenter and canaries seem far surer than they are.
    """
    if REPAIR not in checks:
        return Scale(weights=(3.5, 6.0, 0.0, 0.0, 0.0, 3.5), bias=-9.0, doubt=-5.6)
    if WOODPECKER not in checks:
        return Scale(weights=(2.0, 0.0, 9.0, 4.0, 6.0, 2.5), bias=-10.5, doubt=-5.6)
    return Scale(weights=(2.0, 2.5, 8.0, 4.0, 6.0, 2.5), bias=-10.5, doubt=-5.8)


@dataclass(frozen=True)
class Rule:
    checks: tuple[str, ...]
    scale: Scale
    threshold: float = 0.0

    def next_steps(self, inquiry: Inquiry) -> list[Step]:
        due = self._steps(inquiry) if inquiry.evidence else first_steps(self.checks)
        return [step for step in due if step not in inquiry.evidence]

    def is_settled(self, inquiry: Inquiry) -> bool:
        """Whether it alarms and its object is back. Evidence only adds, so to stop there never changes a status."""
        if not any(it.appeared.scores.gt(_CLEARLY_BACK).any() for it in inquiry.evidence.values()):
            return False
        counted = self._counted(inquiry)
        margin = _CLEAR_MARGIN if self.next_steps(inquiry) else 0
        return bool(counted.positive) and self.scale(counted.cues) > self.threshold + margin

    def weigh(self, examination: Examination) -> list[tuple[float, Inquiry]]:
        """The suspects in which some check saw something, strongest first, with their log-odds over the threshold.

        Only what these checks would have gathered counts. Masks come with `repair`.
        """
        suspects = (it for it in examination.inquiries if REPAIR in self.checks or not it.suspect.from_mask)
        inquiries = map(self._counted, suspects)
        weighed = ((self.scale(it.cues) - self.threshold, it) for it in inquiries if it.positive)
        return sorted(weighed, key=lambda each: -each[0])

    def _counted(self, inquiry: Inquiry) -> Inquiry:
        """A fixed input runs further steps before it is known whether they are due."""
        return self._with_only(inquiry, self._steps(inquiry))

    def _steps(self, inquiry: Inquiry) -> list[Step]:
        first = first_steps(self.checks)
        in_doubt = self.scale(self._with_only(inquiry, first).cues) > self.scale.doubt
        return first + further_steps(self.checks) if in_doubt else first

    def _with_only(self, inquiry: Inquiry, steps: Iterable[Step]) -> Inquiry:
        evidence = {step: inquiry.evidence[step] for step in steps if step in inquiry.evidence}
        return replace(inquiry, evidence=evidence)
