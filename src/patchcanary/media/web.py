"""Fetching a camera's HTTP and HTTPS addresses. An address may hold a password, so nothing here repeats one."""

import io
import ssl
import string
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from patchcanary.core.errors import BadImageError
from patchcanary.media.tls import explain_connection_error

_LARGEST_SNAPSHOT_BYTES = 64_000_000
_PICTURE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_PARTIAL_CONTENT = 206


def _check_next_address(current: str, following: str) -> None:
    """A redirect or a playlist must not lead to a file of this machine, nor from TLS to no TLS."""
    if urlsplit(following).scheme not in ("https", urlsplit(current).scheme):
        raise BadImageError("it leads on to an address that is less secure or is not HTTP")


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        request, *_, address = arguments
        _check_next_address(request.full_url, address)
        return super().redirect_request(*arguments)


class WebCamera:
    """Opens a camera's address and those that it leads on to. Only the camera's own host and port get the password."""

    def __init__(self, address: str, context: ssl.SSLContext, timeout: float) -> None:
        parts = urlsplit(address)
        host = parts.netloc.rpartition("@")[2]
        self.address = parts._replace(netloc=host).geturl()
        self.error: BadImageError | None = None
        """A failure while FFmpeg was reading. Raised inside its callbacks, it would be printed with the address."""
        self._timeout = timeout
        passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
        if parts.username is not None:
            # With the port spelt out, the same host on the other scheme's port does not match.
            port = "" if parts.port else f":{443 if parts.scheme == 'https' else 80}"
            origin = f"{parts.scheme}://{host}{port}/"
            passwords.add_password(None, origin, unquote(parts.username), unquote(parts.password or ""))
        self._opener = urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=context),
            urllib.request.HTTPDigestAuthHandler(passwords),
            urllib.request.HTTPBasicAuthHandler(passwords),
            urllib.request.HTTPCookieProcessor(),
            _Redirects,
        )

    def get(self, address: str, first_byte: int = 0) -> HTTPResponse:
        """The answer, from `first_byte` on. Raises `BadImageError` with the cause."""
        _check_next_address(self.address, address)
        headers = {"User-Agent": "patchcanary", "Cache-Control": "no-cache"}
        if first_byte:
            headers["Range"] = f"bytes={first_byte}-"
        with _explaining_errors():
            request = urllib.request.Request(quote(address, safe=string.punctuation), headers=headers)
            response: HTTPResponse = self._opener.open(request, timeout=self._timeout)
        if first_byte and response.status != _PARTIAL_CONTENT:
            response.close()
            raise BadImageError("the server cannot send a part of a file")
        return response

    def open_for_ffmpeg(self, address: str, flags: int, options: dict[str, str]) -> "Download | io.BytesIO":
        """PyAV's `io_open`, for a playlist's entries."""
        with self.noting_errors():
            first_byte = int(options.get("offset", 0))
            return Download(self, self.get(address, first_byte), first_byte)
        return io.BytesIO()

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Keep the first failure in `error` instead of raising it."""
        try:
            with _explaining_errors():
                yield
        except BadImageError as error:
            self.error = self.error or error


class Download:
    """One answer as a file that FFmpeg can read. It ends early on a failure, which is left in the camera's `error`."""

    def __init__(self, camera: WebCamera, response: HTTPResponse, position: int = 0) -> None:
        self._camera, self._response, self._position = camera, response, position
        self._size = position + (response.length or 0)
        self._seekable = bool(response.length) and response.headers.get("Accept-Ranges") == "bytes"
        self.name = response.url
        """The address after redirects, from which a playlist's relative addresses start."""

    def read(self, size: int) -> bytes:
        """What has arrived, up to `size` bytes."""
        with self._camera.noting_errors():
            data = self._response.read1(size)
            self._position += len(data)
            return data
        return b""

    def seekable(self) -> bool:
        """An MP4 file with its index at the end cannot be read otherwise."""
        return self._seekable

    def tell(self) -> int:
        """The position in bytes."""
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Ask the server for the rest from another position."""
        self._response.close()
        self._position = offset + (0, self._position, self._size)[whence]
        if self._position < self._size:
            with self._camera.noting_errors():
                self._response = self._camera.get(self.name, self._position)
        return self._position

    def close(self) -> None:
        """End the connection."""
        self._response.close()


def content_kind(response: HTTPResponse) -> str | None:
    """`snapshot`, FFmpeg's name for a format that it cannot tell from the content, or None."""
    kind = response.headers.get_content_type()
    with _explaining_errors():
        start = response.peek(16)
    # Cheap cameras name the type wrongly. A stream of JPEG pictures starts like one, but has no length.
    is_one_picture = start.startswith(_PICTURE_SIGNATURES) and response.length and not kind.startswith("video/")
    if kind.startswith("image/") or is_one_picture:
        return "snapshot"
    if kind.startswith("multipart/"):
        return "mpjpeg"
    return "hls" if start.startswith(b"#EXTM3U") else None


def read_snapshot(response: HTTPResponse) -> bytes:
    """The whole picture file, after which the connection is closed."""
    with _explaining_errors(), response:
        content = response.read(_LARGEST_SNAPSHOT_BYTES + 1)
    if len(content) > _LARGEST_SNAPSHOT_BYTES:
        raise BadImageError(f"its picture is over the limit of {_LARGEST_SNAPSHOT_BYTES // 10**6} MB")
    return content


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except BadImageError:
        raise
    except urllib.error.HTTPError as error:
        with suppress(AttributeError):  # One that urllib makes up itself has no connection.
            error.close()
        raise BadImageError(f"the server answered HTTP {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise BadImageError(explain_connection_error(cause if isinstance(cause, OSError) else error)) from None
