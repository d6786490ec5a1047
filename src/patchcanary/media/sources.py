"""From the images, folders, globs and videos that a user names to frames."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from patchcanary.core.errors import BadImageError
from patchcanary.media.images import read_pages
from patchcanary.ops.pixels import Pixels

# The last row cannot be read, but is listed so that such a file is reported and not passed over.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pnm", ".pbm", ".apng", ".j2k", ".jpx", ".dib"),
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".exr", ".tga"),
}
VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".asf"),
    *(".flv", ".3gp", ".ogv", ".mjpeg", ".mjpg", ".dav", ".mxf", ".vob", ".3g2", ".f4v", ".m2v", ".qt"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".y4m"),
}


@dataclass(frozen=True)
class Source:
    """One file, or a name that led to none, with the `error` that says why."""

    path: Path
    error: str | None = None

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


@dataclass(frozen=True)
class Frame:
    """Either `pixels` or an `error`."""

    source: Source
    index: int
    pixels: Pixels | None = None
    time: float | None = None
    error: str | None = None


def find_sources(names: Iterable[str | os.PathLike[str]]) -> list[Source]:
    """Each file once, in the order named. Folders are searched to any depth, in sorted order."""
    found: dict[str, Source] = {}
    for name in (os.fspath(name) for name in names):
        try:
            sources = list(_expand(name)) or [Source(Path(name), "no images or videos there")]
        except OSError as error:
            sources = [Source(Path(name), error.strerror)]
        for source in sources:
            found.setdefault(os.path.realpath(source.path), source)
    return list(found.values())


def read_frames(source: Source) -> Iterator[Frame]:
    """A file that cannot be read, or not to its end, gives a last frame with the error."""
    if source.error:
        yield Frame(source, 0, error=source.error)
        return
    timed: Iterator[tuple[Pixels | None, float | None]]
    if source.is_video:
        from patchcanary.media.video import read_video  # Loads FFmpeg, which photos do without.

        timed = read_video(source.path)
    else:
        timed = ((page, None) for page in read_pages(source.path))
    index = 0
    try:
        for pixels, time in timed:
            yield Frame(source, index, pixels, time, "the frame is damaged" if pixels is None else None)
            index += 1
    except BadImageError as error:
        yield Frame(source, index, error=str(error))


def _expand(name: str) -> Iterator[Source]:
    if "://" in name:
        # The rest of a URL may hold a password.
        yield Source(Path(name.partition("://")[0] + "-url"), "URLs are not read: give a file")
    elif not name:
        yield Source(Path("''"), "the name is empty")
    elif Path(name).is_dir():
        yield from _walk(name)
    elif Path(name).exists():
        yield Source(Path(name))
    elif matches := sorted(glob.glob(name, recursive=True)):  # noqa: PTH207
        for match in matches:
            yield from _walk(match) if Path(match).is_dir() else _media([Path(match)])
    else:
        yield Source(Path(name), "no such file or folder")


def _walk(folder: str) -> Iterator[Source]:
    problems: list[OSError] = []
    visited = set()
    for parent, folders, files in os.walk(folder, onerror=problems.append, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and os.path.realpath(Path(parent, name)) not in visited
        )
        yield from _media(Path(parent, name) for name in sorted(files))
    yield from (Source(Path(problem.filename), problem.strerror) for problem in problems)


def _media(paths: Iterable[Path]) -> Iterator[Source]:
    # macOS keeps metadata beside each picture, in a file with the same suffix.
    known = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    return (Source(path) for path in paths if path.suffix.lower() in known and not path.name.startswith("._"))
