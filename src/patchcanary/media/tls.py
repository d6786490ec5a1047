"""Verified TLS for cameras and brokers. An address may hold a password, so no message here repeats one.

All TLS goes through Python. FFmpeg cannot pin a certificate, does not say why it refuses one, and does not pass its
settings on to the segments of a playlist.
"""

import hashlib
import selectors
import socket
import ssl
import threading
from contextlib import suppress
from pathlib import Path

from patchcanary.core.errors import PatchcanaryError

_WRONG_HOST_CODES = (62, 64)
"""OpenSSL's codes for a wrong name and a wrong IP address, whose messages repeat the host."""
_CHUNK_BYTES = 65536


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
