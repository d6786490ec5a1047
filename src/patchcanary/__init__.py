"""Guard an unmodified object detector against adversarial patches."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from patchcanary.core.detections import Detection, Detections, Predictions, Scene
    from patchcanary.core.errors import BadImageError, PatchcanaryError, UncheckedError
    from patchcanary.core.verdict import Finding, Verdict
    from patchcanary.detectors import load_detector
    from patchcanary.detectors.base import Detector
    from patchcanary.guard.guard import Guard
    from patchcanary.monitor.events import Event
    from patchcanary.monitor.monitor import Monitor, Update
    from patchcanary.repair.fillers import Filler

__all__ = [
    "BadImageError",
    "Detection",
    "Detections",
    "Detector",
    "Event",
    "Filler",
    "Finding",
    "Guard",
    "Monitor",
    "PatchcanaryError",
    "Predictions",
    "Scene",
    "UncheckedError",
    "Update",
    "Verdict",
    "load_detector",
]

_HOMES = {
    "core.errors": ("BadImageError", "PatchcanaryError", "UncheckedError"),
    "core.detections": ("Detection", "Detections", "Predictions", "Scene"),
    "core.verdict": ("Finding", "Verdict"),
    "detectors": ("load_detector",),
    "detectors.base": ("Detector",),
    "guard.guard": ("Guard",),
    "monitor.events": ("Event",),
    "monitor.monitor": ("Monitor", "Update"),
    "repair.fillers": ("Filler",),
}


def __getattr__(name: str) -> Any:
    # On first use, so that the command line starts quickly.
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"patchcanary.{home}"), name)
    raise AttributeError(f"module 'patchcanary' has no attribute {name!r}")
