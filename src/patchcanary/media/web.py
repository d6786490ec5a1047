"""Fetching a camera's HTTP and HTTPS addresses. An address may hold a password, so no message here repeats one."""

import io
import logging
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager

import httpx

from patchcanary.core.errors import BadImageError
from patchcanary.media.tls import explain_connection_error

_LARGEST_SNAPSHOT_BYTES, _MOST_REDIRECTS = 64_000_000, 10
_PICTURE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
# Cheap cameras drop idle connections without notice, so none is kept.
_HEADERS = {
    "User-Agent": "patchcanary",
    "Cache-Control": "no-cache",
    "Accept-Encoding": "identity",
    "Connection": "close",
}

logging.getLogger("httpx").setLevel(logging.WARNING)  # Below that level, httpx logs every address.


class WebCamera:
    """Opens a camera's address and those that it leads to. Only the camera's own host and port get the password."""

    def __init__(self, address: str, tls: ssl.SSLContext, timeout: float) -> None:
        with _explaining_errors():
            self._login = httpx.URL(address)
        self.address = str(self._login.copy_with(userinfo=b""))
        self.client = httpx.Client(verify=tls, timeout=timeout, headers=_HEADERS)
        self.error: BadImageError | None = None
        """A failure while FFmpeg was reading. Raised inside its callbacks, it would be printed with the address."""

    def get(self, address: str, first_byte: int = 0) -> httpx.Response:
        """The unread response, from `first_byte` on. Raises `BadImageError` with the cause."""
        with _explaining_errors():
            previous, url = self._login, httpx.URL(address)
            # Left to follow redirects, httpx would read each one's body without limit, and log in only at the first.
            for _ in range(_MOST_REDIRECTS):
                # A redirect or a playlist must not lead to a file of this machine, nor from TLS to no TLS.
                if url.scheme not in ("https", previous.scheme):
                    raise BadImageError("it leads on to an address that is less secure or is not HTTP")
                response = self._send(url, {"Range": f"bytes={first_byte}-"} if first_byte else {})
                if response.is_success and (not first_byte or response.status_code == httpx.codes.PARTIAL_CONTENT):
                    return response
                response.close()
                if not response.next_request:
                    break
                previous, url = url, response.next_request.url
        if response.is_success:
            raise BadImageError("the server cannot send a part of a file")
        raise BadImageError(f"the server answered HTTP {response.status_code}")

    def open_for_ffmpeg(self, address: str, flags: int, options: dict[str, str]) -> "Download | io.BytesIO":
        """PyAV's `io_open` callback, which opens a playlist's entries."""
        with self.noting_errors():
            return Download(self, address, int(options.get("offset", 0)))
        return io.BytesIO()

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Keep the first failure in `error` instead of raising it."""
        try:
            with _explaining_errors():
                yield
        except BadImageError as error:
            self.error = self.error or error

    def _send(self, url: httpx.URL, headers: dict[str, str]) -> httpx.Response:
        """The password is sent only when the camera asks for it, by Digest if the camera offers that."""
        request, login = self.client.build_request("GET", url, headers=headers), self._login
        response = self.client.send(request, stream=True)
        is_camera = (url.scheme, url.netloc) == (login.scheme, login.netloc)
        if response.status_code != httpx.codes.UNAUTHORIZED or not (is_camera and login.userinfo):
            return response
        response.close()
        method = (
            httpx.DigestAuth if "digest" in response.headers.get("WWW-Authenticate", "").lower() else httpx.BasicAuth
        )
        request = self.client.build_request("GET", url, headers=headers)
        return self.client.send(request, stream=True, auth=method(login.username, login.password))


class Download:
    """One address as a file that FFmpeg can read. A failure ends it early, and is left in the camera's `error`."""

    def __init__(self, camera: WebCamera, address: str, first_byte: int = 0) -> None:
        self._camera = camera
        self._start(address, first_byte)
        self._length = int(self._response.headers.get("Content-Length", 0))
        self._size = first_byte + self._length
        self.name = str(self._response.url)
        """The address after redirects, from which a playlist's relative addresses start."""

    def _start(self, address: str, first_byte: int) -> None:
        self._response, self._position = self._camera.get(address, first_byte), first_byte
        self._chunks: Iterator[bytes] = self._response.iter_raw()
        with _explaining_errors():
            self._unread = next(self._chunks, b"")

    def kind(self) -> str | None:
        """`snapshot`, FFmpeg's name for a format that it cannot tell from the content, or None."""
        content_type = self._response.headers.get("Content-Type", "").lower()
        # Cheap cameras name the type wrongly. A stream of JPEG pictures starts like one picture, but has no length.
        is_one_picture = self._unread.startswith(_PICTURE_SIGNATURES) and self._length
        if content_type.startswith("image/") or (is_one_picture and not content_type.startswith("video/")):
            return "snapshot"
        if content_type.startswith("multipart/"):
            return "mpjpeg"
        return "hls" if self._unread.startswith(b"#EXTM3U") else None

    def read_picture(self) -> bytes:
        """The whole picture file, after which the connection is closed."""
        content = bytearray(self._unread)
        with _explaining_errors(), closing(self):
            for chunk in self._chunks:
                content += chunk
                if len(content) > _LARGEST_SNAPSHOT_BYTES:
                    raise BadImageError(f"its picture is over the limit of {_LARGEST_SNAPSHOT_BYTES // 10**6} MB")
        return bytes(content)

    def read(self, size: int) -> bytes:
        """The bytes that have arrived, up to `size`."""
        with self._camera.noting_errors():
            self._unread = self._unread or next(self._chunks, b"")
        data, self._unread = self._unread[:size], self._unread[size:]
        self._position += len(data)
        return data

    def seekable(self) -> bool:
        """Whether the server sends parts of the file, which an MP4 file with its index at the end needs."""
        return bool(self._length) and self._response.headers.get("Accept-Ranges") == "bytes"

    def tell(self) -> int:
        """The position in bytes."""
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Ask the server for the rest of the file from another position."""
        self.close()
        self._position = offset + (0, self._position, self._size)[whence]
        if self._position < self._size:
            with self._camera.noting_errors():
                self._start(self.name, self._position)
        return self._position

    def close(self) -> None:
        """End the connection."""
        self._response.close()
        self._chunks, self._unread = iter(()), b""


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except BadImageError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise BadImageError(explain_connection_error(error)) from None
