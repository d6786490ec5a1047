"""The guard file: one safetensors file with versioned JSON metadata."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from pydantic import BaseModel, Field
from torch import Tensor

from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.guard.calibration import Calibration
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.fingerprint import Fingerprint
from patchcanary.guard.suspects import CandidateRule, Glance
from patchcanary.probes.bank import Bank, Canary
from patchcanary.probes.framing import Framing
from patchcanary.repair.finder import PatchFinder
from patchcanary.repair.segmenter import Segmenter, SegmenterShape

FORMAT = 1

log = logging.getLogger(__name__)


class DetectorRecord(BaseModel, frozen=True):
    name: str
    class_names: tuple[str, ...]
    size: int = Field(ge=64, le=4096)
    confidence: float = Field(gt=0, lt=1)
    stride: int = Field(ge=1)
    """Frames are padded to a multiple of this."""


class Header(BaseModel, frozen=True):
    format: int = FORMAT
    detector: DetectorRecord
    protect: tuple[str, ...] = Field(min_length=1)
    candidates: CandidateRule
    glance: Glance | None
    canaries: tuple[str, ...]
    woodpeckers: int = Field(ge=0)
    canary_framing: Framing
    woodpecker_framing: Framing
    segmenter: SegmenterShape
    fingerprint_side: int = Field(ge=192, le=640)
    calibration: Calibration
    measured: dict[str, Any] = {}
    """What `fit` printed."""


@dataclass(frozen=True)
class GuardFile:
    header: Header
    bank: Bank
    segmenter: Segmenter
    fingerprint: Fingerprint

    @classmethod
    def of(cls, examiner: Examiner, calibration: Calibration, measured: dict[str, Any]) -> "GuardFile":
        detector, bank = examiner.detector, examiner.bank
        assert bank is not None
        fingerprint = Fingerprint.take(detector)
        record = DetectorRecord(
            name=Path(detector.name).name,
            class_names=detector.class_names,
            size=detector.size,
            confidence=detector.confidence,
            stride=detector.stride,
        )
        header = Header(
            detector=record,
            protect=tuple(detector.class_names[class_id] for class_id in examiner.protected),
            candidates=examiner.candidates,
            glance=examiner.glance,
            canaries=tuple(canary.label for canary in bank.canaries),
            woodpeckers=len(bank.woodpeckers),
            canary_framing=bank.canary_framing,
            woodpecker_framing=bank.woodpecker_framing,
            segmenter=examiner.finder.segmenter.shape,
            fingerprint_side=fingerprint.side,
            calibration=calibration,
            measured=measured,
        )
        return cls(header, bank, examiner.finder.segmenter, fingerprint)

    def examiner_for(self, detector: Detector) -> Examiner:
        header = self.header
        size = detector.size if detector.fixed_shape else header.detector.size
        if size != header.detector.size:
            log.warning("This guard's false-alarm rate was set at a size of %d, not %d", header.detector.size, size)
        detector = detector.with_settings(size=size, confidence=header.detector.confidence)
        protected, finder = detector.class_ids(header.protect), PatchFinder(self.segmenter, detector)
        return Examiner(detector, protected, finder, self.bank, header.candidates, header.glance)

    def write(self, path: Path) -> None:
        """Atomic, and readable by its owner alone: whoever has the probes can train against them."""
        tensors = {
            "fingerprint.scenes": self.fingerprint.scenes,
            "fingerprint.answers": self.fingerprint.answers,
            **{f"canary.{index}": _bytes(canary.picture) for index, canary in enumerate(self.bank.canaries)},
            **{f"woodpecker.{index}": _bytes(picture) for index, picture in enumerate(self.bank.woodpeckers)},
            **{f"segmenter.{name}": value for name, value in self.segmenter.tensors().items()},
        }
        tensors = {name: value.contiguous() for name, value in tensors.items()}
        text = self.header.model_dump_json()
        metadata = {"patchcanary": text, "sha256": _checksum(text, tensors)}
        write_atomically(path, safetensors.torch.save(tensors, metadata), private=True)

    @classmethod
    def read(cls, path: Path) -> "GuardFile":
        if not path.is_file():
            raise PatchcanaryError(f"there is no guard file {path}: make one with `patchcanary fit`")
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
                if json.loads(metadata["patchcanary"])["format"] > FORMAT:
                    raise PatchcanaryError(f"{path} is from a newer patchcanary: upgrade to read it")
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if metadata["sha256"] != _checksum(metadata["patchcanary"], tensors):
                raise ValueError("wrong checksum")
            return cls._assemble(Header.model_validate_json(metadata["patchcanary"]), tensors)
        except OSError as error:
            raise PatchcanaryError(f"cannot read {path}: a guard file is readable by its owner alone") from error
        except (KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise PatchcanaryError(
                f"{path} is damaged or is not a guard file: copy it again, or make one with `patchcanary fit`"
            ) from error

    @classmethod
    def _assemble(cls, header: Header, tensors: dict[str, Tensor]) -> "GuardFile":
        bank = Bank(
            [Canary(label, tensors[f"canary.{index}"] / 255) for index, label in enumerate(header.canaries)],
            [tensors[f"woodpecker.{index}"] / 255 for index in range(header.woodpeckers)],
            header.canary_framing,
            header.woodpecker_framing,
        )
        prefix = "segmenter."
        weights = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        fingerprint = Fingerprint(
            tensors["fingerprint.scenes"], tensors["fingerprint.answers"], header.fingerprint_side
        )
        return cls(header, bank, Segmenter.from_tensors(header.segmenter, weights), fingerprint)


def _bytes(picture: Tensor) -> Tensor:
    return picture.mul(255).round().byte()


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()
