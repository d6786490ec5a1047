"""Learning what is normal for a camera, from its own footage with no attack in it."""

from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path

from patchcanary.core.errors import PatchcanaryError
from patchcanary.media.photos import load_photos
from patchcanary.monitor.monitor import Monitor

_MOST_FRAMES = 200


def learn_footage(path: Path, camera: str, monitor: Monitor) -> Iterator[float]:
    """Teach the monitor at most one frame in each step, and yield the share that is done.

    Raises `PatchcanaryError` if the footage cannot be read, or no frame of it can be checked.
    """
    with ThreadPool(1) as decoder:
        decoding = decoder.apply_async(load_photos, ([path], monitor.guard.detector.resize, _MOST_FRAMES))
        while not decoding.ready():
            decoding.wait(0.01)
            yield 0.0
    try:
        photos, checked = decoding.get(), 0
    except PatchcanaryError as error:
        raise PatchcanaryError(f"camera {camera!r}, key 'clean': {error}") from error
    for number, photo in enumerate(photos):
        yield number / len(photos)
        checked += monitor.learn(photo.pixels, camera=camera).status != "unchecked"
    if not checked:
        raise PatchcanaryError(f"camera {camera!r}, key 'clean' has no frame that could be checked")
