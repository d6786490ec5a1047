"""Finds the images and videos that a user names, by path, folder or glob, and reads their frames."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from patchcanary.core.errors import BadImageError
from patchcanary.media.images import RAW_SUFFIXES, is_image, read_pages
from patchcanary.media.jpeg import holds_motion_jpeg
from patchcanary.ops.pixels import Pixels

# A file's content says what it is. These suffixes only make sure that one which cannot be read is reported.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pnm", ".pbm", ".apng", ".j2k", ".jpx", ".dib"),
    *(".heic", ".heif", ".hif", ".jxl", ".exr", ".tga", *RAW_SUFFIXES),
}
VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".asf"),
    *(".flv", ".3gp", ".ogv", ".mjpeg", ".mjpg", ".dav", ".mxf", ".vob", ".3g2", ".f4v", ".m2v", ".qt"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".y4m", ".avc"),
}


@dataclass(frozen=True)
class Source:
    """One file, or a name that led to none, with the `error` that says why."""

    path: Path
    error: str | None = None

    @cached_property
    def content(self) -> str | None:
        """The kind of content, whatever the file's name: "image", "video" or None."""
        if self.error or not os.path.isfile(self.path):  # noqa: PTH113 (Path.is_file raises without permission)
            return None
        if is_image(self.path):
            return "video" if holds_motion_jpeg(self.path) else "image"
        from patchcanary.media.video import probe  # Loads FFmpeg, which photos do without.

        return probe(self.path)

    @property
    def is_video(self) -> bool:
        """Whether the file holds a video, or is named as one and holds nothing that is known."""
        return self.content == "video" or (self.content is None and self.path.suffix.lower() in VIDEO_SUFFIXES)


@dataclass(frozen=True)
class FileFrame:
    """One frame of a file: either (H, W, 3) RGB `pixels` or an `error`."""

    source: Source
    index: int
    pixels: Pixels | None = None
    time: float | None = None
    """A video's own timestamp, in seconds."""
    error: str | None = None
    position: float = 0.0
    """The seconds since a video's first frame."""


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


def read_frames(source: Source, fps: float | None = None) -> Iterator[FileFrame]:
    """Every frame, or of a video the first in each `1 / fps` seconds and all that are damaged.

    A file that cannot be read, or not to its end, gives a last frame with the error.
    """
    frame = FileFrame(source, -1)
    try:
        if source.error:
            raise BadImageError(source.error)
        pages = (FileFrame(source, index, pixels) for index, pixels in enumerate(read_pages(source.path)))
        for frame in _video_frames(source, fps) if source.is_video else pages:
            yield frame
    except BadImageError as error:
        yield FileFrame(source, frame.index + 1, error=str(error))


def _video_frames(source: Source, fps: float | None) -> Iterator[FileFrame]:
    from patchcanary.media.video import decode_video

    last_interval = -1
    for frame in decode_video(source.path):
        interval = int(frame.position * fps + 1e-3) if fps else frame.index
        if interval > last_interval or frame.damage:
            try:
                pixels, error, last_interval = frame.pixels(), None, interval
            except BadImageError as problem:
                pixels, error = None, str(problem)
            yield FileFrame(source, frame.index, pixels, frame.time, error, frame.position)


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
    """The sources among the paths. Only files that are known to hold no pictures are left out."""
    for path in paths:
        # macOS keeps metadata beside each picture, in a file with the same suffix.
        is_named_as_media = path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES and not path.name.startswith("._")
        source = Source(path)
        if is_named_as_media or source.content:
            yield source
        elif path.is_file() and not os.access(path, os.R_OK):
            yield Source(path, "the file cannot be opened: check its permissions")
