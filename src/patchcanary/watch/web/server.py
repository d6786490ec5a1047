"""Serving an ASGI application on a thread."""

import logging
import socket
import threading
from typing import Any

from patchcanary.core.errors import PatchcanaryError, import_extra

_LONGEST_STOP_SECONDS = 2


def require_web_libraries() -> None:
    """Raise, with the name of the extra, unless all that serving needs is installed."""
    for module in ("starlette", "uvicorn", "jinja2", "prometheus_client"):
        import_extra(module, "watch")


class Server:
    """Listens on `host`, a name or an IPv4 or IPv6 address. `key` starts its settings' names, for an error."""

    def __init__(self, app: Any, host: str, port: int, key: str) -> None:
        uvicorn = import_extra("uvicorn", "watch")
        host = host.strip("[]")
        self.address = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
        try:
            listener = _listen(host, port)
        except (OSError, UnicodeError) as error:
            cause = (getattr(error, "strerror", None) or "not a host name").partition(" (")[0]
            raise PatchcanaryError(f"cannot serve {self.address} ({cause}): check {key}_host and {key}_port") from error
        options = {"log_config": None, "log_level": logging.ERROR, "access_log": False, "server_header": False}
        self._server = uvicorn.Server(
            uvicorn.Config(app, lifespan="off", ws="none", timeout_graceful_shutdown=1, **options)
        )
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._server.should_exit = True
        self._thread.join(_LONGEST_STOP_SECONDS)


def _listen(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    # IPv4 first, since `localhost` also gives ::1 on a machine that has no IPv6.
    family, *_, address = min(found, key=lambda it: it[0] != socket.AF_INET)
    return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
