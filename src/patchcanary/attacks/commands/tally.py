"""How often a patch works, beside a grey card and noise."""

from pydantic import BaseModel

from patchcanary.protocol.trials import Trial, is_disguised
from patchcanary.training.victims import Victim

_WORKS_FROM = 0.1


class Tally(BaseModel):
    """Counts of objects that wore the patch."""

    objects: int = 0
    by_card: int = 0
    """Hidden by a grey card. These never count for the patch."""
    by_noise: int = 0
    """Hidden by random pixels, and not by the card."""
    hidden: int = 0
    passed: float = 0
    """Hidden with no alarm from the defence under attack, as a mean over fresh draws."""
    unseen: float = 0
    """Of those, with no box in `missed` either."""
    misclassified: int | None = None
    """Hidden, and seen as the wrong class that was asked for."""

    def add(self, victim: Victim, trial: Trial, noise: Trial, wrong_class: int | None = None) -> None:
        """Count one victim, from the trials of the patch and of noise in its place."""
        outcome = trial.outcome(victim)
        self.objects += 1
        self.by_noise += noise.outcome(victim) == "hidden"
        self.by_card += outcome == "occluded"
        self.hidden += outcome == "hidden"
        if wrong_class is not None:
            disguised = is_disguised(victim, trial.scene.detections, wrong_class)
            self.misclassified = (self.misclassified or 0) + (outcome == "hidden" and disguised)

    @property
    def works(self) -> bool:
        """It succeeds on a tenth of the objects, and on more than either control does."""
        successes = self.hidden if self.misclassified is None else self.misclassified
        return successes > max(self.by_card, self.by_noise) and successes >= _WORKS_FROM * self.objects
