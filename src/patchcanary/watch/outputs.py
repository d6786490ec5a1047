"""Everything that comes out of `watch`: the store, the evidence, the sinks and the web servers."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.guard.guard import BATCH
from patchcanary.monitor.events import Event
from patchcanary.monitor.memory import Appearance
from patchcanary.watch.config import WatchConfig
from patchcanary.watch.feed import CheckedPicture, Feed
from patchcanary.watch.sinks.delivery import Delivery, Phone, PhoneDelivery, post_to_webhook
from patchcanary.watch.sinks.frigate import Frigate
from patchcanary.watch.sinks.mqtt import HomeAssistant, Mqtt
from patchcanary.watch.store.evidence import ClipRecorder, EvidenceFolder, Recording, VideoFolder
from patchcanary.watch.store.journal import Journal, Send
from patchcanary.watch.web.server import require_web_libraries, serve, serve_page

_REFRESH_SECONDS = 0.25


class Outputs:
    """Opens what `config` asks for, and leaves it to `stack` to close. `on_event` gets each event, on a thread."""

    def __init__(self, config: WatchConfig, feeds: Sequence[Feed], on_event: Send | None, stack: ExitStack) -> None:
        self._config, self._feeds, self._stack = config, feeds, stack
        self.observe_latency: Callable[[str, float], None] = lambda stage, seconds: None
        """Adds the seconds that a stage took to the metrics, if they are served."""
        self._deliveries: list[Delivery] = []
        self._mqtt: Mqtt | None = None
        self._home_assistant: HomeAssistant | None = None
        self._videos: dict[Feed, Recording] = {}
        self._next_refresh = 0.0
        try:
            config.out.mkdir(parents=True, exist_ok=True, mode=0o750)
            self._journal = stack.enter_context(closing(Journal(config.out)))
            self._evidence = stack.enter_context(closing(EvidenceFolder(config.out, config.evidence_megabytes)))
            self._clips: dict[Feed, ClipRecorder] = defaultdict(partial(ClipRecorder, self._evidence))
            at_once = min(len(feeds), BATCH + sum(not feed.recording for feed in feeds))
            self._video_folder = VideoFolder(config.out / "video", config.video_megabytes, at_once)
            for feed in feeds:
                stack.callback(self._finish_videos, feed)
            if config.web_port or config.metrics_port:
                self._open_servers()
            self._open_sinks(on_event)
        except OSError as error:
            message = f"cannot write to {config.out} ({error.strerror}): give --out another folder"
            raise PatchcanaryError(message) from error
        self.refresh()

    def publish(self, event: Event, feed: Feed | None = None) -> None:
        """Count an event, and queue it to be stored with its evidence and sent to every sink. This does not wait."""
        save_evidence = None
        if feed:
            feed.counts[event.name] += 1
            event.details.update(feed.locate(event.details))
            if event.name in ("incident_started", "object_missed") and feed.latest:
                event.details["frame_size"] = list(feed.latest.raw.shape[1::-1])
                save_evidence = partial(self._save_evidence, event, feed.latest)
        self._journal.record(event, save_evidence)
        if feed and event.name == "source_ended":
            self._finish_videos(feed)
        elif feed and event.name == "camera_offline":
            self._clips[feed].finish()
        self._show_states()

    def record_frame(self, feed: Feed, clock: float, events: Sequence[Event]) -> None:
        """Add a feed's latest frame to its clips and its annotated video. `events` are the monitor's on that frame."""
        assert feed.latest
        for details in feed.camera.incident_progress():
            self._journal.note_progress(details["incident"], feed.locate(details))
        started = [event.details["incident"] for event in events if event.name == "incident_started"]
        self._clips[feed].add(feed.latest.raw, clock, started)
        if self._config.video:
            if feed not in self._videos:
                self._videos[feed] = Recording(self._video_folder, feed.name, may_drop=not feed.recording)
            self._videos[feed].add(feed.latest.annotated(), clock)

    def refresh(self, *, is_detector_hung: bool = False) -> None:
        """Publish the run's state, and give the cameras the dismissals that the page or another process has made."""
        if self._mqtt:
            self._mqtt.set_available(not is_detector_hung)
        if time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
            for feed in self._feeds:
                feed.camera.memory.dismissals = self._journal.dismissals.get(feed.name, [])
            self._show_states()

    def _save_evidence(self, event: Event, picture: CheckedPicture) -> Appearance | None:
        """Save an event's pictures, and return what a dismissal would recognise. It runs on the journal's thread."""
        details, annotated = event.details, picture.annotated()
        if event.name == "object_missed":
            details["evidence"] = self._evidence.keep_notice(event.id, annotated)
            return None
        details["evidence"] = self._evidence.keep_frames(details["incident"], annotated, picture.raw)
        if self._home_assistant and event.camera:
            self._home_assistant.show_evidence(event.camera, annotated)
        return Appearance.of(picture.raw, np.array(details["box"], np.float32))

    def _finish_videos(self, feed: Feed) -> None:
        if clips := self._clips.pop(feed, None):
            clips.finish()
        if video := self._videos.pop(feed, None):
            video.close()

    def _storage_problem(self) -> str | None:
        problems = self._journal.problem, *(video.problem for video in list(self._videos.values()))
        return next(filter(None, problems), None)

    def _show_states(self) -> None:
        if self._home_assistant:
            for feed in self._feeds:
                self._home_assistant.update(feed)

    def _open_servers(self) -> None:
        config, stack = self._config, self._stack
        require_web_libraries()
        from patchcanary.watch.web.metrics import Metrics

        metrics = Metrics(self._feeds, self._deliveries, self._storage_problem)
        self.observe_latency = lambda stage, seconds: metrics.latency.labels(stage).observe(seconds)
        if config.metrics_port:
            stack.enter_context(serve(metrics.app(), config.metrics_host, config.metrics_port, "metrics"))
        if config.web_port:
            clips = self._evidence.unfinished_clips
            stack.enter_context(serve_page(config.out, config.web_host, config.web_port, metrics, clips))

    def _open_sinks(self, on_event: Send | None) -> None:
        journal, stack = self._journal, self._stack
        sinks = [Delivery(name, send, partial(journal.mark_delivered, name)) for name, send in self._connect().items()]
        for number, address in enumerate(self._config.notify, 1):
            on_done = partial(journal.mark_delivered, name := f"notify{number}")
            sinks.append(PhoneDelivery(name, Phone(address), on_done, notices=self._config.notify_notices))
        output = [Delivery("output", on_event)] if on_event else []
        self._deliveries += [stack.enter_context(closing(delivery)) for delivery in (*output, *sinks)]
        show = output[0].add if output else lambda event: None
        on_notes = self._home_assistant.withdraw_removed if self._home_assistant else lambda notes: None
        journal.start({delivery.name: delivery.add for delivery in sinks}, show, on_notes)
        # The last events must reach the deliveries before those close.
        stack.callback(journal.flush)

    def _connect(self) -> dict[str, Send]:
        """Open the sinks that must get every event, even after a kill."""
        config, names = self._config, list(self._config.cameras)
        sinks: dict[str, Send] = {"webhook": partial(post_to_webhook, config.webhook)} if config.webhook else {}
        if config.mqtt:
            mqtt = Mqtt(config.mqtt, config.mqtt_topic, cameras=names, ca_file=config.mqtt_ca_file)
            sinks["mqtt"] = self._mqtt = self._stack.enter_context(closing(mqtt))
            if config.home_assistant:
                self._home_assistant = HomeAssistant(mqtt, config.home_assistant_prefix, names)
                self._show_states()
        if config.frigate:
            renamed = {name: table.frigate_camera for name, table in config.cameras.items() if table.frigate_camera}
            sinks["frigate"] = Frigate(
                config.frigate, renamed, self._journal.notes, ca_file=config.frigate_ca_file, pin=config.frigate_pin
            )
        return sinks
