"""The main loop: takes frames from all feeds, checks them in shared batches, and publishes the events."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, TypeVar

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.verdict import Verdict
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.tls import tls_context
from patchcanary.monitor.blindness import Blindness
from patchcanary.monitor.events import Event
from patchcanary.monitor.monitor import CameraFrame, Monitor, Update
from patchcanary.ops import boxes as geometry
from patchcanary.watch.config import CameraConfig, WatchConfig
from patchcanary.watch.feed import Feed
from patchcanary.watch.learning import learn_footage
from patchcanary.watch.outputs import Outputs
from patchcanary.watch.readers import RECORDING_FPS, FeedFrame, FileReader, LiveReader
from patchcanary.watch.visibility import Visibility

_IDLE_SECONDS, _POLL_SECONDS, _STOP_PATIENCE_SECONDS = 0.05, 0.25, 2.0
_GIVE_UP_AFTER_TIMEOUTS = 12

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Watch:
    """One run. Enter it and call `run`. `on_event` is called with each event, on another thread."""

    def __init__(self, guard: Guard, config: WatchConfig, on_event: Callable[[Event], None] | None = None) -> None:
        self.config, self.monitor, self._on_event = config, Monitor(guard), on_event
        self.feeds: list[Feed] = []
        self.stopped_at: float | None = None
        """The monotonic time at which `stop` was called."""
        self._lessons: dict[Feed, Iterator[float]] = {}
        self._visibility = {name: Visibility(guard, name) for name in config.cameras}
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
                self._visibility[feed.name].log_warnings()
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
        while not self.stopped_at and (feeds := self._current_feeds()):
            self._frame_came.clear()
            batch = self._next_batch(feeds)
            if (updates := self._check(batch)) is None:
                return
            for feed, frame in batch.items():
                self._publish(feed, self._take_in(feed, frame, updates[feed]))
            for feed in feeds:
                self._publish(feed, feed.poll())
                if feed.reader.finished:  # The frames that the monitor keeps would add up over hundreds of files.
                    self.monitor.forget(feed.name)
                    feed.camera = self.monitor.camera(feed.name)
            self._outputs.refresh()
            if self._lessons:
                self._learn_a_frame(progress)
            elif any(feed.recording for feed in feeds):
                progress("Checking the video", self._share_read())
            elif not batch:
                self._frame_came.wait(_IDLE_SECONDS)

    def _open_feed(self, name: str, settings: CameraConfig) -> Feed:
        camera, fps, seed = self.monitor.camera(name), settings.fps or self.config.fps, self.monitor.guard.seed
        camera.memory.ignored, camera.incident_on_missed = geometry.stack(settings.ignore), settings.incident_on_missed
        camera.blindness = Blindness(frozen_seconds=settings.frozen_seconds if settings.is_live else None)
        if isinstance(settings.source, str):
            tls = tls_context(settings.ca_file or self.config.ca_file, settings.pin)
            feed = Feed(camera, LiveReader(settings.source, fps, self.config.timeout, tls, self._frame_came.set), fps)
        else:
            rng = random.SystemRandom() if seed is None else random.Random(f"{seed} {name}")
            feed = Feed(camera, FileReader(settings.source, fps or RECORDING_FPS, rng))
        if settings.clean:
            self._lessons[feed], feed.is_learning = learn_footage(settings.clean, name, self.monitor), True
        return feed

    def _current_feeds(self) -> list[Feed]:
        """The live cameras, and as many unfinished recordings as fill a batch. The other files stay closed."""
        recordings = [feed for feed in self.feeds if feed.recording and not feed.reader.finished]
        return [feed for feed in self.feeds if not feed.recording] + recordings[:BATCH]

    def _next_batch(self, feeds: list[Feed]) -> dict[Feed, FeedFrame]:
        """The feeds that have waited longest go first, so that none can starve another."""
        batch: dict[Feed, FeedFrame] = {}
        for feed in sorted(feeds, key=lambda feed: feed.last_frame_time + random.uniform(0, 0.05)):
            if len(batch) < BATCH and not feed.is_learning and (frame := feed.reader.take()):
                batch[feed] = frame
        return batch

    def _check(self, batch: dict[Feed, FeedFrame]) -> dict[Feed, Update] | None:
        """The monitor's update on each frame, or None if the run was stopped and the detector did not answer."""
        frames = {
            feed: CameraFrame(frame.pixels, feed.name, frame.video_time, frame.index, frame.clock)
            for feed, frame in batch.items()
            if frame.pixels is not None
        }
        updates = {feed: Update(Verdict("unchecked", error=frame.error)) for feed, frame in batch.items()}
        if not frames:
            return updates
        for feed in frames:
            feed.is_being_checked = True
        started = time.perf_counter()
        if (answers := self._run_guard(partial(self.monitor.update_all, list(frames.values())))) is None:
            return None
        self._outputs.observe_latency("batch", time.perf_counter() - started)
        for feed, update in zip(frames, answers, strict=True):
            updates[feed], feed.is_being_checked = update, False
        return updates

    def _learn_a_frame(self, progress: Progress) -> None:
        """Clean footage is learned between batches, a frame at a time, so that the other cameras stay watched."""
        feed, lesson = next(iter(self._lessons.items()))
        share = self._run_guard(lambda: next(lesson, 1.0)) or 0.0
        progress(f"Learning what is normal for {feed.name}", share)
        if share == 1:
            feed.is_learning = False
            del self._lessons[feed]

    def _run_guard(self, call: Callable[[], Result]) -> Result | None:
        """Run `call` on the guard's thread, and meanwhile report outages. Returns None if it hangs after a stop."""
        self._answer = answer = self._worker.apply_async(call)
        started, timeout = time.monotonic(), self.config.longest_check
        while True:
            answer.wait(_POLL_SECONDS)
            waited = 0.0 if answer.ready() else time.monotonic() - started
            self._outputs.set_available(waited <= timeout)
            if not waited:
                return answer.get()
            if self.stopped_at and time.monotonic() - self.stopped_at > _STOP_PATIENCE_SECONDS:
                return None
            if waited > _GIVE_UP_AFTER_TIMEOUTS * timeout:
                raise PatchcanaryError(f"the detector has hung for {waited:.0f} s: start `watch` again")
            for feed in self._current_feeds():
                if not feed.recording:
                    self._publish(feed, feed.poll())
                if waited > timeout:
                    self._publish(feed, feed.fail(f"the detector has not answered for {timeout:g} s"))
            self._outputs.refresh()

    def _take_in(self, feed: Feed, frame: FeedFrame, update: Update) -> Iterator[Event]:
        """The events come first, so that a frame which cannot be recorded does not cost an incident its event."""
        yield from feed.take_in(frame, update)
        if update.verdict.status != "unchecked":
            self._visibility[feed.name].add(update.verdict.detections)
        if update.verdict.image is not None:
            self._outputs.record_frame(feed, frame.clock, update.events)
        if not feed.recording:
            self._outputs.observe_latency("frame_to_verdict", time.monotonic() - frame.clock)

    def _share_read(self) -> float:
        readers = [feed.recording for feed in self.feeds if feed.recording]
        return sum(reader.files_done for reader in readers) / sum(len(reader.files) for reader in readers)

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
