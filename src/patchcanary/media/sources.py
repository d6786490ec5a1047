"""Finds the images and videos that a user names, and reads all their frames, or a sample of photos to work on."""

import glob
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TypeVar

from patchcanary.core.errors import BadImageError, PatchcanaryError
from patchcanary.media.images import RAW_SUFFIXES, holds_motion_jpeg, is_image, read_pages
from patchcanary.ops.pixels import Pixels, shape_of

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
MAX_PHOTOS = 1000
ASIDE_SHARE = 0.46
_PHOTOS_A_SECOND = 2
_FRAMES_IN_A_STRETCH = 250


Item = TypeVar("Item")

log = logging.getLogger(__name__)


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


def files_in(names: Iterable[str | Path]) -> list[Path]:
    """The files that these names lead to. Raises on one that is missing."""
    sources = find_sources(names)
    if broken := next((source for source in sources if source.error), None):
        raise PatchcanaryError(f"{broken.path}: {broken.error}")
    return [source.path for source in sources]


def read_frames(source: Source, fps: float | None = None) -> Iterator[FileFrame]:
    """Every frame of a file. With `fps`, a video gives only one in each `1 / fps` seconds, and all damaged ones.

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


@dataclass(frozen=True)
class Photo:
    """A photo or a video's frame. `pixels` may be scaled; `source_shape` is the height and width before that."""

    source: Source
    index: int
    pixels: Pixels
    source_shape: tuple[int, int]

    @property
    def name(self) -> str:
        """The file's path, and the frame's number if it is a video."""
        return f"{self.source.path}#{self.index}" if self.source.is_video else str(self.source.path)


def load_photos(
    names: Iterable[str | Path], resize: Callable[[Pixels], Pixels], limit: int = MAX_PHOTOS
) -> list[Photo]:
    """Up to `limit` distinct frames, evenly spread over the sources. Damaged files are skipped with a warning."""
    kept: list[Photo] = []
    seen: set[bytes] = set()
    stride = 1
    for photo in chain.from_iterable(map(_photos, spread(files_in(names), limit))):
        digest = hashlib.sha256(photo.pixels.tobytes()).digest()
        if digest not in seen and len(seen) % stride == 0:
            kept.append(replace(photo, pixels=resize(photo.pixels)))
        seen.add(digest)
        if len(kept) > 1.25 * limit:
            kept, stride = kept[::2], 2 * stride
    return spread(kept, limit)


def split_photos(photos: Sequence[Photo]) -> tuple[list[Photo], list[Photo]]:
    """Photos to train on and photos to keep aside, split by file name. Neighbouring frames stay together."""

    def shuffle_key(photo: Photo) -> tuple[bytes, int]:
        stretch = f"{photo.source.path.name}#{photo.index // _FRAMES_IN_A_STRETCH}"
        return hashlib.sha256(stretch.encode(errors="replace")).digest(), photo.index

    shuffled = sorted(photos, key=shuffle_key)
    aside = round(ASIDE_SHARE * len(photos))
    return shuffled[aside:], shuffled[:aside]


def digest_of(photos: Sequence[Photo]) -> str:
    """A SHA-256 of the pixels, which tells whether two runs had the same photos."""
    digest = hashlib.sha256()
    for photo in photos:
        digest.update(photo.pixels.tobytes())
    return digest.hexdigest()


def spread(items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit` items, evenly spaced."""
    return list(items) if len(items) <= limit else [items[index * len(items) // limit] for index in range(limit)]


def _photos(path: Path) -> Iterator[Photo]:
    """A photo, or about two frames of each second of a video."""
    source, errors = Source(path), []
    for frame in read_frames(source, _PHOTOS_A_SECOND):
        if frame.pixels is None:
            errors.append(frame.error)
        else:
            yield Photo(source, frame.index, frame.pixels, shape_of(frame.pixels))
    if errors:
        log.warning("Skipping %s%s: %s", "parts of " if source.is_video else "", source.path, errors[0])


def timed_frames(
    path: Path, fps: float | None = None, *, on_damage: Callable[[str], None] | None = None
) -> Iterator[tuple[Pixels, float]]:
    """A video's frames, each with its seconds since the first: all of them, or about `fps` a second.

    A damaged frame raises, since a measurement on the rest would be of another video, unless `on_damage` takes its
    error.
    """
    for frame in read_frames(Source(path), fps):
        if frame.pixels is not None:
            yield frame.pixels, frame.position
        elif on_damage:
            on_damage(str(frame.error))
        else:
            raise BadImageError(f"{path}: {frame.error}")
