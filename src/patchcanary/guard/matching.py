"""Pairing a detector with a guard file."""

from pathlib import Path

from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.guard.file import GuardFile
from patchcanary.guard.fingerprint import unseen_canaries

STARTERS = ASSETS / "starters"


def mismatch(stored: GuardFile, detector: Detector) -> str | None:
    """Why this guard is not for this detector, if it is not."""
    if stored.header.detector.class_names != detector.class_names:
        return "has other classes"
    if not stored.fingerprint.matches(detector):
        return "gives other answers"
    if missed := unseen_canaries(detector.with_settings(confidence=stored.header.detector.confidence / 2), stored.bank):
        return f"does not see the {missed[0]} canary"
    return None


def open_for(detector: Detector, path: Path) -> GuardFile:
    stored = GuardFile.read(path)
    if reason := mismatch(stored, detector):
        raise PatchcanaryError(
            f"{path} was fitted for another detector ({stored.header.detector.name}), and {detector.name} {reason}: "
            "make a guard for it with `patchcanary fit`"
        )
    return stored


def starter_for(detector: Detector) -> GuardFile | None:
    starters = (GuardFile.read(path) for path in sorted(STARTERS.glob("*.guard")))
    return next((starter for starter in starters if mismatch(starter, detector) is None), None)
