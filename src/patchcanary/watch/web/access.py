"""Who may see the page and act on it."""

import hashlib
import secrets
from pathlib import Path
from urllib.parse import parse_qsl

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text, write_atomically
from patchcanary.watch.web.sessions import SESSION_SECONDS, Sessions

TOKEN_NAME = "web-token"

_SHORTEST_TOKEN, _LONGEST_FORM_BYTES = 16, 4096
_SESSIONS_NAME, _COOKIE_PREFIX = ".sessions", "patchcanary-"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def load_token(folder: Path) -> str:
    """The token in `folder`. The first call makes one, which only its owner can read."""
    path = folder / TOKEN_NAME
    if not path.exists():
        write_atomically(path, f"{secrets.token_urlsafe(24)}\n".encode(), private=True)
    if len(token := read_text(path).strip()) < _SHORTEST_TOKEN:
        raise PatchcanaryError(f"{path} must hold at least {_SHORTEST_TOKEN} characters: delete it to get a new token")
    return token


class Access:
    """A program sends the token as a bearer token. A browser sends it once, and gets a session's secret in a cookie.

    Every form must repeat a key that is made from that secret. Another site can make a browser send the cookie, and
    so can another port of this host, but neither can read the key.
    """

    def __init__(self, token: str, folder: Path) -> None:
        self._token, self._sessions = token, Sessions(folder / _SESSIONS_NAME, token)

    def is_allowed(self, request: Request) -> bool:
        """Whether the request has the token, or a session that was opened with it."""
        return self._has_bearer_token(request) or bool(self._session_cookies(request))

    def form_key(self, request: Request) -> str:
        """What the forms of this browser must repeat. It is empty without a session."""
        secret = next(iter(self._session_cookies(request).values()), "")
        return secret and hashlib.sha256(f"form {secret}".encode()).hexdigest()

    def require(self, request: Request) -> None:
        """Raise 401 unless the request is allowed."""
        if not self.is_allowed(request):
            raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})

    async def require_for_action(self, request: Request) -> None:
        """Raise unless the request is allowed and comes from one of our own forms, or from a program."""
        self.require(request)
        form = await read_form(request)
        if not self._has_bearer_token(request) and not _same(form.get("key", ""), self.form_key(request)):
            raise HTTPException(403, "This form is out of date, or came from another site. Go back and reload.")

    def sign_in(self, request: Request, token: str, response: Response) -> bool:
        """If `token` is right, open a session and put its cookie in `response`."""
        if is_right := _same(token.strip(), self._token):
            # Cookies are shared between ports, so two runs on one host must not use the same name.
            name = f"{_COOKIE_PREFIX}{secrets.token_hex(4)}"
            _set_cookie(request, response, name, self._sessions.open(), SESSION_SECONDS)
        return is_right

    def sign_out(self, request: Request, response: Response) -> None:
        """End the request's sessions, and let `response` remove their cookies."""
        for name, secret in self._session_cookies(request).items():
            self._sessions.close(secret)
            _set_cookie(request, response, name, "", 0)

    def _session_cookies(self, request: Request) -> dict[str, str]:
        ours = ((name, secret) for name, secret in request.cookies.items() if name.startswith(_COOKIE_PREFIX))
        return {name: secret for name, secret in ours if self._sessions.is_open(secret)}

    def _has_bearer_token(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and _same(token.strip(), self._token)


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())


def _set_cookie(request: Request, response: Response, name: str, value: str, seconds: int) -> None:
    # The browser's `Origin` shows TLS even if the proxy does not. A false claim only makes the cookie stricter.
    is_tls = any(request.headers.get(header, "").startswith("https") for header in ("Origin", "X-Forwarded-Proto"))
    # With no path, a browser takes the folder of the form's address, which is whatever path a proxy serves us under.
    response.set_cookie(name, value, seconds, path=None, secure=is_tls, httponly=True)


async def read_form(request: Request) -> dict[str, str]:
    """The fields of a short form. Raises if the browser says that another site sent it."""
    if request.headers.get("Sec-Fetch-Site", "same-origin") not in ("same-origin", "none"):
        raise HTTPException(403, "This form came from another site.")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LONGEST_FORM_BYTES:
            raise HTTPException(413, "This form is too long.")
    return dict(parse_qsl(body.decode(errors="replace")))


class ProtectiveHeaders:
    """Keeps other sites from framing or embedding any answer, and caches from keeping one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self._app(scope, receive, send_with_headers)
