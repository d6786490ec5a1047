"""Guard an unmodified object detector against adversarial patches."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from patchcanary.core.detections import Detection, Detections, Predictions
    from patchcanary.core.detector import Detector
    from patchcanary.core.errors import BadImageError, PatchcanaryError, UncheckedError
    from patchcanary.core.scenes import Scene
    from patchcanary.core.verdict import Finding, Verdict
    from patchcanary.detectors import load_detector
    from patchcanary.guard.guard import Guard
    from patchcanary.repair.fillers import Filler

__all__ = [
    "BadImageError",
    "Detection",
    "Detections",
    "Detector",
    "Filler",
    "Finding",
    "Guard",
    "PatchcanaryError",
    "Predictions",
    "Scene",
    "UncheckedError",
    "Verdict",
    "load_detector",
]

_HOMES = ("core.errors", "core.detections", "core.detector", "core.verdict", "repair.fillers", "guard.guard")


def __getattr__(name: str) -> Any:
    # On first use, so that the command line starts without importing torch.
    if name not in __all__:
        raise AttributeError(f"module 'patchcanary' has no attribute {name!r}")
    homes = (importlib.import_module(f"patchcanary.{home}") for home in _HOMES)
    return next(getattr(home, name) for home in homes if hasattr(home, name))
