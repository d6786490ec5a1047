"""Connections to cameras and servers, by TLS and HTTP. An address may hold a password, so no message repeats one.

All TLS goes through Python. FFmpeg cannot pin a certificate, does not say why it refuses one, and does not pass its
settings on to the segments of a playlist.
"""

import hashlib
import io
import logging
import selectors
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx

from patchcanary.core.errors import BadImageError, PatchcanaryError

_WRONG_HOST_CODES = (62, 64)
"""OpenSSL's codes for a wrong name and a wrong IP address, whose messages repeat the host."""
_CHUNK_BYTES = 65536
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


class _PinMismatch(ssl.SSLError):
    """The server's certificate is not the pinned one."""


def tls_context(ca_file: Path | None = None, pin: str | None = None) -> ssl.SSLContext:
    """Trusts this machine's authorities, or only those in the PEM `ca_file`, or only the certificate that `pin` names.

    `pin` is the certificate's SHA-256 in hexadecimal. It stands in for the checks of the issuer, host and dates.
    """
    if pin:
        return _pinning_context(bytes.fromhex(pin))
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise PatchcanaryError("holds no certificate in PEM form") from None
    except OSError as error:
        raise PatchcanaryError(f"cannot be read: {error.strerror}") from None
    if ca_file:
        # The user may name the device's own certificate, and those rarely follow the rules for public ones.
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _pinning_context(digest: bytes) -> ssl.SSLContext:
    class PinnedSocket(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            super().do_handshake(block)
            if hashlib.sha256(self.getpeercert(binary_form=True) or b"").digest() != digest:
                raise _PinMismatch

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode, context.sslsocket_class = False, ssl.CERT_NONE, PinnedSocket
    return context


def explain_connection_error(error: BaseException, advice: str = "give it a ca_file or a pin") -> str:
    """Why a connection failed, without the address. `advice` follows when the certificate is the cause."""
    while not isinstance(error, OSError) and error.__context__:  # httpx wraps the socket's error in its own.
        error = error.__context__
    if isinstance(error, _PinMismatch):
        return "its certificate does not match the pin"
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = "it is for another host" if error.verify_code in _WRONG_HOST_CODES else error.verify_message
        return f"its certificate is not trusted ({cause}): {advice}"
    if isinstance(error, TimeoutError):
        return "no answer came in time"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or 'the connection closed'})"
    if type(error).__name__.endswith("ProtocolError"):  # httpx, httpcore and h11 each have classes of this name.
        return "its answer is cut short or is not HTTP"
    return getattr(error, "strerror", None) or type(error).__name__


class Tunnel:
    """A verified connection to `host`, offered to one client as plain TCP on the loopback `port`.

    Raises `OSError` if the server cannot be reached or is not trusted, before anything is sent to it.
    """

    def __init__(self, host: str, port: int, context: ssl.SSLContext, timeout: float) -> None:
        self.was_redirected = False
        self._timeout = timeout
        with socket.create_connection((host, port), timeout) as connection:
            self._server = context.wrap_socket(connection, server_hostname=host)
        # The listener stays open until the end, so that no other program can take the port and be sent the password.
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(timeout)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._relay, daemon=True).start()

    def close(self) -> None:
        """Free the port. The connection ends when either side closes it."""
        self._listener.close()

    def _relay(self) -> None:
        with suppress(OSError), self._server as server, self._listener.accept()[0] as client:
            client.settimeout(self._timeout)
            with selectors.DefaultSelector() as selector:
                selector.register(client, selectors.EVENT_READ, (client, server))
                selector.register(server, selectors.EVENT_READ, (server, client))
                while all(self._forward(*ready.data) for ready, _ in selector.select()):
                    pass

    def _forward(self, source: socket.socket, target: socket.socket) -> bool:
        """Pass on the bytes that have arrived. Returns whether the connection is still open."""
        # A readable TLS socket may hold only a record of the protocol's own, and must not block the other direction.
        source.setblocking(False)
        try:
            data = source.recv(_CHUNK_BYTES)
        except ssl.SSLWantReadError:
            return True
        finally:
            source.settimeout(self._timeout)
        # FFmpeg would follow a redirect around the tunnel, and take the password with it.
        if data.startswith(b"RTSP/1.0 3"):
            self.was_redirected = True
            return False
        target.sendall(data)
        return bool(data)


class WebCamera:
    """Opens a camera's HTTP address and those that it leads to. Only its own host and port get the password."""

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
        """Make one request. The password goes only to a camera that asks for it, by Digest if that is offered."""
        request, login = self.client.build_request("GET", url, headers=headers), self._login
        response = self.client.send(request, stream=True)
        is_camera = (url.scheme, url.netloc) == (login.scheme, login.netloc)
        if response.status_code != httpx.codes.UNAUTHORIZED or not (is_camera and login.userinfo):
            return response
        response.close()
        offered = response.headers.get("WWW-Authenticate", "").lower()
        method = httpx.DigestAuth if "digest" in offered else httpx.BasicAuth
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
