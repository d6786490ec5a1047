"""JSON over HTTP, for the sinks. An address may hold a password, so nothing here repeats one."""

import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.tls import explain_connection_error
from patchcanary.watch.sinks.delivery import Refused

_TIMEOUT, _LONGEST_ANSWER_BYTES = 10, 65536
_ABOUT_THE_EVENT = (400, 413, 415, 422)


class Answer(NamedTuple):
    """The HTTP status, and the start of the body."""

    status: int
    body: bytes = b""

    @property
    def is_success(self) -> bool:
        """Whether the status is 2xx."""
        return self.status < 300

    def require_success(self, advice: Mapping[int, str] | None = None) -> None:
        """Raise `Refused` if the fault lies in the event, or `PatchcanaryError` if another try may work."""
        if not self.is_success:
            hint = f": {advice[self.status]}" if advice and self.status in advice else ""
            raise (Refused if self.status in _ABOUT_THE_EVENT else PatchcanaryError)(f"HTTP {self.status}{hint}")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn a POST into a GET, and could take the password elsewhere."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


class JsonClient:
    """Sends to `address`, and keeps its cookies. `advice` follows the message about a certificate that fails."""

    def __init__(self, address: str, tls: ssl.SSLContext | None, advice: str) -> None:
        parts = urlsplit(address)
        self._address, self._advice = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), advice
        self.login = None if parts.username is None else (unquote(parts.username), unquote(parts.password or ""))
        """The user and password in the address. They are not sent unless the caller does it."""
        handlers = urllib.request.HTTPSHandler(context=tls), urllib.request.HTTPCookieProcessor(), _NoRedirects()
        self._opener = urllib.request.build_opener(*handlers)

    def send(
        self, method: str, path: str, json: str, headers: dict[str, str] | None = None, *, wants_body: bool = False
    ) -> Answer:
        """Send JSON text to the address with `path` after it. Raises `PatchcanaryError` if no answer comes."""
        headers = {"Content-Type": "application/json", "User-Agent": "patchcanary", **(headers or {})}
        request = urllib.request.Request(self._address + path, json.encode(), headers, method=method)
        try:
            with self._opener.open(request, timeout=_TIMEOUT) as response:
                # The status says that the request was taken. A body that never ends must not get it sent again.
                with suppress(OSError, HTTPException):
                    return Answer(response.status, response.read(_LONGEST_ANSWER_BYTES) if wants_body else b"")
                return Answer(response.status)
        except urllib.error.HTTPError as error:
            error.close()
            return Answer(error.code)
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            message = explain_connection_error(cause if isinstance(cause, OSError) else error, self._advice)
            raise PatchcanaryError(message) from None
