"""The guard file: one safetensors file with versioned JSON metadata."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.detectors.base import Detector
from patchcanary.detectors.weight_change import Arrays, WeightChange
from patchcanary.guard.calibration import Calibration
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.fingerprint import Fingerprint
from patchcanary.guard.hardened import Hardening
from patchcanary.guard.scoring import shipped_scoring
from patchcanary.guard.settings import GuardSettings
from patchcanary.probes import Bank, Canary, Framing
from patchcanary.repair.segmenter import Segmenter, SegmenterWeights

FORMAT = 3
_SEGMENTER, _COPY = "segmenter.", "copy."


class DetectorRecord(BaseModel, frozen=True):
    """The detector that a guard was fitted for, and the size and confidence that it runs at by default."""

    name: str
    class_names: tuple[str, ...]
    size: int = Field(ge=64, le=4096)
    confidence: float = Field(gt=0, lt=1)


class Header(BaseModel, frozen=True):
    """Everything in a guard file but its arrays."""

    format: int = FORMAT
    detector: DetectorRecord
    protect: tuple[str, ...] = Field(min_length=1)
    settings: GuardSettings
    canaries: tuple[str, ...]
    woodpeckers: int = Field(ge=0)
    canary_framing: Framing
    woodpecker_framing: Framing
    dressed_class: int | None = None
    segmenter_size: int = Field(ge=64, le=2048)
    fingerprint_side: int = Field(ge=192, le=640)
    calibration: Calibration
    measured: dict[str, Any] = {}
    """What `fit` printed."""


@dataclass(frozen=True)
class GuardFile:
    """A guard as it is stored: all but the detector."""

    header: Header
    bank: Bank
    segmenter: SegmenterWeights
    fingerprint: Fingerprint
    hardening: Hardening | None = None

    @classmethod
    def of(cls, examiner: Examiner, calibration: Calibration, measured: dict[str, Any]) -> "GuardFile":
        """The file for an examiner that has probes."""
        detector, bank = examiner.detector, examiner.bank
        assert bank is not None
        fingerprint, hardening = Fingerprint.take(detector), examiner.copy.hardening if examiner.copy else None
        name, size, confidence = Path(detector.name).name, detector.size, detector.confidence
        header = Header(
            detector=DetectorRecord(name=name, class_names=detector.class_names, size=size, confidence=confidence),
            protect=tuple(dict.fromkeys(detector.class_names[class_id] for class_id in examiner.protected)),
            settings=examiner.settings,
            canaries=tuple(canary.label for canary in bank.canaries),
            woodpeckers=len(bank.woodpeckers),
            canary_framing=bank.canary_framing,
            woodpecker_framing=bank.woodpecker_framing,
            dressed_class=hardening.dressed_class if hardening else None,
            segmenter_size=examiner.segmenter.weights.size,
            fingerprint_side=fingerprint.side,
            calibration=calibration,
            measured=measured,
        )
        return cls(header, bank, examiner.segmenter.weights, fingerprint, hardening)

    def examiner_for(self, detector: Detector) -> Examiner:
        """This guard on a detector. The size and confidence are the user's if they gave any, and else the file's."""
        header = self.header
        detector = detector.with_defaults(size=header.detector.size, confidence=header.detector.confidence)
        segmenter = Segmenter(self.segmenter, detector.runtime)
        copy = self.hardening.applied_to(detector) if self.hardening else None
        return Examiner(detector, detector.class_ids(header.protect), segmenter, self.bank, header.settings, copy)

    def calibration_for(self, examiner: Examiner) -> Calibration:
        """The stored calibration; or today's scoring with no rate, if that rests on a copy which the examiner lacks."""
        if self.hardening and not examiner.copy:
            return Calibration(fitted=shipped_scoring(has_copy=False))
        return self.header.calibration

    def write(self, path: Path) -> None:
        """Atomic, and readable by its owner alone: whoever has the probes can train against them."""
        pictures = {f"canary.{index}": canary.picture for index, canary in enumerate(self.bank.canaries)}
        pictures |= {f"woodpecker.{index}": picture for index, picture in enumerate(self.bank.woodpeckers)}
        arrays: Arrays = {
            "fingerprint.scenes": self.fingerprint.scenes.transpose(0, 3, 1, 2),
            "fingerprint.answers": self.fingerprint.answers,
            **{name: picture.transpose(2, 0, 1) for name, picture in pictures.items()},
            **{_SEGMENTER + name: value for name, value in self.segmenter.arrays.items()},
        }
        if self.hardening:
            arrays |= {_COPY + name: value for name, value in self.hardening.change.to_arrays().items()}
        arrays = {name: np.asarray(value, order="C") for name, value in arrays.items()}
        text = self.header.model_dump_json()
        metadata = {"patchcanary": text, "sha256": _checksum(text, arrays)}
        write_atomically(path, safetensors.numpy.save(arrays, metadata), private=True)

    @classmethod
    def read(cls, path: Path) -> "GuardFile":
        """A file of this or an earlier format."""
        if not path.is_file():
            raise PatchcanaryError(f"there is no guard file {path}: make one with `patchcanary fit`")
        try:
            with safetensors.safe_open(path, "np") as file:
                metadata = file.metadata()
                header = json.loads(metadata["patchcanary"])
                if header["format"] > FORMAT:
                    raise PatchcanaryError(f"{path} is from a newer patchcanary: upgrade to read it")
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if metadata["sha256"] != _checksum(metadata["patchcanary"], arrays):
                raise ValueError("wrong checksum")
            return cls._assemble(Header(**migrated(header) if header["format"] < FORMAT else header), arrays)
        except OSError as error:
            raise PatchcanaryError(f"cannot read {path}: a guard file is readable by its owner alone") from error
        except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise PatchcanaryError(
                f"{path} is damaged or is not a guard file: copy it again, or make one with `patchcanary fit`"
            ) from error

    @classmethod
    def _assemble(cls, header: Header, arrays: Arrays) -> "GuardFile":
        def channels_last(name: str) -> NDArray[np.uint8]:
            return np.ascontiguousarray(np.moveaxis(arrays[name], -3, -1))

        def under(prefix: str) -> Arrays:
            return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

        bank = Bank(
            [Canary(label, channels_last(f"canary.{index}")) for index, label in enumerate(header.canaries)],
            [channels_last(f"woodpecker.{index}") for index in range(header.woodpeckers)],
            header.canary_framing,
            header.woodpecker_framing,
        )
        scenes, answers = channels_last("fingerprint.scenes"), arrays["fingerprint.answers"]
        fingerprint = Fingerprint(scenes, answers, header.fingerprint_side)
        hardening = Hardening(WeightChange.from_arrays(under(_COPY)), header.dressed_class) if under(_COPY) else None
        return cls(header, bank, SegmenterWeights(under(_SEGMENTER), header.segmenter_size), fingerprint, hardening)


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def migrated(header: dict[str, Any]) -> dict[str, Any]:
    """The header of format 1 or 2 as one of today's.

    The probes, the segmenter, the rate and the clean scores carry over. Those formats scored experiments that are no
    longer run, so the scoring becomes today's, and the clean scores then give only an estimate of the threshold.
    """
    if header["format"] == 1:
        suspects = {"weak_score": header["candidates"]["threshold"], "search": header["glance"] is not None}
        settings = {"suspects": suspects, "masks": {"share_of_peak": 0.5}}
        header = header | {"segmenter_size": header["segmenter"]["size"]}
    else:
        old = header["settings"]
        suspects = {name: old["suspects"][name] for name in ("weak_boxes", "weak_score", "masks", "smallest", "limit")}
        settings = {"suspects": suspects | {"search": old["suspects"]["low_resolution"]}, "masks": old["masks"]}
    detector, old_calibration = header["detector"], header["calibration"]
    clean = {"size": detector["size"], "confidence": detector["confidence"], "highest": old_calibration["clean"]}
    calibration = {name: old_calibration[name] for name in ("false_alarms", "photos", "views")}
    calibration |= {"fitted": shipped_scoring(has_copy=False), "clean": [clean], "is_estimate": True}
    return header | {"format": 3, "settings": settings, "calibration": calibration}
