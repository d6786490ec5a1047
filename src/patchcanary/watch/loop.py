"""The main loop: takes frames from all feeds, checks them in shared batches, and publishes the events."""

import logging
import random
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.verdict import Verdict
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.connections import tls_context
from patchcanary.media.sources import load_photos
from patchcanary.monitor.blindness import Blindness
from patchcanary.monitor.events import Event
from patchcanary.monitor.monitor import CameraFrame, Monitor, Update
from patchcanary.ops import boxes as geometry
from patchcanary.watch.config import CameraConfig, WatchConfig
from patchcanary.watch.feed import Feed
from patchcanary.watch.outputs import Outputs
from patchcanary.watch.readers import RECORDING_FPS, FeedFrame, FileReader, LiveReader

_IDLE_SECONDS, _POLL_SECONDS, _STOP_PATIENCE_SECONDS = 0.05, 0.25, 2.0
_LONGEST_LIVE_CHECK, _LONGEST_FILE_CHECK, _GIVE_UP_AFTER_TIMEOUTS = 10.0, 60.0, 12
_MOST_FRAMES_LEARNED = 200

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Watch:
    """One run of `watch`. Enter it and call `run`. `on_event` is called with each event, on another thread."""

    def __init__(self, guard: Guard, config: WatchConfig, on_event: Callable[[Event], None] | None = None) -> None:
        self.config, self.monitor, self._on_event = config, Monitor(guard), on_event
        self.feeds: list[Feed] = []
        self.stopped_at: float | None = None
        """The monotonic time at which `stop` was called."""
        has_live_camera = any(camera.is_live for camera in config.cameras.values())
        self._check_timeout = config.check_timeout or (_LONGEST_LIVE_CHECK if has_live_camera else _LONGEST_FILE_CHECK)
        self._frame_came = threading.Event()
        self._answer: AsyncResult[Any] | None = None

    def __enter__(self) -> "Watch":
        with ExitStack() as stack:
            # The guard has its own thread, so that a hung detector stops neither events nor signals.
            # Python would wait on exit for the thread of a `ThreadPoolExecutor`, but does not for this pool's.
            self._worker = ThreadPool(1)
            stack.callback(lambda: None if self.is_checking else self._worker.join())
            stack.callback(self._worker.close)
            for name, settings in self.config.cameras.items():
                self.feeds.append(self._open_feed(name, settings))
                stack.callback(self.feeds[-1].reader.close)
            self._outputs = Outputs(self.config, self.feeds, self._on_event, stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with self._stack:
            for feed in self.feeds:
                self._publish(feed, feed.camera.end_incidents("watch_stopped"))
                feed.visibility.log_warnings()
            self._outputs.publish(Event("watch_stopped"))

    @property
    def is_checking(self) -> bool:
        """Whether the guard is at work. After `run`, this means that the detector has hung."""
        return self._answer is not None and not self._answer.ready()

    def stop(self) -> None:
        """End `run` within seconds, even if the detector hangs. It takes no lock, so a signal handler may call it."""
        self.stopped_at = self.stopped_at or time.monotonic()

    def run(self, progress: Progress = no_progress) -> None:
        """Watch until every recording has ended or `stop` is called. Raises if the detector hangs for good."""
        self._outputs.publish(Event("watch_started", details={"cameras": list(self.config.cameras)}))
        readers = [feed.recording for feed in self.feeds if feed.recording]
        file_count = sum(len(reader.files) for reader in readers)
        while not self.stopped_at and (feeds := self._current_feeds()):
            self._frame_came.clear()
            batch = self._next_batch(feeds)
            if (updates := self._check(batch)) is None:
                return
            for feed, frame in batch.items():
                update = updates.get(feed) or Update(Verdict("unchecked", error=frame.error))
                self._publish(feed, self._take_in(feed, frame, update))
            for feed in feeds:
                self._publish(feed, feed.poll())
            self._outputs.refresh()
            if learner := next((feed for feed in feeds if feed.learning), None):
                self._learn_a_frame(learner, progress)
            elif any(feed.recording for feed in feeds):
                progress("Checking the video", sum(reader.files_done for reader in readers) / file_count)
            elif not batch:
                self._frame_came.wait(_IDLE_SECONDS)

    def _open_feed(self, name: str, settings: CameraConfig) -> Feed:
        camera, fps, seed = self.monitor.camera(name), settings.fps or self.config.fps, self.monitor.guard.seed
        camera.memory.ignored, camera.incident_on_missed = geometry.stack(settings.ignore), settings.incident_on_missed
        camera.blindness = Blindness(frozen_seconds=settings.frozen_seconds if settings.is_live else None)
        if isinstance(settings.source, str):
            tls = tls_context(settings.ca_file or self.config.ca_file, settings.pin)
            reader = LiveReader(settings.source, fps, self.config.timeout, tls, self._frame_came.set)
            feed = Feed(name, self.monitor, reader, fps)
        else:
            rng = random.SystemRandom() if seed is None else random.Random(f"{seed} {name}")
            feed = Feed(name, self.monitor, FileReader(settings.source, fps or RECORDING_FPS, rng))
        feed.learning = self._learn_footage(settings.clean, name) if settings.clean else None
        return feed

    def _current_feeds(self) -> list[Feed]:
        """All live cameras, and up to `BATCH` unfinished recordings. The other files stay closed."""
        recordings = [feed for feed in self.feeds if feed.recording and not feed.reader.finished]
        return [feed for feed in self.feeds if not feed.recording] + recordings[:BATCH]

    def _next_batch(self, feeds: list[Feed]) -> dict[Feed, FeedFrame]:
        """A frame from each of up to `BATCH` feeds. Those that have waited longest go first, so that none starves."""
        batch: dict[Feed, FeedFrame] = {}
        for feed in sorted(feeds, key=lambda feed: feed.last_frame_time + random.uniform(0, 0.05)):
            if len(batch) < BATCH and not feed.learning and (frame := feed.reader.take()):
                batch[feed] = frame
        return batch

    def _check(self, batch: dict[Feed, FeedFrame]) -> dict[Feed, Update] | None:
        """The update on each frame that has pixels, or None if the run was stopped and the detector did not answer."""
        frames = {
            feed: CameraFrame(frame.pixels, feed.name, frame.video_time, frame.index, frame.clock)
            for feed, frame in batch.items()
            if frame.pixels is not None
        }
        if not frames:
            return {}
        started = time.perf_counter()
        if (updates := self._run_guard(partial(self.monitor.update_all, list(frames.values())), frames)) is None:
            return None
        self._outputs.observe_latency("batch", time.perf_counter() - started)
        return dict(zip(frames, updates, strict=True))

    def _learn_footage(self, path: Path, camera: str) -> Iterator[float]:
        """Teach the monitor at most one frame of clean footage in each step, and yield the share that is done."""
        with ThreadPool(1) as pool:
            loading = pool.apply_async(load_photos, ([path], self.monitor.guard.detector.resize, _MOST_FRAMES_LEARNED))
            while not loading.ready():
                loading.wait(0.01)
                yield 0.0
        try:
            photos, checked = loading.get(), 0
        except PatchcanaryError as error:
            raise PatchcanaryError(f"camera {camera!r}, key 'clean': {error}") from error
        for number, photo in enumerate(photos):
            yield number / len(photos)
            checked += self.monitor.learn(photo.pixels, camera=camera).status != "unchecked"
        if not checked:
            raise PatchcanaryError(f"camera {camera!r}, key 'clean' has no frame that could be checked")

    def _learn_a_frame(self, feed: Feed, progress: Progress) -> None:
        """Learn one frame of clean footage. This happens between batches, so that the other cameras stay watched."""
        share = self._run_guard(lambda: next(feed.learning or iter(()), 1.0)) or 0.0
        progress(f"Learning what is normal for {feed.name}", share)
        if share == 1:
            feed.learning = None

    def _run_guard(self, call: Callable[[], Result], checked: Container[Feed] = ()) -> Result | None:
        """Run `call` on the guard's thread, and meanwhile report outages. Returns None if it hangs after a stop."""
        self._answer = answer = self._worker.apply_async(call)
        started, timeout = time.monotonic(), self._check_timeout
        while True:
            answer.wait(_POLL_SECONDS)
            if answer.ready():
                return answer.get()
            waited = time.monotonic() - started
            if self.stopped_at and time.monotonic() - self.stopped_at > _STOP_PATIENCE_SECONDS:
                return None
            if waited > _GIVE_UP_AFTER_TIMEOUTS * timeout:
                raise PatchcanaryError(f"the detector has hung for {waited:.0f} s: start `watch` again")
            for feed in self._current_feeds():
                if not feed.recording:
                    self._publish(feed, feed.poll(is_being_checked=feed in checked))
                if waited > timeout:
                    self._publish(feed, feed.fail(f"the detector has not answered for {timeout:g} s"))
            self._outputs.refresh(is_detector_hung=waited > timeout)

    def _take_in(self, feed: Feed, frame: FeedFrame, update: Update) -> Iterator[Event]:
        """Yield a checked frame's events, and only then record the frame, so that a failure to record loses none."""
        yield from feed.take_in(frame, update)
        if update.verdict.image is not None:
            self._outputs.record_frame(feed, frame.clock, update.events)
        if not feed.recording:
            self._outputs.observe_latency("frame_to_verdict", time.monotonic() - frame.clock)

    def _publish(self, feed: Feed, events: Iterable[Event]) -> None:
        """Publish a feed's events. An error in working them out costs that feed a frame, and the others nothing."""
        try:
            for event in events:
                self._outputs.publish(event, feed)
        except Exception as error:
            log.debug("A camera failed", exc_info=True)
            feed.counts["unchecked"] += 1
            for event in feed.fail(first_line(error)):
                self._outputs.publish(event, feed)
