"""Serving the page and the metrics, each on a thread."""

import logging
import socket
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchcanary.core.errors import PatchcanaryError, import_extra
from patchcanary.watch.store.incidents import IncidentStore

if TYPE_CHECKING:
    from patchcanary.watch.web.metrics import Metrics

# These keep other sites from framing or embedding any answer, and caches from keeping one.
_HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Referrer-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
]

log = logging.getLogger(__name__)


def require_web_libraries() -> None:
    """Raise an error that names the extra, unless the libraries for serving are installed."""
    for module in ("starlette", "uvicorn", "jinja2", "prometheus_client"):
        import_extra(module, "watch")


@contextmanager
def serve_page(
    out: Path,
    host: str = "127.0.0.1",
    port: int = 0,
    metrics: "Metrics | None" = None,
    unfinished_clips: Container[str] = (),
) -> Iterator[Callable[[str], str]]:
    """Serve the page of an `--out` folder, by default on a free port.

    Only a run in progress has `metrics` and `unfinished_clips`.
    Yields a function from a path, such as "" or "incidents/ID", to a link that opens it and signs one browser in.
    """
    require_web_libraries()
    from patchcanary.watch.web.page import Page

    with closing(IncidentStore.existing(out, create=True)) as store:
        page = Page(store, metrics, unfinished_clips)
        with serve(page.app(), host, port, "web") as address:
            log.info("The page is at %s and its token is in %s", address, page.access.token_file)
            yield lambda path: f"{address}{path}#token={page.access.new_one_time_token()}"


@contextmanager
def serve(app: Any, host: str, port: int, setting: str) -> Iterator[str]:
    """Serve an ASGI application, and yield its address. An error names the keys `SETTING_host` and `SETTING_port`."""
    import uvicorn

    host = host.strip("[]")
    origin, family = (f"http://[{host}]", socket.AF_INET6) if ":" in host else (f"http://{host}", socket.AF_INET)
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, TypeError) as error:
        cause = (getattr(error, "strerror", None) or "not a host name").partition(" (")[0]
        advice = f"check {setting}_host and {setting}_port"
        raise PatchcanaryError(f"cannot serve {origin}:{port}/ ({cause}): {advice}") from error
    quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False, "server_header": False}
    config = uvicorn.Config(app, lifespan="off", ws="none", timeout_graceful_shutdown=1, headers=_HEADERS, **quiet)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield f"{origin}:{listener.getsockname()[1]}/"
    finally:
        server.should_exit = True
        thread.join(2)
