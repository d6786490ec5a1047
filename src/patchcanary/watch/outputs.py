"""All that comes out of `watch`: the store, the evidence, the sinks and the servers."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.monitor.dismissals import Dismissal, Look
from patchcanary.monitor.events import Event
from patchcanary.monitor.monitor import Update
from patchcanary.ops.pixels import Pixels
from patchcanary.watch.config import WatchConfig
from patchcanary.watch.feed import Feed
from patchcanary.watch.sinks.delivery import Delivery
from patchcanary.watch.sinks.frigate import Frigate
from patchcanary.watch.sinks.home_assistant import HomeAssistant
from patchcanary.watch.sinks.mqtt import Mqtt
from patchcanary.watch.sinks.phones import Phone, PhoneDelivery
from patchcanary.watch.sinks.recording import Recording, VideoFolder
from patchcanary.watch.sinks.webhook import Webhook
from patchcanary.watch.store.evidence import ClipRecorder, EvidenceFolder
from patchcanary.watch.store.incidents import IncidentStore
from patchcanary.watch.store.journal import Journal
from patchcanary.watch.web.metrics import Metrics
from patchcanary.watch.web.server import Server, require_web_libraries

_REFRESH_SECONDS = 0.25

Send = Callable[[Event], None]

log = logging.getLogger(__name__)


class Outputs:
    """Opens what `config` asks for, and leaves it to `stack` to close. `on_event` gets each event, on a thread."""

    def __init__(self, config: WatchConfig, cameras: Sequence[Feed], on_event: Send | None, stack: ExitStack) -> None:
        self._config, self._cameras, self._stack = config, cameras, stack
        self._deliveries: list[Delivery] = []
        self._metrics: Metrics | None = None
        self._mqtt: Mqtt | None = None
        self._home_assistant: HomeAssistant | None = None
        self._pictures: dict[str, tuple[Look, Callable[[], None]]] = {}
        self._dismissals: dict[str, list[Dismissal]] = {}
        self._refreshed_at = -math.inf
        try:
            config.out.mkdir(parents=True, exist_ok=True, mode=0o750)
            self._journal = stack.enter_context(closing(Journal(config.out)))
            self._open_pictures()
            self._open_servers()
            self._open_sinks(on_event)
        except OSError as error:
            message = f"cannot write to {config.out} ({error.strerror}): give --out another folder"
            raise PatchcanaryError(message) from error
        self.refresh()

    def take_frame(self, camera: Feed, update: Update, clock: float) -> None:
        """Record a frame, and the evidence of the incidents that start in it. Call it before `tell`."""
        if (image := update.verdict.image) is None:
            return
        self._clips[camera.name].add(image, clock)
        for details in camera.view.incident_progress():
            self._journal.note_progress(details["incident"], details)
        for event in (event for event in update.events if event.name == "incident_started"):
            incident, annotated = event.details["incident"], camera.annotated(update.verdict)
            event.details["frame_size"] = [image.shape[1], image.shape[0]]
            look = Look.of(image, np.array(event.details["box"], np.float32))
            self._pictures[event.id] = look, partial(self._save_evidence, event, annotated, image)
            self._clips[camera.name].start(incident)
            if self._home_assistant:
                self._home_assistant.show_evidence(camera.name, annotated)
        if camera.name in self._recordings:
            self._recordings[camera.name].add(camera.annotated(update.verdict), clock)

    def tell(self, event: Event) -> None:
        """Have an event written down and sent to every sink, without waiting for either."""
        self._journal.record(event, *self._pictures.pop(event.id, (None, None)))
        if event.camera and event.name in ("camera_offline", "source_ended"):
            self._clips[event.camera].finish()
        self._show_states()

    def refresh(self) -> None:
        """Publish the cameras' states, and give them the dismissals that the page or another process has made."""
        if time.monotonic() - self._refreshed_at < _REFRESH_SECONDS:
            return
        self._refreshed_at = time.monotonic()
        self._show_states()
        if (dismissals := self._journal.dismissals) is not self._dismissals:
            self._dismissals = dismissals
            for camera in self._cameras:
                camera.view.memory.dismissals = dismissals.get(camera.name, [])

    def set_available(self, available: bool) -> None:
        """Say on MQTT whether the detector answers."""
        if self._mqtt:
            self._mqtt.set_available(available)

    def observe(self, stage: str, seconds: float) -> None:
        """Add a duration to the metrics."""
        if self._metrics:
            self._metrics.observe(stage, seconds)

    def _save_evidence(self, event: Event, annotated: Pixels, raw: Pixels) -> None:
        event.details["evidence"] = self._evidence.keep_frames(event.details["incident"], annotated, raw)

    def _storage_problem(self) -> str | None:
        problems = self._journal.problem, *(recording.problem for recording in self._recordings.values())
        return next(filter(None, problems), None)

    def _withdraw_removed_cameras(self) -> None:
        if self._home_assistant:
            self._home_assistant.withdraw_removed(self._journal.notes)

    def _show_states(self) -> None:
        if self._home_assistant:
            for camera in self._cameras:
                self._home_assistant.update(camera)

    def _open_pictures(self) -> None:
        config, stack = self._config, self._stack
        self._evidence = stack.enter_context(closing(EvidenceFolder(config.out, config.evidence_megabytes)))
        self._clips = {camera.name: ClipRecorder(self._evidence) for camera in self._cameras}
        for clips in self._clips.values():
            stack.callback(clips.finish)
        self._recordings: dict[str, Recording] = {}
        if config.video:
            folder = VideoFolder(config.out / "video", config.video_megabytes, len(self._cameras))
            for camera in self._cameras:
                recording = Recording(folder, camera.name, may_drop=camera.reader.is_live)
                self._recordings[camera.name] = stack.enter_context(closing(recording))

    def _open_servers(self) -> None:
        config, stack = self._config, self._stack
        if not (config.web_port or config.metrics_port):
            return
        require_web_libraries()
        from patchcanary.watch.web.access import TOKEN_NAME, load_token
        from patchcanary.watch.web.monitoring import monitoring_app
        from patchcanary.watch.web.page import page_app

        self._metrics = Metrics(self._cameras, self._deliveries, self._storage_problem)
        is_one_port = config.web_port == config.metrics_port
        if config.metrics_port and not is_one_port:
            app = monitoring_app(self._metrics)
            stack.enter_context(closing(Server(app, config.metrics_host, config.metrics_port, "metrics")))
        if config.web_port:
            self._store = stack.enter_context(closing(IncidentStore(config.out)))
            token, clips = load_token(config.out), self._evidence.unfinished_clips
            app = page_app(self._cameras, self._store, self._metrics, token, open_metrics=is_one_port, unfinished=clips)
            server = stack.enter_context(closing(Server(app, config.web_host, config.web_port, "web")))
            log.info("The page is at %s and its token is in %s", server.address, config.out / TOKEN_NAME)

    def _open_sinks(self, on_event: Send | None) -> None:
        journal, stack = self._journal, self._stack
        sinks = [Delivery(name, send, partial(journal.mark_delivered, name)) for name, send in self._connect().items()]
        for number, address in enumerate(self._config.notify, 1):
            on_done = partial(journal.mark_delivered, name := f"notify{number}")
            sinks.append(PhoneDelivery(name, Phone(address), on_done, notices=self._config.notify_notices))
        output = [Delivery("output", on_event)] if on_event else []
        self._deliveries += [stack.enter_context(closing(delivery)) for delivery in (*output, *sinks)]
        show = output[0].add if output else lambda event: None
        journal.start({delivery.name: delivery.add for delivery in sinks}, show, self._withdraw_removed_cameras)
        # The last events must reach the deliveries before those close.
        stack.callback(journal.flush)

    def _connect(self) -> dict[str, Send]:
        """The sinks that must get every event, even after a kill."""
        config, names = self._config, list(self._config.cameras)
        sinks: dict[str, Send] = {}
        if config.webhook:
            sinks["webhook"] = Webhook(config.webhook)
        if config.mqtt:
            mqtt = Mqtt(config.mqtt, config.mqtt_topic, cameras=names, ca_file=config.mqtt_ca_file)
            sinks["mqtt"] = self._mqtt = self._stack.enter_context(closing(mqtt))
            if config.home_assistant:
                self._home_assistant = HomeAssistant(mqtt, config.home_assistant_prefix, names)
                self._show_states()
        if config.frigate:
            renamed = {name: it.frigate_camera for name, it in config.cameras.items() if it.frigate_camera}
            sinks["frigate"] = Frigate(
                config.frigate, renamed, self._journal.notes, ca_file=config.frigate_ca_file, pin=config.frigate_pin
            )
        return sinks
