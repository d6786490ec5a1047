"""`/metrics` for Prometheus, and `/health`."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from patchcanary.watch.feed import Feed
from patchcanary.watch.sinks.delivery import Delivery

Problem = Callable[[], str | None]

_COUNTERS: dict[str, tuple[str, Callable[[Feed], float]]] = {
    "frames_dropped": ("Frames that were not checked", lambda feed: feed.counts["dropped"]),
    "incidents": ("Incidents that started", lambda feed: feed.counts["incident_started"]),
    "examinations_suppressed": ("Evidence that clean footage explained", lambda feed: feed.counts["suppressed"]),
    "alarms_suppressed": ("Incidents that a dismissal silenced", lambda feed: feed.counts["alarm_suppressed"]),
    "reconnects": ("Returns after an outage", lambda feed: max(feed.counts["camera_online"] - 1, 0)),
}
_GAUGES: dict[str, tuple[str, Callable[[Feed], float]]] = {
    "camera_up": ("1 while the camera sees and its frames are checked in time", lambda feed: feed.is_healthy),
    "open_incidents": ("Incidents that have not ended", lambda feed: len(feed.incidents)),
    "last_frame_timestamp_seconds": ("When a frame was last checked", lambda feed: feed.last_frame_time),
}


class Metrics:
    """The state of a run, read afresh for each request. `storage_problem` says why events cannot be written."""

    def __init__(self, feeds: Sequence[Feed], deliveries: Sequence[Delivery], storage_problem: Problem) -> None:
        self.feeds, self.storage_problem = feeds, storage_problem
        self._deliveries, self._registry = deliveries, CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.latency = Histogram("patchcanary_latency_seconds", "Time by stage", ["stage"], registry=self._registry)

    def app(self) -> Starlette:
        """An application with only these two routes, for anyone who can reach its port."""
        not_found = PlainTextResponse("Try /metrics or /health\n", 404)
        return Starlette(routes=self.routes(lambda _: True), exception_handlers={404: lambda *_: not_found})

    def routes(self, is_allowed: Callable[[Request], bool]) -> list[Route]:
        """The two routes. A request that is not allowed learns only whether all is healthy, as a container needs."""

        def show_metrics(request: Request) -> Response:
            if is_allowed(request):
                return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")
            return PlainTextResponse("Send the token, or use metrics_port\n", 401, {"WWW-Authenticate": "Bearer"})

        def show_health(request: Request) -> Response:
            running = [feed for feed in self.feeds if feed.status not in ("ended", "waiting")]
            problem = self.storage_problem()
            is_healthy = bool(running) and all(feed.is_healthy for feed in running) and not problem
            body: dict[str, object] = {"healthy": is_healthy}
            if is_allowed(request):
                body["cameras"] = {feed.name: feed.status for feed in self.feeds}
                body |= {"storage": problem} if problem else {}
            return JSONResponse(body, 200 if is_healthy else 503)

        return [Route("/metrics", show_metrics), Route("/health", show_health)]

    def collect(self) -> Iterator[Metric]:
        """The metric families, as prometheus_client asks for them."""
        frames = CounterMetricFamily("patchcanary_frames", "Frames by verdict", labels=["camera_name", "status"])
        for feed in self.feeds:
            for status in ("clean", "attacked", "unchecked", "blind"):
                frames.add_metric([feed.name, status], feed.counts[status])
        yield frames
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (meaning, value_of) in table.items():
                family = kind(f"patchcanary_{name}", meaning, labels=["camera_name"])
                for feed in self.feeds:
                    family.add_metric([feed.name], value_of(feed))
                yield family
        meaning = "1 while events and video can be written"
        yield GaugeMetricFamily("patchcanary_storage_up", meaning, not self.storage_problem())
        backlog = GaugeMetricFamily("patchcanary_events_waiting", "Events not yet delivered", labels=["sink"])
        failures = CounterMetricFamily("patchcanary_delivery_failures", "Failed tries", labels=["sink"])
        for delivery in self._deliveries:
            backlog.add_metric([delivery.name], delivery.backlog)
            failures.add_metric([delivery.name], delivery.failures)
        yield from (backlog, failures)
