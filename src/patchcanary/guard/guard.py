"""The guard: frames in, verdicts out."""

import hashlib
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.defence import Defence
from patchcanary.core.detector import Detector
from patchcanary.core.errors import BadImageError, PatchcanaryError, first_line
from patchcanary.core.pixels import Pixels
from patchcanary.core.scenes import Scene
from patchcanary.core.verdict import Verdict
from patchcanary.detectors import DEFAULT_DETECTOR, load_detector
from patchcanary.guard.calibration import Calibration
from patchcanary.guard.decision import decide
from patchcanary.guard.evidence import parse_checks
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.matching import open_for, starter_for
from patchcanary.guard.suspects import CandidateRule
from patchcanary.media.images import ImageLike, as_pixels
from patchcanary.repair.choice import make_filler
from patchcanary.repair.fillers import Filler, Inpainting
from patchcanary.repair.finder import PatchFinder
from patchcanary.repair.segmenter import Segmenter

BATCH = 4
"""Frames that go through the detector together."""
Suspects = Tensor | Callable[[Scene], Tensor] | None
"""Extra (N, 4) source boxes to check, or a function that gives them once the detector has looked."""

log = logging.getLogger(__name__)


class Guard(Defence):
    """A detector with its checks. Make one with `Guard.load`, then call it on frames."""

    def __init__(
        self,
        examiner: Examiner,
        calibration: Calibration,
        *,
        checks: str | Iterable[str] | None = None,
        false_alarms: float | None = None,
        seed: int | None = None,
    ) -> None:
        self.examiner, self.calibration, self.seed = examiner, calibration, seed
        self.checks = examiner.available if checks is None else parse_checks(checks)
        if missing := [check for check in self.checks if check not in examiner.available]:
            raise PatchcanaryError(f"this guard has no {missing[0]}: use --checks {','.join(examiner.available)}")
        if seed is not None and seed < 0:
            raise PatchcanaryError(f"the seed must be 0 or more, not {seed}")
        self.rule = calibration.rule(self.checks, false_alarms)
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

        Without a `guard` file, the starter that matches the detector is used; failing that, `repair` alone.
        `seed` makes the random draws repeatable, and so predictable: leave it out in production.
        """
        checks = None if checks is None else parse_checks(checks)
        model = load_detector(detector, device=device, runtime=runtime, half=half)
        wanted = [protect] if isinstance(protect, str) else list(protect or ())
        guard = None if guard is None or os.fspath(guard) == "starter" else guard
        stored = starter_for(model) if guard is None else open_for(model, Path(guard))
        if stored and wanted and set(model.class_ids(wanted)) != set(model.class_ids(stored.header.protect)):
            if guard is not None:
                raise PatchcanaryError(f"{guard} protects {', '.join(stored.header.protect)}: fit one for your classes")
            stored = None
        if stored:
            examiner, calibration = stored.examiner_for(model), stored.header.calibration
        else:
            examiner = Examiner(model, model.protected_ids(wanted), PatchFinder(Segmenter.load(), model))
            calibration = Calibration()
            advice = _fit_advice(detector, model, wanted)
            if checks and checks != examiner.available:
                raise PatchcanaryError(f"{checks[0]} needs a fitted guard: run {advice}")
            log.warning("No starter guard matches, so only repair runs. For all three checks: %s", advice)
        examiner = replace(examiner, filler=make_filler(filler, model.device))
        if stored and examiner.filler.name != Inpainting.name:
            log.warning("The false-alarm rate was set with inpaint: measure this filler's with `bench --filler`")
        return cls(examiner, calibration, checks=checks, false_alarms=false_alarms, seed=seed)

    @property
    def detector(self) -> Detector:
        return self.examiner.detector

    @property
    def protected(self) -> Sequence[int]:
        return self.examiner.protected

    @property
    def candidates(self) -> CandidateRule:
        return self.examiner.candidates

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...], *, bgr: bool = False) -> list[Verdict]: ...
    @overload
    def __call__(self, image: ImageLike, *, bgr: bool = False, suspects: Any = None) -> Verdict: ...
    def __call__(self, image: Any, *, bgr: bool = False, suspects: Any = None) -> Verdict | list[Verdict]:
        """Check a path, a PIL image, an (H, W, C) array or a (C, H, W) tensor; a list or a 4-D batch gives a list.

        A file that cannot be read gives an unchecked verdict, while an array of a wrong kind raises.
        `suspects` are extra boxes to check, such as where a track was lost.
        """
        if not isinstance(image, list | tuple) and getattr(image, "ndim", 0) != 4:
            extra = None if suspects is None else torch.as_tensor(suspects, dtype=torch.float32).cpu().reshape(-1, 4)
            return self._on_images([image], bgr, extra)[0]
        if suspects is not None:
            raise PatchcanaryError("suspects belong to one image: pass the images one by one")
        return [it for at in range(0, len(image), BATCH) for it in self._on_images(image[at : at + BATCH], bgr, None)]

    def check(self, pixels: Pixels, *, frame: int = 0, suspects: Suspects = None) -> Verdict:
        """The verdict on one decoded frame."""
        return self.check_all([pixels], [frame], [suspects])[0]

    def check_all(
        self, frames: Sequence[Pixels], numbers: Sequence[int] = (), suspects: Sequence[Suspects] = ()
    ) -> list[Verdict]:
        """Several frames in shared batches. Whatever goes wrong makes a frame unchecked, never clean."""
        started, numbers, suspects = time.perf_counter(), numbers or [0] * len(frames), suspects or [None] * len(frames)
        try:
            with self.examiner.stopwatch.stage("detector"):
                scenes = self.detector.look_at_all(frames)
            suspects = [it(scene) if callable(it) else it for it, scene in zip(suspects, scenes, strict=True)]
            rngs = [self._rng(scene, number) for scene, number in zip(scenes, numbers, strict=True)]
            verdicts = self._judge_all(scenes, rngs, suspects)
        except Exception as error:
            log.debug("The check failed", exc_info=True)
            if len(frames) > 1:  # One bad frame must not cost the others their verdicts.
                return [self.check(it, frame=n, suspects=s) for it, n, s in zip(frames, numbers, suspects, strict=True)]
            verdicts = [Verdict("unchecked", error=first_line(error)) for _ in frames]
        ms = 1000 * (time.perf_counter() - started) / max(len(frames), 1)
        return [
            replace(it, frame=n, image=pixels, ms=ms) for it, n, pixels in zip(verdicts, numbers, frames, strict=True)
        ]

    def judge(self, scene: Scene, rng: Generator, suspects: Tensor | None = None) -> Verdict:
        return self._judge_all([scene], [rng], [suspects])[0]

    def _judge_all(self, scenes: Sequence[Scene], rngs: Sequence[Generator], suspects: Sequence[Any]) -> list[Verdict]:
        extra = [
            torch.zeros(0, 4) if boxes is None else geometry.clip(scene.from_source(boxes), *scene.shape)
            for scene, boxes in zip(scenes, suspects, strict=True)
        ]
        examinations = self.examiner.examine_all(scenes, rngs, extra, self.rule)
        with self.examiner.stopwatch.stage("verdict"):
            return [decide(it, self.rule, self.examiner.filler) for it in examinations]

    def _on_images(self, images: Iterable[Any], bgr: bool, suspects: Tensor | None) -> list[Verdict]:
        read = [_read(image, bgr) for image in images]
        frames = [it for it, _ in read if not isinstance(it, Verdict)]
        checked = iter(self.check_all(frames, (), [suspects] * len(frames)))
        return [replace(it if isinstance(it, Verdict) else next(checked), source=source) for it, source in read]

    def _rng(self, scene: Scene, frame: int) -> Generator:
        if self.seed is None:
            return np.random.default_rng()
        content = int.from_bytes(hashlib.sha256(scene.pixels.tobytes()).digest()[:8])
        return np.random.default_rng([self.seed, content, frame])


def _read(image: Any, bgr: bool) -> tuple[Pixels | Verdict, str | None]:
    source = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    try:
        pixels = as_pixels(image, bgr=bgr)
    except BadImageError as error:
        if source is None and not isinstance(image, Image.Image):
            raise
        return Verdict("unchecked", error=str(error)), source
    # Copied, because a camera loop reuses its buffer before anyone draws the verdict.
    return pixels.copy() if isinstance(image, np.ndarray | Tensor) else pixels, source


def _fit_advice(given: Any, detector: Detector, protect: Sequence[str]) -> str:
    if not type(detector).__module__.startswith("patchcanary."):
        return "patchcanary.fitting.fit.fit(photos, detector, out)"
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else detector.name
    options = [word for label in protect for word in ("--protect", label)]
    return shlex.join(["patchcanary", "fit", "PHOTOS", "--detector", name, *options, "--out", "my.guard"])
