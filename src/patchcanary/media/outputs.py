"""Names for the pictures that a command writes."""

from itertools import count
from pathlib import Path

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.images import write_image
from patchcanary.media.sources import Frame
from patchcanary.ops.pixels import Pixels

_MAX_STEM_BYTES = 180


class OutputFolder:
    """Never overwrites a file, be it an input or an earlier result."""

    def __init__(self, path: Path) -> None:
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PatchcanaryError(f"cannot make the folder {path} ({error.strerror}): name another") from error
        self.path = path

    def save(self, frame: Frame, pictures: dict[str, Pixels]) -> list[Path]:
        """Write `pictures`, each under the frame's name plus its key, such as ".repaired.png"."""
        stem = frame.source.path.stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
        if frame.source.is_video or frame.index:
            stem += f"-{frame.index:06d}"
        for attempt in count(1):
            paths = [self.path / f"{stem}{f'-{attempt}' if attempt > 1 else ''}{ending}" for ending in pictures]
            if not any(path.exists() or path.is_symlink() for path in paths):
                break
        for path, pixels in zip(paths, pictures.values(), strict=True):
            write_image(path, pixels)
        return paths
