"""The browsers that are signed in."""

import hmac
import logging
import secrets
import time
from pathlib import Path

SESSION_SECONDS = 30 * 24 * 3600

log = logging.getLogger(__name__)


class Sessions:
    """Each session is an empty file in `folder`, so that it outlasts a restart and signing out really ends it.

    The file's name is a hash of the session's secret under `token`. It gives no secret away, and a new token ends
    every session.
    """

    def __init__(self, folder: Path, token: str) -> None:
        self._folder, self._token = folder, token
        self._unsaved: dict[str, float] = {}

    def open(self) -> str:
        """Start a session, and return its secret."""
        secret = secrets.token_urlsafe(24)
        try:
            self._folder.mkdir(exist_ok=True, mode=0o700)
            for path in filter(_has_expired, self._folder.iterdir()):
                path.unlink()
            self._path(secret).touch()
        except OSError as error:
            # A full disk must not lock the operator out.
            log.warning("Cannot save a sign-in (%s), so it lasts only until the next start", error.strerror)
            self._unsaved[secret] = time.time() + SESSION_SECONDS
        return secret

    def is_open(self, secret: str) -> bool:
        """Whether `open` gave this secret, and its session has neither expired nor been closed."""
        return time.time() < self._unsaved.get(secret, 0) or not _has_expired(self._path(secret))

    def close(self, secret: str) -> None:
        """End a session, for every copy of its secret."""
        if not self._unsaved.pop(secret, None):
            self._path(secret).unlink(missing_ok=True)

    def _path(self, secret: str) -> Path:
        return self._folder / hmac.new(self._token.encode(), secret.encode(), "sha256").hexdigest()


def _has_expired(path: Path) -> bool:
    try:
        return time.time() - path.stat().st_mtime > SESSION_SECONDS
    except OSError:
        return True
