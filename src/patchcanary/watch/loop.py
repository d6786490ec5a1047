"""Frames from all cameras through the guard, in shared batches."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from patchcanary.core import boxes as geometry
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.training import Progress, no_progress
from patchcanary.core.verdict import Verdict
from patchcanary.guard.guard import BATCH, Guard
from patchcanary.media.photos import load_photos
from patchcanary.media.streams import is_live
from patchcanary.watch.archive import Archive
from patchcanary.watch.config import Camera, WatchConfig
from patchcanary.watch.events import Event
from patchcanary.watch.habits import Habits
from patchcanary.watch.post import Post
from patchcanary.watch.readers import FileReader, LiveReader, Reader, Shot
from patchcanary.watch.sinks.delivery import Delivery
from patchcanary.watch.sinks.metrics import Metrics
from patchcanary.watch.sinks.mqtt import Mqtt
from patchcanary.watch.sinks.recording import Recording
from patchcanary.watch.sinks.webhook import Webhook

_CLEAN_FRAMES = 200
_IDLE_SECONDS = 0.05


class Watch:
    """Enter it, and `run` until every file has ended or `stop` is called."""

    def __init__(
        self,
        guard: Guard,
        config: WatchConfig,
        on_event: Callable[[Event], None] | None = None,
        progress: Progress = no_progress,
    ) -> None:
        self.guard, self.config, self._on_event, self._progress = guard, config, on_event, progress
        self.posts: list[Post] = []
        self.stopped = False
        self._frame_came = threading.Event()
        self._deliveries: list[Delivery] = []
        self._recordings: dict[str, Recording] = {}
        self._metrics: Metrics | None = None

    def __enter__(self) -> "Watch":
        config = self.config
        with ExitStack() as stack:
            self._archive = stack.enter_context(closing(Archive(config.out, config.evidence_megabytes)))
            if config.metrics_port:
                metrics = Metrics(config.metrics_host, config.metrics_port, self.posts, self._deliveries)
                self._metrics = stack.enter_context(closing(metrics))
            habits = {name: self._habits(name, camera) for name, camera in config.cameras.items()}
            senders: dict[str, Callable[[Event], None] | None] = {
                "output": self._on_event,
                "webhook": Webhook(config.webhook) if config.webhook else None,
                "mqtt": stack.enter_context(closing(Mqtt(config.mqtt, config.mqtt_topic))) if config.mqtt else None,
            }
            for name, send in senders.items():
                if send:
                    self._deliveries.append(stack.enter_context(closing(Delivery(name, send))))
            for name, camera in config.cameras.items():
                fps = camera.fps or config.fps
                reader = stack.enter_context(closing(self._reader(camera, fps)))
                self.posts.append(Post(name, reader, habits[name], self.guard.protected, self._archive.keep, fps))
                if config.video:
                    recording = Recording(config.out / "video", name, may_drop=reader.is_live)
                    self._recordings[name] = stack.enter_context(closing(recording))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with self._stack:
            self._tell(event for post in self.posts for event in post.end_incidents("watch_stopped"))
            self._tell([Event("watch_stopped")])

    def stop(self) -> None:
        """Safe in a signal handler, since it takes no lock."""
        self.stopped = True

    def run(self) -> None:
        self._tell([Event("watch_started", details={"cameras": list(self.config.cameras)})])
        while not self.stopped and not all(post.reader.finished for post in self.posts):
            self._frame_came.clear()
            batch = self._next_batch()
            for (post, shot), verdict in zip(batch, self._check(batch), strict=True):
                self._tell(post.take_in(shot, verdict))
                if post.name in self._recordings and verdict.image is not None:
                    self._recordings[post.name].add(post.annotated(verdict), shot.clock)
                if self._metrics and post.reader.is_live:
                    self._metrics.observe("frame_to_verdict", time.monotonic() - shot.clock)
            self._tell(event for post in self.posts for event in post.look_after())
            if not batch:
                self._frame_came.wait(_IDLE_SECONDS)

    def _next_batch(self) -> list[tuple[Post, Shot]]:
        """Those that have waited longest go first, so that no camera can starve another."""
        running = [post for post in self.posts if not post.reader.finished]
        each, batch = max(BATCH // len(running), 1), list[tuple[Post, Shot]]()
        for post in sorted(running, key=lambda post: post.last_frame_time + random.uniform(0, 0.05)):
            if len(batch) < BATCH:
                batch += [(post, shot) for shot in post.reader.take(each)]
        return batch

    def _check(self, batch: Sequence[tuple[Post, Shot]]) -> list[Verdict]:
        started = time.perf_counter()
        whole = [(post, shot, shot.pixels) for post, shot in batch if shot.pixels is not None]
        verdicts = iter(
            self.guard.check_all(
                [pixels for _, _, pixels in whole],
                [shot.index for _, shot, _ in whole],
                [post.suspects_for(shot) for post, shot, _ in whole],
            )
        )
        if self._metrics and whole:
            self._metrics.observe("batch", time.perf_counter() - started)
        damaged = Verdict("unchecked", error="the frame is damaged")
        return [damaged if shot.pixels is None else next(verdicts) for _, shot in batch]

    def _tell(self, events: Iterable[Event]) -> None:
        for event in events:
            self._archive.record(event)
            for delivery in self._deliveries:
                delivery.add(event)

    def _reader(self, camera: Camera, fps: float | None) -> Reader:
        if is_live(camera.source):
            return LiveReader(camera.source, fps, self.config.timeout, self._frame_came.set)
        return FileReader(Path(camera.source), fps)

    def _habits(self, name: str, camera: Camera) -> Habits:
        habits = Habits(geometry.stack(camera.ignore))
        if camera.clean is None or self.stopped:
            return habits
        try:
            photos = load_photos([camera.clean], self.guard.detector.resize, _CLEAN_FRAMES)
        except PatchcanaryError as error:
            raise PatchcanaryError(f"camera {name!r}, key 'clean': {error}") from error

        def checked(index: int) -> Verdict:
            self._progress(f"Learning what is normal for {name}", (index + 1) / len(photos))
            return self.guard.check(photos[index].pixels, frame=photos[index].index)

        habits = habits.learning_from(checked(index) for index in range(len(photos)) if not self.stopped)
        if not habits.frames and not self.stopped:
            raise PatchcanaryError(f"camera {name!r}, key 'clean' has no frame that could be checked")
        return habits
