"""The monitor: cameras' frames in, verdicts and incidents out."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np

from patchcanary.core.detections import Detections, Scene
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.verdict import Verdict
from patchcanary.guard.decision import Judgement
from patchcanary.guard.evidence import Evidence
from patchcanary.guard.guard import Guard, read_input
from patchcanary.guard.suspects import Frame
from patchcanary.media.images import ImageLike
from patchcanary.monitor.camera import Camera
from patchcanary.monitor.events import Event
from patchcanary.monitor.identities import as_detections
from patchcanary.monitor.motion import THUMBNAIL_SIDE, UPRIGHT_STRENGTH
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracker import Track
from patchcanary.ops.pixels import Pixels, shape_of, shrink

BEHIND = "the camera has more suspects than its budget can examine in time"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CameraFrame:
    """An (H, W, 3) RGB frame of a camera. `time` is the source's own, in seconds, and `number` counts its frames."""

    pixels: Pixels
    camera: str = "camera"
    time: float | None = None
    number: int | None = None
    clock: float | None = None
    """Seconds on a steadier clock, where the source's time cannot be trusted."""
    detections: Detections | None = None
    """The caller's own detections of the frame, which then gets no pass of the detector."""


@dataclass(frozen=True)
class Update:
    """What one frame gave."""

    verdict: Verdict
    events: list[Event] = field(default_factory=list)


@dataclass(frozen=True)
class _Search:
    """A camera's frame, its tracks to examine, and the seconds since suspects were last gathered (None if not now)."""

    camera: Camera
    frame: Frame
    due: list[Track]
    seconds: float | None


class Monitor:
    """Guards cameras. It adds evidence up along each object's track, and examines only a few suspects in a frame.

    Give it each camera's frames in order, from one thread.

    >>> monitor = Monitor(Guard.load("facebook/detr-resnet-50"))
    >>> update = monitor.update(np.full((120, 160, 3), 200, np.uint8), camera="lobby", time=12.4)
    >>> update.verdict.status, update.events, monitor.close()
    ('clean', [], [])
    """

    def __init__(self, guard: Guard, settings: MonitorSettings | None = None) -> None:
        self.guard, self.settings = guard, settings or MonitorSettings()
        self._cameras: dict[str, Camera] = {}
        self._test = guard.calibration.fitted.sequential_test
        self._rule = replace(guard.rule, threshold=max(guard.rule.threshold, self._test.guard_threshold))

    def camera(self, name: str = "camera") -> Camera:
        """The state of the camera of this name, which is made on first use."""
        if name not in self._cameras:
            seed = None if self.guard.seed is None else [self.guard.seed, *name.encode(errors="replace")]
            self._cameras[name] = Camera(name, self.settings, self._test, np.random.default_rng(seed))
        return self._cameras[name]

    def update(
        self,
        frame: ImageLike,
        *,
        camera: str = "camera",
        time: float | None = None,
        bgr: bool = False,
        detections: Any = None,
    ) -> Update:
        """Check the next frame of a camera: any image that a guard takes. `time` is in seconds, by default now.

        `detections` are the caller's own for this frame: an Ultralytics result, `supervision.Detections` or
        `Detections`. They take the place of the detector's pass, and come back with their track ids.
        """
        pixels, source, error = read_input(frame, bgr)
        if pixels is None:
            pacing = self.camera(camera).pacing
            pacing.advance(None, time, None)
            pacing.note_failure()
            return Update(
                Verdict("unchecked", error=error, source=source, frame=pacing.now.frame, time=pacing.now.time)
            )
        given = None if detections is None else as_detections(detections, self.guard.detector, shape_of(pixels))
        [update] = self.update_all([CameraFrame(pixels, camera, time, detections=given)])
        return replace(update, verdict=replace(update.verdict, source=source)) if source else update

    def update_all(self, frames: Sequence[CameraFrame]) -> list[Update]:
        """Check one frame each of several cameras, in shared batches. A failure makes a frame unchecked.

        The pixels are not copied, so leave them unchanged for as long as you use the verdicts' images.
        """
        cameras = [self.camera(frame.camera) for frame in frames]
        if len(set(cameras)) < len(cameras):
            raise PatchcanaryError("a batch takes one frame of each camera")
        started = perf_counter()
        for camera, frame in zip(cameras, frames, strict=True):
            camera.pacing.advance(frame.number, frame.time, frame.clock)
        events: dict[Camera, list[Event]] = {camera: [] for camera in cameras}
        verdicts = self._check_safely(dict(zip(cameras, frames, strict=True)), events)
        ms = 1000 * (perf_counter() - started) / max(len(frames), 1)
        updates = []
        for camera, frame in zip(cameras, frames, strict=True):
            now, is_callers = camera.pacing.now, frame.detections is not None
            verdict = replace(verdicts[camera], frame=now.frame, time=now.time, image=frame.pixels, ms=ms)
            if verdict.detections.class_names:  # A failed check has no pass of the detector to report.
                verdict = camera.identities.label(verdict, shape_of(frame.pixels), now.clock, is_callers=is_callers)
            updates.append(Update(verdict, events[camera]))
        return updates

    def learn(self, frame: ImageLike, *, camera: str = "camera", bgr: bool = False) -> Verdict:
        """Take in a frame that holds no attack. What gives evidence in it is forgiven later, at that place and look."""
        verdict = self.guard(frame, bgr=bgr)
        for candidate in verdict.candidates:
            assert verdict.image is not None
            self.camera(camera).memory.learn(verdict.image, np.array(candidate.box, np.float32), candidate.odds)
        return verdict

    def forget(self, camera: str) -> None:
        """Drop all that is kept of a camera whose video has ended."""
        self._cameras.pop(camera, None)

    def close(self) -> list[Event]:
        """End the open incidents of all cameras, and return those events. The cameras are forgotten."""
        cameras, self._cameras = self._cameras.values(), {}
        return [event for camera in cameras for event in camera.end_incidents("watch_stopped")]

    def _check_safely(
        self, frames: dict[Camera, CameraFrame], events: dict[Camera, list[Event]]
    ) -> dict[Camera, Verdict]:
        verdicts: dict[Camera, Verdict] = {}
        pacing_before = {camera: copy.copy(camera.pacing) for camera in frames}
        try:
            for camera, verdict in self._check(frames, events):
                verdicts[camera] = verdict
        except Exception as error:
            log.debug("The check failed", exc_info=True)
            # One bad frame must not cost the others their verdicts, nor have their evidence counted twice.
            for camera in [camera for camera in frames if camera not in verdicts]:
                if len(frames) > 1:
                    camera.pacing = pacing_before[camera]
                    verdicts |= self._check_safely({camera: frames[camera]}, events)
                    continue
                camera.pacing.note_failure()
                given, failed = frames[camera].detections, Verdict("unchecked", error=first_line(error))
                verdicts[camera] = failed if given is None else replace(failed, detections=given)
        return verdicts

    def _check(
        self, frames: dict[Camera, CameraFrame], events: dict[Camera, list[Event]]
    ) -> Iterator[tuple[Camera, Verdict]]:
        """Detect, gather suspects, examine the tracks that are due, and yield each camera's verdict."""
        guard, examiner = self.guard, self.guard.examiner
        searches = [self._search(*detected) for detected in self._detect_where_changed(frames)]
        by_frame = {id(search.frame): search for search in searches}

        def goes_on(evidence: Evidence) -> bool:
            search = by_frame[id(evidence.frame)]
            track, rule = search.due[evidence.index], self._rule
            if search.camera.is_settled(track, rule.presence(evidence), rule.odds(evidence)):
                return False
            # With no copy, an attacker can fool the first round, but not the paint on their silhouette in the last.
            is_walker = evidence.suspect.silhouette and track.suspect and track.suspect.strength >= UPRIGHT_STRENGTH
            return rule.is_in_doubt(evidence) or bool(is_walker and not examiner.copy)

        suspects = [[track.suspect for track in search.due if track.suspect] for search in searches]
        evidence = examiner.examine([search.frame for search in searches], suspects, guard.checks, goes_on)
        with examiner.stopwatch.stage("verdict"):
            for search, own in zip(searches, evidence, strict=True):
                yield search.camera, self._conclude(search, own, events[search.camera])

    def _detect_where_changed(self, frames: dict[Camera, CameraFrame]) -> Iterator[tuple[Camera, Scene, Pixels]]:
        """Each camera with its scene and its thumbnail. An unchanged frame keeps the last pass of the detector."""
        detector, stopwatch = self.guard.detector, self.guard.examiner.stopwatch
        with stopwatch.stage("detector"):
            resized = {camera: detector.resize(frame.pixels) for camera, frame in frames.items()}
        with stopwatch.stage("motion"):
            thumbnails = {camera: shrink(pixels, THUMBNAIL_SIDE) for camera, pixels in resized.items()}
            for camera, thumbnail in thumbnails.items():
                camera.pacing.plan(thumbnail)
        changed = [camera for camera in frames if frames[camera].detections is None and not camera.pacing.is_unchanged]
        with stopwatch.stage("detector"):
            scenes = dict(zip(changed, detector.look_at_all([resized[camera] for camera in changed]), strict=True))
        for camera, frame in frames.items():
            if frame.detections is not None:
                scenes[camera] = Scene.with_given(resized[camera], frame.pixels, frame.detections)
            scene = scenes.get(camera, camera.scene)
            assert scene is not None
            yield camera, replace(scene, pixels=resized[camera], source=frame.pixels), thumbnails[camera]

    def _search(self, camera: Camera, scene: Scene, thumbnail: Pixels) -> _Search:
        """Look for suspects if it is time to, or if a detection has come or gone, and move the camera's tracks on."""
        examiner, pacing = self.guard.examiner, camera.pacing
        [frame] = examiner.frames([scene], [camera.rng])
        camera.take_scene(scene)
        camera.counts["unchanged"] += pacing.is_unchanged
        if not pacing.is_search_due and len(frame.seen) == sum(track.is_detected for track in camera.tracker.tracks):
            return _Search(camera, frame, [], None)
        seconds, suspects = pacing.note_search(thumbnail), None
        if pacing.is_full_check:
            [frame] = examiner.searched([frame], self.guard.checks)
        if not pacing.is_unchanged:
            with examiner.stopwatch.stage("motion"):
                camera.motion.update(thumbnail, pacing.now.clock)
                moving = camera.motion.suspects(frame)
            suspects = examiner.find_suspects(frame, moving)
        with examiner.stopwatch.stage("tracks"):
            return _Search(camera, frame, camera.follow(frame, suspects, seconds), seconds)

    def _conclude(self, search: _Search, examined: Sequence[Evidence], events: list[Event]) -> Verdict:
        """Add the examinations to their tracks, add to `events`, and give the frame's verdict."""
        camera, frame = search.camera, search.frame
        unobserved = dict.fromkeys(search.due, 0)
        # Suspects with the most rounds go first: their boxes are best, and they absorb duplicate tracks.
        for evidence in sorted(examined, key=lambda evidence: -len(evidence.history)):
            track = search.due[evidence.index]
            unobserved[track] = evidence.pixels_shown
            if track.suspect:
                camera.observe(
                    track, Judgement.of(evidence, self._rule), evidence.history[-1], frame, unobserved.pop(track)
                )
        # A suspect that turned out to be another one's object has had its turn too.
        for track, pixels_shown in unobserved.items():
            camera.scheduler.done(track, pixels_shown, None)
        if search.seconds is not None:
            events += camera.review(search.seconds)
        if camera.blind:
            error = f"the camera is blind: its picture is {camera.blind}"
            return Verdict("unchecked", error=error, detections=frame.scene.reported)
        verdict = replace(self.guard.decide(frame, camera.judgements()), suspects_skipped=camera.scheduler.waiting)
        if camera.is_behind and not verdict.attacked:
            return replace(verdict, status="unchecked", score=None, error=BEHIND)
        return verdict
