"""Each event as a JSON POST."""

import base64
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import unquote, urlsplit

from patchcanary.core.errors import PatchcanaryError
from patchcanary.monitor.events import Event
from patchcanary.watch.sinks.delivery import Refused

_TIMEOUT = 10
_ABOUT_THE_EVENT = (400, 413, 415, 422)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, and could take the password elsewhere."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


class Webhook:
    """Call it with an event. It raises `PatchcanaryError` unless the receiver takes that."""

    def __init__(self, address: str) -> None:
        parts = urlsplit(address)
        self._address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "patchcanary"}
        if parts.username is not None:
            secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._headers["Authorization"] = f"Basic {base64.b64encode(secret.encode()).decode()}"
        self._opener = urllib.request.build_opener(_NoRedirects)

    def __call__(self, event: Event) -> None:
        request = urllib.request.Request(self._address, event.line().encode(), self._headers)
        try:
            self._opener.open(request, timeout=_TIMEOUT).close()
        except urllib.error.HTTPError as error:
            raise (Refused if error.code in _ABOUT_THE_EVENT else PatchcanaryError)(f"HTTP {error.code}") from None
        except urllib.error.URLError as error:
            raise PatchcanaryError(getattr(error.reason, "strerror", None) or "no answer") from None
