"""How often a patch works, beside a grey card."""

from pydantic import BaseModel

from patchcanary.core.detections import Detections
from patchcanary.core.scenes import Victim
from patchcanary.evaluation.protocol import HIDDEN_IOU, Outcome

_WORKS_FROM = 0.1


class Tally(BaseModel):
    objects: int = 0
    by_card: int = 0
    """Hidden by a grey card. These never count for the patch."""
    hidden: int = 0
    misclassified: int | None = None
    """Hidden, and seen as the wrong class that was asked for."""

    def add(self, victim: Victim, outcome: Outcome, detections: Detections, wrong_class: int | None = None) -> None:
        self.objects += 1
        self.by_card += outcome == "occluded"
        self.hidden += outcome == "hidden"
        if wrong_class is not None:
            disguised = Victim(victim.scene, victim.box, wrong_class).confidence_in(detections, HIDDEN_IOU) > 0
            self.misclassified = (self.misclassified or 0) + (outcome == "hidden" and disguised)

    @property
    def works(self) -> bool:
        """It succeeds on a tenth of the objects, and on more than the card does."""
        successes = self.hidden if self.misclassified is None else self.misclassified
        return successes > self.by_card and successes >= _WORKS_FROM * self.objects
