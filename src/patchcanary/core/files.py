"""Reading text, and writing files so that a killed process never leaves a partial one."""

import os
import secrets
import tomllib
from pathlib import Path
from typing import Any

from patchcanary.core.errors import PatchcanaryError

ASSETS = Path(__file__).parent.parent / "assets"


def read_text(path: Path) -> str:
    """The content of a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise PatchcanaryError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise PatchcanaryError(f"cannot read {path}: {error.strerror}") from None


def read_toml(path: Path) -> dict[str, Any]:
    """The tables and values in a TOML file."""
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        # The line itself may hold a password, so the usual causes are named in its place.
        advice = (
            "Look there for missing or curly quotes, a no-break space, a code fence, or a \\ outside 'single quotes'"
        )
        raise PatchcanaryError(f"{path} is not valid TOML: {error}. {advice}") from None


def write_atomically(path: Path, content: bytes, *, private: bool = False) -> None:
    """Write a temporary file and rename it. Only its owner can read a `private` file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.touch(mode=0o600 if private else 0o666, exist_ok=False)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
