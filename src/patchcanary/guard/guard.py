"""The guard: frames in, verdicts out."""

import copy
import hashlib
import logging
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
from numpy.random import Generator
from PIL import Image

from patchcanary.core.detections import Scene
from patchcanary.core.errors import BadImageError, PatchcanaryError, first_line
from patchcanary.core.verdict import Defence, Verdict
from patchcanary.detectors import DEFAULT_DETECTOR, load_detector
from patchcanary.detectors.base import Detector
from patchcanary.guard.calibration import Calibration, check_rate
from patchcanary.guard.decision import Judgement, decide
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.matching import choose_guard, fit_advice, read_given, what_is_weaker, why_uncalibrated
from patchcanary.guard.scoring import shipped_scoring
from patchcanary.guard.settings import GuardSettings, parse_checks
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.media.images import ImageLike, as_pixels
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.repair.fillers import Filler, Inpainting, make_filler
from patchcanary.repair.segmenter import Segmenter, SegmenterWeights

BATCH = 4
"""Frames that go through the detector together."""

log = logging.getLogger(__name__)


class Guard(Defence):
    """A detector with its checks. Make one with `Guard.load`, then call it on frames.

    >>> guard = Guard.load("facebook/detr-resnet-50")
    >>> guard(np.full((120, 160, 3), 200, np.uint8)).status
    'clean'
    """

    def __init__(
        self,
        examiner: Examiner,
        calibration: Calibration,
        *,
        checks: str | Iterable[str] | None = None,
        false_alarms: float | None = None,
        seed: int | None = None,
        calibrated: bool = False,
    ) -> None:
        self.examiner, self.calibration, self.seed, self.calibrated = examiner, calibration, seed, calibrated
        self.checks = examiner.available if checks is None else parse_checks(checks)
        if missing := [check for check in self.checks if check not in examiner.available]:
            raise PatchcanaryError(f"this guard has no {missing[0]}: use --checks {','.join(examiner.available)}")
        if seed is not None and seed < 0:
            raise PatchcanaryError(f"the seed must be 0 or more, not {seed}")
        self._false_alarms = false_alarms
        self.rule = calibration.rule(self.checks, examiner.detector, false_alarms)
        if false_alarms is not None:
            calibration.require_support(false_alarms)

    @classmethod
    def load(
        cls,
        detector: Any = DEFAULT_DETECTOR,
        guard: str | os.PathLike[str] | None = None,
        *,
        checks: str | Iterable[str] | None = None,
        protect: str | Sequence[str] | None = None,
        filler: str | Filler = "inpaint",
        false_alarms: float | None = None,
        device: str | None = None,
        runtime: str | None = None,
        half: bool = False,
        seed: int | None = None,
    ) -> "Guard":
        """Guard a detector, given as a name, a path or a loaded model.

        Without a `guard` file, the starter that matches the detector is used; failing that, second looks and `repair`.
        `seed` makes the random draws repeatable, and so predictable: leave it out in production.
        """
        checks = None if checks is None else parse_checks(checks)
        false_alarms = None if false_alarms is None else check_rate(false_alarms)
        given = read_given(guard)
        model = load_detector(detector, device=device, runtime=runtime, half=half)
        wanted = [protect] if isinstance(protect, str) else list(protect or ())
        if stored := choose_guard(model, given, wanted):
            examiner = stored.examiner_for(model)
            calibration = stored.calibration_for(examiner)
        else:
            segmenter = Segmenter(SegmenterWeights.load(), model.runtime)
            examiner = Examiner(model, model.protected_ids(wanted), segmenter)
            calibration = Calibration(fitted=shipped_scoring(has_copy=False))
            advice = fit_advice(model, wanted)
            if not model.final_boxes_only:
                if checks and checks != examiner.available:
                    raise PatchcanaryError(f"{checks[0]} needs a fitted guard: run {advice}")
                log.warning("No starter guard matches, so only repair runs. For all three checks: %s", advice)
        examiner = replace(examiner, filler=make_filler(filler, model.device))
        calibrated = calibration.covers(examiner.detector) and examiner.filler.name == Inpainting.name
        if model.final_boxes_only:
            log.warning(what_is_weaker(model, calibrated, fit_advice(model, wanted)))
        elif stored and not calibrated:
            log.warning(why_uncalibrated(stored, examiner))
        return cls(examiner, calibration, checks=checks, false_alarms=false_alarms, seed=seed, calibrated=calibrated)

    def at_size(self, size: int) -> "Guard":
        """This guard with its detector at another input size. The two share their models."""
        other = copy.copy(self)
        other.examiner = replace(self.examiner, detector=self.detector.with_settings(size=size))
        other.rule = self.calibration.rule(self.checks, other.detector, self._false_alarms)
        other.calibrated = self.calibrated and self.calibration.covers(other.detector)
        return other

    @property
    def detector(self) -> Detector:
        """The detector, at the size and confidence that are guarded."""
        return self.examiner.detector

    @property
    def protected(self) -> Sequence[int]:
        """The ids of the classes that are guarded."""
        return self.examiner.protected

    @property
    def settings(self) -> GuardSettings:
        """The numbers that its verdicts depend on."""
        return self.examiner.settings

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...], *, bgr: bool = False) -> list[Verdict]: ...
    @overload
    def __call__(self, image: ImageLike, *, bgr: bool = False, suspects: Any = None) -> Verdict: ...
    def __call__(self, image: Any, *, bgr: bool = False, suspects: Any = None) -> Verdict | list[Verdict]:
        """Check a path, a PIL image, an (H, W, C) array or a (C, H, W) tensor; a list or a 4-D batch gives a list.

        A file that cannot be read gives an unchecked verdict, while an array of a wrong kind raises.
        `suspects` are extra (N, 4) boxes to check, in the image's pixels, such as where a track was lost.
        """
        if not isinstance(image, list | tuple) and getattr(image, "ndim", 0) != 4:
            return self._read_and_check([image], bgr, as_boxes(suspects))[0]
        if suspects is not None:
            raise PatchcanaryError("suspects belong to one image: pass the images one by one")
        batches = (image[start : start + BATCH] for start in range(0, len(image), BATCH))
        return [verdict for batch in batches for verdict in self._read_and_check(batch, bgr, None)]

    def check_all(
        self, frames: Sequence[Pixels], numbers: Sequence[int] = (), suspects: Sequence[Floats | None] = ()
    ) -> list[Verdict]:
        """Decoded frames, with their numbers and extra suspects. A failure makes a frame unchecked, never clean."""
        started, numbers, suspects = time.perf_counter(), numbers or [0] * len(frames), suspects or [None] * len(frames)
        try:
            with self.examiner.stopwatch.stage("detector"):
                scenes = self.detector.look_at_all(frames)
            rngs = [self.rng_for(scene, number) for scene, number in zip(scenes, numbers, strict=True)]
            verdicts = self.judge_all(scenes, rngs, suspects)
        except Exception as error:
            log.debug("The check failed", exc_info=True)
            if len(frames) > 1:  # One bad frame must not cost the others their verdicts.
                alone = zip(frames, numbers, suspects, strict=True)
                return [self.check_all([pixels], [number], [boxes])[0] for pixels, number, boxes in alone]
            verdicts = [Verdict("unchecked", error=first_line(error)) for _ in frames]
        ms = 1000 * (time.perf_counter() - started) / max(len(frames), 1)
        return [
            replace(verdict, frame=number, image=pixels, ms=ms)
            for verdict, number, pixels in zip(verdicts, numbers, frames, strict=True)
        ]

    def judge_all(
        self, scenes: Sequence[Scene], rngs: Sequence[Generator], extra: Sequence[Floats | None] = ()
    ) -> list[Verdict]:
        """From the detector's pass over each frame to its verdict. This is the diagram in the architecture page."""
        examiner = self.examiner
        frames = examiner.searched(examiner.frames(scenes, rngs), self.checks)
        given = zip(frames, extra or [None] * len(frames), strict=True)
        suspects = [examiner.find_suspects(frame, self._suspects_at(boxes, frame.scene)) for frame, boxes in given]
        evidence = examiner.examine(frames, suspects, self.checks, self.rule.is_in_doubt)
        with examiner.stopwatch.stage("verdict"):
            judgements = [[Judgement.of(evidence, self.rule) for evidence in own] for own in evidence]
            return [self.decide(frame, own) for frame, own in zip(frames, judgements, strict=True)]

    def judge(self, scene: Scene, rng: Generator) -> Verdict:
        """The verdict on one frame that the detector has looked at."""
        return self.judge_all([scene], [rng])[0]

    def decide(self, frame: Frame, judgements: Sequence[Judgement]) -> Verdict:
        """The verdict that follows from the judgements on a frame's suspects."""
        verdict = decide(frame, judgements, self.checks, self.examiner.filler)
        return replace(verdict, calibrated=self.calibrated)

    def rng_for(self, scene: Scene, frame: int) -> Generator:
        """Draws from the system's entropy; with a seed, ones that depend on it, the picture and the frame number."""
        if self.seed is None:
            return np.random.default_rng()
        content = int.from_bytes(hashlib.sha256(scene.pixels.tobytes()).digest()[:8])
        return np.random.default_rng([self.seed, content, frame])

    def _suspects_at(self, boxes: Floats | None, scene: Scene) -> list[Suspect]:
        inside = geometry.clip(scene.from_source(geometry.stack([]) if boxes is None else boxes), *scene.shape)
        return [Suspect.at(box, self.settings.suspects) for box in inside if geometry.areas(box) > 0]

    def _read_and_check(self, images: Iterable[Any], bgr: bool, suspects: Floats | None) -> list[Verdict]:
        read = [read_input(image, bgr) for image in images]
        frames = [pixels for pixels, _, _ in read if pixels is not None]
        checked = iter(self.check_all(frames, (), [suspects] * len(frames)))
        return [
            Verdict("unchecked", error=error, source=source)
            if pixels is None
            else replace(next(checked), source=source)
            for pixels, source, error in read
        ]


def read_input(image: Any, bgr: bool) -> tuple[Pixels | None, str | None, str | None]:
    """The pixels, the file's name, and why there are no pixels."""
    source = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    is_decoded_here = source is not None or isinstance(image, Image.Image)
    try:
        pixels = as_pixels(image, bgr=bgr)
    except BadImageError as error:
        if not is_decoded_here:
            raise
        return None, source, str(error)
    # An array is copied, because a camera loop reuses its buffer before anyone draws the verdict.
    return pixels if is_decoded_here else pixels.copy(), source, None


def as_boxes(suspects: Any) -> Floats | None:
    """A caller's list, array or tensor of boxes, as an (N, 4) array."""
    if suspects is None:
        return None
    # `tolist` also brings a tensor back from its GPU.
    boxes = np.array(suspects.tolist() if hasattr(suspects, "tolist") else suspects, np.float32)
    if (boxes.size and boxes.shape[-1:] != (4,)) or not np.isfinite(boxes).all():
        raise PatchcanaryError("suspects must be boxes of four numbers each: x1, y1, x2, y2")
    return boxes.reshape(-1, 4)
