"""The monitor: cameras' frames in, verdicts and incidents out."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

import numpy as np

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.verdict import Verdict
from patchcanary.guard.checks import REPAIR
from patchcanary.guard.evidence import Evidence
from patchcanary.guard.guard import Guard
from patchcanary.guard.inputs import read_input
from patchcanary.guard.suspects import Frame
from patchcanary.media.images import ImageLike
from patchcanary.monitor.camera import Camera
from patchcanary.monitor.events import Event
from patchcanary.monitor.observation import observe
from patchcanary.monitor.schedule import needs_another_round
from patchcanary.monitor.search import moving_suspects
from patchcanary.monitor.settings import MonitorSettings
from patchcanary.monitor.tracks import Track
from patchcanary.monitor.verdicts import with_tracks
from patchcanary.ops.pixels import Pixels, shape_of, shrink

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


@dataclass(frozen=True)
class Update:
    """What one frame gave."""

    verdict: Verdict
    events: list[Event] = field(default_factory=list)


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

    def camera(self, name: str = "camera") -> Camera:
        """The state of the camera of this name, which is made on first use."""
        if name not in self._cameras:
            seed = None if self.guard.seed is None else [self.guard.seed, *name.encode(errors="replace")]
            self._cameras[name] = Camera(name, self.settings, np.random.default_rng(seed))
        return self._cameras[name]

    def update(
        self, frame: ImageLike, *, camera: str = "camera", time: float | None = None, bgr: bool = False
    ) -> Update:
        """Check the next frame of a camera: any image that a guard takes. `time` is in seconds, by default now."""
        pixels, source, error = read_input(frame, bgr)
        if pixels is None:
            self.camera(camera).advance(None, time, None)
            now = self.camera(camera).now
            return Update(Verdict("unchecked", error=error, source=source, frame=now.frame, time=now.time))
        [update] = self.update_all([CameraFrame(pixels, camera, time)])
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
            camera.advance(frame.number, frame.time, frame.clock)
        events: dict[Camera, list[Event]] = {camera: [] for camera in cameras}
        verdicts = self._check_safely(dict(zip(cameras, (it.pixels for it in frames), strict=True)), events)
        ms = 1000 * (perf_counter() - started) / max(len(frames), 1)
        return [
            Update(
                replace(verdicts[camera], frame=camera.now.frame, time=camera.now.time, image=frame.pixels, ms=ms),
                events[camera],
            )
            for camera, frame in zip(cameras, frames, strict=True)
        ]

    def learn(self, frame: ImageLike, *, camera: str = "camera", bgr: bool = False) -> Verdict:
        """Take in a frame that holds no attack. What gives evidence in it is forgiven later, at that place and look."""
        verdict = self.guard(frame, bgr=bgr)
        if verdict.image is not None and verdict.status != "unchecked":
            baseline = self.camera(camera).baseline
            own = verdict.detections.where(~verdict.detections.restored).only(self.guard.protected)
            baseline.note(own, shape_of(verdict.image))
            for candidate in verdict.candidates:
                baseline.learn(verdict.image, np.array(candidate.box, np.float32), candidate.odds)
        return verdict

    def close(self) -> list[Event]:
        """End the open incidents of all cameras, and return those events."""
        return [event for camera in self._cameras.values() for event in camera.end_incidents("watch_stopped")]

    def _check_safely(self, pictures: dict[Camera, Pixels], events: dict[Camera, list[Event]]) -> dict[Camera, Verdict]:
        verdicts: dict[Camera, Verdict] = {}
        try:
            for camera, verdict in self._check(list(pictures), list(pictures.values()), events):
                verdicts[camera] = verdict
        except Exception as error:
            log.debug("The check failed", exc_info=True)
            # One bad frame must not cost the others their verdicts, nor have their evidence counted twice.
            for camera in [it for it in pictures if it not in verdicts]:
                camera.forget_picture()
                unchecked = {camera: Verdict("unchecked", error=first_line(error))}
                verdicts |= self._check_safely({camera: pictures[camera]}, events) if len(pictures) > 1 else unchecked
        return verdicts

    def _check(
        self, cameras: Sequence[Camera], pictures: Sequence[Pixels], events: dict[Camera, list[Event]]
    ) -> Iterator[tuple[Camera, Verdict]]:
        """The steps under 'On a camera' in the architecture page."""
        guard, examiner = self.guard, self.guard.examiner
        self._detect_where_changed(cameras, pictures)
        frames = self._follow_suspects(cameras)
        due = {camera: camera.due() if camera.is_searched else [] for camera in cameras}
        tracks = {id(frames[camera]): due[camera] for camera in cameras}
        evidence = examiner.examine(
            [frames[camera] for camera in cameras],
            [[track.suspect for track in due[camera] if track.suspect] for camera in cameras],
            guard.checks,
            lambda it: needs_another_round(it, tracks[id(it.frame)][it.index], guard.rule),
        )
        with examiner.stopwatch.stage("verdict"):
            for camera, own in zip(cameras, evidence, strict=True):
                examined = [(due[camera][it.index], it) for it in own]
                yield camera, self._conclude(camera, frames[camera], examined, events[camera])

    def _detect_where_changed(self, cameras: Sequence[Camera], pictures: Sequence[Pixels]) -> None:
        """Give each camera its scene. An unchanged frame keeps the last pass of the detector."""
        detector, stopwatch = self.guard.detector, self.guard.examiner.stopwatch
        with stopwatch.stage("detector"):
            resized = {camera: detector.resize(pixels) for camera, pixels in zip(cameras, pictures, strict=True)}
        with stopwatch.stage("motion"):
            for camera, pixels in resized.items():
                camera.plan(shrink(pixels, self.settings.thumbnail_side))
        changed = [camera for camera in cameras if not camera.is_unchanged]
        with stopwatch.stage("detector"):
            scenes = dict(zip(changed, detector.look_at_all([resized[it] for it in changed]), strict=True))
        for camera, pixels in zip(cameras, pictures, strict=True):
            scene = scenes.get(camera, camera.scene)
            assert scene is not None
            camera.take_scene(replace(scene, pixels=resized[camera], source=pixels))

    def _follow_suspects(self, cameras: Sequence[Camera]) -> dict[Camera, Frame]:
        """Search the frames that are due for it, and move their cameras' tracks on."""
        examiner = self.guard.examiner
        frames: dict[Camera, Frame] = {}
        for is_thorough in (True, False):
            group = [camera for camera in cameras if camera.is_thorough == is_thorough]
            scenes, rngs = [it.scene for it in group if it.scene], [it.rng for it in group]
            segment = is_thorough and REPAIR in self.guard.checks
            frames |= dict(zip(group, examiner.frames(scenes, rngs, segment=segment), strict=True))
            searched = [camera for camera in group if camera.is_searched and not camera.is_unchanged]
            with examiner.stopwatch.stage("motion"):
                moving = [moving_suspects(frames[camera], camera.motion, self.settings) for camera in searched]
            found = examiner.find_suspects([frames[it] for it in searched], moving, low_resolution=is_thorough)
            with examiner.stopwatch.stage("tracks"):
                for camera, suspects in zip(searched, found, strict=True):
                    camera.follow(frames[camera], suspects)
        for camera in cameras:
            if camera.is_unchanged:
                camera.hold()
        return frames

    def _conclude(
        self, camera: Camera, frame: Frame, examined: Sequence[tuple[Track, Evidence]], events: list[Event]
    ) -> Verdict:
        """Add the evidence to its tracks, add to `events`, and give the frame's verdict."""
        guard, weighed, alarmed = self.guard, [], []
        for track, evidence in examined:
            if track not in camera.tracker.tracks:  # It was another outline of one that came before it.
                continue
            was_walking = track.was_walking and not track.case.incident
            seen = observe(evidence, guard, camera.baseline, camera.motion, self.settings, was_walking=was_walking)
            events += camera.take_observation(track, seen)
            is_silenced = track.case.dismissal or camera.baseline.is_ignored(evidence.box, frame.scene.shape)
            if seen.checks and not is_silenced:
                weighed.append((evidence, seen.odds))
                alarmed += [track] * (seen.odds > 0)
        if camera.is_searched:
            events += camera.review(frame.scene.source)
        if camera.blind:
            return Verdict("unchecked", error=f"the camera is blind: its picture is {camera.blind}")
        verdict = guard.decide(frame, sorted(weighed, key=lambda each: -each[1]))
        verdict = with_tracks(verdict, camera, frame, alarmed, guard.examiner.filler)
        return replace(verdict, suspects_skipped=camera.waiting)
