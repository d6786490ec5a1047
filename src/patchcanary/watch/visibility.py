"""Whether the detector sees the protected classes on a camera at all. If it does not, a quiet run means nothing."""

import logging
from collections import Counter

from patchcanary.core.detections import Detections
from patchcanary.core.wording import counted
from patchcanary.guard.guard import Guard

_RARE_SHARE, _ENOUGH_SIGHTINGS = 0.1, 120
"""A class is hardly seen if it is detected in under this share of the frames, and in fewer frames than this."""
_FRAMES_BEFORE_WARNING = 3600
"""Ten minutes at six checks a second."""

log = logging.getLogger(__name__)


class Visibility:
    """Counts the frames of one camera in which the detector itself finds each protected class."""

    def __init__(self, guard: Guard, camera: str = "") -> None:
        self._camera, self._frames, self._has_logged = camera, 0, False
        self._sightings = Counter({guard.detector.class_names[class_id]: 0 for class_id in guard.protected})

    def add(self, detections: Detections) -> None:
        """Count one checked frame. A camera that runs on gets its warnings after its first ten minutes."""
        self._frames += 1
        self._sightings.update({found.label for found in detections if not found.restored} & self._sightings.keys())
        if self._camera and self._frames == _FRAMES_BEFORE_WARNING:
            self.log_warnings()

    def warnings(self) -> list[str]:
        """A sentence for each protected class that the detector has hardly seen so far."""
        return [
            f"The detector found {counted(1, label, article=True)} in {f'only {count}' if count else 'none'} of "
            f"{counted(self._frames, 'frame')}. If one was in view more often, the detector hardly sees that class "
            "here, and the guard cannot protect it."
            for label, count in self._sightings.items()
            if count < min(_RARE_SHARE * self._frames, _ENOUGH_SIGHTINGS)
        ]

    def log_warnings(self) -> None:
        """Log the warnings under the camera's name, once in a run."""
        for warning in () if self._has_logged else self.warnings():
            log.warning("%s: %s", self._camera, warning)
        self._has_logged = True
