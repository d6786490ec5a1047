"""What Prometheus and a health check are told."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from patchcanary.core.errors import import_extra
from patchcanary.watch.feed import Feed
from patchcanary.watch.sinks.delivery import Delivery

_STATUSES = ("clean", "attacked", "unchecked", "blind")
_COUNTERS: dict[str, tuple[str, Callable[[Feed], float]]] = {
    "frames_dropped": ("Frames that were not checked", lambda it: it.counts["dropped"]),
    "incidents": ("Incidents that started", lambda it: it.counts["incident_started"]),
    "examinations_suppressed": ("Evidence that clean footage explained", lambda it: it.view.counts["suppressed"]),
    "alarms_suppressed": ("Incidents that a dismissal silenced", lambda it: it.counts["alarm_suppressed"]),
    "reconnects": ("Returns after a break", lambda it: max(it.counts["camera_online"] - 1, 0)),
}
_GAUGES: dict[str, tuple[str, Callable[[Feed], float]]] = {
    "camera_up": ("1 while the camera sees and its frames are checked in time", lambda it: it.is_healthy),
    "open_incidents": ("Incidents that have not ended", lambda it: len(it.incidents)),
    "last_frame_timestamp_seconds": ("When a frame was last checked", lambda it: it.last_frame_time),
}


class Metrics:
    """Reads `cameras`, `deliveries` and `storage_problem` afresh each time that it is asked."""

    def __init__(
        self,
        cameras: Sequence[Feed],
        deliveries: Sequence[Delivery],
        storage_problem: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._prometheus = import_extra("prometheus_client", "watch")
        self._cameras, self._deliveries, self._storage_problem = cameras, deliveries, storage_problem
        self._registry = self._prometheus.CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        self._prometheus.ProcessCollector(registry=self._registry)
        self._latency = self._prometheus.Histogram(
            "patchcanary_latency_seconds", "Time by stage", ["stage"], registry=self._registry
        )

    def observe(self, stage: str, seconds: float) -> None:
        """Add one duration to the latency histogram."""
        self._latency.labels(stage).observe(seconds)

    def exposition(self) -> bytes:
        """All metrics in Prometheus's text format."""
        return bytes(self._prometheus.generate_latest(self._registry))

    def health(self) -> dict[str, Any]:
        """`healthy` is whether every camera that has not ended sees and is checked in time, and all can be stored."""
        running = [camera for camera in self._cameras if camera.status != "ended"]
        problem = self._storage_problem()
        healthy = bool(running) and all(camera.is_healthy for camera in running) and not problem
        health = {"healthy": healthy, "cameras": {camera.name: camera.status for camera in self._cameras}}
        return health | ({"storage": problem} if problem else {})

    def collect(self) -> Iterator[Any]:
        """The metric families, as prometheus_client asks for them."""
        core = import_extra("prometheus_client.core", "watch")
        frames = core.CounterMetricFamily("patchcanary_frames", "Frames by verdict", labels=["camera_name", "status"])
        for camera in self._cameras:
            for status in _STATUSES:
                frames.add_metric([camera.name, status], camera.counts[status])
        yield frames
        for kind, table in ((core.CounterMetricFamily, _COUNTERS), (core.GaugeMetricFamily, _GAUGES)):
            for name, (meaning, value) in table.items():
                family = kind(f"patchcanary_{name}", meaning, labels=["camera_name"])
                for camera in self._cameras:
                    family.add_metric([camera.name], value(camera))
                yield family
        meaning = "1 while events and video can be written"
        yield core.GaugeMetricFamily("patchcanary_storage_up", meaning, not self._storage_problem())
        backlog = core.GaugeMetricFamily("patchcanary_events_waiting", "Events not yet delivered", labels=["sink"])
        failures = core.CounterMetricFamily("patchcanary_delivery_failures", "Failed tries", labels=["sink"])
        for delivery in self._deliveries:
            backlog.add_metric([delivery.name], delivery.backlog)
            failures.add_metric([delivery.name], delivery.failures)
        yield from (backlog, failures)
