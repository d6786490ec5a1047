"""The photos that training and measuring work on, from folders or video."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.sources import Source, find_sources, read_frames
from patchcanary.ops.pixels import Pixels

MAX_PHOTOS = 1000
ASIDE_SHARE = 0.46
_SECONDS_BETWEEN_FRAMES = 0.5
_FRAMES_BETWEEN_UNTIMED = 12
_FRAMES_IN_A_STRETCH = 250

log = logging.getLogger(__name__)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Photo:
    source: Source
    index: int
    pixels: Pixels
    source_shape: tuple[int, int]

    @property
    def name(self) -> str:
        return f"{self.source.path}#{self.index}" if self.source.is_video else str(self.source.path)


def load_photos(
    names: Iterable[str | Path], resize: Callable[[Pixels], Pixels], limit: int = MAX_PHOTOS
) -> list[Photo]:
    """Up to `limit` distinct frames, evenly spread over the sources. Damaged files are skipped with a warning."""
    sources = find_sources(names)
    for source in sources:
        if source.error:
            raise PatchcanaryError(f"{source.path}: {source.error}")
    kept: list[Photo] = []
    seen: set[bytes] = set()
    stride = 1
    for photo in _photos(spread(sources, limit)):
        digest = hashlib.sha256(photo.pixels.tobytes()).digest()
        if digest not in seen and len(seen) % stride == 0:
            kept.append(replace(photo, pixels=resize(photo.pixels)))
        seen.add(digest)
        if len(kept) > 1.25 * limit:
            kept, stride = kept[::2], 2 * stride
    return spread(kept, limit)


def split_photos(photos: Sequence[Photo]) -> tuple[list[Photo], list[Photo]]:
    """Photos to train on and photos to keep aside. It goes by file name, and keeps neighbouring frames together."""

    def lot(photo: Photo) -> tuple[bytes, int]:
        stretch = f"{photo.source.path.name}#{photo.index // _FRAMES_IN_A_STRETCH}"
        return hashlib.sha256(stretch.encode(errors="replace")).digest(), photo.index

    shuffled = sorted(photos, key=lot)
    aside = round(ASIDE_SHARE * len(photos))
    return shuffled[aside:], shuffled[:aside]


def digest_of(photos: Sequence[Photo]) -> str:
    digest = hashlib.sha256()
    for photo in photos:
        digest.update(photo.pixels.tobytes())
    return digest.hexdigest()


def spread(items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit` items, evenly spaced."""
    return list(items) if len(items) <= limit else [items[index * len(items) // limit] for index in range(limit)]


def _photos(sources: Iterable[Source]) -> Iterator[Photo]:
    for source in sources:
        next_time = -1.0
        for frame in read_frames(source):
            is_due = frame.index % _FRAMES_BETWEEN_UNTIMED == 0 if frame.time is None else frame.time >= next_time
            if frame.pixels is None:
                log.warning("Skipping %s: %s", source.path, frame.error)
            elif is_due:
                next_time = (frame.time or 0) + _SECONDS_BETWEEN_FRAMES
                yield Photo(source, frame.index, frame.pixels, (frame.pixels.shape[0], frame.pixels.shape[1]))
