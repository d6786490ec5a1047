"""Signing in to the page: its token, the browsers' sessions, and the check that a form is the page's own."""

import hashlib
import hmac
import logging
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text, write_atomically

_SHORTEST_TOKEN, _LONGEST_FORM_BYTES, _SESSION_SECONDS = 16, 4096, 30 * 24 * 3600
_COOKIE_PREFIX = "patchcanary-"

View = Callable[[Request], Response]

log = logging.getLogger(__name__)


class Access:
    """Checks requests against the token in `folder`, which is made on first use.

    A program sends the token as a bearer token. A browser sends it once, and gets a session's secret in a cookie.
    Every form must repeat a key that is made from that secret: another site, or another port of this host, can make
    a browser send the cookie, but cannot read the key.

    Each session is an empty file, so that it outlasts a restart and signing out really ends it. The file's name is a
    hash of the secret under the token, so it gives no secret away, and a new token ends every session.
    """

    def __init__(self, folder: Path) -> None:
        self.token_file, self._sessions = folder / "web-token", folder / ".sessions"
        if not self.token_file.exists():
            write_atomically(self.token_file, f"{secrets.token_urlsafe(24)}\n".encode(), private=True)
        self._token = read_text(self.token_file).strip()
        if len(self._token) < _SHORTEST_TOKEN:
            raise PatchcanaryError(f"{self.token_file} needs at least {_SHORTEST_TOKEN} characters: delete the file")
        self._unsaved_sessions: dict[Path, float] = {}
        self._one_time_tokens: dict[str, bool] = {}

    def new_one_time_token(self) -> str:
        """A token that signs one browser in, so that the real token need not be put in a link."""
        self._one_time_tokens[token := secrets.token_urlsafe(24)] = True
        return token

    def is_allowed(self, request: Request) -> bool:
        """Whether the request has the token, or a session that was opened with it."""
        return self._has_bearer_token(request) or bool(self._session_cookies(request))

    def form_key(self, request: Request) -> str:
        """The key that this browser's forms must repeat. It is empty without a session."""
        secret = next(iter(self._session_cookies(request).values()), "")
        return secret and hashlib.sha256(f"form {secret}".encode()).hexdigest()

    def private(self, path: str, view: View, method: str = "GET") -> Route:
        """A route that needs the token or a session. A browser's POST must also come from one of the page's forms."""

        async def checked(request: Request) -> Response:
            if not await run_in_threadpool(self.is_allowed, request):
                raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})
            if method == "POST":
                key = (await read_form(request)).get("key", "")
                if not self._has_bearer_token(request) and not _same(key, self.form_key(request)):
                    raise HTTPException(403, "This form is out of date, or came from another site. Go back and reload.")
            return await run_in_threadpool(view, request)

        return Route(path, checked, methods=[method])

    def sign_in(self, request: Request, token: str, response: Response) -> bool:
        """If `token` is right, open a session and put its cookie in `response`."""
        if is_right := _same(token.strip(), self._token) or self._one_time_tokens.pop(token, False):
            # Cookies are shared between ports, so two runs on one host must not use the same name.
            name = f"{_COOKIE_PREFIX}{secrets.token_hex(4)}"
            _set_cookie(request, response, name, self._open_session(), _SESSION_SECONDS)
        return is_right

    def sign_out(self, request: Request) -> Response:
        """End the request's sessions. The response removes their cookies."""
        response = RedirectResponse("./", 303)
        for name, secret in self._session_cookies(request).items():
            if not self._unsaved_sessions.pop(file := self._session_file(secret), None):
                file.unlink(missing_ok=True)
            _set_cookie(request, response, name, "", 0)
        return response

    def _open_session(self) -> str:
        secret = secrets.token_urlsafe(24)
        try:
            self._sessions.mkdir(exist_ok=True, mode=0o700)
            for path in filter(self._has_expired, self._sessions.iterdir()):
                path.unlink()
            self._session_file(secret).touch()
        except OSError as error:
            # A full disk must not lock the operator out.
            log.warning("Cannot save a sign-in (%s), so it lasts only until the next start", error.strerror)
            self._unsaved_sessions[self._session_file(secret)] = time.time()
        return secret

    def _session_file(self, secret: str) -> Path:
        return self._sessions / hmac.new(self._token.encode(), secret.encode(), "sha256").hexdigest()

    def _session_cookies(self, request: Request) -> dict[str, str]:
        ours = ((name, secret) for name, secret in request.cookies.items() if name.startswith(_COOKIE_PREFIX))
        return {name: secret for name, secret in ours if not self._has_expired(self._session_file(secret))}

    def _has_bearer_token(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and _same(token.strip(), self._token)

    def _has_expired(self, session: Path) -> bool:
        try:
            return time.time() - (self._unsaved_sessions.get(session) or session.stat().st_mtime) > _SESSION_SECONDS
        except OSError:
            return True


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
