"""The photos that training and measuring work on, from folders or video."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.sources import Source, find_sources, read_frames
from patchcanary.ops.pixels import Pixels, shape_of

MAX_PHOTOS = 1000
ASIDE_SHARE = 0.46
_PHOTOS_A_SECOND = 2
_FRAMES_IN_A_STRETCH = 250

log = logging.getLogger(__name__)
Item = TypeVar("Item")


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
    sources = find_sources(names)
    for source in sources:
        if source.error:
            raise PatchcanaryError(f"{source.path}: {source.error}")
    kept: list[Photo] = []
    seen: set[bytes] = set()
    stride = 1
    for photo in chain.from_iterable(map(_photos, spread(sources, limit))):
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


def _photos(source: Source) -> Iterator[Photo]:
    """A photo, or about two frames of each second of a video."""
    errors = []
    for frame in read_frames(source, _PHOTOS_A_SECOND):
        if frame.pixels is None:
            errors.append(frame.error)
        else:
            yield Photo(source, frame.index, frame.pixels, shape_of(frame.pixels))
    if errors:
        log.warning("Skipping %s%s: %s", "parts of " if source.is_video else "", source.path, errors[0])
