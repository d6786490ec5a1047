"""Pairing a detector with a guard file."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.detectors.base import Detector
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.file import GuardFile
from patchcanary.guard.fingerprint import unseen_canaries

STARTERS = ASSETS / "starters"


def read_given(guard: str | os.PathLike[str] | None) -> tuple[Path, GuardFile] | None:
    """The file that the user named, or None if they want a starter."""
    if guard is None or os.fspath(guard) == "starter":
        return None
    return Path(guard), GuardFile.read(Path(guard))


def choose_guard(detector: Detector, given: tuple[Path, GuardFile] | None, protect: Sequence[str]) -> GuardFile | None:
    """The given file, which must suit the detector and these classes; or else a starter that does, if there is one."""
    stored = _require_match(detector, *given) if given else starter_for(detector)
    if not stored or not protect or set(detector.class_ids(protect)) == set(detector.class_ids(stored.header.protect)):
        return stored
    if given:
        raise PatchcanaryError(f"{given[0]} protects {', '.join(stored.header.protect)}: fit one for your classes")
    return None


def open_for(detector: Detector, path: Path) -> GuardFile:
    """Read a guard file, and raise if it is for another detector."""
    return _require_match(detector, path, GuardFile.read(path))


def starter_for(detector: Detector) -> GuardFile | None:
    """The shipped guard for this detector, if there is one."""
    starters = (GuardFile.read(path) for path in sorted(STARTERS.glob("*.guard")))
    return next((starter for starter in starters if mismatch(starter, detector) is None), None)


def mismatch(stored: GuardFile, detector: Detector) -> str | None:
    """Why this guard is not for this detector, if it is not."""
    if not _has_its_classes(stored, detector):
        return "has other classes"
    if detector.final_boxes_only and (stored.bank.canaries or stored.bank.woodpeckers or stored.hardening):
        return "gives only final boxes, so it cannot use probes or a hardened copy"
    # 8-bit arithmetic changes faint answers as much as another model would. The canaries still tell them apart,
    # since they were trained for one model.
    known_by_canaries = detector.quantised and stored.bank.canaries
    if not known_by_canaries and not stored.fingerprint.matches(detector):
        return "gives other answers"
    if missed := unseen_canaries(detector.with_settings(confidence=stored.header.detector.confidence / 2), stored.bank):
        return f"does not see the {missed[0]} canary"
    return None


def fit_advice(detector: Detector, protect: Sequence[str]) -> str:
    """The command that fits a guard for this detector, or the Python call if no command can load it."""
    if not detector.options:
        return "patchcanary.fitting.fit.fit(photos, detector, out)"
    chosen = [(name, getattr(detector, name)) for name in ("size", "confidence") if name not in detector.defaults]
    options = [*detector.options.items(), *chosen, *(("protect", label) for label in protect)]
    words = [word for name, value in options if value for word in (f"--{name}", str(value))]
    return shlex.join(["patchcanary", "fit", "PHOTOS", *words, "--out", "my.guard"])


def what_is_weaker(detector: Detector, calibrated: bool, advice: str) -> str:
    """The warning for a detector that gives only final boxes. `advice` is the command that calibrates it."""
    rate = "is calibrated." if calibrated else f"is not calibrated. To calibrate it on your own clean photos: {advice}"
    return (
        f"{detector.name} gives only its final boxes, so the guard has no canary, woodpecker or hardened copy for it, "
        "and cannot see the faint boxes that it drops. Only the repair check runs, which catches fewer attacks. "
        f"The false-alarm rate {rate}"
    )


def why_uncalibrated(stored: GuardFile, examiner: Examiner) -> str:
    """The warning for a guard whose false-alarm rate was not set for the way that it now runs."""
    calibration, advice = stored.header.calibration, "with `patchcanary fit --start GUARD --minutes 0`"
    if stored.hardening and not examiner.copy:
        return (
            f"{examiner.detector.name} is an 8-bit, TFLite or OpenVINO file, so it gets no hardened copy. "
            "It catches fewer attacks, and its false-alarm rate is not set: use a float ONNX export if you can."
        )
    if calibration.is_estimate:
        return f"This guard is from an earlier release, so its threshold is an estimate: set it anew {advice}."
    sizes = " and ".join(map(str, sorted({scores.size for scores in calibration.clean})))
    confidences = sorted({scores.confidence for scores in calibration.clean})
    span = " to ".join(f"{value:g}" for value in dict.fromkeys(confidences[:1] + confidences[-1:]))
    return (
        f"This guard's false-alarm rate was set at a size of {sizes} and a confidence of {span}, with inpaint. "
        f"For other settings, set it {advice} or measure it with `bench`."
    )


def _has_its_classes(stored: GuardFile, detector: Detector) -> bool:
    """A label map may rename any class but those that the guard protects or shows, as Frigate's calls a truck a car."""
    own, given = stored.header.detector.class_names, detector.class_names
    used = {*stored.header.protect, *stored.header.canaries}
    return len(own) == len(given) and all(
        name.casefold() == other.casefold() for name, other in zip(own, given, strict=True) if name in used
    )


def _require_match(detector: Detector, path: Path, stored: GuardFile) -> GuardFile:
    if reason := mismatch(stored, detector):
        raise PatchcanaryError(
            f"{path} was fitted for another detector ({stored.header.detector.name}), and {detector.name} {reason}: "
            "make a guard for it with `patchcanary fit`"
        )
    return stored
