"""All that comes out of `watch`: the store, the evidence, the sinks and the servers."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.tls import tls_context
from patchcanary.monitor.dismissals import Look
from patchcanary.monitor.events import Event
from patchcanary.monitor.monitor import Update
from patchcanary.watch.camera import CameraState
from patchcanary.watch.config import WatchConfig
from patchcanary.watch.metrics import Metrics
from patchcanary.watch.sinks.delivery import Delivery
from patchcanary.watch.sinks.frigate import Frigate
from patchcanary.watch.sinks.home_assistant import HomeAssistant
from patchcanary.watch.sinks.mqtt import Mqtt
from patchcanary.watch.sinks.recording import Recording, VideoFolder
from patchcanary.watch.sinks.webhook import Webhook
from patchcanary.watch.store.database import StoreError
from patchcanary.watch.store.evidence import ClipRecorder, EvidenceFolder
from patchcanary.watch.store.incidents import IncidentStore
from patchcanary.watch.store.journal import Journal
from patchcanary.watch.web.server import Server, require_web_libraries

_REFRESH_SECONDS = 0.25

Send = Callable[[Event], None]

log = logging.getLogger(__name__)


class Outputs:
    """Opens what `config` asks for, and leaves it to `stack` to close. `on_event` gets each event, on a thread."""

    def __init__(
        self, config: WatchConfig, cameras: Sequence[CameraState], on_event: Send | None, stack: ExitStack
    ) -> None:
        self._config, self._cameras, self._stack = config, cameras, stack
        self._deliveries: list[Delivery] = []
        self._metrics: Metrics | None = None
        self._mqtt: Mqtt | None = None
        self._home_assistant: HomeAssistant | None = None
        self._looks: dict[str, Look] = {}
        self._dismissed: set[str] = set()
        self._refreshed_at = -math.inf
        try:
            config.out.mkdir(parents=True, exist_ok=True, mode=0o750)
            self._store = stack.enter_context(closing(IncidentStore(config.out)))
            self._open_pictures()
            self._open_servers()
            self._open_sinks(on_event)
        except OSError as error:
            message = f"cannot write to {config.out} ({error.strerror}): give --out another folder"
            raise PatchcanaryError(message) from error
        self.refresh()

    def take_frame(self, camera: CameraState, update: Update, clock: float) -> None:
        """Record a frame, and save the evidence of the incidents that start in it. Call it before `tell`."""
        if (image := update.verdict.image) is None:
            return
        self._clips[camera.name].add(image, clock)
        for event in (it for it in update.events if it.name == "incident_started"):
            incident, annotated = event.details["incident"], camera.annotated(update.verdict)
            self._looks[incident] = Look.of(image, np.array(event.details["box"], np.float32))
            event.details["evidence"] = self._evidence.keep_frames(incident, annotated, image)
            self._clips[camera.name].start(incident)
            if self._home_assistant:
                self._home_assistant.show_evidence(camera.name, annotated)
        if camera.name in self._recordings:
            self._recordings[camera.name].add(camera.annotated(update.verdict), clock)

    def tell(self, event: Event) -> None:
        """Write an event down, and queue it for every sink."""
        self._journal.record(event, self._looks.pop(event.details.get("incident", ""), None))
        for delivery in self._deliveries:
            delivery.add(event)
        if event.camera and event.name in ("camera_offline", "source_ended"):
            self._clips[event.camera].finish()
        self._show_states()

    def refresh(self) -> None:
        """Publish the cameras' states, and give them the dismissals that the page or another process has made."""
        if time.monotonic() - self._refreshed_at < _REFRESH_SECONDS:
            return
        self._refreshed_at = time.monotonic()
        self._show_states()
        # If the store is busy or failing, the dismissals stay as they were until the next time.
        with suppress(StoreError):
            if (dismissed := self._store.dismissed_ids()) != self._dismissed:
                for camera in self._cameras:
                    camera.view.baseline.dismissals = self._store.dismissals(camera.name)
                self._dismissed = dismissed

    def set_available(self, available: bool) -> None:
        """Say on MQTT whether the detector answers."""
        if self._mqtt:
            self._mqtt.set_available(available)

    def observe(self, stage: str, seconds: float) -> None:
        """Add a duration to the metrics."""
        if self._metrics:
            self._metrics.observe(stage, seconds)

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

        self._metrics = Metrics(self._cameras, self._deliveries)
        is_one_port = config.web_port == config.metrics_port
        if config.metrics_port and not is_one_port:
            app = monitoring_app(self._metrics)
            stack.enter_context(closing(Server(app, config.metrics_host, config.metrics_port, "metrics")))
        if config.web_port:
            token, clips = load_token(config.out), self._evidence.unfinished_clips
            app = page_app(self._cameras, self._store, self._metrics, token, open_metrics=is_one_port, unfinished=clips)
            server = stack.enter_context(closing(Server(app, config.web_host, config.web_port, "web")))
            log.info("The page is at %s and its token is in %s", server.address, config.out / TOKEN_NAME)

    def _open_sinks(self, on_event: Send | None) -> None:
        sinks, stack = self._connect(), self._stack
        self._journal = stack.enter_context(closing(Journal(self._store, list(sinks))))
        endings = self._journal.recover()
        if on_event:
            self._deliveries.append(stack.enter_context(closing(Delivery("output", on_event, endings))))
        for name, send in sinks.items():
            delivery = Delivery(
                name, send, self._journal.undelivered(name), partial(self._journal.mark_delivered, name)
            )
            self._deliveries.append(stack.enter_context(closing(delivery)))

    def _connect(self) -> dict[str, Send]:
        """The sinks that must get every event, even after a kill."""
        config, database, names = self._config, self._store.database, list(self._config.cameras)
        sinks: dict[str, Send] = {}
        if config.webhook:
            sinks["webhook"] = Webhook(config.webhook)
        if config.mqtt:
            mqtt = Mqtt(config.mqtt, config.mqtt_topic, cameras=names, ca_file=config.mqtt_ca_file)
            sinks["mqtt"] = self._mqtt = self._stack.enter_context(closing(mqtt))
            if config.home_assistant:
                self._home_assistant = HomeAssistant(mqtt, config.home_assistant_prefix, names, database)
                self._show_states()
        if config.frigate:
            renamed = {name: it.frigate_camera for name, it in config.cameras.items() if it.frigate_camera}
            tls = tls_context(config.frigate_ca_file, config.frigate_pin)
            sinks["frigate"] = Frigate(config.frigate, renamed, database, tls)
        return sinks
