"""Names for the pictures that a command writes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.images import write_image
from patchcanary.media.sources import FileFrame
from patchcanary.ops.pixels import Pixels

_MAX_STEM_BYTES = 180


class OutputFolder:
    """A folder in which no file is overwritten, be it an input, an earlier result or another process's."""

    def __init__(self, path: Path) -> None:
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PatchcanaryError(f"cannot make the folder {path} ({error.strerror}): name another") from error
        self.path = path
        # Taken numbers are remembered, so that thousands of files of one name do not each try them all.
        self._taken: Counter[tuple[str, ...]] = Counter()

    def save(self, frame: FileFrame, pictures: dict[str, Pixels]) -> list[Path]:
        """Write `pictures`, each under the frame's name plus its key, such as ".repaired.png"."""
        stem = stem_of(frame.source.path)
        if frame.source.is_video or frame.index:
            stem += f"-{frame.index:06d}"
        paths = self.reserve(stem, list(pictures))
        try:
            for path, pixels in zip(paths, pictures.values(), strict=True):
                write_image(path, pixels)
        except BaseException:
            _remove(paths)
            raise
        return paths

    def reserve(self, stem: str, endings: Sequence[str]) -> list[Path]:
        """New empty files named `stem` plus each ending, with a number after the stem if one of those is taken."""
        key = (stem, *endings)
        while True:
            number = f"-{self._taken[key] + 1}" if self._taken[key] else ""
            paths = [self.path / f"{stem}{number}{ending}" for ending in endings]
            created = []
            try:
                # Only one of two processes can create a file, while both could find it absent.
                for path in paths:
                    path.touch(exist_ok=False)
                    created.append(path)
                return paths
            except OSError as error:
                _remove(created)
                if not isinstance(error, FileExistsError):
                    raise
            self._taken[key] += 1


def stem_of(source: Path) -> str:
    """The start of an output's name, short enough for any file system."""
    return source.stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
