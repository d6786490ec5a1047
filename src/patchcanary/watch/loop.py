"""Frames from all cameras through the guard, in shared batches."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.verdict import Verdict
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.streams import is_live
from patchcanary.media.tls import tls_context
from patchcanary.monitor.blindness import Blindness
from patchcanary.monitor.events import Event
from patchcanary.monitor.monitor import CameraFrame, Monitor, Update
from patchcanary.ops import boxes as geometry
from patchcanary.watch.config import Camera, WatchConfig
from patchcanary.watch.feed import Feed
from patchcanary.watch.learning import CleanFootage
from patchcanary.watch.outputs import Outputs
from patchcanary.watch.readers import FileReader, Frame, LiveReader, Reader
from patchcanary.watch.visibility import Visibility
from patchcanary.watch.worker import Worker

_IDLE_SECONDS, _POLL_SECONDS = 0.05, 0.25
_STOP_PATIENCE_SECONDS = 2.0
_GIVE_UP_AFTER_TIMEOUTS = 12

Batch = Sequence[tuple[Feed, Frame]]
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Watch:
    """Enter it, and `run` until every file has ended or `stop` is called. `on_event` gets each event, on a thread."""

    def __init__(
        self,
        guard: Guard,
        config: WatchConfig,
        on_event: Callable[[Event], None] | None = None,
        progress: Progress = no_progress,
    ) -> None:
        self.guard, self.config, self._on_event, self._progress = guard, config, on_event, progress
        self.monitor = Monitor(guard)
        self.cameras: list[Feed] = []
        self._footage: dict[Feed, CleanFootage] = {}
        self._visibility = {name: Visibility(guard, name) for name in config.cameras}
        self._stopped_at: float | None = None
        self._frame_came = threading.Event()
        self._worker = Worker()

    def __enter__(self) -> "Watch":
        with ExitStack() as stack:
            stack.enter_context(closing(self._worker))
            self._open_cameras(stack)
            self._outputs = Outputs(self.config, self.cameras, self._on_event, stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with self._stack:
            for camera in self.cameras:
                self._tell_of(camera, camera.end_incidents("watch_stopped"))
                self._visibility[camera.name].log_warnings()
            self._tell([Event("watch_stopped")])

    @property
    def stopped(self) -> bool:
        """Whether `stop` was called."""
        return self._stopped_at is not None

    @property
    def is_checking(self) -> bool:
        """Whether the guard is at work. After `run`, this means that a check was given up on."""
        return self._worker.is_busy

    def stop(self) -> None:
        """End `run` within seconds, even if the detector hangs. Safe in a signal handler, since it takes no lock."""
        self._stopped_at = self._stopped_at or time.monotonic()

    def run(self) -> None:
        """Check frames and send events. Raises `PatchcanaryError` if the detector hangs for good."""
        self._tell([Event("watch_started", details={"cameras": list(self.config.cameras)})])
        while not self.stopped and not all(camera.reader.finished for camera in self.cameras):
            self._frame_came.clear()
            batch = self._next_batch()
            if (updates := self._check(batch)) is None:
                return
            for (camera, frame), update in zip(batch, updates, strict=True):
                self._tell_of(camera, self._take_in(camera, frame, update))
            has_learned = self._learn_a_frame()
            for camera in self.cameras:
                self._tell_of(camera, camera.poll())
            self._outputs.refresh()
            self._report_progress()
            if not batch and not has_learned:
                self._frame_came.wait(_IDLE_SECONDS)

    def _open_cameras(self, stack: ExitStack) -> None:
        config = self.config
        for name, camera in config.cameras.items():
            fps = camera.fps or config.fps
            reader = stack.enter_context(closing(self._reader(camera, fps)))
            view = self.monitor.camera(name)
            view.memory.ignored, view.incident_on_missed = geometry.stack(camera.ignore), camera.incident_on_missed
            view.blindness = Blindness(frozen_seconds=camera.frozen_seconds if reader.is_live else None)
            self.cameras.append(state := Feed(view, reader, fps))
            if camera.clean:
                self._footage[state], state.share_learned = CleanFootage(camera.clean, name, self.monitor), 0.0

    def _reader(self, camera: Camera, fps: float | None) -> Reader:
        if not is_live(camera.source):
            return FileReader(Path(camera.source), fps)
        tls = tls_context(camera.ca_file or self.config.ca_file, camera.pin)
        return LiveReader(camera.source, fps, self.config.timeout, tls, self._frame_came.set)

    def _next_batch(self) -> Batch:
        """Those that have waited longest go first, so that no camera can starve another."""
        running = [camera for camera in self.cameras if not camera.reader.finished and not camera.is_learning]
        batch: list[tuple[Feed, Frame]] = []
        for camera in sorted(running, key=lambda camera: camera.last_frame_time + random.uniform(0, 0.05)):
            if len(batch) < BATCH:
                batch += [(camera, frame) for frame in camera.reader.take(1)]
        return batch

    def _check(self, batch: Batch) -> list[Update] | None:
        """One update for each frame, or None if `stop` came and the detector did not answer."""
        frames = [
            CameraFrame(frame.pixels, camera.name, frame.video_time, frame.index, frame.clock)
            for camera, frame in batch
            if frame.pixels is not None
        ]
        for camera, _ in batch:
            camera.is_being_checked = True
        started = time.perf_counter()
        if (updates := self._wait_for(partial(self.monitor.update_all, frames)) if frames else []) is None:
            return None
        if frames:
            self._outputs.observe("batch", time.perf_counter() - started)
        for camera, _ in batch:
            camera.is_being_checked = False
        checked = iter(updates)
        return [
            Update(Verdict("unchecked", error=frame.error)) if frame.pixels is None else next(checked)
            for _, frame in batch
        ]

    def _learn_a_frame(self) -> bool:
        """Take in one frame of clean footage between two batches, so that the other cameras stay watched."""
        camera = next((it for it, footage in self._footage.items() if footage.is_ready), None)
        if camera is None:
            return False
        footage = self._footage[camera]
        self._wait_for(footage.learn_next)
        camera.share_learned = footage.share_done
        if not camera.is_learning:
            del self._footage[camera]
        return True

    def _wait_for(self, check: Callable[[], Result]) -> Result | None:
        """Run a check on the worker, and meanwhile keep telling the truth about the cameras."""
        answer, started, timeout = self._worker.submit(check), time.monotonic(), self.config.longest_check
        while not futures.wait([answer], _POLL_SECONDS).done:
            now = time.monotonic()
            if self._stopped_at and now - self._stopped_at > _STOP_PATIENCE_SECONDS:
                return None
            if now - started > _GIVE_UP_AFTER_TIMEOUTS * timeout:
                raise PatchcanaryError(f"the detector has hung for {now - started:.0f} s: start `watch` again")
            # A file's reader is ahead of its verdicts, so it may not be asked whether it has ended.
            for camera in self.cameras:
                if camera.reader.is_live:
                    self._tell_of(camera, camera.poll())
                if now - started > timeout:
                    self._tell_of(camera, camera.fail(f"the detector has not answered for {timeout:g} s"))
            self._outputs.set_available(now - started <= timeout)
            self._outputs.refresh()
        self._outputs.set_available(True)
        return answer.result()

    def _take_in(self, camera: Feed, frame: Frame, update: Update) -> Iterator[Event]:
        try:
            self._outputs.take_frame(camera, update, frame.clock)
        finally:  # A picture that cannot be drawn must not cost an incident its event.
            yield from camera.take_in(frame, update)
        if update.verdict.status != "unchecked":
            self._visibility[camera.name].add(update.verdict.detections)
        if camera.reader.is_live:
            self._outputs.observe("frame_to_verdict", time.monotonic() - frame.clock)

    def _report_progress(self) -> None:
        shares = [camera.reader.share_done for camera in self.cameras if camera.reader.share_done is not None]
        if learning := next(iter(self._footage), None):
            self._progress(f"Learning what is normal for {learning.name}", learning.share_learned)
        elif shares and not all(camera.reader.finished for camera in self.cameras if not camera.reader.is_live):
            self._progress("Checking the video", sum(shares) / len(shares))

    def _tell_of(self, camera: Feed, events: Iterator[Event]) -> None:
        """Send a camera's events. An error in working them out costs that camera a frame, and the others nothing."""
        try:
            self._tell(events)
        except Exception as error:
            log.debug("A camera failed", exc_info=True)
            camera.counts["unchecked"] += 1
            self._tell(camera.fail(first_line(error)))

    def _tell(self, events: Iterable[Event]) -> None:
        for event in events:
            self._outputs.tell(event)
