"""Who may see the page and act on it."""

import hashlib
import secrets
from pathlib import Path
from urllib.parse import parse_qsl

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text, write_atomically

TOKEN_NAME = "web-token"

_SHORTEST_TOKEN, _LONGEST_FORM_BYTES = 16, 4096
_SESSION_SECONDS = 30 * 24 * 3600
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
    """A program sends the token as a bearer token. A browser sends it once, and gets a signed session cookie.

    The session holds a random key that every form must repeat. Another site can make a browser send the cookie, and
    so can another port of this host, but neither can read the key.
    """

    def __init__(self, token: str) -> None:
        self._token = token

    def middleware(self) -> list[Middleware]:
        """What an application needs for the other methods to work."""
        # Cookies are shared between ports, so two runs on one host each need their own name.
        name = f"patchcanary-{hashlib.sha256(f'cookie {self._token}'.encode()).hexdigest()[:6]}"
        sessions = Middleware(SessionMiddleware, secret_key=self._token, session_cookie=name, max_age=_SESSION_SECONDS)
        return [Middleware(_ProtectiveHeaders), sessions]

    def is_allowed(self, request: Request) -> bool:
        """Whether the request has the token, or a session that was opened with it."""
        return self._has_bearer_token(request) or "key" in request.session

    def require(self, request: Request) -> None:
        """Raise 401 unless the request is allowed."""
        if not self.is_allowed(request):
            raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})

    async def require_for_action(self, request: Request) -> None:
        """Raise unless the request is allowed and comes from one of our own forms, or from a program."""
        self.require(request)
        form = await _read_form(request)
        if not self._has_bearer_token(request) and not _same(form.get("key", ""), request.session["key"]):
            raise HTTPException(403, "This form is out of date, or came from another site. Go back and reload.")

    async def sign_in(self, request: Request) -> bool:
        """Open a session if the request's form holds the token."""
        if is_right := _same((await _read_form(request)).get("token", "").strip(), self._token):
            request.session["key"] = secrets.token_urlsafe(16)
        return is_right

    def _has_bearer_token(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and _same(token.strip(), self._token)


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())


async def _read_form(request: Request) -> dict[str, str]:
    if request.headers.get("Sec-Fetch-Site", "same-origin") not in ("same-origin", "none"):
        raise HTTPException(403, "This form came from another site.")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LONGEST_FORM_BYTES:
            raise HTTPException(413, "This form is too long.")
    return dict(parse_qsl(body.decode(errors="replace")))


class _ProtectiveHeaders:
    """Keeps other sites from framing or embedding any answer, and caches from keeping one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self._app(scope, receive, send_with_headers)
