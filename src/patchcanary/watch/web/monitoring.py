"""`/metrics` and `/health`."""

from collections.abc import Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from patchcanary.watch.web.metrics import Metrics


def monitoring_routes(metrics: Metrics, is_allowed: Callable[[Request], bool]) -> list[Route]:
    """A request that is not allowed learns only whether all is healthy, which a container's health check needs."""

    def show_metrics(request: Request) -> Response:
        if not is_allowed(request):
            return PlainTextResponse(
                "Send the bearer token, or use metrics_port\n", 401, {"WWW-Authenticate": "Bearer"}
            )
        return Response(metrics.exposition(), media_type="text/plain; version=0.0.4")

    def show_health(request: Request) -> Response:
        health = metrics.health()
        body = health if is_allowed(request) else {"healthy": health["healthy"]}
        return JSONResponse(body, 200 if health["healthy"] else 503)

    return [Route("/metrics", show_metrics), Route("/health", show_health)]


def monitoring_app(metrics: Metrics) -> Starlette:
    """Only these two, for anyone who can reach the port."""

    def not_found(request: Request, error: Exception) -> Response:
        return PlainTextResponse("Try /metrics or /health\n", 404)

    return Starlette(routes=monitoring_routes(metrics, lambda _: True), exception_handlers={404: not_found})
