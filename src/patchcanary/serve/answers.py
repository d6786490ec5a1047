"""From a crop to the detections that Frigate gets for it, within a deadline."""

import asyncio
import copy
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import cast

from patchcanary.core.detections import Detections
from patchcanary.core.errors import first_line
from patchcanary.core.scene import Scene
from patchcanary.core.verdict import Verdict
from patchcanary.detectors.base import LISTENER, Detector
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.guard import Guard
from patchcanary.guard.suspects import Frame, Sightings
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.serve.protocol import LOWEST_SCORE, SIZE, THRESHOLD, TIMEOUT_SECONDS

_SCREEN_SIDE, _LEAST_DRESSED_ODDS = 192, 1.0
"""The side of the hardened copy's input, and the log-odds of an attack above which an object is examined."""


def with_frigates_defaults(detector: Detector) -> Detector:
    """The detector at Frigate's threshold and crop size, except where the user or a fixed input has decided."""
    detector = detector.with_defaults(size=SIZE, confidence=THRESHOLD)
    detector.defaults = {}  # A guard file must not replace them with its own.
    return detector


class _Screener(Examiner):
    """An examiner whose search keeps only the objects that seem to wear an attack."""

    def searched(self, frames: Sequence[Frame], checks: Collection[str]) -> list[Frame]:
        screened = []
        # With no checks named, the segmenter skips the whole frame. It still judges a crop of each suspect.
        for frame in super().searched(frames, checks=()):
            found = cast(Sightings, frame.searched)
            rows = found.dressed > _LEAST_DRESSED_ODDS
            screened.append(replace(frame, searched=Sightings(found.objects.where(rows), found.dressed[rows])))
        return screened


def screening(guard: Guard) -> Guard:
    """A quicker guard, whose only suspects are the objects that its hardened copy, if any, sees wearing an attack.

    At Frigate's threshold many ordinary people are undetected, and examining them all takes several times as long.
    """
    if guard.examiner.copy and guard.examiner.copy.hardening.dressed_class is not None:
        settings = guard.settings.changed(suspects={"search": True, "search_side": _SCREEN_SIDE, "weak_boxes": False})
        guard = copy.copy(guard)
        guard.examiner = _Screener(**vars(replace(guard.examiner, settings=settings)))
    return guard


class CropChecker:
    """Runs the detector on one thread and the guard on another, so that a slow examination holds up no answer.

    `detector` is a second instance of the guard's model, since a runtime cannot be shared between threads.
    With `follows_crops`, both run at the size of each crop.
    """

    def __init__(self, guard: Guard, detector: Detector, deadline: float, follows_crops: bool = False) -> None:
        self.guard, self._deadline, self._follows_crops = guard, deadline, follows_crops
        self._detector = detector.with_settings(confidence=min(LOWEST_SCORE, guard.detector.confidence))
        self._guard_at = lru_cache(4)(guard.at_size)
        self._detecting, self._examining = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def check(self, crop: Pixels) -> tuple[Verdict, Detections]:
        """The verdict, and the detections for Frigate. Those of an unchecked crop are the detector's own."""
        loop, arrived = asyncio.get_running_loop(), time.monotonic()
        due, detected = arrived + self._deadline, Detections.none()
        try:
            guard = self._guard_at(max(crop.shape)) if self._follows_crops else self.guard
            scene = await loop.run_in_executor(self._detecting, self._detect, crop, guard.detector.size, arrived)
            detected = scene.in_source(scene.detections)
            # At the deadline, an examination that has not started is taken off the queue.
            examination = loop.run_in_executor(self._examining, _examine, guard, scene, due)
            verdict = await asyncio.wait_for(examination, due - time.monotonic())
        except TimeoutError:
            return Verdict("unchecked", error=f"no verdict within {self._deadline:g} s"), detected
        except Exception as error:
            return Verdict("unchecked", error=first_line(error)), detected
        return verdict, for_frigate(verdict, detected, guard)

    def _detect(self, crop: Pixels, size: int, arrived: float) -> Scene:
        # Frigate has given up on such a crop and sent the next, so a slow detector would fall ever further behind.
        if time.monotonic() - arrived > max(self._deadline, TIMEOUT_SECONDS):
            raise TimeoutError
        return self._detector.with_settings(size=size).look(crop)


def _examine(guard: Guard, scene: Scene, due: float) -> Verdict:
    """The guard's verdict. Once it is `due`, the examination stops after the model's current batch."""

    def stop_if_late(*_: object) -> None:
        if time.monotonic() > due:
            raise TimeoutError

    LISTENER.set(stop_if_late)
    counted = scene.detections.where(scene.detections.scores > guard.detector.confidence)
    return guard.judge(replace(scene, detections=counted), guard.rng_for(scene, 0))


def for_frigate(verdict: Verdict, detected: Detections, guard: Guard) -> Detections:
    """The restored objects and the alarms, with scores that Frigate counts, and then the detector's own boxes.

    An alarm has the class after the detector's last, and the box of the patch.
    """
    restored = verdict.detections.where(verdict.detections.restored)
    names, findings = detected.class_names, verdict.findings
    boxes, scores = [finding.box for finding in findings], [finding.score for finding in findings]
    added = restored + Detections.of(boxes, scores, [len(names)] * len(findings), names)
    threshold = max(THRESHOLD, guard.detector.confidence)
    added = replace(added, scores=threshold + (1 - threshold) * added.scores)
    weak = detected.where(detected.scores <= guard.detector.confidence)
    is_wearer = (geometry.iou(weak.boxes, restored.boxes) >= guard.settings.overlaps.same).any(1)
    ordinary = verdict.detections.where(~verdict.detections.restored)
    return added + ordinary + weak.where(~(is_wearer & weak.is_of(guard.protected)))
